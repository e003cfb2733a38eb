"""Operators that show the same memory another way. They copy only where the layout forces it."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from fusion.errors import UnsupportedError, UsageError
from fusion.graph.editing import constant, input_at
from fusion.kernels.builder import Builder
from fusion.kernels.tensor import Tensor, broadcast_shape, ceil_div
from fusion.runtime.operators.base import (
    Operator,
    axis_of,
    check_length,
    integers,
    optional,
    required,
    resolve_axes,
)

_Rule: TypeAlias = Callable[[ir.Node, tuple[int, ...], Tensor | None], Sequence[int]]
"""The new shape, from the old one and the node's second input."""


def _reshape(node: ir.Node, old: tuple[int, ...], given: Tensor | None) -> Sequence[int]:
    asked = integers(node, "shape", given) or []
    copies = not node.attributes.get_int("allowzero")
    new = [
        old[axis] if length == 0 and copies and axis < len(old) else length
        for axis, length in enumerate(asked)
    ]
    if new.count(-1) == 1 and (rest := -math.prod(new)) > 0:
        new[new.index(-1)] = math.prod(old) // rest
    if min(new, default=0) < 0 or math.prod(new) != math.prod(old):
        raise UsageError(f"an input of shape {old} cannot be reshaped to {asked}")
    return new


def _flatten(node: ir.Node, old: tuple[int, ...], _: Tensor | None) -> Sequence[int]:
    axis = len(old) if node.attributes.get_int("axis", 1) == len(old) else axis_of(node, len(old), 1)
    return math.prod(old[:axis]), math.prod(old[axis:])


def _squeeze(node: ir.Node, old: tuple[int, ...], given: Tensor | None) -> Sequence[int]:
    ones = [axis for axis, length in enumerate(old) if length == 1]
    axes = resolve_axes(integers(node, "axes", given) or ones, len(old))
    if not set(axes) <= set(ones):
        raise UsageError(f"the axes {axes} of an input of shape {old} cannot be squeezed")
    return [length for axis, length in enumerate(old) if axis not in axes]


def _unsqueeze(node: ir.Node, old: tuple[int, ...], given: Tensor | None) -> Sequence[int]:
    axes, new = integers(node, "axes", given) or [], list(old)
    for axis in sorted(resolve_axes(axes, len(old) + len(axes))):
        new.insert(axis, 1)
    return new


RESHAPES: dict[str, _Rule] = {
    "Flatten": _flatten,
    "Identity": lambda _node, old, _given: old,
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
}


class Reshape(Operator):
    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x] = required(inputs, 1)
        return [builder.reshape(x, RESHAPES[self.node.op_type](self.node, x.shape, optional(inputs, 1)))]


class Dropout(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        if (training := input_at(node, 2)) is not None and (
            (flag := constant(training)) is None or flag.any()
        ):
            raise UnsupportedError("it may be in training mode")
        if any(each.uses() or each.is_graph_output() for each in node.outputs[1:]):
            raise UnsupportedError("no kernel makes its mask")

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        return required(inputs, 1)


class Transpose(Operator):
    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x] = required(inputs, 1)
        axes = integers(self.node, "perm", None) or list(reversed(range(x.rank)))
        if sorted(axes) != list(range(x.rank)):
            raise UsageError(f"its perm {axes} does not fit an input of shape {x.shape}")
        return [x.permute(axes)]


class Expand(Operator):
    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        x, asked = required(inputs, 2)
        shape = broadcast_shape(x.shape, asked.numpy().reshape(-1).tolist())
        check_length(math.prod(shape))
        return [x.broadcast_to(shape)]


class Split(Operator):
    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x], count = required(inputs, 1), len(self.outputs)
        axis = axis_of(self.node, x.rank, 0)
        total, share = x.shape[axis], ceil_div(x.shape[axis], count)
        last = total - share * (count - 1) if self.opset >= 18 else share
        lengths = integers(self.node, "split", optional(inputs, 1)) or [share] * (count - 1) + [last]
        if len(lengths) != count or min(lengths) < 0 or sum(lengths) != total:
            raise UsageError(f"axis {axis} of an input of shape {x.shape} cannot be split into {lengths}")
        return [x.narrow(axis, sum(lengths[:index]), length) for index, length in enumerate(lengths)]
