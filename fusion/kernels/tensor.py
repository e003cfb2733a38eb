"""Strided views of device memory that has no address yet."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from fusion.errors import UsageError

VECTOR_BYTES = 16
"""The widest access of one thread."""


@dataclass(eq=False)
class Storage:
    """Bytes on the device, aligned for any access. The memory plan places them."""

    nbytes: int
    contents: npt.NDArray[Any] | None = None
    """Of a constant, which is uploaded once."""
    is_counters: bool = False
    """Zero before each launch; the kernel that uses them leaves them so."""


@dataclass(frozen=True)
class Tensor:
    """The shape is in ONNX's order. The strides, in elements, say how it lies in memory."""

    storage: Storage
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def empty(shape: Sequence[int], dtype: npt.DTypeLike, order: Sequence[int] | None = None) -> Tensor:
        """A dense tensor of its own. `order` lists the axes from outermost to innermost in memory."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step
            step *= shape[axis]
        dtype = np.dtype(dtype)
        return Tensor(Storage(step * dtype.itemsize), dtype, tuple(shape), tuple(strides))

    @staticmethod
    def constant(array: npt.NDArray[Any]) -> Tensor:
        tensor = Tensor.empty(array.shape, array.dtype)
        tensor.storage.contents = np.ascontiguousarray(array)
        return tensor

    @staticmethod
    def counters(count: int) -> Tensor:
        tensor = Tensor.empty((count,), np.int32)
        tensor.storage.is_counters = True
        return tensor

    @property
    def is_constant(self) -> bool:
        """Whether the host knows its values: a weight, or the result of shape arithmetic."""
        return self.storage.contents is not None

    def numpy(self) -> npt.NDArray[Any]:
        """A read-only view of a constant's values."""
        assert self.storage.contents is not None
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        flat = self.storage.contents.reshape(-1)[self.offset :]
        return np.lib.stride_tricks.as_strided(flat, self.shape, strides, writeable=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        reach = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return reach + 1 if self.size else 0

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost in memory."""
        return tuple(sorted(range(self.rank), key=lambda axis: -self.strides[axis]))

    @property
    def is_contiguous(self) -> bool:
        flat = self.reshape((self.size,))
        return self.size <= 1 or (flat is not None and flat.strides == (1,))

    def moves_in_vectors(self, axis: int, vector: int) -> bool:
        """Whether each `vector` neighbours along `axis` are one aligned access."""
        if self.shape[axis] % vector or (self.shape[axis] > 1 and self.strides[axis] != 1):
            return False
        others = (
            self.strides[each]
            for each in range(self.rank)
            if self.shape[each] > 1 and each != axis % self.rank
        )
        return all(step % vector == 0 for step in (self.offset, *others))

    def permute(self, axes: Sequence[int]) -> Tensor:
        shape, strides = (tuple(map(each.__getitem__, axes)) for each in (self.shape, self.strides))
        return Tensor(self.storage, self.dtype, shape, strides, self.offset)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Tensor:
        """`length` positions along `axis`; `step` is positive."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return Tensor(self.storage, self.dtype, tuple(shape), tuple(strides), offset)

    def corner(self, shape: Sequence[int]) -> Tensor:
        """What is left of a tensor of that shape, after it was broadcast to this one."""
        return replace(self, shape=tuple(shape), strides=self.strides[self.rank - len(shape) :])

    def broadcast_to(self, shape: Sequence[int]) -> Tensor:
        added = len(shape) - self.rank
        kept = zip(shape[added:], self.shape, self.strides, strict=True)
        strides = (0,) * added + tuple(stride if own == length else 0 for length, own, stride in kept)
        return replace(self, shape=tuple(shape), strides=strides)

    def reshape(self, shape: Sequence[int]) -> Tensor | None:
        """The same elements in another shape, or None if no view of this memory can show them so."""
        if self.size == 0:
            return replace(Tensor.empty(shape, self.dtype), storage=self.storage)
        runs: list[tuple[int, int]] = []  # the evenly spaced stretches, as (length, stride)
        for length, stride in zip(self.shape, self.strides, strict=True):
            if length > 1 and runs and runs[-1][1] == length * stride:
                runs[-1] = (runs[-1][0] * length, stride)
            elif length > 1:
                runs.append((length, stride))
        strides: list[int] = []
        left, stride = 1, 1
        for length in reversed(shape):
            if length > 1 and left == 1:
                left, stride = runs.pop()
            if left % length:
                return None
            strides.append(stride)
            left, stride = left // length, stride * length
        return Tensor(self.storage, self.dtype, tuple(shape), tuple(reversed(strides)), self.offset)

    def view(self, shape: Sequence[int]) -> Tensor:
        """`reshape`, where the layout is known to allow it."""
        reshaped = self.reshape(shape)
        assert reshaped is not None, (self, shape)
        return reshaped


Tensors: TypeAlias = Mapping[str, Tensor]
"""An operation's operands, by their roles."""


def channels_last(rank: int) -> tuple[int, ...]:
    """The order in memory of NHWC, and its like at other ranks."""
    return (0, *range(2, rank), 1) if rank > 1 else tuple(range(rank))


def swapped(axes: Sequence[Any]) -> tuple[Any, ...]:
    """With the last two changing places."""
    return (*axes[:-2], *axes[:-3:-1])


def widest_vector(length: int, dtype: npt.DTypeLike) -> int:
    """The most elements per access that divide `length`."""
    return math.gcd(length, VECTOR_BYTES // np.dtype(dtype).itemsize)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise UsageError(
            f"the shapes {' and '.join(str(tuple(each)) for each in shapes)} do not broadcast"
        ) from None


def stretched(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor`, broadcast to exactly `shape`."""
    if broadcast_shape(tensor.shape, shape) != tuple(shape):
        raise UsageError(f"the shape {tensor.shape} does not broadcast to {tuple(shape)}")
    return tensor.broadcast_to(shape)
