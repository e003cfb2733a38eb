"""The kernel that reduces each row of a tensor to one value."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion.kernels.builder import Builder
from fusion.kernels.kernel import THREADS, Argument, Kernel, Launch, define
from fusion.kernels.reductions import Reduction, partial_name
from fusion.kernels.teams import Teams
from fusion.kernels.tensor import VECTOR_BYTES, Tensor, ceil_div
from fusion.kernels.walk import Walk, first_of_rows, vector_of
from fusion.targets import Target

_BATCH = 8
"""The loads that a thread has in flight."""
BLOCKS_PER_UNIT = 4
"""Those that fill the chip."""
_MIN_SPLITS = 3
"""Combining blocks takes about as long as two more batches."""


@dataclass(frozen=True)
class Reduce:
    reduction: Reduction
    element: np.dtype[Any]
    result: np.dtype[Any]
    is_centred: bool = False
    """Whether each row has a float32 that is subtracted from its elements first."""

    @functools.cached_property
    def kernel(self) -> Kernel:
        partial, vector = self.reduction.partial_type(self.element), vector_of(self.element)
        constants = define(
            Element=self.element, Result=self.result, VECTOR=vector, IS_CENTRED=self.is_centred
        )
        constants += f"\nusing Partial = {partial_name(partial)};"
        return Kernel(
            "reduce",
            f"{constants}\n{self.reduction.definitions(self.element, partial)}",
            f"{self.element.name} {self.reduction.name}",
            lds_bytes=THREADS * vector * partial.itemsize + VECTOR_BYTES,
        )

    def launch(
        self,
        target: Target,
        x: Tensor,
        y: Tensor,
        centres: Tensor | None = None,
        parameters: Sequence[float] = (),
    ) -> Launch:
        """Reduces the last axis of `x`. `y` has its other axes, and `centres` the layout of `y`."""
        vector, count, step = vector_of(self.element), x.shape[-1], x.strides[-1]
        rows = Walk.over([first_of_rows(x), y])
        is_across = all(rows.moves_in_vectors(each, vector) for each in (0, 1)) and step % vector == 0
        is_along = not is_across and x.moves_in_vectors(-1, vector)
        run = vector if is_along else 1
        lie_along_rows = rows.items == 1 or step < rows.strides[0][0]
        rows = rows.in_vectors(vector if is_across else 1)
        teams = Teams.sharing(rows, count // run, _BATCH, lie_along_rows=lie_along_rows)
        room = BLOCKS_PER_UNIT * target.compute_units // teams.blocks
        batches = ceil_div(count // run, teams.size * _BATCH)
        splits = 1 if min(room, batches) < _MIN_SPLITS else ceil_div(batches, ceil_div(batches, room))
        arguments: dict[str, Argument] = {
            "x": x,
            "centres": centres,
            "y": y,
            "teams": teams.as_argument(),
            "is_across": is_across,
            "is_along": is_along,
            "count": count,
            "length": count // run,
            "step": step * run,
            "splits": splits,
            "x_strides": rows.strides[0],
            "y_strides": rows.strides[1],
            "parameters": parameters,
        }
        if splits > 1:
            arguments["partials"] = Tensor.empty((splits, y.size), self.reduction.partial_type(self.element))
            arguments["arrivals"] = Tensor.counters(teams.blocks)
        return Launch(self.kernel, (teams.blocks, splits), arguments)


def as_rows(builder: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` with `axes` merged into one last axis, in whatever order they have in memory."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    order = [*kept, *(axis for axis in x.order if axis in axes)]
    shape = (*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in axes))
    return x.permute(order).reshape(shape) or builder.dense(x, order).permute(order).view(shape)


def emit_reduction(
    builder: Builder,
    reduce: Reduce,
    x: Tensor,
    axes: Sequence[int],
    centres: Tensor | None = None,
    parameters: Sequence[float] = (),
) -> Tensor:
    """The result lacks `axes`, and has the others in the order that `x` has them in memory."""
    rows = as_rows(builder, x, axes)
    y = Tensor.empty(rows.shape[:-1], reduce.result, [axis for axis in rows.order if axis < rows.rank - 1])
    if y.size:
        builder.launch(reduce.launch(builder.target, rows, y, centres, parameters))
    return y
