"""Which nodes after a Conv go into its epilogue."""

import numpy as np
from onnx import numpy_helper

from tests.passes.support import SHAPE, Cases, assert_equivalent, optimize

cases = Cases()
add = cases.add


def silu(n, y):
    return n.Mul(y, n.Sigmoid(y))


def everything(n):
    y = n.PRelu(n.Add(n.conv(), n.x), n.random(4, *[1] * (n.rank - 2)))
    return n.Add(n.x, n.norm(y))


add("nothing follows", lambda n: n.conv(), "Conv")
add("Z and Relu", lambda n: n.Relu(n.Add(n.x, n.conv())), "Conv+bias+Z+Relu")
add("Z alone, with no bias", lambda n: n.Add(n.conv(bias=False), n.x), "Conv+Z")
add("no operands at all", lambda n: silu(n, n.conv(bias=False)), "Conv+SiLU")
add("an Add after Relu is not Z", lambda n: n.Add(n.Relu(n.conv()), n.x), "Conv+bias+Relu+residual")
add("a residual after SiLU", lambda n: n.Add(n.x, silu(n, n.conv())), "Conv+bias+SiLU+residual")
add("a residual as Sum", lambda n: n.Relu(n.Sum(n.conv(), n.x)), "Conv+bias+Z+Relu")
add("a Sum of three", lambda n: n.Sum(n.conv(), n.x, n.input()), "Conv Sum")
add("a difference", lambda n: n.Sub(n.conv(), n.x), "Conv Sub")
add("a constant Z", lambda n: n.Relu(n.Add(n.conv(), n.random(*SHAPE))), "Conv+bias+Z+Relu")
add("an addend computed later", lambda n: n.Add(n.conv(), n.Tanh(n.x)), "Tanh Conv+bias+Z")
add("scale alone", lambda n: n.Div(n.Relu(n.conv()), 3.0), "Conv+bias+Relu+scale")
add("shift alone", lambda n: n.Sub(n.Relu(n.conv()), n.random(4, 1, 1)), "Conv+bias+Relu+shift")
add(
    "shift then scale",
    lambda n: n.Mul(n.Sub(2.0, n.Relu(n.conv())), n.random(1, 4, 1, 1)),
    "Conv+bias+Relu+scale+shift",
)
add("a scale along the width", lambda n: n.Mul(n.Relu(n.conv()), n.random(6)), "Conv+bias+Relu Mul")
add("Relu after the scale", lambda n: n.Relu(n.Mul(n.Add(n.conv(), n.x), -2.0)), "Conv+bias+Z+scale Relu")
for opset in (7, 10, 12, 13, 18, 23):
    for shape in ((2, 4, 9), SHAPE):
        name = f"every step at opset {opset} in {len(shape) - 2}-D"
        add(name, everything, "Conv+bias+Z+PRelu+scale+shift+residual", opset=opset, shape=shape)
add("IR 3", everything, "Conv+bias+Z+PRelu+scale+shift+residual", opset=8, ir_version=3)
add(
    "groups, strides and dilations",
    lambda n: silu(n, n.conv(group=2, strides=[2, 1], dilations=[1, 2], pads=[0, 1, 2, 1])),
    "Conv+bias+SiLU",
)
add("auto_pad", lambda n: silu(n, n.conv(kernel=2, auto_pad="SAME_LOWER")), "Conv+bias+SiLU")

# Two Convs and one Add
add("two Convs", lambda n: n.Relu(n.Add(n.conv(), n.conv(bias=False))), "Conv Conv+Z+Relu")
add(
    "the longer path absorbs the Add",
    lambda n: n.Relu(n.Add(n.conv(n.Tanh(n.x), bias=False), n.conv())),
    "Tanh Conv Conv+Z+Relu",
)
add(
    "the chain that goes on absorbs the Add",
    lambda n: n.Relu(n.Add(n.conv(), silu(n, n.conv(n.Tanh(n.x))))),
    "Tanh Conv+bias+SiLU Conv+bias+Z+Relu",
)
add(
    "a row of Adds",
    lambda n: n.Add(n.Add(n.conv(), n.conv()), n.conv()),
    "Conv Conv+bias+Z Conv+bias+Z",
)

# Addends that are not Z
add("an Add of itself", lambda n: n.Add(y := n.conv(), y), "Conv Add")
add("an addend from its own output", lambda n: n.Add(y := n.conv(), n.Softmax(y)), "Conv Softmax Add")
add("a residual from its own output", lambda n: n.Add(n.Relu(y := n.conv()), y), "Conv Relu Add")
add("an addend that broadcasts", lambda n: n.Add(n.conv(), n.input((2, 4, 1, 1))), "Conv Add")
add("an addend of lower rank", lambda n: n.Add(n.conv(), n.input((4, 6, 6))), "Conv Add", shape=(1, 4, 6, 6))
add("an output that broadcasts", lambda n: n.Add(n.conv(), n.input()), "Conv Add", shape=(1, 4, 6, 6))
add(
    "a residual that broadcasts",
    lambda n: n.Add(n.Relu(n.conv()), n.input((1, 4, 6, 6))),
    "Conv+bias+Relu Add",
)

# Symbolic sizes
for unknown in (-1, "?", None):
    declared = (unknown, 4, unknown, unknown)
    add(
        f"{unknown} is not equal to {unknown}",
        lambda n, declared=declared: n.Add(n.conv(), n.input((1, 4, 1, 6), declared)),
        "Conv Add",
        declared=declared,
    )
    add(
        f"{unknown} stays itself through Convs",
        lambda n: n.Add(n.conv(n.Relu(n.conv(kernel=2, auto_pad="SAME_UPPER"))), n.x),
        "Conv+bias+Relu Conv+bias+Z",
        declared=declared,
    )
NAMED = ("n", 4, "h", "w")
add("equal names", lambda n: n.Add(n.conv(), n.input(SHAPE, NAMED)), "Conv+bias+Z", declared=NAMED)
add(
    "other names",
    lambda n: n.Add(n.conv(), n.input((1, 4, 6, 6), ("m", 4, "h", "w"))),
    "Conv Add",
    declared=NAMED,
)
add("symbolic channels", lambda n: n.Add(n.conv(), n.x), "Conv+bias+Z", declared=("n", "c", "h", "w"))
add(
    "two paths that halve alike",
    lambda n: n.Add(n.conv(strides=[2, 2]), n.MaxPool(n.x, kernel_shape=[1, 1], strides=[2, 2])),
    "MaxPool Conv+bias+Z",
    declared=NAMED,
)
add(
    "two paths that round differently",
    lambda n: n.Add(n.conv(strides=[2, 2]), n.MaxPool(n.x, kernel_shape=[2, 2], strides=[2, 2])),
    "Conv MaxPool Add",
    shape=(2, 4, 3, 3),
    declared=NAMED,
)
add(
    "a size that a broadcast may have changed",
    lambda n: n.Add(n.conv(), n.Mul(n.x, n.input(SHAPE, ("m", 4, "h", "w")))),
    "Conv Mul Add",
    shape=(1, 4, 6, 6),
    declared=NAMED,
)
add(
    "sizes through a fused node",
    lambda n: n.Add(
        n.conv(n.FusedConv(n.x, n.random(4, 4, 1, 1), activation="Tanh", domain="com.microsoft")), n.x
    ),
    "Conv+Tanh Conv+bias+Z",
    declared=NAMED,
)

# Where a chain ends
add("a second reader", lambda n: [n.Relu(y := n.conv()), n.Tanh(y)], "Conv Relu Tanh")
add("an output", lambda n: [y := n.conv(), n.Relu(y)], "Conv Relu")
add("an output halfway", lambda n: [y := n.Add(n.conv(), n.x), n.Relu(y)], "Conv+bias+Z Relu")
add("an output after Relu", lambda n: [y := n.Relu(n.conv()), n.Mul(y, 2.0)], "Conv+bias+Relu Mul")
add("a dead reader", lambda n: [n.Tanh(y := n.conv()), n.Relu(y)][1], "Conv+bias+Relu")
add("Identity in the chain", lambda n: n.Identity(n.Relu(n.Identity(n.conv()))), "Conv+bias+Relu")


@cases("Conv Relu Neg Tanh If")
def also_read_in_a_branch(n):
    y = n.conv()
    return n.Relu(y), n.branch(lambda: n.Tanh(y), lambda: n.Neg(n.x))


@cases("Conv Relu Neg If")
def only_read_in_a_branch(n):
    y = n.conv()
    return n.branch(lambda: n.Neg(n.x), lambda: n.Relu(y), condition=False)


@cases("Conv Relu Identity Add Loop")
def also_read_in_a_loop(n):
    y = n.conv()
    return n.loop(n.Relu(y), lambda carried: n.Add(carried, y))


# Weights
add(
    "weights in a Constant node",
    lambda n: n.Relu(n.norm(n.conv(weights=n.Constant(value=numpy_helper.from_array(n.random(4, 4, 3, 3)))))),
    "Conv+bias+Relu",
)
add(
    "weights behind ConstantOfShape",
    lambda n: n.Relu(
        n.norm(n.conv(weights=n.ConstantOfShape([4, 4, 3, 3], value=numpy_helper.from_array(n.random(1)))))
    ),
    "Conv+bias+Relu",
)
add("weights as an input", lambda n: n.Relu(n.conv(weights=n.input((4, 4, 3, 3)))), "Conv+bias+Relu")
add(
    "a scale that overflows float16",
    lambda n: n.Mul(n.Mul(n.Sigmoid(n.Sub(n.conv(), 16.0)), 300.0), 300.0),
    "Conv+bias+Sigmoid Mul Mul",
    dtype="float16",
)
add("3-D", lambda n: n.Relu(n.norm(n.conv())), "Conv BatchNormalization Relu", shape=(1, 4, 3, 3, 3))
add(
    "dequantized weights",
    lambda n: n.Relu(n.conv(weights=n.DequantizeLinear(np.ones((4, 4, 3, 3), np.int8), 0.5))),
    "DequantizeLinear Conv Relu",
)


@cases.each
def test_structure(case):
    assert optimize(case.model()[0]).nodes == case.nodes


@cases.each
def test_numbers(case):
    assert_equivalent(*case.model())
