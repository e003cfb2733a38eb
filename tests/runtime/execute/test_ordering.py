"""Branches overlap, and every order that the edges allow gives the same bits."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

import fusion
from fusion.kernels import copy
from fusion.kernels.steps import LibraryCall, Step, Trace
from fusion.kernels.tensor import Tensor
from fusion.runtime.devices.emulator import Emulator
from fusion.runtime.execute import plan
from fusion.runtime.execute.engine import Engine
from fusion.runtime.execute.hazards import Footprint
from fusion.runtime.execute.memory_plan import plan_memory
from fusion.runtime.execute.ordering import LANES, overlapped
from fusion.targets import find_target
from tests.devices import Logged
from tests.runtime.models import assert_matches, branches, noise

WORK = LibraryCall("work", bind=None)
CACHE_BYTES = 2**20
FEED = {"x": noise(1, 8, 3, 4)}


def bytes_of(tensor, start=0):
    places = np.indices(tensor.shape).reshape(tensor.rank, -1).T @ tensor.strides + tensor.offset
    return set((start + places[:, None] * tensor.dtype.itemsize + np.arange(tensor.dtype.itemsize)).flat)


def random_view(chance, tensor):
    for axis, length in enumerate(tensor.shape):
        if chance.random() < 0.5:
            start, step = chance.randrange(length), chance.choice((1, 1, 2))
            tensor = tensor.narrow(axis, start, chance.randint(1, len(range(start, length, step))), step)
    return tensor


def random_trace(chance):
    def tensor():
        return Tensor.empty((chance.choice((1, 3, 20)), 8), np.uint16)

    known, steps = [tensor(), tensor()], []
    for _ in range(chance.randint(1, 30)):
        reads = chance.choices(known[-chance.choice((2, 5, 100)) :], k=chance.randint(0, 2))
        known.append(chance.choice(known[-4:]) if chance.random() < 0.3 else tensor())
        views = [random_view(chance, each) for each in (known[-1], *reads)]
        steps.append(Step(WORK, views[1:], views[:1]))
    return Trace(steps, known[:2], chance.choices(known, k=2))


def ancestors(after):
    found = []
    for waits_for in after:
        found.append(set(waits_for).union(*(found[each] for each in waits_for)))
    return found


def test_views_that_share_a_byte_are_never_taken_for_apart():
    chance, apart = random.Random(0), 0
    for _ in range(1500):
        whole = Tensor.empty((2, 6, 4), np.uint16)
        others = (whole, whole.view((3, 16)), replace(whole.view((48,)), dtype=np.dtype("u1"), shape=(96,)))
        a, b = random_view(chance, whole), random_view(chance, chance.choice(others))
        if not Footprint.of(a).may_meet(Footprint.of(b)):
            apart += 1
            assert bytes_of(a).isdisjoint(bytes_of(b))
    assert apart > 100


def test_steps_that_touch_the_same_bytes_of_the_arena_are_ordered_by_the_fewest_edges():
    chance, unordered = random.Random(0), 0
    for _ in range(100):
        trace = random_trace(chance)
        ordering = overlapped(trace.steps, chance.choice((CACHE_BYTES, 600)))
        offsets, before = plan_memory(trace, ordering.finished).offsets, ancestors(ordering.after)
        reads, writes = (
            [set().union(*(bytes_of(each, offsets[each.storage]) for each in tensors)) for tensors in role]
            for role in zip(*((step.reads, step.writes) for step in trace.steps), strict=True)
        )
        for early, late in itertools.combinations(range(len(trace.steps)), 2):
            if early not in before[late]:
                unordered += 1
                assert early >= ordering.finished[late]
                assert not writes[early] & (reads[late] | writes[late]) and not reads[early] & writes[late]
        for waits_for in ordering.after:
            assert not any(a in before[b] for a, b in itertools.permutations(waits_for, 2))
    assert unordered > 1000


def fan_out(count, pixels):
    """Each step fills its own channels of one tensor."""
    x, y = Tensor.empty((pixels, 1), np.uint8), Tensor.empty((pixels, count), np.uint8)
    return [Step(WORK, [x], [y.narrow(1, index, 1)]) for index in range(count)] + [Step(WORK, [y], [y])]


def test_the_parts_of_a_concat_overlap_unless_each_needs_half_the_cache():
    assert overlapped(fan_out(3, 100), CACHE_BYTES).after == [(), (), (), (2, 1, 0)]
    assert overlapped(fan_out(3, CACHE_BYTES), CACHE_BYTES).after == [(), (0,), (1,), (2,)]


def test_a_wide_graph_keeps_to_its_lanes():
    ordering = overlapped(fan_out(400, 2), CACHE_BYTES)
    assert (ordering.depth, max(map(len, ordering.after))) == (400 // LANES + 1, LANES)


def test_a_branch_that_nothing_waits_for_does_not_stop_the_reuse_of_memory():
    side, *tensors = (Tensor.empty((1024,), np.uint8) for _ in range(50))
    steps = [Step(WORK, [a], [b]) for a, b in [(tensors[0], side), *itertools.pairwise(tensors)]]
    trace = Trace(steps, tensors[:1], [side, tensors[-1]])
    assert plan_memory(trace, overlapped(steps, CACHE_BYTES).finished).arena_bytes <= 5 * 1024


def test_a_librarys_call_parts_two_graphs_whose_edges_are_their_own():
    x, a, b, c, d = (Tensor.empty((4,), np.float32) for _ in range(5))
    steps = [Step.of(copy.launch(*pair)) for pair in ((x, a), (a, b), (b, c), (a, d))]
    steps.insert(1, Step(LibraryCall("nothing", lambda _: lambda: None), [a], [a]))
    engine = Engine(device := Logged())
    assert np.array_equal(plan.Plan(Trace(steps, [x], [c, d]), engine).run([noise(4)]), [noise(4)] * 2)
    assert [call.after for call in device.launched[:3]] == [(), (), (0,)]


class Forgetful(Emulator):
    """Loses one edge of each graph, if it is told which."""

    def __init__(self, edge=None):
        super().__init__(find_target("gfx1102"))
        self.edge, self.calls = edge, []

    def record(self, calls):
        self.calls = calls
        return super().record(
            [
                replace(call, after=tuple(each for each in call.after if (each, index) != self.edge))
                for index, call in enumerate(calls)
            ]
        )


def results_on(device, runs):
    """Each run follows one on other values, which a step that starts too early would find."""
    with fusion.InferenceSession(branches(), device) as session:
        for _ in range(runs):
            session.run(None, {"x": -FEED["x"]})
            yield session.run(None, FEED)[0]


@pytest.fixture(scope="module")
def in_a_chain():
    device = Forgetful()
    device.least_overlap = None
    [result] = results_on(device, 1)
    assert [call.after for call in device.calls[1:]] == [(each,) for each in range(len(device.calls) - 1)]
    assert_matches([result], branches(), FEED)
    return result


def test_the_emulator_takes_other_orders_and_each_gives_the_same_bits(in_a_chain, monkeypatch):
    device, order = Forgetful(), []
    launch = device.launch
    monkeypatch.setattr(device, "launch", lambda call: (order.append(call.arguments), launch(call)))
    assert all(np.array_equal(each, in_a_chain) for each in results_on(device, 4))
    count = len(device.calls)
    assert len({tuple(order[start : start + count]) for start in range(0, len(order), count)}) > 4


def test_any_missing_edge_gives_a_wrong_number(in_a_chain):
    list(results_on(device := Forgetful(), 1))
    edges = [(each, index) for index, call in enumerate(device.calls) for each in call.after]
    assert len(edges) >= len(device.calls)
    for edge in edges:
        assert not all(np.array_equal(each, in_a_chain) for each in results_on(Forgetful(edge), 30)), edge


def test_memory_that_is_planned_for_a_chain_gives_a_wrong_number(in_a_chain, monkeypatch):
    monkeypatch.setattr(plan, "plan_memory", lambda trace, _: plan_memory(trace, range(len(trace.steps))))
    assert not all(np.array_equal(each, in_a_chain) for each in results_on(Forgetful(), 30))
