"""The kernel that changes a tensor's layout or type."""

import functools
import math
from typing import Any

import numpy as np

from fusion.algebra.types import MAX_RANK
from fusion.errors import UnsupportedError
from fusion.kernels.kernel import Kernel, Launch, define
from fusion.kernels.tensor import VECTOR_BYTES, Tensor


def kernels(source: np.dtype[Any], destination: np.dtype[Any]) -> list[Kernel]:
    """Every variant that a copy between these types may take."""
    return [_kernel(source, destination, vector) for vector in _vectors(source, destination)]


def launch(source: Tensor, destination: Tensor) -> Launch:
    """The shapes are equal, except that the destination's innermost axis may be longer: zeros fill it."""
    axes = _merged_axes(source, destination)
    if len(axes) > MAX_RANK:
        raise UnsupportedError(f"a copy over more than {MAX_RANK} separate axes")
    length, source_length, source_step, step = axes[0]

    def is_aligned(vector: int, offset: int, column: int) -> bool:
        return all(each % vector == 0 for each in (offset, *(axis[column] for axis in axes[1:])))

    vector = next(
        each
        for each in _vectors(source.dtype, destination.dtype)
        if each == 1 or (step == 1 and length % each == 0 and is_aligned(each, destination.offset, 3))
    )
    is_one_load = source_length == length and source_step == 1 and is_aligned(vector, source.offset, 2)
    counted = [(length // vector, source_step * vector, step * vector)]
    counted += [(length, source_stride, stride) for length, _, source_stride, stride in axes[1:]]
    order = list(range(len(counted)))
    if source_step > 1:
        # A transposition: neighbouring threads follow the source, and each stores a whole vector.
        order.sort(key=lambda axis: counted[axis][1] or math.inf)
    lengths, source_strides, destination_strides = zip(*(counted[axis] for axis in order), strict=True)
    vectors = math.prod(lengths)
    arguments = {
        "source": source,
        "destination": destination,
        "vectors": vectors,
        "rank": len(order),
        "vector_axis": order.index(0),
        "source_length": source_length,
        "source_step": source_step,
        "is_one_load": is_one_load,
        "lengths": lengths,
        "source_strides": source_strides,
        "destination_strides": destination_strides,
    }
    kernel = _kernel(source.dtype, destination.dtype, vector)
    if source.shape[:1] != destination.shape[:1]:
        return Launch.per_item(kernel, vectors, arguments)
    return Launch.per_item(
        kernel, vectors, arguments, sliced=lambda part: launch(part.of(source), part.of(destination))
    )


def _merged_axes(source: Tensor, destination: Tensor) -> list[tuple[int, int, int, int]]:
    """(length, length in the source, source stride, destination stride), innermost first."""
    merged: list[tuple[int, int, int, int]] = []
    for axis in reversed(destination.order):
        length, source_length = destination.shape[axis], source.shape[axis]
        strides = source.strides[axis], destination.strides[axis]
        if length == 1:
            continue
        if merged:
            inner, inner_source, source_step, step = merged[-1]
            if inner == inner_source and strides == (inner * source_step, inner * step):
                merged[-1] = (inner * length, inner * length, source_step, step)
                continue
        merged.append((length, source_length, *strides))
    return merged or [(1, 1, 1, 1)]


def _vectors(source: np.dtype[Any], destination: np.dtype[Any]) -> list[int]:
    widest = VECTOR_BYTES // max(source.itemsize, destination.itemsize)
    return sorted({widest, min(widest, 4), 1}, reverse=True)


@functools.cache
def _kernel(source: np.dtype[Any], destination: np.dtype[Any], vector: int) -> Kernel:
    types = source.name if source == destination else f"{source.name} to {destination.name}"
    return Kernel("copy", define(Source=source, Destination=destination, VECTOR=vector), f"{types} x{vector}")
