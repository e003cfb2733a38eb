"""The arena's layout, on seeded random traces."""

import itertools
import random

import numpy as np
import pytest

from fusion.kernels.steps import LibraryCall, Step, Trace
from fusion.kernels.tensor import Tensor
from fusion.runtime.execute.memory_plan import ALIGNMENT, plan_memory

WORK = LibraryCall("work", bind=None)


def random_trace(chance):
    def tensor():
        return Tensor.empty((chance.choice((0, 1, 256, 257, chance.randrange(5000))),), np.uint8)

    inputs = [tensor() for _ in range(chance.randint(1, 3))]
    known, steps = [*inputs, Tensor.constant(np.ones(9))], []
    for _ in range(chance.randint(1, 40)):
        reads = chance.choices(known[-chance.choice((2, 5, 100)) :], k=chance.randint(0, 3))
        writes = [chance.choice(known) if chance.random() < 0.1 else tensor()]
        counters = [Tensor.counters(chance.randint(1, 99))] if chance.random() < 0.2 else []
        steps.append(Step(WORK, reads, writes + counters))
        known += writes
    return Trace(steps, inputs, chance.choices(known, k=2))


def lifetimes(trace):
    """An input is there from the start, and stays as an output does: a run can be repeated."""
    times = {each.storage: [-1] for each in trace.inputs}
    for time, step in enumerate(trace.steps):
        for each in step.reads + step.writes:
            times.setdefault(each.storage, []).append(time)
    for each in trace.inputs + trace.outputs:
        times.setdefault(each.storage, []).append(len(trace.steps))
    return {storage: (used[0], used[-1]) for storage, used in times.items() if storage.contents is None}


@pytest.mark.parametrize("seed", range(4))
def test_tensors_that_are_alive_together_never_overlap(seed):
    chance = random.Random(seed)
    for _ in range(100):
        trace = random_trace(chance)
        plan, alive = plan_memory(trace, range(len(trace.steps))), lifetimes(trace)
        assert plan.offsets.keys() == alive.keys()
        for storage, offset in plan.offsets.items():
            assert offset % ALIGNMENT == 0
            assert offset + storage.nbytes <= (
                plan.counter_bytes if storage.is_counters else plan.arena_bytes
            )
        for a, b in itertools.combinations(alive, 2):
            together = a.is_counters or (alive[a][0] <= alive[b][1] and alive[b][0] <= alive[a][1])
            if together and a.is_counters == b.is_counters:
                low, high = sorted((a, b), key=plan.offsets.get)
                assert plan.offsets[low] + low.nbytes <= plan.offsets[high]


def test_a_chain_needs_its_input_and_two_tensors_however_long_it_is():
    tensors = [Tensor.empty((1024,), np.uint8) for _ in range(50)]
    steps = [Step(WORK, [source], [result]) for source, result in itertools.pairwise(tensors)]
    assert plan_memory(Trace(steps, tensors[:1], tensors[-1:]), range(len(steps))).arena_bytes == 3 * 1024
