"""A batch of matrices, each with a start of its own, so that any Reshape of the batch is free."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from fusion.algebra.types import MAX_RANK
from fusion.kernels.tensor import Storage, Tensor

Offsets: TypeAlias = npt.NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Matrices:
    storage: Storage
    dtype: np.dtype[Any]
    starts: Offsets
    """In the shape of the batch."""
    shape: tuple[int, int]
    pitches: tuple[int, int]
    """Zero along an axis of one element, which thus broadcasts."""

    @staticmethod
    def of(tensor: Tensor) -> Matrices:
        """Along its last two axes, or what broadcasts to those."""
        *batch, rows, columns = (1, 1, *tensor.shape)[-max(tensor.rank, 2) :]
        *strides, down, across = (0, 0, *tensor.strides)[-max(tensor.rank, 2) :]
        starts = np.array(tensor.offset, np.int64)
        for length, stride in zip(batch, strides, strict=True):
            starts = np.add.outer(starts, np.arange(length) * stride)
        pitches = down * (rows > 1), across * (columns > 1)
        return Matrices(tensor.storage, tensor.dtype, starts, (rows, columns), pitches)

    def moves_in_vectors(self, vector: int) -> bool:
        """Whether each `vector` neighbours in a row are one aligned access."""
        is_whole = self.pitches[1] == 1 and self.shape[1] % vector == 0 and self.pitches[0] % vector == 0
        return is_whole and not (self.starts % vector).any()

    def row_by_row(self) -> Matrices:
        """Its rows, as one more axis of the batch."""
        starts = np.add.outer(self.starts, np.arange(self.shape[0]) * self.pitches[0])
        return replace(self, starts=starts, shape=(1, self.shape[1]), pitches=(0, self.pitches[1]))

    def in_twin(self, whole: Tensor, twin: Tensor) -> Matrices | None:
        """The same elements in `twin`, which equals `whole`, a dense tensor that fills this storage.

        None if a row or a column is not evenly spaced there.
        """
        axes = [axis for axis in range(whole.rank) if whole.shape[axis] > 1]
        lengths, strides, twin_strides = (
            np.array(each, np.int64)[axes] for each in (whole.shape, whole.strides, twin.strides)
        )
        lines = (np.arange(length) * pitch for length, pitch in zip(self.shape, self.pitches, strict=True))
        places = [np.floor_divide.outer(each, strides) % lengths for each in (self.starts.ravel(), *lines)]
        # Places add up as offsets do, unless one carries into the next axis.
        if (sum(each.max(0) for each in places) >= lengths).any():
            return None
        starts, rows, columns = (each @ twin_strides for each in places)
        if np.diff(rows, 2).any() or np.diff(columns, 2).any():
            return None
        pitches = int(rows[:2].sum()), int(columns[:2].sum())
        starts = starts.reshape(self.starts.shape) + twin.offset
        return Matrices(twin.storage, self.dtype, starts, self.shape, pitches)


def as_tensors(batches: Sequence[Matrices]) -> list[Tensor] | None:
    """Batches of one length, as tensors with the same leading axes. None if no strides describe them."""
    starts = np.stack([each.starts.ravel() for each in batches], axis=1)
    lengths: list[int] = []
    strides = np.empty((0, len(batches)), np.int64)
    while len(starts) > 1:
        steps = np.diff(starts, axis=0)
        is_uneven = (steps != steps[0]).any(axis=1)
        length = math.gcd(len(starts), *(is_uneven.nonzero()[0] + 1).tolist())
        if length == 1 or len(lengths) == MAX_RANK or (steps[0] < 0).any():
            return None
        lengths, strides, starts = [length, *lengths], np.vstack([steps[0], strides]), starts[::length]
    return [
        Tensor(each.storage, each.dtype, (*lengths, *each.shape), (*own, *each.pitches), start)
        for each, own, start in zip(batches, strides.T.tolist(), starts[0].tolist(), strict=True)
    ]


def spanning(batch: Matrices) -> Tensor:
    """All of its storage that it may reach, from the start."""
    last = sum((length - 1) * pitch for length, pitch in zip(batch.shape, batch.pitches, strict=True))
    return Tensor(batch.storage, batch.dtype, (int(batch.starts.max()) + last + 1,), (1,))
