"""The Python side of integers.h: how a layer of integers takes its operands, and ends."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fusion.algebra.integers import IntegerConvProblem, Integers
from fusion.kernels import chains, quads
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Argument, define
from fusion.kernels.ranges import range_arguments
from fusion.kernels.tensor import Tensor, Tensors, stretched
from fusion.targets import Target

_SIGN_BIT = 128


@dataclass(frozen=True)
class IntegerEnding:
    integers: Integers
    element: str
    """The type in which x is multiplied."""
    prefix = "integer_"

    @property
    def label(self) -> str:
        integers = self.integers
        traits = " with zeros" * integers.has_weight_zeros + " unsummed" * (not integers.weights_are_known)
        return f"of {integers}{traits} {integers.after('Conv')}"

    @property
    def definitions(self) -> str:
        integers, tail = self.integers, self.integers.tail
        types = {"Element": self.element, "Level": integers.levels, "Stored": integers.stored}
        indices = (int(name[1:]) for name in integers.per_element)
        residuals = (index for index in indices if tail.tensors[index][0].itemsize == 1)
        constants = define(
            **{name: np.dtype(each) for name, each in types.items()},
            Weight=np.dtype(integers.weights),
            Result=tail.result,
            WEIGHTS_ARE_SUMMED=integers.weights_are_known,
            HAS_WEIGHT_ZEROS=integers.has_weight_zeros,
            FINDS_RANGE=integers.finds_range,
            PER_CHANNEL=sum(1 << int(name[1:]) for name in integers.per_channel),
            PER_ELEMENT=sum(1 << int(name[1:]) for name in integers.per_element),
            EARLY=next(residuals, 0),
        )
        operands, code = [dtype for dtype, _ in tail.tensors], chains.code_of(tail, is_quantized=True)
        ends_rounding = tail.steps[-1].op_type == "QuantizeLinear"
        return f"{constants}\n{chains.function(operands, code.expressions, ends_rounding=ends_rounding)}"


def arguments(problem: IntegerConvProblem, tensors: Tensors, y: Tensor, blocks: int) -> dict[str, Argument]:
    """`y` and what has its shape have the pixels as their first axis."""
    found: dict[str, Argument] = {"y_pitch": y.strides[0], "padding": problem.padding}
    found |= {name: tensors.get(name) for name in ("x_scale", "weight_zeros", "bias", "weight_sums")}
    if zero := tensors.get("x_zero"):
        found |= {"known_x_zero": zero.numpy().item()} if zero.is_constant else {"x_zero": zero}
    if problem.gives_sums:
        found["sums"] = y
    else:
        operands = [None, *(tensors[f"x{index}"] for index in range(1, len(problem.integers.tail.tensors)))]
        found |= {
            "y": y,
            "operands": operands,
            "pitches": [each and (*each.strides, 0)[0] for each in operands],
        }
        numbers = [each.numpy().item() for name, each in tensors.items() if name.startswith("p[")]
        found["parameters"] = chains.code_of(problem.integers.tail, is_quantized=True).numbers(numbers)
    if problem.integers.finds_range:
        found["range"] = range_arguments(tensors, blocks)
    return found


def packed(
    builder: Builder, problem: IntegerConvProblem, tensors: Tensors, *, wants_sums: bool
) -> dict[str, Tensor]:
    """With a zero point for each filter, or none. Known weights become signed, and may gain their sums."""
    integers, operands = problem.integers, dict(tensors)
    zeros = operands.pop("weight_zeros", None) or Tensor.constant(np.zeros(1, integers.weights))
    weights, zeros = operands["weights"], zeros.view((zeros.size,))
    if integers.weights_are_known:
        if integers.weights == "uint8":
            weights, zeros = _signed(builder, weights), _signed(builder, zeros)
        if weights.size < math.prod(problem.weight_shape):
            weights = _padded(builder, problem, weights, zeros)
        operands["weights"] = weights
        operands |= _sums(builder, integers, operands) if wants_sums else {}
    if problem.quad_skips:
        operands["x"] = quads.picture(builder, operands["x"])
    if integers.has_weight_zeros:
        operands["weight_zeros"] = stretched(zeros, [problem.filters])
    return operands


def _padded(builder: Builder, problem: IntegerConvProblem, weights: Tensor, zeros: Tensor) -> Tensor:
    """A picture's, with a fourth channel and to whole quads. Zero points fill them up, and so add nothing."""
    filters, _, *kernel = weights.shape

    def pad() -> Tensor:
        size = [2 * taps for taps in problem.window.kernel] if problem.quad_skips else kernel
        padded = np.empty((filters, quads.CHANNELS, *size), np.int8)
        padded.T[...] = zeros.numpy()
        starts = (0, 0, *(problem.quad_skips or [0] * len(kernel)))
        padded[tuple(slice(at, at + n) for at, n in zip(starts, weights.shape, strict=True))] = (
            weights.numpy()
        )
        return Tensor.constant(quads.weights(problem, padded) if problem.quad_skips else padded)

    return builder.derived(weights, (problem.quad_skips, zeros.numpy().tobytes()), pad)


def _sums(builder: Builder, integers: Integers, operands: Tensors) -> Tensors:
    """Those of the weights; or if x's zero point is known, a bias that takes off their product with it."""
    weights, zero, bias = operands["weights"], operands.get("x_zero"), operands.get("bias")
    axes = tuple(range(1, weights.rank))
    sums = builder.derived(weights, "sums", lambda: Tensor.constant(weights.numpy().sum(axes, np.int32)))
    if zero and not zero.is_constant:
        return {"weight_sums": sums}
    shift = _SIGN_BIT * (_multiplied_as(integers, builder.target) != integers.levels)
    starts = sums.numpy() * (shift - (zero.numpy().item() if zero else 0)) + (bias.numpy() if bias else 0)
    return {"bias": builder.derived(sums, starts.tobytes(), lambda: Tensor.constant(starts))}


def _multiplied_as(integers: Integers, target: Target) -> str:
    """MFMA and v_dot4 take no mix of signs, and on AMD x passes through registers, where a flip is cheap."""
    return "int8" if target.is_amd else integers.levels


def _signed(builder: Builder, levels: Tensor) -> Tensor:
    """Each less by 128."""
    return builder.derived(
        levels, "signed", lambda: Tensor.constant((levels.numpy() ^ _SIGN_BIT).view(np.int8))
    )


def ending_of(integers: Integers, target: Target) -> IntegerEnding:
    """The bias is an argument, and so are the tail's shapes."""
    tail = replace(integers.tail, tensors=tuple((dtype, 0) for dtype, _ in integers.tail.tensors))
    return IntegerEnding(
        replace(integers.packed, has_bias=False, tail=tail), _multiplied_as(integers, target)
    )
