"""Operators that show the same memory another way. They copy only where the layout forces it."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fusion.errors import UnsupportedError, UsageError
from fusion.graph.editing import constant, input_at, settings_of
from fusion.graph.evaluation import evaluate
from fusion.kernels.builder import Builder
from fusion.kernels.tensor import Tensor, broadcast_shape, ceil_div
from fusion.runtime.operators.base import (
    Operator,
    axis_of,
    check_length,
    integers,
    optional,
    required,
)


class Reshape(Operator):
    """And its like. NumPy works out the shape, as it does for constants, on elements that take no memory."""

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x] = required(inputs, 1)
        given = [each.numpy() for each in inputs[1:] if each is not None]
        if (result := evaluate(self.node, [np.empty(x.shape, []), *given])) is None:
            how = [each.tolist() for each in given] or settings_of(self.node).values()
            verb = {"Reshape": "reshaped to", "Squeeze": "squeezed at"}.get(self.node.op_type, "reshaped at")
            raise UsageError(f"an input of shape {x.shape} cannot be {verb} {', '.join(map(str, how))}")
        return [builder.reshape(x, result.shape)]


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
