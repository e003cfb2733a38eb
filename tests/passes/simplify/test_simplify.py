"""Constants, no-ops, duplicates and dead code."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from fusion.graph.evaluation import OPERATORS
from fusion.passes.simplify import budget
from tests.passes.support import SHAPE, Cases, Net, assert_equivalent, optimize
from tests.support import run_on_onnxruntime

cases = Cases()
add = cases.add
DYNAMIC = ("n", 4, "h", "w")


def size(n, x, axis):
    return n.Unsqueeze(n.Gather(n.Shape(x), axis), [0])


def ranked(n, value, rank):
    return n.describe(value, [None] * rank)


add("constants", lambda n: n.Mul(n.x, n.Sqrt(n.Add(n.positive(6), 1.0))), "Mul")
add("large constants", lambda n: n.Mul(n.x, n.Neg(n.Transpose(n.random(6, 6, 4, 2)))), "Mul")
add("a constant output", lambda n: n.Neg(n.random(*SHAPE)), "Identity")
add(
    "a Constant node as an output",
    lambda n: n.Constant(value=numpy_helper.from_array(n.random(*SHAPE))),
    "Constant",
)
add("a default that may be overridden", lambda n: n.Mul(n.x, n.Neg(n.overridable(n.random(6)))), "Neg Mul")
add("Where on a constant truth", lambda n: n.Relu(n.Where([True] * 6, n.x, n.input())), "Relu")
add("Where on a constant falsehood", lambda n: n.Relu(n.Where(False, 1.0, n.x)), "Relu")
add("Where on a mixed constant", lambda n: n.Where([True, False] * 3, n.x, 1.0), "Where")
add("Where that broadcasts its choice", lambda n: n.Where(True, n.input((6,)), n.x), "Where")
add("CastLike", lambda n: n.Mul(n.x, n.CastLike(np.array(3), n.x)), "Mul")
add("a static size", lambda n: n.Div(n.x, n.Cast(size(n, n.x, 1), to=1)), "Div", declared=DYNAMIC)
add(
    "a symbolic size",
    lambda n: n.Div(n.x, n.Cast(size(n, n.x, 2), to=1)),
    "Shape Gather Unsqueeze Cast Div",
    declared=DYNAMIC,
)
add(
    "a target that keeps the batch",
    lambda n: ranked(n, n.Reshape(n.x, n.Concat(size(n, n.x, 0), [-1], axis=0)), 2),
    "Reshape",
    declared=DYNAMIC,
)
add(
    "a target with one unknown",
    lambda n: ranked(n, n.Reshape(n.x, n.Concat([48], size(n, n.x, 2), axis=0), allowzero=1), 2),
    "Reshape",
    declared=DYNAMIC,
)
add(
    "a target with two sizes that move",
    lambda n: n.Reshape(n.x, n.Gather(n.Shape(n.x), [0, 1, 3, 2])),
    "Shape Gather Reshape",
    shape=(2, 4, 3, 5),
    declared=("n", 4, "dynamic", "dynamic"),
)
add(
    "one size measured twice",
    lambda n: n.Add(n.Cast(n.Shape(n.x), to=1), n.Cast(n.Shape(n.Tanh(n.x)), to=1)),
    "Shape Cast Add",
    shape=(3,),
    declared=("n",),
)
add(
    "a size that is not -1",
    lambda n: n.Expand(n.random(1), n.Where(n.Equal(shape := n.Shape(n.x), [-1] * 4), [1] * 4, shape)),
    "Shape Expand",
    declared=DYNAMIC,
)

NO_OPS = {
    "Identity": lambda n, y: n.Identity(y),
    "Dropout": lambda n, y: n.Dropout(y, 0.5, False, outputs=2)[0],
    "Cast": lambda n, y: n.Cast(y, to=1),
    "Reshape": lambda n, y: n.Reshape(y, [0, 4, 0, -1]),
    "Expand": lambda n, y: n.Expand(y, [4, 1, 1]),
    "Transpose": lambda n, y: n.Transpose(y, perm=[0, 1, 2, 3]),
    "Pad": lambda n, y: n.Pad(y, [0] * 8),
    "Slice": lambda n, y: n.Slice(y, [0], [9], [1]),
    "Concat": lambda n, y: n.Concat(y, axis=1),
    "arithmetic": lambda n, y: n.Div(n.Sub(n.Add(0.0, n.Mul(y, 1.0)), 0.0), 1.0),
}
for name, no_op in NO_OPS.items():
    add(f"{name} that does nothing", lambda n, no_op=no_op: no_op(n, n.Tanh(n.x)), "Tanh", declared=DYNAMIC)
add("Identity from input to output", lambda n: n.Identity(n.x), "Identity")
add("Identity between two outputs", lambda n: [y := n.Tanh(n.x), n.Identity(y)], "Tanh Identity")
add("a reversal", lambda n: n.Slice(n.Tanh(n.x), [-1], [-99], [1], [-1]), "Tanh Slice")
add("a Transpose of equal sizes", lambda n: n.Transpose(n.Tanh(n.x), perm=[0, 1, 3, 2]), "Tanh Transpose")
add("a Pad that shifts", lambda n: n.Pad(n.Tanh(n.x), [0, 0, 1, 0, 0, 0, -1, 0]), "Tanh Pad")
add("zero minus x", lambda n: n.Sub(0.0, n.Tanh(n.x)), "Tanh Sub")
add("a one that adds rank", lambda n: ranked(n, n.Mul(n.Tanh(n.x), np.ones([1] * 5, "f")), 5), "Tanh Mul")
add("a round trip through float16", lambda n: n.Cast(n.Cast(n.x, to=10), to=1), "Cast Cast")
add("Dropout's mask", lambda n: n.Cast(n.Dropout(n.x, outputs=2)[1], to=1), "Dropout Cast")

add("duplicates", lambda n: n.Sub(n.Exp(n.Mul(n.x, 2.0)), n.Tanh(n.Mul(n.x, 2.0))), "Mul Exp Tanh Sub")
add("duplicate outputs", lambda n: [n.Tanh(n.x), n.Tanh(n.x)], "Tanh Tanh")
add("other attributes", lambda n: n.Sub(n.Elu(n.x, alpha=1.0), n.Elu(n.x, alpha=2.0)), "Elu Elu Sub")
add("other constants", lambda n: n.Sub(n.Mul(n.x, 2.0), n.Mul(n.x, 3.0)), "Mul Mul Sub")
add(
    "duplicates with two outputs",
    lambda n: n.Sub(n.Split(n.x, outputs=2)[0], n.Split(n.x, outputs=2)[1]),
    "Split Sub",
)


@cases("Conv+bias+Relu")
def a_dead_branch_is_no_reader(n):
    y = n.conv()
    n.branch(lambda: n.Neg(y), lambda: n.Abs(y))
    return n.Relu(y)


@cases("Range Add")
def a_range_of_vectors_that_become_constant(n):
    start, step = (n.Neg(np.array([-each], "f")) for each in (0, 0.5))
    return n.Add(n.x, n.Range(start, n.fed(np.array(3, "f")), step))


@cases.each
def test_structure(case):
    assert optimize(case.model()[0]).nodes == case.nodes


@cases.each
def test_numbers(case):
    assert_equivalent(*case.model())


@pytest.mark.parametrize(
    "draw",
    [
        lambda n: n.RandomNormal(shape=SHAPE),
        lambda n: n.RandomUniformLike(n.random(*SHAPE)),
        lambda n: n.RandomNormalLike(n.x),
        lambda n: n.Bernoulli(np.full(SHAPE, 0.5, "f")),
        lambda n: n.Dropout(n.x, 0.5, True),
        lambda n: n.Noise(n.x, domain="custom"),
    ],
)
def test_random_operators_are_never_folded_or_merged(draw):
    net = Net()
    model = net.model(net.Sub(draw(net), draw(net)))
    assert optimize(model).nodes.split() == [node.op_type for node in model.graph.node]


FLOATS = np.array([[-2.5, 0.5, 1.5], [3.0, -0.25, 7.0]], "float32")
INTEGERS = np.array([[-7, 7, 2], [9, -9, 1]])
TRUTHS = FLOATS > 0
EVALUATED = [
    *(
        (op, [FLOATS], {})
        for op in [
            "Abs",
            "Ceil",
            "Cos",
            "Exp",
            "Floor",
            "Identity",
            "Neg",
            "Reciprocal",
            "Relu",
            "Round",
            "Sigmoid",
        ]
    ),
    *((op, [FLOATS], {}) for op in ("Sign", "Sin", "Tanh", "Transpose")),
    *((op, [abs(FLOATS)], {}) for op in ("Log", "Sqrt")),
    *((op, [FLOATS, FLOATS[0]], {}) for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Equal")),
    *((op, [FLOATS, FLOATS[0]], {}) for op in ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")),
    *((op, [INTEGERS, np.array([2, -2, 3])], {}) for op in ("Div", "Mod")),
    *((op, [TRUTHS, TRUTHS[0]], {}) for op in ("And", "Or", "Xor")),
    *((op, [FLOATS, [-1]], {"keepdims": 0}) for op in OPERATORS if op.startswith("Reduce")),
    *((op, [INTEGERS], {}) for op in ("ReduceProd", "ReduceSum", "ReduceMax")),
    ("ReduceSum", [FLOATS], {"noop_with_empty_axes": 1}),
    ("Mod", [INTEGERS, np.array(4)], {"fmod": 1}),
    ("Not", [TRUTHS], {}),
    ("Clip", [INTEGERS, np.array(0)], {}),
    ("Clip", [FLOATS, FLOATS[1, 1], FLOATS[0, 2]], {}),
    ("CumSum", [INTEGERS, np.array(0)], {}),
    ("CumSum", [FLOATS, np.array(-1)], {"exclusive": 1, "reverse": 1}),
    ("Pow", [FLOATS, np.array(3)], {}),
    ("Where", [TRUTHS, FLOATS, -FLOATS[0]], {}),
    ("Cast", [FLOATS], {"to": TensorProto.INT32}),
    ("Cast", [INTEGERS], {"to": TensorProto.BOOL}),
    ("CastLike", [INTEGERS, FLOATS], {}),
    ("Concat", [FLOATS, FLOATS], {"axis": -1}),
    ("ConstantOfShape", [[2, 3]], {}),
    ("Expand", [FLOATS, [2, 1, 1]], {}),
    ("Flatten", [FLOATS], {"axis": 0}),
    ("Gather", [FLOATS, [[-1, 0]]], {"axis": 1}),
    ("GatherElements", [FLOATS, [[-1, 0]]], {"axis": -1}),
    ("GatherND", [FLOATS, [[-1], [1]]], {"batch_dims": 1}),
    ("Einsum", [FLOATS, FLOATS], {"equation": "...j,...j"}),
    ("OneHot", [INTEGERS, np.array(3), FLOATS[0, :2]], {"axis": 1}),
    ("ScatterElements", [FLOATS, [[1, -2, 0]], FLOATS[1:]], {"axis": 1}),
    ("ScatterND", [FLOATS, [[-1], [1]], FLOATS], {"reduction": "mul"}),
    ("Range", [np.array(9), np.array(2), np.array(-3)], {}),
    ("Reshape", [FLOATS, [0, 1, -1]], {}),
    ("Slice", [FLOATS, [-1], [-(2**63) + 1], [-1], [-2]], {}),
    ("Slice", [FLOATS, [1, 1], [9, -1]], {}),
    ("Squeeze", [FLOATS[None, :, None]], {}),
    ("Tile", [FLOATS, [2, 1]], {}),
    ("Trilu", [FLOATS, np.array(1)], {}),
    ("Trilu", [FLOATS], {"upper": 0}),
    ("Unsqueeze", [FLOATS, [-1, 0]], {}),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), EVALUATED)
def test_a_folded_operator_gives_what_onnx_runtime_gives(op_type, inputs, attributes):
    net = Net(opset=18)
    model = net.model(helper.make_empty_tensor_value_info(getattr(net, op_type)(*inputs, **attributes)))
    [identity] = optimize(model).model.graph
    assert identity.op_type == "Identity"
    [expected] = run_on_onnxruntime(model, net.feeds)
    np.testing.assert_allclose(identity.inputs[0].const_value.numpy(), expected, rtol=1e-6, strict=True)


def test_every_foldable_operator_is_compared():
    assert {op_type for op_type, _, _ in EVALUATED} == set(OPERATORS)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Div", [INTEGERS, np.array(0)], {}),
        ("Gather", [FLOATS, [5]], {}),
        ("Cast", [FLOATS * 1e30], {"to": TensorProto.INT32}),
        ("Cast", [FLOATS], {"to": TensorProto.STRING}),
        ("Reshape", [FLOATS, [5]], {}),
        ("ScatterND", [FLOATS, [[0], [2]], FLOATS], {}),
    ],
)
def test_what_is_invalid_or_undefined_is_left_to_the_runtime(op_type, inputs, attributes):
    net = Net()
    model = net.model(helper.make_empty_tensor_value_info(getattr(net, op_type)(*inputs, **attributes)))
    assert optimize(model).nodes == op_type


@pytest.mark.parametrize(
    ("elements", "nodes"),
    [(1 << 18, "Max"), (1 << 19, "ConstantOfShape Max"), (1 << 50, "ConstantOfShape Max")],
)
def test_a_fold_may_add_a_mebibyte(elements, nodes):
    net = Net((1,))
    assert optimize(net.model(net.Max(net.x, net.ConstantOfShape([elements])))).nodes == nodes


def test_weights_may_add_more():
    net = Net((1, 1024, 1, 1))
    assert optimize(net.model(net.Conv(net.x, net.ConstantOfShape([1024, 1024, 1, 1])))).nodes == "Conv"


def test_many_small_folds_stop_at_the_total(monkeypatch):
    monkeypatch.setattr(budget, "MAX_TOTAL", 10_000)
    net = Net((1,))
    model = net.model([net.Max(net.x, net.ConstantOfShape([1000 + index])) for index in range(3)])
    assert optimize(model).nodes == "Max Max ConstantOfShape Max"


def test_a_sparse_initializer_stays_sparse():
    net = Net((4,))
    model = net.model(net.Add(net.x, net.Neg("sparse")))
    values, indices = numpy_helper.from_array(net.random(1), "sparse"), numpy_helper.from_array(np.array([2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    assert optimize(model).proto.graph.sparse_initializer == model.graph.sparse_initializer
