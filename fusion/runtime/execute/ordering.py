"""Which steps of a trace may run at the same time.

Steps are dealt to a few lanes, each of which is a chain. All that precedes a step is then known from the
last such step of each lane, which keeps the work linear, also to drop the edges that others imply.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusion.kernels.architectures import memory_of
from fusion.kernels.steps import Step
from fusion.kernels.tensor import Tensor
from fusion.runtime.devices.protocol import Device
from fusion.runtime.execute.hazards import Hazards

LANES = 4
"""HIP runs a graph on as many queues."""
MAX_LEAD = 64
"""A step overtakes at most so many others."""


class Ordering(NamedTuple):
    after: Sequence[tuple[int, ...]]
    """For each step, the earlier ones that it waits for. None of them waits for another."""
    finished: Sequence[int]
    """For each step, how many of the trace's first steps are sure to have finished when it starts."""

    @staticmethod
    def chain(count: int) -> "Ordering":
        return Ordering([(index - 1,) if index else () for index in range(count)], range(count))

    @property
    def depth(self) -> int:
        """The steps on the longest path."""
        depths: list[int] = []
        for waits_for in self.after:
            depths.append(1 + max(map(depths.__getitem__, waits_for), default=0))
        return max(depths, default=0)


def order_steps(steps: Sequence[Step], device: Device) -> Ordering:
    """A chain, unless the device says what branches must save to be worth their cost, and these do."""
    if (least_saving := getattr(device, "least_overlap", None)) is not None:
        ordering = overlapped(steps, memory_of(device.target).cache_bytes)
        if ordering.depth <= (1 - least_saving) * len(steps):
            return ordering
    return Ordering.chain(len(steps))


def overlapped(steps: Sequence[Step], cache_bytes: float) -> Ordering:
    hazards, lanes = Hazards(), _Lanes()
    for step, horizon in zip(steps, _horizons(steps, cache_bytes), strict=True):
        lanes.add(hazards.add(step, horizon, lanes.finished), horizon)
    return Ordering(lanes.after, lanes.finished)


def _horizons(steps: Sequence[Step], cache_bytes: float) -> Iterator[int]:
    """For each step, the first that it may overtake.

    Steps that may overlap cannot share memory, so together they write at most twice what the largest does.
    One that needs over half the cache runs alone: it fills the chip, and a neighbour would evict its data.
    """
    written = [_bytes(step.writes) for step in steps]
    totals, budget = [0, *itertools.accumulate(written)], 2 * max(written, default=0)
    horizon = 0
    for index, step in enumerate(steps):
        if written[index] + _bytes(step.reads) > cache_bytes / 2:
            yield index
            horizon = index + 1
            continue
        while index - horizon > MAX_LEAD or totals[index + 1] - totals[horizon] > budget:
            horizon += 1
        yield horizon


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum([min(each.size * each.dtype.itemsize, each.storage.nbytes) for each in tensors])


class _Lanes:
    """Builds an `Ordering`."""

    def __init__(self) -> None:
        self.after: list[tuple[int, ...]] = []
        self.finished: list[int] = []
        self._lanes: list[list[int]] = [[] for _ in range(LANES)]
        self._places: list[tuple[int, int]] = []
        """Of each step: its lane, and how many precede it there."""
        self._clocks: list[list[int]] = []
        """Of each step: how many of each lane have finished when it has."""

    def add(self, needs: set[int], horizon: int) -> None:
        """The next step follows `needs`, and all that lie before `horizon`."""
        index = len(self.after)
        if index - 1 in needs and self.finished[-1] == index - 1:  # The usual case, and a quick one.
            self._append(self._places[-1][0], (index - 1,), self._clocks[-1].copy(), index)
            return
        needs.update(lane[count - 1] for lane in self._lanes if (count := bisect.bisect_left(lane, horizon)))
        waits_for, clock = self._reduced(needs)
        # It joins a lane whose end it follows anyway, or else the one that has been idle for longest.
        ends = [lane[-1] if lane else -1 for lane in self._lanes]
        followed = [at for at, lane in enumerate(self._lanes) if clock[at] == len(lane)]
        chosen = max(followed, key=ends.__getitem__) if followed else ends.index(min(ends))
        if not followed:
            waits_for, clock = self._reduced({*waits_for, ends[chosen]})
        pending = [lane[count] for lane, count in zip(self._lanes, clock, strict=True) if count < len(lane)]
        self._append(chosen, waits_for, clock, min(pending, default=index))

    def _append(self, lane: int, waits_for: tuple[int, ...], clock: list[int], finished: int) -> None:
        self._places.append((lane, clock[lane]))
        self._lanes[lane].append(len(self.after))
        clock[lane] += 1
        self._clocks.append(clock)
        self.after.append(waits_for)
        self.finished.append(finished)

    def _reduced(self, needs: set[int]) -> tuple[tuple[int, ...], list[int]]:
        """Those that no other implies, and how many of each lane have finished after them."""
        kept, clock = [], [0] * LANES
        for need in sorted(needs, reverse=True):
            lane, place = self._places[need]
            if clock[lane] <= place:
                kept.append(need)
                clock = [*map(max, clock, self._clocks[need])]
        return tuple(kept), clock
