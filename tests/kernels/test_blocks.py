"""The kernels of conv-blocks and narrow groups on the emulator, against float64 NumPy."""

import random
from dataclasses import replace

import numpy as np
import pytest

from fusion.algebra.blocks import ExtendedProblem, MaxPool, PairProblem, SeparableProblem, Shortcut
from fusion.algebra.epilogue import Epilogue
from fusion.algebra.integers import LEVELS, Integers
from fusion.algebra.problems import POINTWISE, ConvProblem, Window
from fusion.errors import UnsupportedError
from fusion.fusions.registry import FUSIONS
from fusion.kernels.reference import PARAMETERS
from fusion.kernels.steps import Step, Trace
from fusion.runtime.devices import open_device
from fusion.runtime.execute.engine import Engine
from fusion.runtime.execute.plan import Plan
from fusion.targets import find_target
from fusion.tools.block_cases import block_schedules
from fusion.tools.integer_cases import in_integers, requantized
from fusion.tools.selftest import TrialCase
from tests.kernels.test_conv import FAMILIES, failures
from tests.support import KERNEL_TOLERANCE, relative_error


def deal(dtype, chip):
    """RDNA's and CDNA's families each have one list of tiles, so their chips share the cases."""
    sharers = next((it for it in (FAMILIES[:2], FAMILIES[2:5]) if chip in it), [chip])
    count = len(sharers) * {"float16": 1, "float32": 3, "int8": 2}[dtype]
    return [*map(TrialCase, block_schedules(dtype, find_target(chip)))][sharers.index(chip) :: count]


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
@pytest.mark.parametrize("chip", FAMILIES)
def test_every_tile_matches_numpy(chip, dtype):
    assert not failures(chip, deal(dtype, chip))


def any_epilogue(draw, has_addends=True):
    activation = draw.choice([None, "Relu", "SiLU", "Clip", "PRelu"])
    steps = {
        name: draw.random() < 0.3 for name in ("bias", "scale", "shift", *("z", "residual") * has_addends)
    }
    return Epilogue(activation=activation, parameters=PARAMETERS.get(activation, ()), **steps)


def any_window(draw, most):
    kernel = draw.choice([(3, 3), (draw.randint(1, most), draw.randint(1, most))])
    dilations = tuple(draw.choice([1, 1, 2]) if taps < 4 else 1 for taps in kernel)
    pads = tuple(draw.randint(0, 3) for _ in range(4))
    return Window(kernel, (draw.randint(1, 2), draw.randint(1, 2)), dilations, pads)


def any_block(draw, dtype):
    sort = draw.choice(["dense", "groups", "picture", "shortcut", "prologue", "separable", "separable"])
    batch, size = draw.randint(1, 3), (draw.randint(7, 24), draw.randint(7, 24))
    channels, filters, groups = 8 * draw.randint(1, 10), draw.choice([8, 12, 24, 72]), 1
    window = any_window(draw, 7 if sort == "picture" else 5)
    if sort == "separable":
        depthwise = ConvProblem(
            dtype, batch, channels, size, channels, window, channels, any_epilogue(draw, False)
        )
        one = replace(depthwise, window=POINTWISE, groups=1)
        before = draw.choice(
            [None, *[replace(one, channels=8 * draw.randint(1, 9), epilogue=any_epilogue(draw, False))] * 2]
        )
        after = draw.choice([None, replace(one, filters=filters, epilogue=any_epilogue(draw))])
        return SeparableProblem(dtype, depthwise, before, after, not after and draw.random() < 0.6).at(
            batch, size
        )
    if sort == "picture":
        channels = draw.randint(1, 4)
    elif sort == "groups":
        groups = draw.choice([4, 12])
        channels, filters = (groups * draw.choice([2, 4, 8, 24]) for _ in range(2))
    problem = ExtendedProblem(dtype, batch, channels, size, filters, window, groups, any_epilogue(draw))
    if sort == "shortcut":
        return replace(problem, shortcut=Shortcut(8 * draw.randint(1, 9), (2, 1)))
    if sort == "prologue":
        problem = replace(
            problem, prologue=Epilogue(activation="SiLU"), window=draw.choice([window, POINTWISE])
        )
    taps = draw.randint(2, 3)
    pool = Window(
        (taps, taps), (draw.randint(1, 3), 2), (1, 1), tuple(draw.randrange(taps) for _ in range(4))
    )
    return replace(
        problem, **draw.choice([{}, {"pool": MaxPool(pool, draw.random() < 0.5)}, {"finds_means": True}])
    )


def any_pair(draw):
    dtype, size = (
        draw.choice(["float16", "float16", "float32"]),
        (draw.randint(1, 14), 4 * draw.randint(1, 4)),
    )
    inputs, channels, others = (8 * draw.randint(1, most) for most in (9, 40, 5))
    first = ExtendedProblem(dtype, 2, inputs, size, channels, POINTWISE, 1, any_epilogue(draw))
    second = replace(
        first, channels=channels, filters=draw.choice([3, 12, 72]), epilogue=any_epilogue(draw, False)
    )
    first = replace(first, shortcut=draw.choice([None, Shortcut(others, (1, 2))]))
    second = replace(second, prologue=draw.choice([None, Epilogue(activation="SiLU")]))
    return PairProblem(dtype, first, second, draw.random() < 0.7)


def any_of_floats(draw):
    return any_block(draw, draw.choice(["float16", "float16", "float32"]))


def any_of_integers(draw):
    problem, has_zeros = any_block(draw, "int8"), draw.random() < 0.5
    is_dynamic = isinstance(problem, ConvProblem) and draw.random() < 0.3
    kind = Integers(*draw.choices(LEVELS, k=2), has_weight_zeros=has_zeros, quantizes_input=is_dynamic)
    return in_integers(problem, requantized(kind), requantized(kind, adds=True))


def any_schedule(draw, target, any_problem):
    for _ in range(1000):
        problem = any_problem(draw)
        try:
            found = (
                [*FUSIONS[problem.kind].schedules(problem, target)] if min(problem.result_shape) > 0 else []
            )
        except UnsupportedError:
            continue
        if problem.kind == "integer-conv":  # Its GEMM has tests of its own.
            found = [each for each in found if "halo" in str(each)]
        if found:
            return draw.choice([each for each in found if "halo" in str(each)] or found)
    pytest.fail(f"{target.name} has a kernel for none of them")


def without_tails(schedule):
    """Those of integers have no reference in NumPy. `tests/quantized` compares them with ONNX Runtime."""
    problem = schedule.problem
    if problem.dtype != "int8":
        return schedule
    if isinstance(problem, ConvProblem):
        return replace(schedule, problem=replace(problem, skips_tail=True))
    layers = {name: replace(each, skips_tail=True) for name, each in problem.layers.items()}
    return replace(schedule, problem=replace(problem, **layers))


COUNTS = {any_of_floats: 28, any_of_integers: 21, any_pair: 10}


@pytest.mark.parametrize(("any_problem", "seed"), [(it, seed) for it in COUNTS for seed in range(COUNTS[it])])
def test_any_block_matches_numpy(any_problem, seed):
    chips = FAMILIES[2:] if any_problem is any_pair else FAMILIES  # GCN has no registers for a pair.
    engine = Engine(open_device(f"emulator:{chips[seed % len(chips)]}"))
    schedule = any_schedule(random.Random(seed), engine.device.target, any_problem)
    launch, result, expected = without_tails(schedule).on_constants(schedule.kernel)
    plan = Plan(Trace([Step.of(launch)], [result], [result]), engine)
    for _ in range(2):  # The second shows that the first left its counters at zero.
        (actual,) = plan.run(
            [np.full(result.shape, np.nan if result.dtype.kind == "f" else 85, result.dtype)]
        )
        assert relative_error(actual, expected) <= KERNEL_TOLERANCE[schedule.problem.dtype], schedule.problem
