"""What a file declares beyond its inputs never changes a result, in the optimizer or in the runtime."""

import random

import numpy as np
import onnx
import pytest

import fusion
from tests.passes.support import Net, assert_equivalent, optimize
from tests.support import run_on_onnxruntime

EXPORTED_AT = (3, 2)
FLOAT = onnx.TensorProto.FLOAT


def rank_of(net, value):
    return net.Cast(net.Shape(net.Shape(value)), to=FLOAT)


class Grower:
    """Adds random nodes to a net. Each makes a matrix of matrices of any size, and many measure one."""

    def __init__(self, rng, net):
        self.rng, self.net, self.values, self.depth = rng, net, [net.x], 0

    def grow(self, x, steps):
        moves = [self.keep, self.resize, self.resize, self.measure, self.measure, self.reshape, self.hide]
        if self.depth < 2:
            moves += [self.branch, self.loop, self.scan]
        if self.depth == 0:
            moves += [self.call]
        for _ in range(steps):
            self.values.append(x := self.rng.choice(moves)(x))
        return x

    def length(self, x):
        return self.net.Gather(self.net.Shape(x), [self.rng.randrange(2)])

    def keep(self, x):
        return self.rng.choice([self.net.Neg, self.net.Identity])(x)

    def resize(self, x):
        n, axis = self.net, self.rng.randrange(2)
        return self.rng.choice(
            [
                lambda: n.Pad(x, [axis, 0, 0, 1 - axis]),
                lambda: n.Slice(x, [0], [2**31 - 1], [axis], [2]),
                lambda: n.Transpose(x),
                lambda: n.Expand(n.ReduceMax(x), n.Shape(self.rng.choice(self.values))),
            ]
        )()

    def measure(self, x):
        n, other = self.net, self.rng.choice(self.values)
        if self.rng.random() < 0.2:
            return n.Add(x, rank_of(n, n.Squeeze(other)))
        return n.Add(x, n.Cast(self.length(other), to=FLOAT))

    def reshape(self, x):
        return self.net.Reshape(x, self.net.Concat(self.length(x), [-1], axis=0))

    def hide(self, x):
        """Behind an operator that runs on the CPU."""
        n = self.net
        if self.rng.random() < 0.5:
            return n.Trilu(x, domain="com.microsoft")
        return n.Cast(n.NonZero(n.Add(n.Abs(x), 1.0)), to=FLOAT)

    def nested(self, x, visible):
        outer, self.values = self.values, [*visible, x]
        self.depth += 1
        result = self.net.Neg(self.grow(x, self.rng.randint(1, 3)))
        self.values, self.depth = outer, self.depth - 1
        return result

    def branch(self, x):
        condition = self.net.Equal(self.length(self.rng.choice(self.values)), [self.rng.randint(2, 3)])
        return self.net.branch(*[lambda: self.nested(x, self.values)] * 2, condition, fixed=True)

    def loop(self, x):
        return self.net.loop(x, lambda v: self.nested(v, self.values), [None, None], self.rng.randrange(3))

    def scan(self, x):
        n = self.net
        state, row = n.name(), n.name()

        def step():
            total = n.ReduceSum(self.nested(n.Unsqueeze(row, [0]), self.values), keepdims=0)
            return [n.describe(n.Add(state, total), [None, None]), n.describe(n.Neg(row), [None])]

        body = n.body(step, [n.describe(state, [None, None]), n.describe(row, [None])])
        how = {"num_scan_inputs": 1, "scan_input_axes": [self.rng.randrange(2)]}
        return self.rng.choice(n.Scan(self.rng.choice(self.values), x, body=body, outputs=2, **how))

    def call(self, x):
        n, name = self.net, self.net.name()
        n.define(name, ["a"], lambda a: self.nested(a, []))
        return getattr(n, name)(x, domain="local")


def descriptions(graph):
    yield from (*graph.input, *graph.output, *graph.value_info)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from descriptions(attribute.g)


def as_exported(model):
    """With each value described by ONNX's inference, and the body of a Loop by its first turn."""
    for _ in range(3):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        inferred = {each.name: each for each in descriptions(model.graph)}
        for node in model.graph.node:
            if node.op_type == "Loop" and node.input[2] in inferred:
                node.attribute[0].g.input[2].type.CopyFrom(inferred[node.input[2]].type)
    return model


def edited_model(seed):
    """A model whose input was changed after the export, the same with no such history, and an input."""
    rng = random.Random(seed)
    net = Net(EXPORTED_AT, opset=18)
    grower = Grower(rng, net)
    last = grower.grow(net.x, rng.randint(2, 7))
    clean = net.model([last, *rng.sample(grower.values[1:-1], rng.randrange(2))])
    edited, damage = as_exported(clean), rng.choice([0, 0.05, 0.3])
    for described in descriptions(edited.graph):
        for dim in described.type.tensor_type.shape.dim:
            is_known = dim.HasField("dim_value")
            if described.type.tensor_type.elem_type == FLOAT and rng.random() < (damage if is_known else 0.5):
                dim.dim_value = rng.choice([-1, -1, -2, *EXPORTED_AT])
    shape = [rng.choice([length, rng.randint(1, 4)]) for length in EXPORTED_AT]
    declared = [rng.choice([length, length, -1, "n", None]) for length in shape]
    edited.graph.input[0].CopyFrom(net.describe(net.x, declared))
    clean.graph.input[0].CopyFrom(net.describe(net.x, [None, None]))
    return edited, clean, {net.x: net.random(*shape)}


def passes_the_checker(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True


def assert_same(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("seed", range(100))
def test_the_optimizer_on_random_stale_models(seed):
    edited, clean, feed = edited_model(seed)
    after = optimize(edited).proto
    assert passes_the_checker(after) or not passes_the_checker(edited)
    assert optimize(after).proto == after
    # An output keeps the numbers that nothing disproves, and ONNX Runtime holds a Scan to them.
    for described in after.graph.output:
        described.type.tensor_type.ClearField("shape")
    assert_same(run_on_onnxruntime(after, feed), run_on_onnxruntime(clean, feed))


@pytest.mark.parametrize("seed", range(25))
def test_the_runtime_on_random_stale_models(seed):
    edited, clean, feed = edited_model(seed)
    with fusion.InferenceSession(edited, "emulator") as session:
        assert_same(session.run(None, feed), run_on_onnxruntime(clean, feed))


def test_negative_sizes_become_unknown_and_disproved_ones_are_corrected():
    net = Net((2, 6), declared=(-1, 6))
    after = optimize(net.model(net.describe(net.Reshape(net.x, [0, -1, 2]), [-2, 5, "k"]))).proto.graph
    assert after.input[0] == net.describe(net.x, [None, 6])
    assert after.output[0] == net.describe(after.output[0].name, [None, 3, "k"])


def test_a_stale_output_gains_no_reader():
    net = Net((5,), declared=("n",))
    negated = net.Neg(net.x)
    stale = [net.describe(each, [3]) for each in (net.Identity(negated), net.Abs(net.x))]
    sums = [net.Add(each, net.random(5)) for each in (negated, net.Abs(net.x))]
    assert_equivalent(net.model([*stale, *sums]), net.feeds)


def test_a_carried_value_may_change_its_rank():
    net = Net((2,))
    grown = net.loop(net.x, lambda v: net.Mul(net.Unsqueeze(v, [0]), rank_of(net, v)), declared=[2])
    model = net.model(net.Mul(net.x, rank_of(net, grown)))
    model.graph.value_info.append(net.describe(grown, [2]))
    [result] = run_on_onnxruntime(optimize(model).proto, net.feeds)
    assert_same([result], [4 * net.feeds[net.x]])


def test_a_size_that_a_loop_keeps_is_proven_though_undeclared():
    net = Net(declared=("n", 4, "h", "w"))
    model = net.model(net.loop(net.x, lambda v: net.Add(net.conv(v), net.x), declared=None))
    assert optimize(model).nodes == "Identity Conv+bias+Z Loop"


def test_the_declared_size_of_a_foreign_result_is_kept_and_never_folded():
    net = Net((4, 5))
    hidden = net.Trilu(net.x, domain="com.microsoft")
    model = net.model(net.describe(net.Shape(hidden), [2], "int64"))
    model.graph.value_info.append(net.describe(hidden, [1, -1]))
    after = optimize(model)
    assert after.nodes == "Trilu Shape"
    assert list(after.proto.graph.value_info) == [net.describe(hidden, [1, None])]


def test_a_convolution_reads_a_stale_output():
    net = Net()
    stale = net.Neg(net.x)
    model = net.model([net.describe(stale, [1, 3, 2, 2]), net.Relu(net.conv(stale))])
    [decision] = optimize(model).decisions
    assert decision.fused
    assert decision.problem.input_shape == (2, 4, 6, 6)


def test_a_fold_does_not_expose_the_stale_branch_of_a_function():
    net = Net((5,))

    def either(a):
        branches = (lambda: net.describe(net.Neg(a), [-1]), lambda: net.describe(net.Abs(a), [3]))
        return net.branch(*branches, net.Not(False), fixed=True)

    net.define("Either", ["a"], either)
    hidden = net.Reshape(net.x, net.Div(net.Shape(net.x), [1]))
    model = net.model(net.Either(hidden, domain="local"))
    assert passes_the_checker(model)
    assert_equivalent(model, net.feeds)


def test_a_slope_may_add_an_axis_as_it_does_in_onnx_runtime():
    net = Net((4, 4))
    model = net.model(net.Mul(net.x, rank_of(net, net.PRelu(net.x, net.random(1, 1, 1)))))
    assert_same(run_on_onnxruntime(optimize(model).proto, net.feeds), [3 * net.feeds[net.x]])


def test_a_fold_does_not_carry_a_stale_output_on_to_its_readers():
    net = Net((2, 3), declared=("n", "m"))
    stale = net.Neg(net.x)
    rows = net.Reshape(stale, net.Concat(net.Shape(stale, end=1), [-1], axis=0))
    model = net.model([net.describe(stale, [2, 5]), net.describe(rows, [2, 3])])
    assert passes_the_checker(model)
    assert passes_the_checker(optimize(model).proto)
