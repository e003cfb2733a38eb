"""The kernels of a scatter: its updates are sorted by their places, and each output then looks up its own."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusion.kernels import reductions
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Argument, Kernel, Launch, define
from fusion.kernels.lookups import launch_over, moved, moves_in_vectors, subscripts
from fusion.kernels.tensor import Tensor
from fusion.kernels.top_k import Selection
from fusion.kernels.walk import Walk, first_of_rows, vector_of

REDUCTIONS = {
    "none": reductions.Reduction("replace", combine="b"),
    "add": reductions.SUM,
    "mul": reductions.PRODUCT,
    "max": reductions.MAX,
    "min": reductions.MIN,
    "mean": reductions.MEAN,
}
_PLACE = np.dtype(np.int32)
_SORT = Selection(_PLACE, wants_largest=False)
"""It keeps equal places in their order."""


@dataclass(frozen=True)
class Scatter:
    element: np.dtype[Any]
    index: np.dtype[Any]
    reduction: str

    @functools.cached_property
    def kernel(self) -> Kernel:
        replaces, reduction = self.reduction == "none", REDUCTIONS[self.reduction]
        element = moved(self.element) if replaces else self.element
        constants = define(
            Element=element,
            VECTOR=vector_of(element),
            REPLACES=replaces,
            IS_WHOLE_MEAN=self.reduction == "mean" and element.kind != "f",
        )
        functions = reduction.definitions(element, reduction.partial_type(element))
        label = f"{element.itemsize} bytes" if replaces else f"{element.name} {reduction.name}"
        return Kernel("scatter", f"{constants}\n{functions}", label)

    @functools.cached_property
    def sorting_kernels(self) -> tuple[Kernel, Kernel]:
        """For indices that the host does not know."""
        return Kernel("locate", define(Subscript=self.index), self.index.name), _SORT.kernel

    def emit(
        self, builder: Builder, x: Tensor, axes: Sequence[int], indices: Tensor, updates: Tensor, y: Tensor
    ) -> None:
        """`indices` is [..., update, an index for each of `axes`], and `updates` is [..., update].

        Their leading axes are the others of `x`, along which the indices may have a length of 1. No tensor
        is empty, and constant indices are in range.
        """
        lengths = [x.shape[axis] for axis in axes]
        steps = [math.prod(lengths[index + 1 :]) for index in range(len(axes))]
        places, owners = self._sorted(builder, indices, lengths, steps)
        others = [axis for axis in range(x.rank) if axis not in axes]

        def stepping(along: Sequence[int], strides: Sequence[int]) -> Tensor:
            by_axis = dict(zip(along, strides, strict=True))
            return replace(y, strides=tuple(by_axis.get(axis, 0) for axis in range(y.rank)), offset=0)

        lists = stepping(others, places.broadcast_to(updates.shape).strides[:-1])
        first_update = replace(stepping(others, updates.strides[:-1]), offset=updates.offset)
        walk = Walk.over([y, x, first_update, stepping(axes, steps), lists])
        is_wide = (
            walk.strides[4][0] == 0
            and moves_in_vectors(walk, x, updates.strides[-1:])
            and walk.moves_in_vectors(2, vector_of(x.dtype))
        )
        arguments: dict[str, Argument] = {
            "updates": updates,
            "places": places,
            "owners": owners,
            "count": updates.shape[-1],
            "update_step": updates.strides[-1],
            "update_strides": walk.in_vectors(vector_of(x.dtype) if is_wide else 1).strides[2],
            "place_strides": walk.strides[3],
            "list_strides": walk.strides[4],
        }
        builder.launch(launch_over(walk, self.kernel, x, y, arguments, is_wide=is_wide))

    def _sorted(
        self, builder: Builder, indices: Tensor, lengths: Sequence[int], steps: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Each list's places, ascending, and the update that has each. Both are contiguous."""
        if indices.is_constant:
            known = (indices.numpy() % np.array(lengths, _PLACE) * steps).sum(-1).astype(_PLACE)
            order = np.argsort(known, kind="stable").astype(np.int64)
            return Tensor.constant(np.take_along_axis(known, order, -1)), Tensor.constant(order)
        places = Tensor.empty(indices.shape[:-1], _PLACE)
        walk, count = Walk.over([places, first_of_rows(indices)]), places.shape[-1]
        arguments: dict[str, Argument] = {
            "places": places,
            "subscripts": subscripts(indices, lengths, steps, walk.strides[1]),
            "axes": walk.as_argument(),
            "items": walk.items,
        }
        passes, ascending, owners = _SORT.launches(places.view((places.size // count, count)), count)
        for launch in (Launch.per_item(self.sorting_kernels[0], walk.items, arguments), *passes):
            builder.launch(launch)
        return ascending.view(places.shape), owners
