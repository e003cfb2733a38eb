"""Replays a recording in another legal order each time, so that a missing edge gives a wrong number."""

import heapq
import random
from collections.abc import Callable, Iterator, Sequence

from fusion.runtime.devices.protocol import Call, Launches


class Shuffled(Launches):
    """At first the later calls have priority, which is the furthest from the recorded order. Then any may."""

    def __init__(self, launch: Callable[[Call], None], calls: Sequence[Call], chance: random.Random) -> None:
        super().__init__(launch, calls)
        self._chance, self._ranks = chance, [*reversed(range(len(calls)))]

    def replay(self) -> None:
        for index in _legal_order(self.calls, self._ranks):
            self.launch(self.calls[index])
        self._chance.shuffle(self._ranks)


def _legal_order(calls: Sequence[Call], ranks: Sequence[int]) -> Iterator[int]:
    """Of the calls that are ready, the one of lowest rank goes next."""
    followers: list[list[int]] = [[] for _ in calls]
    waiting = []
    for index, call in enumerate(calls):
        after = range(index)[-1:] if call.after is None else call.after
        waiting.append(len(after))
        for each in after:
            followers[each].append(index)
    ready = sorted((ranks[index], index) for index, count in enumerate(waiting) if not count)
    while ready:
        _, index = heapq.heappop(ready)
        yield index
        for each in followers[index]:
            waiting[each] -= 1
            if not waiting[each]:
                heapq.heappush(ready, (ranks[each], each))
