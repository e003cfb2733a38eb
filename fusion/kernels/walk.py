"""The Python side of walk.h: several tensors of one shape, walked together in few axes."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion.algebra.types import MAX_RANK
from fusion.errors import UsageError
from fusion.kernels.kernel import DEVICE_TYPES, Argument
from fusion.kernels.tensor import VECTOR_BYTES, Tensor


@dataclass(frozen=True)
class Walk:
    """Axes come fastest first, in the order of the first tensor's memory. There is at least one."""

    lengths: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]
    """For each tensor."""
    offsets: tuple[int, ...]
    axes: tuple[int | None, ...]
    """The tensors' axis that each one starts with."""

    @staticmethod
    def over(tensors: Sequence[Tensor], apart: Collection[int] = ()) -> Walk:
        """Axes that are evenly spaced in all the tensors merge into one, except those kept `apart`."""
        lengths: list[int] = []
        columns: list[tuple[int, ...]] = []
        axes: list[int | None] = []
        for axis in reversed(tensors[0].order):
            length, column = tensors[0].shape[axis], tuple(each.strides[axis] for each in tensors)
            if length == 1 and axis not in apart:
                continue
            may_merge = axes and axis not in apart and axes[-1] not in apart
            if may_merge and column == tuple(lengths[-1] * stride for stride in columns[-1]):
                lengths[-1] *= length
            else:
                lengths.append(length)
                columns.append(column)
                axes.append(axis)
        if len(axes) > MAX_RANK:
            raise UsageError(f"its tensors have more than {MAX_RANK} separate axes")
        strides = tuple(zip(*(columns or [(0,) * len(tensors)]), strict=True))
        return Walk(
            tuple(lengths or [1]), strides, tuple(each.offset for each in tensors), tuple(axes or [None])
        )

    @property
    def items(self) -> int:
        return math.prod(self.lengths)

    def moves_in_vectors(self, tensor: int, vector: int) -> bool:
        """Whether, in this one of the tensors, each `vector` steps along the fastest axis are one access."""
        step, *others = self.strides[tensor]
        return step == 1 and all(
            each % vector == 0 for each in (self.lengths[0], self.offsets[tensor], *others)
        )

    def in_vectors(self, vector: int) -> Walk:
        """With a fastest axis that counts vectors."""
        strides = tuple((step * vector, *others) for step, *others in self.strides)
        return Walk((self.lengths[0] // vector, *self.lengths[1:]), strides, self.offsets, self.axes)

    def as_argument(self) -> Argument:
        return {"rank": len(self.lengths), "lengths": self.lengths}


def vector_of(dtype: np.dtype[Any]) -> int:
    """The elements of a wide access. More than eight would cost too many registers once they are floats."""
    return min(VECTOR_BYTES // dtype.itemsize, 8)


def computed_type(dtype: np.dtype[Any]) -> str:
    """The C++ type in which values of `dtype` are computed."""
    return "float" if dtype == np.float16 else DEVICE_TYPES[dtype.name]


def first_of_rows(tensor: Tensor) -> Tensor:
    """The tensor without its last axis."""
    return Tensor(tensor.storage, tensor.dtype, tensor.shape[:-1], tensor.strides[:-1], tensor.offset)
