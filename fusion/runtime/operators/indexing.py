"""The Gathers and the Scatters. Indices that the host knows are checked."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from fusion.errors import UnsupportedError, UsageError
from fusion.graph.editing import constant
from fusion.graph.indexing import reduction_of
from fusion.graph.reading import dtype_of, read_inputs
from fusion.kernels import copy, lookups, scatter
from fusion.kernels.builder import Builder, order_like
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor
from fusion.runtime.operators.base import Operator, axis_of, required
from fusion.targets import Target


class Gather(Operator):
    """Gather and GatherElements. A single index that the host knows makes a view."""

    def kernels(self, target: Target) -> Iterable[Kernel]:
        known = constant(self.inputs[1])
        if self.node.op_type == "Gather" and known is not None and known.size == 1:
            return ()
        return [lookups.gather_kernel(dtype_of(self.inputs[0]), dtype_of(self.inputs[1]))]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        x, indices = required(inputs, 2)
        axis = axis_of(self.node, x.rank, 0)
        _check_range(x, [axis], _as_tuples(indices))
        if self.node.op_type == "GatherElements":
            _check_elements(x, axis, indices)
            return [_gather(builder, x, [axis], _as_tuples(indices))]
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        if indices.is_constant and indices.size == 1:
            return [x.narrow(axis, indices.numpy().item() % x.shape[axis], 1).view(shape)]
        lined_up = [indices.size if each == axis else 1 for each in range(x.rank)]
        spread = builder.reshape(indices, lined_up).broadcast_to(
            (*x.shape[:axis], indices.size, *x.shape[axis + 1 :])
        )
        return [_gather(builder, x, [axis], _as_tuples(spread)).view(shape)]


class GatherND(Gather):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        self._batch_axes = node.attributes.get_int("batch_dims", 0)

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        (x, indices), batch = required(inputs, 2), self._batch_axes
        *points, count = indices.shape or (0,)
        shares_batch = 0 <= batch <= len(points) and x.shape[:batch] == indices.shape[:batch]
        if not shares_batch or not 0 < count <= x.rank - batch:
            raise UsageError(f"indices of shape {indices.shape} do not fit an input of shape {x.shape}")
        axes, inner = range(batch, batch + count), x.shape[batch + count :]
        _check_range(x, axes, indices)
        spread = indices.view((*points, *[1] * len(inner), count)).broadcast_to((*points, *inner, count))
        return [_gather(builder, x, axes, spread)]


def _gather(builder: Builder, x: Tensor, axes: Sequence[int], tuples: Tensor) -> Tensor:
    y = Tensor.empty(tuples.shape[:-1], x.dtype, order_like([x], tuples.rank - 1))
    builder.launch(lookups.gather(x, axes, tuples, y))
    return y


class _Scatter(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        x, indices, _ = read_inputs(node, "data indices updates").values()
        reduction = reduction_of(node)
        if reduction not in scatter.REDUCTIONS:
            raise UnsupportedError(f"its reduction is {reduction!r}")
        if reduction == "mean" and dtype_of(x) == np.bool_:
            raise UnsupportedError("it takes the mean of bool")
        self._scatter = scatter.Scatter(dtype_of(x), dtype_of(indices), reduction)

    def kernels(self, target: Target) -> Iterable[Kernel]:
        sorting = self._scatter.sorting_kernels if constant(self.inputs[1]) is None else ()
        return [self._scatter.kernel, *sorting]


class ScatterElements(_Scatter):
    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        x, indices, updates = required(inputs, 3)
        axis = axis_of(self.node, x.rank, 0)
        _check_elements(x, axis, indices)
        _check_range(x, [axis], _as_tuples(indices))
        _check_updates(updates, indices.shape)
        if not x.size or not updates.size:
            return [x]
        y = Tensor.empty(x.shape, x.dtype, order_like([x], x.rank))
        reached = [x.shape[axis] if each == axis else length for each, length in enumerate(indices.shape)]
        if tuple(reached) != x.shape:
            builder.launch(copy.launch(x, y))  # Not the builder's copy, whose readers may be given `x`.
        order = [*range(axis), *range(axis + 1, x.rank), axis]
        for each in order[:-1]:
            if indices.strides[each] == 0:  # Rows that share their indices share one sort.
                indices = indices.narrow(each, 0, 1)
        lists = _as_tuples(indices.permute(order)), updates.permute(order)
        self._scatter.emit(builder, x.corner(reached), [axis], *lists, y.corner(reached))
        return [y]


class ScatterND(_Scatter):
    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        x, indices, updates = required(inputs, 3)
        if not indices.rank or indices.shape[-1] > x.rank:
            raise UsageError(f"indices of shape {indices.shape} do not fit an input of shape {x.shape}")
        *points, count = indices.shape
        _check_range(x, range(count), indices)
        _check_updates(updates, (*points, *x.shape[count:]))
        if not x.size or not updates.size:
            return [x]
        y = Tensor.empty(x.shape, x.dtype, order_like([x], x.rank))
        tuples = builder.reshape(indices, (math.prod(points), count))
        slices = builder.reshape(updates, (math.prod(points), *x.shape[count:]))
        self._scatter.emit(builder, x, range(count), tuples, slices.permute((*range(1, slices.rank), 0)), y)
        return [y]


def _as_tuples(indices: Tensor) -> Tensor:
    return indices.view((*indices.shape, 1))


def _check_range(x: Tensor, axes: Sequence[int], tuples: Tensor) -> None:
    for place, axis in enumerate(axes if tuples.is_constant else ()):
        indices = tuples.numpy()[..., place]
        if np.any((indices < -x.shape[axis]) | (indices >= x.shape[axis])):
            raise UsageError(f"an index is out of range for axis {axis} of an input of shape {x.shape}")


def _check_elements(x: Tensor, axis: int, indices: Tensor) -> None:
    if indices.rank != x.rank or any(
        indices.shape[each] > x.shape[each] for each in range(x.rank) if each != axis
    ):
        raise UsageError(f"indices of shape {indices.shape} do not fit an input of shape {x.shape}")


def _check_updates(updates: Tensor, shape: tuple[int, ...]) -> None:
    if updates.shape != shape:
        raise UsageError(f"its updates have the shape {updates.shape}, and its indices ask for {shape}")
