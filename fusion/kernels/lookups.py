"""The kernels that look up where each output comes from: remap, gather and interpolate."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fusion.kernels.kernel import Argument, Kernel, Launch, define
from fusion.kernels.tensor import Tensor
from fusion.kernels.walk import Walk, first_of_rows, vector_of


class Taps(NamedTuple):
    """Both are [output position, tap], with an even number of taps."""

    positions: npt.NDArray[Any]
    weights: npt.NDArray[Any]


_NO_TAPS = Taps(np.zeros((1, 2), int), np.full((1, 2), 0.5))
"""Stands in for a second axis."""


@functools.cache
def remap_kernel(dtype: np.dtype[Any]) -> Kernel:
    return Kernel("remap", define(Element=moved(dtype), VECTOR=vector_of(dtype)), f"{dtype.itemsize} bytes")


def remap(x: Tensor, tables: Mapping[int, npt.NDArray[Any]], y: Tensor, fill: Tensor | None = None) -> Launch:
    """Each table gives, for its axis of `y`, the positions in `x`; a negative one stands for `fill`."""
    walk = Walk.over([y, x], apart=tables)
    starts = dict(zip(tables, np.cumsum([1, *map(len, tables.values())]).tolist(), strict=False))
    arguments: dict[str, Argument] = {
        "fill": fill,
        "tables": Tensor.constant(np.concatenate([*tables.values()]).astype(np.int32)),
        "table_starts": [starts.get(axis, 0) if axis is not None else 0 for axis in walk.axes],
    }
    is_wide = walk.axes[0] not in tables and moves_in_vectors(walk, x)
    return launch_over(walk, remap_kernel(x.dtype), x, y, arguments, is_wide=is_wide)


@functools.cache
def gather_kernel(dtype: np.dtype[Any], index: np.dtype[Any]) -> Kernel:
    definitions = define(Element=moved(dtype), VECTOR=vector_of(dtype), Subscript=index)
    return Kernel("gather", definitions, f"{dtype.itemsize} bytes by {index.name}")


def gather(x: Tensor, axes: Sequence[int], indices: Tensor, y: Tensor) -> Launch:
    """`indices` has the axes of `y`, and a last one with an index for each of `axes`.

    Those axes of `x` are neighbours, and stand for as many of `y` as make the ranks agree. Along its
    other axes `x` is no shorter than `y`.
    """
    before, after = x.strides[: axes[0]], x.strides[axes[-1] + 1 :]
    strides = (*before, *[0] * (y.rank - len(before) - len(after)), *after)
    walk = Walk.over([y, replace(x, shape=y.shape, strides=strides), first_of_rows(indices)])
    lengths, steps = ([each[axis] for axis in axes] for each in (x.shape, x.strides))
    is_wide = walk.strides[2][0] == 0 and moves_in_vectors(walk, x, steps)
    arguments = {"subscripts": subscripts(indices, lengths, steps, walk.strides[2])}
    return launch_over(walk, gather_kernel(x.dtype, indices.dtype), x, y, arguments, is_wide=is_wide)


def subscripts(
    indices: Tensor, lengths: Sequence[int], steps: Sequence[int], strides: Sequence[int]
) -> Argument:
    """The struct of subscripts.h, for tuples along the last axis."""
    return {
        "data": indices,
        "count": len(lengths),
        "spacing": indices.strides[-1],
        "lengths": lengths,
        "steps": steps,
        "strides": strides,
    }


@functools.cache
def interpolate_kernel(dtype: np.dtype[Any]) -> Kernel:
    return Kernel("interpolate", define(Element=dtype, VECTOR=vector_of(dtype)), dtype.name)


def interpolate(x: Tensor, filters: Mapping[int, Taps], y: Tensor) -> Launch:
    """Along the one or two axes that have `filters`."""
    walk = Walk.over([y, ignoring(x, *filters)], apart=filters)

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
    is_wide = moves_in_vectors(walk, x, [x.strides[axis] for axis in filters])
    return launch_over(walk, interpolate_kernel(x.dtype), x, y, arguments, is_wide=is_wide)


def moved(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Elements that are only moved differ in nothing but their size."""
    return np.dtype(f"u{dtype.itemsize}")


def ignoring(x: Tensor, *axes: int) -> Tensor:
    return replace(x, strides=tuple(0 if axis in axes else stride for axis, stride in enumerate(x.strides)))


def moves_in_vectors(walk: Walk, x: Tensor, steps: Sequence[int] = ()) -> bool:
    """`walk` is over `y`, then `x`. What is looked up adds multiples of `steps` to it."""
    vector = vector_of(x.dtype)
    return all(walk.moves_in_vectors(each, vector) for each in (0, 1)) and not any(
        step % vector for step in steps
    )


def launch_over(
    walk: Walk, kernel: Kernel, x: Tensor, y: Tensor, own: Mapping[str, Argument], *, is_wide: bool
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
