"""Which earlier steps a step must follow, because they touch the same elements and one of them writes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fusion.kernels.steps import Step
from fusion.kernels.tensor import Storage, Tensor


class Footprint(NamedTuple):
    """Bounds on the bytes of a view: from `start` to `end`, and within each period from `low` to `high`."""

    start: int
    end: int
    period: int = 1
    low: int = 0
    high: int = 1

    @staticmethod
    def of(tensor: Tensor) -> "Footprint":
        size = tensor.dtype.itemsize
        if tensor.size * size >= tensor.storage.nbytes:
            return Footprint(0, tensor.storage.nbytes)
        start, period, run = tensor.offset * size, 0, size
        for stride, length in sorted(zip(tensor.strides, tensor.shape, strict=True)):
            if length > 1 and not period and stride * size > run:
                period = stride * size
            run += (length - 1) * (stride * size % period if period else stride * size)
        end = start + tensor.span * size
        if period and start % period + run <= period:
            return Footprint(start, end, period, start % period, start % period + run)
        return Footprint(start, end)

    def may_meet(self, other: "Footprint") -> bool:
        """False only if two views of one storage share no byte, such as two ranges of its channels."""
        if self.period == other.period and (self.high <= other.low or other.high <= self.low):
            return False
        return self.start < other.end and other.start < self.end


class Hazards:
    """Is given the steps of a trace in their order."""

    def __init__(self) -> None:
        self._uses: dict[Storage, list[tuple[int, Footprint, bool]]] = defaultdict(list)

    def add(self, step: Step, since: int, finished: Sequence[int]) -> set[int]:
        """Steps from `since` on that it must follow. They follow the others, as `finished` tells of each."""
        index, found = len(finished), set()
        for tensors, writes in ((step.reads, False), (step.writes, True)):
            for tensor in tensors:
                if tensor.storage.contents is not None:
                    continue
                footprint, uses = Footprint.of(tensor), self._uses[tensor.storage]
                for earlier, other, wrote in reversed(uses):
                    if earlier < since:
                        break
                    if (writes or wrote) and earlier < index and footprint.may_meet(other):
                        found.add(earlier)
                        since = max(since, finished[earlier])
                uses.append((index, footprint, writes))
        return found
