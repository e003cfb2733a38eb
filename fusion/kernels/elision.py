"""Drops the copies around a kernel that can read and write any batch of matrices.

A Reshape that merges heads with the batch has to copy. Such a kernel reads the copy's source instead, or
writes its destination, and then nothing is left that needs the copy.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fusion.kernels.kernel import Launch
from fusion.kernels.matrices import Matrices
from fusion.kernels.steps import Step
from fusion.kernels.tensor import Storage, Tensor


class _Copy(NamedTuple):
    step: Step
    source: Tensor
    destination: Tensor


class _Writer(NamedTuple):
    step: Step
    result: Matrices
    relaunch: Callable[[Matrices], Launch | None]


class Elision:
    """For the steps of one run."""

    def __init__(self) -> None:
        self._copies: dict[Storage, _Copy] = {}
        """By the storage that each fills."""
        self._writers: dict[Storage, _Writer] = {}

    def note_copy(self, step: Step, source: Tensor, destination: Tensor) -> None:
        if (source.shape, source.dtype) == (destination.shape, destination.dtype) and _fills(destination):
            self._copies[destination.storage] = _Copy(step, source, destination)

    def note_writer(
        self, step: Step, result: Matrices, relaunch: Callable[[Matrices], Launch | None]
    ) -> None:
        """`result` fills its storage. `relaunch` gives the same launch for another place, if it can."""
        self._writers[result.storage] = _Writer(step, result, relaunch)

    def places_of(self, batch: Matrices | None) -> Iterator[Matrices]:
        """Where it lies, and then where it lay before each copy."""
        while batch is not None:
            yield batch
            copy = self._copies.get(batch.storage)
            batch = batch.in_twin(copy.destination, copy.source) if copy else None

    def applied(self, steps: list[Step], outputs: Sequence[Tensor]) -> list[Step]:
        if not self._writers:
            return steps
        readers = Counter(each.storage for each in (*outputs, *(it for step in steps for it in step.reads)))
        changes: dict[int, Step | None] = {}
        for storage, copy in reversed(self._copies.items()):
            if not readers[storage]:
                changes[id(copy.step)] = None
                readers[copy.source.storage] -= 1
        writers = dict(self._writers)
        for copy in self._copies.values():
            writer = writers.get(copy.source.storage)
            if not writer or id(copy.step) in changes or readers[copy.source.storage] > 1:
                continue
            place = writer.result.in_twin(copy.source, copy.destination) if _fills(copy.source) else None
            if place and (launch := writer.relaunch(place)):
                changes |= {id(writer.step): Step.of(launch, writer.step.node), id(copy.step): None}
                writers[place.storage] = writer._replace(result=place)
        return [changed for step in steps if (changed := changes.get(id(step), step))]


def _fills(tensor: Tensor) -> bool:
    """Whether it has each element of its storage once."""
    is_whole = tensor.size * tensor.dtype.itemsize == tensor.storage.nbytes
    return is_whole and tensor.permute(tensor.order).is_contiguous
