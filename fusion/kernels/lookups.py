"""The kernels that look up where each output comes from: remap, gather and interpolate."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fusion.kernels.kernel import Argument, Kernel, Launch, define
from fusion.kernels.tensor import Tensor
from fusion.kernels.walk import Walk, vector_of


class Taps(NamedTuple):
    """Both are [output position, tap], with an even number of taps."""

    positions: npt.NDArray[Any]
    weights: npt.NDArray[Any]


_NO_TAPS = Taps(np.zeros((1, 2), int), np.full((1, 2), 0.5))
"""Stands in for a second axis."""


@functools.cache
def remap_kernel(dtype: np.dtype[Any]) -> Kernel:
    return Kernel("remap", _moved(dtype), f"{dtype.itemsize} bytes")


def remap(x: Tensor, tables: Mapping[int, npt.NDArray[Any]], y: Tensor, fill: Tensor | None = None) -> Launch:
    """Each table gives, for its axis of `y`, the positions in `x`; a negative one stands for `fill`."""
    walk = Walk.over([y, x], apart=tables)
    starts = dict(zip(tables, np.cumsum([1, *map(len, tables.values())]).tolist(), strict=False))
    arguments: dict[str, Argument] = {
        "fill": fill,
        "tables": Tensor.constant(np.concatenate([*tables.values()]).astype(np.int32)),
        "table_starts": [starts.get(axis, 0) if axis is not None else 0 for axis in walk.axes],
    }
    is_wide = walk.axes[0] not in tables and _moves_in_vectors(walk, x)
    return _launch(remap_kernel(x.dtype), x, y, walk, arguments, is_wide=is_wide)


@functools.cache
def gather_kernel(dtype: np.dtype[Any], index: np.dtype[Any]) -> Kernel:
    return Kernel(
        "gather", f"{_moved(dtype)}\n{define(Subscript=index)}", f"{dtype.itemsize} bytes by {index.name}"
    )


def gather(x: Tensor, axis: int, indices: Tensor, y: Tensor) -> Launch:
    """GatherElements: `indices` has the shape of `y`, and `x` is no shorter along its other axes."""
    walk = Walk.over([y, _ignoring(x, axis), indices])
    vector = vector_of(x.dtype)
    is_wide = walk.strides[2][0] == 0 and x.strides[axis] % vector == 0 and _moves_in_vectors(walk, x)
    arguments: dict[str, Argument] = {
        "indices": indices,
        "length": x.shape[axis],
        "step": x.strides[axis],
        "index_strides": walk.strides[2],
    }
    return _launch(gather_kernel(x.dtype, indices.dtype), x, y, walk, arguments, is_wide=is_wide)


@functools.cache
def interpolate_kernel(dtype: np.dtype[Any]) -> Kernel:
    return Kernel("interpolate", define(Element=dtype, VECTOR=vector_of(dtype)), dtype.name)


def interpolate(x: Tensor, filters: Mapping[int, Taps], y: Tensor) -> Launch:
    """Along the one or two axes that have `filters`."""
    walk = Walk.over([y, _ignoring(x, *filters)], apart=filters)

    def described(axis: int | None, taps: Taps) -> Argument:
        count = taps.weights.shape[1]
        return {
            "offsets": Tensor.constant(
                (taps.positions * (0 if axis is None else x.strides[axis])).astype(np.int32)
            ),
            "weights": Tensor.constant(taps.weights.astype(np.float32)),
            "taps": count,
            "strides": [count if each == axis else 0 for each in walk.axes],
        }

    outer, inner, *_ = *filters.items(), (None, _NO_TAPS)
    arguments = {"outer": described(*outer), "inner": described(*inner)}
    steps_are_whole = all(x.strides[axis] % vector_of(x.dtype) == 0 for axis in filters)
    is_wide = steps_are_whole and _moves_in_vectors(walk, x)
    return _launch(interpolate_kernel(x.dtype), x, y, walk, arguments, is_wide=is_wide)


def _moved(dtype: np.dtype[Any]) -> str:
    """Elements that are only moved differ in nothing but their size."""
    return define(Element=np.dtype(f"u{dtype.itemsize}"), VECTOR=vector_of(dtype))


def _ignoring(x: Tensor, *axes: int) -> Tensor:
    return replace(x, strides=tuple(0 if axis in axes else stride for axis, stride in enumerate(x.strides)))


def _moves_in_vectors(walk: Walk, x: Tensor) -> bool:
    return all(walk.moves_in_vectors(each, vector_of(x.dtype)) for each in (0, 1))


def _launch(
    kernel: Kernel, x: Tensor, y: Tensor, walk: Walk, own: Mapping[str, Argument], *, is_wide: bool
) -> Launch:
    """`walk` is over `y`, then `x`."""
    counted = walk.in_vectors(vector_of(x.dtype) if is_wide else 1)
    shared: dict[str, Argument] = {
        "x": x,
        "y": y,
        "axes": counted.as_argument(),
        "items": counted.items,
        "is_wide": is_wide,
        "y_strides": counted.strides[0],
        "x_strides": counted.strides[1],
    }
    return Launch.per_item(kernel, counted.items, {**shared, **own})
