"""What the kernels of convolution and attention must compute, in float64 NumPy."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from fusion.algebra.attention import SCORES, AttentionProblem
from fusion.algebra.blocks import ExtendedProblem, named, operands_of
from fusion.algebra.elementwise import evaluate, formula
from fusion.algebra.epilogue import TENSOR_OPERANDS, Epilogue
from fusion.algebra.formula import Variable
from fusion.algebra.integers import IntegerConvProblem
from fusion.algebra.problems import ConvProblem, PhasedProblem

P = TypeVar("P", bound=ConvProblem)
TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "int8": 0, "uint8": 0, "int32": 0}
"""On `relative_error`."""
PARAMETERS = {"LeakyRelu": (0.1,), "Clip": (-0.5, 0.75), "HardSigmoid": (0.3, 0.4), "Elu": (1.5,)}
PARAMETERS["QuickGelu"] = (1.702,)
"""With which `random_operands` reach every piece of these activations."""


def tried(layer: P, *, bias: bool, z: bool) -> P:
    """For a trial of its variant, to which these two and the parameters are arguments."""

    def reaching(epilogue: Epilogue) -> Epilogue:
        usual = (0.5, 1.5)[: len(epilogue.parameters)]
        return replace(epilogue, parameters=PARAMETERS.get(epilogue.activation or "", usual))

    changes: dict[str, Any] = {"epilogue": replace(reaching(layer.epilogue), bias=bias, z=z)}
    if isinstance(layer, IntegerConvProblem):
        changes = {"skips_tail": True, "padding": 0}
    elif isinstance(layer, ExtendedProblem) and layer.prologue:
        changes["prologue"] = reaching(layer.prologue)
    return replace(layer, **changes)


def relative_error(actual: npt.NDArray[Any], expected: npt.NDArray[np.float64]) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def result_shape(problem: ConvProblem) -> tuple[int, ...]:
    if not isinstance(problem, PhasedProblem):
        batch, filters, *size = problem.result_shape
        return (batch, filters // (1 + problem.epilogue.is_gated), *size)
    (batch, filters, *_), (down, across) = problem.output_shape, problem.phases
    return (batch, filters // down // across, *(length for _, length in problem.crops))


def result_type(problem: ConvProblem) -> np.dtype[Any]:
    """Integers give their sums, unless those stay in the kernel."""
    is_pooled = isinstance(problem, ExtendedProblem) and problem.pool
    return np.dtype(
        np.int32 if isinstance(problem, IntegerConvProblem) and not is_pooled else problem.result_type
    )


def scrambled(sums: npt.NDArray[np.float64], dtype: str) -> npt.NDArray[np.float64]:
    """What integers.h gives in the place of the results of a tail that it skips."""
    hashes = (sums.astype(np.int64) * 2654435761 >> 24).astype(np.int8)
    return hashes.astype(dtype).astype(np.float64)


def random_operands(problem: ConvProblem) -> dict[str, npt.NDArray[Any]]:
    """Seeded, of both signs, and with sums of order one. Integers take their whole range."""
    arrays = _random_integers(problem) if isinstance(problem, IntegerConvProblem) else _random_floats(problem)
    if isinstance(problem, ExtendedProblem) and problem.shortcut:
        arrays |= named("shortcut", random_operands(problem.shortcut_layer))
    return arrays


def _random_floats(problem: ConvProblem) -> dict[str, npt.NDArray[Any]]:
    result, random = result_shape(problem), np.random.default_rng(0)
    shapes = {"x": problem.input_shape, "weights": problem.weight_shape}
    if not isinstance(problem, PhasedProblem):
        result = problem.output_shape
    shapes |= {name: result if name in TENSOR_OPERANDS else result[1:2] for name in problem.epilogue.operands}
    arrays = {name: random.standard_normal(shape) for name, shape in shapes.items()}
    arrays["weights"] /= np.sqrt(arrays["weights"][0].size)
    typed = {name: array.astype(problem.dtype) for name, array in arrays.items()}
    if isinstance(problem, ExtendedProblem) and problem.prologue:
        for name in ("input_scale", "input_shift"):
            typed[name] = random.standard_normal(problem.channels).astype(np.float32)
    if isinstance(problem, ExtendedProblem) and problem.has_gates:
        typed["input_gates"] = random.random((*problem.input_shape[:2], 1, 1)).astype(problem.dtype)
    return typed


def random_block(layers: Mapping[str, ConvProblem]) -> dict[str, npt.NDArray[Any]]:
    given = {name: random_operands(layer) for name, layer in layers.items()}
    arrays = {f"{name}_{role}": it for name, own in given.items() for role, it in own.items() if role != "x"}
    return {"x": next(iter(given.values()))["x"], **arrays}


def in_turn(
    layers: Mapping[str, ConvProblem], arrays: Mapping[str, npt.NDArray[Any]]
) -> Iterator[npt.NDArray[np.float64]]:
    """The result of each layer of a block."""
    y = arrays["x"]
    for name, layer in layers.items():
        y = convolve(layer, {"x": y, **dict(operands_of(name, arrays))})
        yield (y := scrambled(y, layer.result_type) if isinstance(layer, IntegerConvProblem) else y)


def means(y: npt.NDArray[np.float64]) -> dict[str, npt.NDArray[np.float64]]:
    return {"means": y.mean((2, 3), keepdims=True)}


def _random_integers(problem: IntegerConvProblem) -> dict[str, npt.NDArray[Any]]:
    integers, random = problem.integers, np.random.default_rng(problem.weight_shape)

    def levels(shape: tuple[int, ...], dtype: str) -> npt.NDArray[Any]:
        return np.asarray(random.integers(256, size=shape, dtype=np.uint8)).view(dtype)

    arrays = {"x": levels(problem.input_shape, integers.levels), "x_zero": levels((), integers.levels)}
    arrays["weights"] = levels(problem.weight_shape, integers.weights)
    arrays["bias"] = random.integers(-(2**20), 2**20, problem.filters, np.int32)
    if integers.has_weight_zeros:
        arrays["weight_zeros"] = levels((problem.filters,), integers.weights)
    elif integers != integers.packed:
        arrays["weight_zeros"] = np.array([128], np.uint8)  # which is 0 once it is signed
    if integers.quantizes_input:
        arrays["x"] = random.standard_normal(problem.input_shape, np.float32)
        arrays["x_scale"] = np.array(0.013, np.float32)
    return arrays


def _centred(
    problem: IntegerConvProblem, arrays: Mapping[str, npt.NDArray[Any]]
) -> dict[str, npt.NDArray[Any]]:
    """The factors less their zero points. float64 sums their products exactly."""
    x, zero, ends = arrays["x"], float(arrays["x_zero"]), np.iinfo(problem.integers.levels)
    if problem.integers.quantizes_input:
        x = np.clip(np.rint(x / arrays["x_scale"]) + zero, ends.min, ends.max)
    return {
        "x": x - zero,
        "weights": (arrays["weights"].T.astype(np.float64) - arrays.get("weight_zeros", 0)).T,
    }


def convolve(problem: ConvProblem, arrays: Mapping[str, npt.NDArray[Any]]) -> npt.NDArray[np.float64]:
    """With its epilogue. `arrays` are named as in `operand_shapes`."""
    if isinstance(problem, ExtendedProblem):
        return _convolve_extended(problem, dict(arrays))
    if isinstance(problem, IntegerConvProblem):
        arrays = {**_centred(problem, arrays), "bias": arrays["bias"]}
        problem = replace(problem, epilogue=Epilogue(bias=True))
    wide = {name: array.astype(np.float64) for name, array in arrays.items()}
    x, weights = wide.pop("x"), wide.pop("weights")
    window, groups = problem.window.at(x.shape[2:]), problem.groups
    x = np.pad(x, [(0, 0), (0, 0), *zip(window.pads[: window.rank], window.pads[window.rank :], strict=True)])
    views = np.lib.stride_tricks.sliding_window_view(x, window.extents, range(2, x.ndim))  # type: ignore[call-overload]
    views = views[(..., *(slice(None, None, step) for step in (*window.strides, *window.dilations)))]
    patches = views.reshape(len(x), groups, problem.channels // groups, -1, weights[0, 0].size).swapaxes(3, 4)
    filters = weights.reshape(groups, problem.filters // groups, -1)
    y = (filters @ patches.reshape(len(x), groups, weights[0].size, -1)).reshape(problem.output_shape)
    if isinstance(problem, PhasedProblem):
        y = _interleaved(problem, y)
    per_channel = (-1,) + (1,) * window.rank
    operands = {
        name: each if name in TENSOR_OPERANDS else each.reshape(per_channel) for name, each in wide.items()
    }
    variables, own = {"x": y, **operands}, problem.epilogue
    finished = np.asarray(evaluate(own.formula(), variables))
    if own.is_gated:
        finished = finished[:, ::2] * evaluate(Epilogue(own.bias, own.z).formula(), variables)[:, 1::2]
    return finished


def _convolve_extended(
    problem: ExtendedProblem, arrays: dict[str, npt.NDArray[Any]]
) -> npt.NDArray[np.float64]:
    layer = problem.layer
    if problem.prologue:
        scale, shift = (arrays.pop(name).reshape(-1, 1, 1) for name in ("input_scale", "input_shift"))
        arrays["x"] = evaluate(
            problem.prologue.formula(), {"x": arrays["x"].astype(np.float64) * scale + shift}
        )
    if problem.has_gates:
        arrays["x"] = arrays["x"].astype(np.float64) * arrays.pop("input_gates")
    own = {role: arrays.pop(f"shortcut_{role}") for role, _ in [*operands_of("shortcut", arrays)]}
    if isinstance(layer, IntegerConvProblem):
        y = convolve(layer, arrays)
        if problem.shortcut:
            y += scrambled(convolve(problem.shortcut_layer, own), problem.shortcut_layer.result_type)
        y = scrambled(y, layer.result_type) if problem.pool else y
    elif problem.shortcut:
        arrays["z"] = convolve(problem.shortcut_layer, own) + arrays.get("z", 0)
        y = convolve(replace(layer, epilogue=replace(layer.epilogue, z=True)), arrays)
    else:
        y = convolve(layer, arrays)
    if problem.pool:
        window, (height, width) = problem.pool.window.at(y.shape[2:]), problem.result_shape[2:]
        pads = [(0, 0), (0, 0), *zip(window.pads[:2], np.add(window.kernel, window.strides), strict=True)]
        padded = np.pad(y, pads, constant_values=-np.inf)
        views = np.lib.stride_tricks.sliding_window_view(padded, window.kernel, (2, 3))
        y = views[:, :, :: window.strides[0], :: window.strides[1]][:, :, :height, :width].max((4, 5))
    return y


def _interleaved(problem: PhasedProblem, y: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    (batch, _, height, width), (down, across) = y.shape, problem.phases
    phases = y.reshape(batch, problem.groups, down, across, -1, height, width)
    whole = phases.transpose(0, 1, 4, 5, 2, 6, 3).reshape(batch, -1, height * down, width * across)
    (top, rows), (left, columns) = problem.crops
    return whole[..., top : top + rows, left : left + columns]


def random_attention(problem: AttentionProblem) -> dict[str, npt.NDArray[Any]]:
    """Seeded `q`, `k` and `v`, with a key in each row, and then the masks."""
    batch, queries, keys = (length or 0 for length in (problem.batch, problem.queries, problem.keys))
    random = np.random.default_rng(0)
    shapes = {"q": (queries, problem.depth), "k": (keys, problem.depth), "v": (keys, problem.width)}
    arrays = {name: random.standard_normal((batch, *it)).astype(problem.dtype) for name, it in shapes.items()}
    arrays["k"][:, -3:] *= 6  # so that a late score outweighs the earlier ones
    for index, dtype in enumerate(problem.masks):
        numbers = random.uniform(0.5, 2, (batch, queries, keys))
        arrays[f"mask{index}"] = numbers > 1 if dtype == "bool" else numbers.astype(dtype)
    return arrays


def attend(problem: AttentionProblem, arrays: Mapping[str, npt.NDArray[Any]]) -> npt.NDArray[np.float64]:
    """For operands like those of `random_attention`."""
    wide = {name: array.astype(np.float64) for name, array in arrays.items()}
    x = wide["q"] @ wide["k"].swapaxes(-1, -2) * problem.scale
    for step in problem.arithmetic:
        if step.op_type == "Cast":
            x = x.astype(np.float16).astype(np.float64)
        else:
            inputs = [Variable(each) if isinstance(each, str) else each for each in step.inputs]
            x = evaluate(formula(step.op_type, inputs, {}), {**wide, SCORES: x})
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True) @ wide["v"])
