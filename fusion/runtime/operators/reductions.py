"""The Reduce operators, the global pools, ArgMax, ArgMin and CumSum."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from fusion.errors import UsageError
from fusion.graph.reading import dtype_of, read_inputs
from fusion.kernels import reductions
from fusion.kernels.builder import Builder, order_like
from fusion.kernels.kernel import Kernel
from fusion.kernels.reduce import Reduce, emit_reduction
from fusion.kernels.scan import Scan
from fusion.kernels.tensor import Tensor
from fusion.runtime.operators.base import Operator, axis_of, integers, optional, required, resolve_axes
from fusion.targets import Target

REDUCTIONS = {
    "GlobalAveragePool": reductions.MEAN,
    "GlobalMaxPool": reductions.MAX,
    "ReduceL1": reductions.L1,
    "ReduceL2": reductions.L2,
    "ReduceLogSum": reductions.LOG_SUM,
    "ReduceLogSumExp": reductions.LOG_SUM_EXP,
    "ReduceMax": reductions.MAX,
    "ReduceMean": reductions.MEAN,
    "ReduceMin": reductions.MIN,
    "ReduceProd": reductions.PRODUCT,
    "ReduceSum": reductions.SUM,
    "ReduceSumSquare": reductions.SUM_SQUARE,
}


class AxisReduction(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        dtype = dtype_of(node.inputs[0])
        if node.op_type in REDUCTIONS:
            self._reduce = Reduce(REDUCTIONS[node.op_type], dtype, dtype)
        else:
            last = bool(node.attributes.get_int("select_last_index"))
            search = reductions.index_of(largest=node.op_type == "ArgMax", last=last)
            self._reduce = Reduce(search, dtype, np.dtype(np.int64))

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [self._reduce.kernel]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x] = required(inputs, 1)
        axes = self._axes(x, optional(inputs, 1))
        y = emit_reduction(builder, self._reduce, x, axes)
        if not self.node.attributes.get_int("keepdims", 1):
            return [y]
        return [y.view([1 if axis in axes else length for axis, length in enumerate(x.shape)])]

    def _axes(self, x: Tensor, given: Tensor | None) -> Sequence[int]:
        node = self.node
        if node.op_type.startswith("Global"):
            return range(2, x.rank)
        if self._reduce.reduction.finds_index:
            axis = axis_of(node, x.rank, 0)
            if x.shape[axis] == 0:
                raise UsageError(f"an input of shape {x.shape} has nothing to choose from")
            return [axis]
        if axes := integers(node, "axes", given):
            return resolve_axes(axes, x.rank)
        return () if node.attributes.get_int("noop_with_empty_axes") else range(x.rank)


class CumSum(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        is_exclusive, is_reversed = (bool(node.attributes.get_int(name)) for name in ("exclusive", "reverse"))
        self._scan = Scan(dtype_of(read_inputs(node, "x axis")["x"]), is_exclusive, is_reversed)

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [self._scan.kernel]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        x, given = required(inputs, 2)
        if given.size != 1:
            raise UsageError("its axis is not one number")
        [axis] = resolve_axes([given.numpy().item()], x.rank)
        y = Tensor.empty(x.shape, x.dtype, order_like([x], x.rank))
        order = [*range(axis), *range(axis + 1, x.rank), axis]
        for launch in (
            self._scan.launches(builder.target, x.permute(order), y.permute(order)) if y.size else ()
        ):
            builder.launch(launch)
        return [y]
