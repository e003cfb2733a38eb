"""The Python side of integers.h: how a layer of integers takes its operands, and ends."""

from dataclasses import dataclass, replace

import numpy as np

from fusion.algebra.integers import IntegerConvProblem, Integers
from fusion.kernels import chains
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Argument, define
from fusion.kernels.ranges import range_arguments
from fusion.kernels.tensor import Tensor, Tensors, stretched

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
        constants = define(
            **{name: np.dtype(each) for name, each in types.items()},
            Weight=np.dtype(integers.weights),
            Result=tail.result,
            WEIGHTS_ARE_SUMMED=integers.weights_are_known,
            HAS_WEIGHT_ZEROS=integers.has_weight_zeros,
            FINDS_RANGE=integers.finds_range,
            PER_CHANNEL=sum(1 << int(name[1:]) for name in integers.per_channel),
            PER_ELEMENT=sum(1 << int(name[1:]) for name in integers.per_element),
        )
        operands = [dtype for dtype, _ in tail.tensors]
        return f"{constants}\n{chains.function(operands, chains.expressions(tail, is_quantized=True))}"


def arguments(problem: IntegerConvProblem, tensors: Tensors, y: Tensor, blocks: int) -> dict[str, Argument]:
    """`y` and what has its shape have the pixels as their first axis. With no tail's operands, it takes sums."""
    found: dict[str, Argument] = {"y_pitch": y.strides[0], "padding": problem.padding}
    found |= {name: tensors.get(name) for name in ("x_scale", "weight_zeros", "weight_sums")}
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
        found["parameters"] = [each.numpy().item() for name, each in tensors.items() if name.startswith("p[")]
    if problem.integers.finds_range:
        found["range"] = range_arguments(tensors, blocks)
    return found


def packed(builder: Builder, problem: IntegerConvProblem, tensors: Tensors) -> dict[str, Tensor]:
    """With a zero point for each filter, or none. Known weights become signed, and gain their sums."""
    integers, operands = problem.integers, dict(tensors)
    zeros = operands.pop("weight_zeros", None) or Tensor.constant(np.zeros(1, integers.weights))
    weights, zeros = operands["weights"], zeros.view((zeros.size,))
    if integers.weights_are_known:
        if integers.weights == "uint8":
            weights, zeros = _signed(builder, weights), _signed(builder, zeros)
        if (weights.shape[1], problem.channels, problem.groups) == (3, 4, 1):
            weights = _with_fourth_channel(builder, weights, zeros)
        operands |= {"weights": weights, "weight_sums": _sums(builder, weights)}
    if integers.has_weight_zeros:
        operands["weight_zeros"] = stretched(zeros, [problem.filters])
    return operands


def _with_fourth_channel(builder: Builder, weights: Tensor, zeros: Tensor) -> Tensor:
    """It holds the zero points, and so adds nothing."""

    def pad() -> Tensor:
        channel = np.broadcast_to(zeros.numpy(), weights.narrow(1, 0, 1).shape[::-1]).T
        return Tensor.constant(np.concatenate([weights.numpy(), channel], 1))

    return builder.derived(weights, ("padded", zeros.numpy().tobytes()), pad)


def _sums(builder: Builder, weights: Tensor) -> Tensor:
    axes = tuple(range(1, weights.rank))
    return builder.derived(weights, "sums", lambda: Tensor.constant(weights.numpy().sum(axes, np.int32)))


def _signed(builder: Builder, levels: Tensor) -> Tensor:
    """Each less by 128."""
    return builder.derived(
        levels, "signed", lambda: Tensor.constant((levels.numpy() ^ _SIGN_BIT).view(np.int8))
    )


def ending_of(integers: Integers, *, takes_unsigned: bool) -> IntegerEnding:
    tail = replace(integers.tail, tensors=tuple((dtype, 0) for dtype, _ in integers.tail.tensors))
    return IntegerEnding(replace(integers.packed, tail=tail), integers.levels if takes_unsigned else "int8")
