"""Runs the first steps of a trace on one slice of the batch after another, while later slices are uploaded.

A slice takes the kernels and the splits of the whole batch, so the results are the same bits.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusion.kernels.architectures import memory_of
from fusion.kernels.arguments import tensors_of
from fusion.kernels.kernel import Launch
from fusion.kernels.slices import IndivisibleError, Slice
from fusion.kernels.steps import Step, Trace
from fusion.kernels.tensor import Storage, Tensor
from fusion.targets import Target

MIN_SLICE_BYTES = 2**21
"""Less crosses the bus in about the time that it takes to queue a slice's work."""
MAX_SLICES = 4
MIN_BLOCKS_PER_UNIT = 2 / 3
"""A slice with fewer leaves so much of the chip idle that it loses more than it hides."""
_UPLOAD_GB_PER_S = 20


class Head(NamedTuple):
    """The steps that a trace begins with, once for each slice."""

    input: int
    """The place of the one that is uploaded in slices."""
    steps: int
    """Of each slice."""
    ends: list[int]
    """Of the slices, in the input's bytes."""


def count_slices(shape: Sequence[int], nbytes: int) -> int:
    return min(nbytes // MIN_SLICE_BYTES, MAX_SLICES, *shape[:1])


def sliced(trace: Trace, place: int, target: Target) -> tuple[Trace, Head | None]:
    """For the input at that place. The trace as it is, if its first step needs the whole batch."""
    x = trace.inputs[place]
    batch, count = x.shape[0], count_slices(x.shape, x.storage.nbytes)
    bounds = itertools.pairwise(batch * index // count for index in range(count + 1))
    slices = [Slice(range(*each), batch) for each in bounds]
    if not (head := [*_head(trace.steps, x, slices, target)]):
        return trace, None
    tail = trace.steps[len(head) :]
    outlive = {each.storage for step in tail for each in step.reads + step.writes}
    outlive.update(each.storage for each in trace.outputs)
    inner = {each.storage for step in head for each in step.writes} - outlive
    parts = (_with_homes(each, inner) for each in slices)
    steps = [Step.of(_cut(step, part), step.node) for part in parts for step in head]
    ends = [each.share(x.storage.nbytes).stop for each in slices]
    return replace(trace, steps=steps + tail), Head(place, len(head), ends)


def _head(steps: Sequence[Step], x: Tensor, slices: Sequence[Slice], target: Target) -> Iterator[Step]:
    """Those that can run so, until their traffic alone takes as long as the upload."""
    growing, traffic = {x.storage}, 0
    enough = x.storage.nbytes * memory_of(target).gigabytes_per_second / _UPLOAD_GB_PER_S
    for step in steps:
        growing.update(each.storage for each in step.writes)
        if traffic >= enough or not all(_runs_apart(step, each, growing, target) for each in slices):
            return
        traffic += sum(each.size * each.dtype.itemsize for each in step.reads + step.writes)
        yield step


def _runs_apart(step: Step, part: Slice, growing: Collection[Storage], target: Target) -> bool:
    """Of the memory that is filled slice by slice, it must touch only this slice's share."""

    def is_within(tensor: Tensor) -> bool:
        share, size = part.share(tensor.storage.nbytes), tensor.dtype.itemsize
        return share.start <= tensor.offset * size and (tensor.offset + tensor.span) * size <= share.stop

    try:
        launch = _cut(step, part)
        tensors = (each for each in itertools.chain(*tensors_of(launch)) if each.storage in growing)
        return math.prod(launch.grid) >= MIN_BLOCKS_PER_UNIT * target.compute_units and all(
            map(is_within, tensors)
        )
    except IndivisibleError:
        return False


def _cut(step: Step, part: Slice) -> Launch:
    whole = step.work
    if not isinstance(whole, Launch) or not whole.sliced:
        raise IndivisibleError
    if (launch := whole.sliced(part)).kernel != whole.kernel:  # It may not have been compiled.
        raise IndivisibleError
    return launch


def _with_homes(part: Slice, inner: Collection[Storage]) -> Slice:
    """What only the head uses need not be held for the whole batch."""
    homes = {each: Storage(each.nbytes * len(part.images) // part.batch) for each in inner}
    return replace(part, homes=homes)
