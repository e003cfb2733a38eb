"""Layers and blocks of seeded random sizes. No model's shapes are among them, except by chance."""

import math
from dataclasses import replace

import integer_tails

from fusion.algebra.blocks import ExtendedProblem, MaxPool, PairProblem, SeparableProblem, Shortcut
from fusion.algebra.epilogue import Epilogue
from fusion.algebra.problems import POINTWISE, ConvProblem, Window
from fusion.tools.integer_cases import in_integers

RELU, SILU = Epilogue(bias=True, activation="Relu"), Epilogue(bias=True, activation="SiLU")


def between(random, low, high, unit=1):
    """A multiple of `unit`, evenly likely on a logarithmic scale."""
    return max(round(math.exp(random.uniform(math.log(low), math.log(high))) / unit), 1) * unit


def window(taps, stride=1):
    return Window((taps, taps), (stride, stride), (1, 1), (taps // 2,) * 4)


def images(random, least=5, most=160):
    """A batch and a size. A third are one image, a third many, and most are square."""
    side = between(random, least, most)
    size = (side, side if random.random() < 0.7 else between(random, side * 0.7, side * 1.8))
    return random.choice([1, between(random, 2, 16), between(random, 16, 64)]), size


def width_at(random, size, low, high, unit=8):
    """Networks widen as their images shrink."""
    scale = 14 / math.sqrt(math.prod(size))
    return between(random, max(low * scale, unit), max(high * scale, 2 * unit), unit)


def pointwise(random, dtype):
    batch, size = images(random)
    unit = random.choice([8, 32, 64])
    channels, filters = (width_at(random, size, 48, 2000, unit) for _ in range(2))
    epilogue = random.choice([RELU, replace(RELU, z=True), SILU])
    return ConvProblem(dtype, batch, channels, size, filters, POINTWISE, 1, epilogue)


def product(random, dtype):
    """As a transformer's are."""
    rows, depth, filters = (
        between(random, 1, 30000),
        between(random, 128, 4096, 64),
        between(random, 128, 4096, 64),
    )
    return ConvProblem(dtype, 1, depth, (1, rows), filters, POINTWISE, 1, random.choice([RELU, SILU]))


def windowed(random, dtype):
    batch, size = images(random)
    unit = random.choice([16, 32, 64])
    channels = width_at(random, size, 64, 700, unit)
    filters = random.choice([channels, width_at(random, size, 24, 700, unit)])
    return ConvProblem(dtype, batch, channels, size, filters, window(3, random.choice([1, 1, 1, 2])), 1, RELU)


def grouped(random, dtype):
    batch, size = images(random, most=80)
    width = random.choice([4, 8, 16, 32])
    channels = width_at(random, size, 200, 1200, 32)
    own = window(3, random.choice([1, 1, 2]))
    problem = ConvProblem(dtype, batch, channels, size, channels, own, channels // width, RELU)
    return replace(ExtendedProblem.of(problem), finds_means=True) if random.random() < 0.25 else problem


def picture(random, dtype):
    batch, size = images(random, 96, 640)
    if random.random() < 0.5:
        return ConvProblem(dtype, batch, 3, size, between(random, 16, 64, 8), window(3, 2), 1, RELU)
    problem = ConvProblem(dtype, batch, 3, size, random.choice([32, 64, 64, 96]), window(7, 2), 1, RELU)
    return (
        replace(ExtendedProblem.of(problem), pool=MaxPool(window(3, 2), False))
        if random.random() < 0.6
        else problem
    )


def extended(random, dtype):
    problem = ExtendedProblem.of(replace(pointwise(random, dtype), epilogue=RELU))
    shortcut = Shortcut(width_at(random, problem.size, 64, 1000, 16 if dtype == "int8" else 8), (2, 2))
    additions = [{"prologue": Epilogue(activation="Relu")}, {"shortcut": shortcut}, {"finds_means": True}]
    return replace(problem, **(additions[1] if dtype == "int8" else random.choice(additions)))


def pair(random, dtype):
    """Wide between the layers. Its widths are few, since each has kernels of its own."""
    batch, size = images(random, 10, 120)
    inputs = random.choice([32, 64, 64, 128, 128, 256])
    channels, filters = (
        between(random, 2 * inputs, 6 * inputs, 32),
        min(inputs * random.choice([1, 1, 2]), 256),
    )
    first = ExtendedProblem(dtype, batch, inputs, size, channels, POINTWISE, 1, replace(RELU, z=True))
    second = replace(first, channels=channels, filters=filters, epilogue=RELU)
    match random.randrange(5):
        case 0:
            first = replace(first, epilogue=RELU, shortcut=Shortcut(inputs, random.choice([(1, 1), (2, 2)])))
        case 1:
            second = replace(second, prologue=Epilogue(activation="Relu"))
    return PairProblem(dtype, first, second)


def quantized(random, problem):
    """Of single layers a fifth are quantized dynamically, and a fifth more have weights with zero points.

    A picture comes as floats.
    """
    plain, adding = integer_tails.requantizing(), integer_tails.residual()
    draw = random.random() if isinstance(problem, ConvProblem) else 0.5
    if problem.input_shape[2] == 1 and random.random() < 0.6:  # A product's chain is often long.
        plain = random.choice(
            [integer_tails.before_a_norm(), replace(integer_tails.silu(), has_weight_zeros=False)]
        )
    if draw > 0.8:
        plain, adding = (replace(each, has_weight_zeros=True) for each in (plain, adding))
    if draw < 0.2:
        plain, adding = replace(integer_tails.dynamic(adds=False), finds_range=False), integer_tails.dynamic()
    elif problem.input_shape[1] == 3:
        plain = replace(plain, quantizes_input=True)
    return in_integers(problem, plain, adding)


def depthwise(random, dtype):
    batch, size = images(random)
    channels = width_at(random, size, 150, 1200, 16 if dtype == "int8" else 8)
    own = window(*random.choice([(3, 1), (3, 1), (3, 2), (5, 1), (5, 1), (5, 2)]))
    return ConvProblem(dtype, batch, channels, size, channels, own, channels, RELU)


def separable(random, dtype):
    layer = depthwise(random, dtype)
    expands, projects, finds_means = random.choice(
        [(1, 0, 0), (1, 0, 1), (1, 0, 1), (1, 1, 0), (1, 1, 0), (0, 1, 0), (0, 0, 1)]
    )
    finds_means, expands = (0, expands or not projects) if dtype == "int8" else (finds_means, expands)
    layer = replace(layer, epilogue=SILU if finds_means else RELU)
    inputs, filters = (between(random, layer.channels / 8, layer.channels / 2.5, 8) for _ in range(2))
    one = replace(layer, window=POINTWISE, groups=1)
    expansion = replace(one, channels=inputs) if expands else None
    projection = replace(one, filters=filters, epilogue=Epilogue(bias=True, z=True)) if projects else None
    return SeparableProblem(dtype, layer, expansion, projection, bool(finds_means)).at(
        layer.batch, layer.size
    )
