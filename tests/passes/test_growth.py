"""Work grows in step with the graph, whatever its shape. It is counted in calls, which no load disturbs."""

import cProfile
import functools

import pytest

from tests.passes.support import Net, optimize


def chain(net, count, block):
    return functools.reduce(lambda x, _: block(x), range(count), net.x)


def shared_weights(net, count):
    weights = net.constant(net.random(4, 4, 3, 3))
    return chain(net, count, lambda x: net.Relu(net.norm(net.conv(x, weights=weights))))


def branches(net, count):
    return chain(net, count, lambda x: net.branch(lambda: net.Relu(net.conv(x)), lambda: net.Neg(x)))


SHAPES = {
    "residuals": lambda net, count: chain(net, count, lambda x: net.Relu(net.Add(net.conv(x), x))),
    "shared weights": shared_weights,
    "branches": branches,
    "outputs": lambda net, count: [net.Identity(net.norm(net.conv())) for _ in range(count)],
    "Concat": lambda net, count: net.Concat(*(net.Identity(net.conv()) for _ in range(count)), axis=1),
    "Sum": lambda net, count: net.Sum(*(net.conv() for _ in range(count))),
}


def calls(build, count):
    net = Net()
    model = net.model(build(net, count))
    with cProfile.Profile() as profile:
        optimize(model)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("shape", SHAPES)
def test_twice_the_graph_is_twice_the_work(shape):
    calls(SHAPES[shape], 2)  # Fills the caches.
    assert calls(SHAPES[shape], 200) < 2.05 * calls(SHAPES[shape], 100)
