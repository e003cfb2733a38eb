"""Places a run's tensors in one arena, so that those never alive together share bytes."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fusion.kernels.steps import Trace
from fusion.kernels.tensor import Storage, ceil_div

ALIGNMENT = 256


@dataclass(frozen=True)
class MemoryPlan:
    offsets: dict[Storage, int]
    arena_bytes: int
    counter_bytes: int
    """Counters lie apart from the arena, whose bytes are not kept at zero."""


class _Arena:
    """Best fit among the gaps, else at the end."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> int:
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= nbytes]
        if fitting:
            start, end = gap = min(fitting, key=lambda gap: gap[1] - gap[0])
            self._gaps.remove(gap)
            self.give_back(start + nbytes, end - start - nbytes)
            return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
        self.size = start + nbytes
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        if not nbytes:
            return
        end, index = start + nbytes, bisect.bisect(self._gaps, (start, start))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))


def plan_memory(trace: Trace, finished: Sequence[int]) -> MemoryPlan:
    """`finished` is the `Ordering`'s. Bytes pass only to steps that follow their last users anyway."""
    kept = trace.inputs + trace.outputs
    uses = [trace.inputs, *(step.reads + step.writes for step in trace.steps), kept]
    earliest = [0, *(count + 1 for count in finished), len(uses) - 1]
    lives: dict[Storage, tuple[int, int]] = {}
    for index, (tensors, start) in enumerate(zip(uses, earliest, strict=True)):
        for storage in (tensor.storage for tensor in tensors):
            if storage.contents is None:
                lives[storage] = min(start, lives[storage][0]) if storage in lives else start, index
    born: dict[int, list[Storage]] = defaultdict(list)
    dying: dict[int, list[Storage]] = defaultdict(list)
    for storage, (first, last) in lives.items():
        born[first].append(storage)
        if not storage.is_counters:
            dying[last].append(storage)
    arena, counters = _Arena(), _Arena()
    offsets: dict[Storage, int] = {}
    for index in range(len(uses)):
        for storage in born.pop(index, ()):
            offsets[storage] = (counters if storage.is_counters else arena).take(_padded(storage))
        for storage in dying.pop(index, ()):
            arena.give_back(offsets[storage], _padded(storage))
    return MemoryPlan(offsets, arena.size, counters.size)


def _padded(storage: Storage) -> int:
    return ceil_div(max(storage.nbytes, 1), ALIGNMENT) * ALIGNMENT
