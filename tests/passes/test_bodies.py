"""Fusion inside If, Loop and Scan bodies and local functions."""

from functools import partial

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

from tests.passes.support import SHAPE, Cases, Net, assert_equivalent, optimize

cases = Cases()
DYNAMIC = ("n", 4, "h", "w")


def block(n, x):
    y = n.norm(n.conv(x))
    return n.Add(n.Mul(y, n.Sigmoid(y)), x)


for condition in (True, False):
    cases.add(
        f"both branches, taking the {condition} one",
        lambda n, c=condition: n.branch(lambda: block(n, n.x), lambda: n.Relu(n.conv()), c),
        "Conv+bias+Relu Conv+bias+SiLU+residual If",
        declared=DYNAMIC,
    )
cases.add("a loop", lambda n: n.loop(n.x, lambda x: block(n, x)), "Identity Conv+bias+SiLU+residual Loop")
cases.add(
    "a loop of unknown size",
    lambda n: n.loop(n.x, lambda x: block(n, x), [None] * 4),
    "Identity Conv+bias+SiLU+residual Loop",
)
cases.add(
    "a branch in a loop",
    lambda n: n.loop(n.x, lambda x: n.branch(lambda: block(n, x), lambda: n.Neg(x))),
    "Identity Neg Conv+bias+SiLU+residual If Loop",
)
cases.add(
    "Z from outside a loop",
    lambda n: n.loop(n.x, lambda x: n.Add(n.conv(x), n.x), DYNAMIC),
    "Identity Conv+bias+Z Loop",
    declared=DYNAMIC,
)
cases.add(
    "a carried value that grows",
    lambda n: n.loop(n.x, lambda x: n.Concat(x, n.Add(n.conv(x), n.x), axis=0), (None, 4, 6, 6)),
    "Identity Conv Add Concat Loop",
    shape=(1, 4, 6, 6),
)
cases.add(
    "Z from branches of one shape",
    lambda n: n.Add(n.conv(), n.branch(lambda: n.Abs(n.x), lambda: n.Neg(n.x))),
    "Neg Abs If Conv+bias+Z",
    declared=DYNAMIC,
)
cases.add(
    "an addend from branches of two shapes",
    lambda n: n.Add(n.conv(), n.branch(lambda: n.GlobalMaxPool(n.x), lambda: n.Neg(n.x))),
    "Conv Neg GlobalMaxPool If Add",
)
cases.add(
    "a branch that hands on an outer value",
    lambda n: n.branch(partial(n.Identity, n.Tanh(n.x)), lambda: n.Neg(n.random(*SHAPE))),
    "Tanh Identity Identity If",
)


@cases("Conv+bias+Relu Neg", declared=DYNAMIC)
def branches_that_are_always_taken(n):
    """They use the same names, as siblings may."""
    y, channels = n.conv(), n.Gather(n.Shape(n.x), 1)

    def branch(op_type, x):
        node = helper.make_node(op_type, [x], ["inner"], name="inner")
        return helper.make_graph([node], "branch", [], [n.describe("inner")])

    y = n.If(n.Equal(channels, 4), then_branch=branch("Relu", y), else_branch=branch("Tanh", y))
    return n.If(n.Equal(channels, 3), then_branch=branch("Abs", y), else_branch=branch("Neg", y))


@cases("Conv+bias+Relu")
def a_constant_branch_with_weights_of_its_own(n):
    layer = n.body(lambda: n.conv(weights=n.Constant(value=numpy_helper.from_array(n.random(4, 4, 3, 3)))))
    return n.Relu(n.If(True, then_branch=layer, else_branch=n.body(lambda: n.Neg(n.x))))


@cases("Conv+bias+Relu Scan")
def a_scan(n):
    body = n.body(lambda: n.Relu(n.conv("row")), [n.describe("row", SHAPE)])
    return n.describe(n.Scan(n.input((3, *SHAPE)), body=body, num_scan_inputs=1), [None] * 5)


def define_layer(n):
    """Its strides are an attribute, its bias is optional, and it holds a constant."""

    def layer(x, weights, bias):
        y = n.Conv(x, weights, bias)
        n.nodes[-1].attribute.append(helper.make_attribute_ref("strides", AttributeProto.INTS))
        n.nodes[-1].attribute[-1].ref_attr_name = "strides"
        return n.Relu(n.Mul(y, n.Constant(value=numpy_helper.from_array(np.float32(-2)))))

    n.define("Layer", ["x", "weights", "bias"], layer, ["strides"])


@cases("Conv+bias+Relu Conv+Relu")
def a_function_called_twice(n):
    define_layer(n)
    y = n.Layer(n.x, n.random(3, 4, 1, 1), n.random(3), strides=[2, 2], domain="local")
    return n.Layer(y, n.random(5, 3, 2, 2), domain="local")


@cases("Neg Conv+Relu If")
def a_function_in_a_branch_in_a_function(n):
    define_layer(n)

    def outer(x, weights, condition):
        then = n.body(lambda: n.Layer(x, weights, domain="local"))
        return n.If(condition, then_branch=then, else_branch=n.body(lambda: n.Neg(x)))

    n.define("Outer", ["x", "weights", "condition"], outer)
    return n.Outer(n.x, n.random(4, 4, 1, 1), n.fed(np.array(True)), domain="local")


@cases("Square Conv+bias+Z", declared=DYNAMIC)
def a_function_with_no_convolution_stays(n):
    n.define("Square", ["x"], lambda x: n.Mul(x, x))
    return n.Add(n.conv(), n.Square(n.x, domain="local"))


@cases("Conv+bias+SiLU+residual Silu")
def layers_that_are_functions_of_their_own(n):
    """The call that follows no convolution stays."""
    statistics = ["gamma", "beta", "mean", "variance"]
    n.define("Norm", ["x", *statistics], n.BatchNormalization)
    n.define("Silu", ["x"], lambda x: n.Mul(x, n.Sigmoid(x)))
    y = n.Norm(n.conv(), *(n.positive(4) for _ in statistics), domain="local")
    return [n.Add(n.Silu(y, domain="local"), n.x), n.Silu(n.x, domain="local")]


@cases("Conv Normalized")
def a_function_that_is_more_than_an_activation_stays(n):
    n.define("Normalized", ["x"], lambda x: n.Softmax(n.Relu(x)))
    return n.Normalized(n.conv(), domain="local")


@cases("Identity Conv+bias+Relu+residual Loop")
def a_carried_value_named_like_an_outer_one(n):
    alias = n.Identity(n.x)
    y = n.loop(n.x, lambda _: n.Add(n.Relu(n.conv(n.x)), alias))
    n.nodes[-1].attribute[0].g.input[2].name = n.x
    return y


@cases("Conv Neg Abs If")
def an_output_named_like_a_value_in_an_earlier_branch(n):
    y = n.conv()
    chosen = n.branch(lambda: n.Abs(n.x), lambda: n.Neg(n.x))
    namesake = n.nodes[-1].attribute[0].g.output[0].name
    n.nodes.append(helper.make_node("Identity", [y], [namesake]))
    return [chosen, namesake]


@cases.each
def test_structure(case):
    assert optimize(case.model()[0]).nodes == case.nodes


@cases.each
def test_numbers(case):
    assert_equivalent(*case.model())


def test_only_the_inlined_functions_go():
    net = Net()
    define_layer(net)
    net.define("Unused", ["x", "weights"], lambda x, weights: net.Conv(x, weights))
    outcome = optimize(net.model(net.Layer(net.x, net.random(4, 4, 1, 1), domain="local")))
    assert [function.name for function in outcome.proto.functions] == ["Unused"]


def test_a_function_of_another_opset_stays_with_the_reason():
    net = Net(opset=11)
    net.define("Layer", ["x", "weights"], lambda x, weights: net.Softmax(net.Conv(x, weights)))
    net.opset = 13
    outcome = optimize(net.model(net.Layer(net.x, net.random(4, 4, 1, 1), domain="local")))
    assert outcome.nodes == "Layer"
    assert outcome.decisions[0].reason == "it is in the function 'Layer', which was not inlined"
