"""Work grows in step with the graph, whatever its shape. It is counted in calls, which no load disturbs."""

import cProfile
import functools

import numpy as np
import pytest

from tests.passes.support import Net, optimize


def chain(net, count, block):
    return functools.reduce(lambda x, _: block(x), range(count), net.x)


def shared_weights(net, count):
    weights = net.constant(net.random(4, 4, 3, 3))
    return chain(net, count, lambda x: net.Relu(net.norm(net.conv(x, weights=weights))))


def excite(net, x):
    return net.Mul(x, net.Sigmoid(net.conv(net.Relu(net.conv(net.GlobalAveragePool(x), kernel=1)), kernel=1)))


def branches(net, count):
    return chain(net, count, lambda x: net.branch(lambda: net.Relu(net.conv(x)), lambda: net.Neg(x)))


def dependent_branches(net, count):
    """Each has a known rank only once the one before it is folded."""

    def block(x):
        is_column = net.Equal(net.Shape(x, start=-1), [1])
        return net.branch(lambda: net.Squeeze(x, [-1]), lambda: net.Neg(x), is_column, fixed=True)

    return chain(net, count, block)


def dependent_folds(net, count):
    """Each sums a constant that is too large for inference to compute, and gives the next its size."""

    def block(length):
        return net.ReduceSum(net.Expand(np.array([1]), length))

    length = functools.reduce(lambda length, _: block(length), range(count), np.array([100]))
    return net.Add(net.x, net.Cast(length, to=1))


def dependent_merges(net, count):
    """Each Reshape changes nothing, which shows once two sizes are seen to be one."""

    def block(x):
        this, that = (net.Cast(net.NonZero(x), to=1) for _ in range(2))
        return net.Add(this, net.Reshape(this, net.Shape(that))), net.Add(this, this)

    return chain(net, count, lambda x: net.Mul(*block(x)))


def dependent_loops(net, count):
    return chain(net, count, lambda x: net.loop(x, lambda v: net.Reshape(net.Neg(v), net.Shape(x))))


def shifting_loop(net, count):
    """The first value grows, and each other one takes the place of the next."""
    inputs = [net.describe(net.name(), [], "int64"), net.describe(net.name(), [], "bool")]
    inputs += [net.describe(net.name()) for _ in range(count)]
    going, *carried = (each.name for each in inputs[1:])
    body = net.body(
        lambda: [
            net.describe(net.Identity(going), [], "bool"),
            *map(net.Neg, [net.Concat(carried[0], net.x, axis=0), *carried[:-1]]),
        ],
        inputs,
    )
    return net.Loop(np.array(2), "", *[net.x] * count, body=body, outputs=count)


CHAINS = {
    "dependent Ifs": (dependent_branches, {"Neg"}),
    "dependent folds": (dependent_folds, {"Add"}),
    "dependent merges": (dependent_merges, {"NonZero", "Cast", "Add", "Mul"}),
    "dependent Loops": (dependent_loops, {"Loop", "Identity", "Neg"}),
}
SHAPES = {
    **{name: build for name, (build, _) in CHAINS.items()},
    "shifting Loop": shifting_loop,
    "residuals": lambda net, count: chain(net, count, lambda x: net.Relu(net.Add(net.conv(x), x))),
    "shared weights": shared_weights,
    "elementwise": lambda net, count: chain(net, 8 * count, lambda x: net.Tanh(net.Add(x, net.x))),
    "products": lambda net, count: chain(net, count, lambda x: net.Relu(net.Add(net.MatMul(x, x), net.x))),
    "excites": lambda net, count: chain(net, count, lambda x: excite(net, x)),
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


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_is_simplified_to_its_end(name):
    (build, left), net = CHAINS[name], Net()
    assert set(optimize(net.model(build(net, 40))).nodes.split()) == left


def test_nested_loops_do_not_multiply_the_work():
    def nested(net, depth, x=None):
        x = x or net.x
        return net.loop(x, lambda v: net.Concat(nested(net, depth - 1, v), v, axis=0)) if depth else x

    assert calls(nested, 16) < 5 * calls(nested, 8)


def test_a_sum_of_very_many_constants_is_folded():
    net = Net()
    total = net.Sum(*(np.float32(each) for each in range(2000)))
    [node] = optimize(net.model(net.Add(net.x, total))).model.graph
    assert node.inputs[1].const_value.numpy() == sum(range(2000))
