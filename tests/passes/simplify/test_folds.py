"""BatchNormalization, per-channel arithmetic and Pad, folded into a layer."""

from functools import reduce

import numpy as np
import pytest

from fusion.passes.simplify import budget
from tests.passes.support import Cases, Net, assert_equivalent, optimize

cases = Cases()
add = cases.add

add("BatchNormalization", lambda n: n.norm(n.conv(), epsilon=0.5), "Conv")
add("no bias", lambda n: n.norm(n.conv(bias=False, group=4)), "Conv")
add("1-D", lambda n: n.Mul(n.norm(n.conv()), n.random(4, 1)), "Conv", shape=(2, 4, 7))
add("float16", lambda n: n.norm(n.conv()), "Conv", dtype="float16")
add("IR 3", lambda n: n.norm(n.conv()), "Conv", opset=7, ir_version=3)
add(
    "a row of arithmetic",
    lambda n: n.Div(n.Sub(n.random(4, 1, 1), n.Mul(2.0, n.Sub(n.conv(), 1.5))), n.positive(1, 4, 1, 1)),
    "Conv",
)
add("a scale of zero", lambda n: n.Add(n.Mul(n.conv(), 0.0), 2.0), "Conv")
add("rounding by a large addend", lambda n: n.Sub(n.Add(n.conv(), 12582912.0), 12582912.0), "Conv Add Sub")
add(
    "rounding after a scale, and before an activation",
    lambda n: n.Relu(n.Sub(n.Add(n.Mul(n.conv(), 2.0), 12582912.0), 12582912.0)),
    "Conv Add Sub Relu",
)
add("a large addend that stays", lambda n: n.Mul(n.Add(n.conv(), 5000.0), 0.001), "Conv")
add("a long row", lambda n: reduce(lambda y, _: n.Mul(y, 1.01), range(500), n.conv()), "Conv")
add("a constant over the output", lambda n: n.Div(2.0, n.Add(n.conv(), 50.0)), "Conv Div")
add("[4] is along the width", lambda n: n.Add(n.conv(), n.random(4)), "Conv Add", shape=(4, 4, 4, 4))
add("[4, 1] is along the height", lambda n: n.Mul(n.conv(), n.random(4, 1)), "Conv Mul", shape=(4, 4, 4, 4))
add("along the batch", lambda n: n.Mul(n.conv(), n.random(4, 1, 1, 1)), "Conv Mul", shape=(4, 4, 4, 4))
add("more rank", lambda n: n.describe(n.Mul(n.conv(), n.random(1, 1, 1, 1, 1)), [None] * 5), "Conv Mul")
add("more channels", lambda n: n.Mul(n.Conv(n.x, n.random(1, 4, 1, 1)), n.random(4, 1, 1)), "Conv Mul")
add("a second reader", lambda n: [n.norm(y := n.conv()), n.Neg(y)], "Conv BatchNormalization Neg")
add("an output", lambda n: [y := n.conv(), n.norm(y)], "Conv BatchNormalization")
add("training", lambda n: n.norm(n.conv(), training_mode=1, outputs=3)[0], "Conv BatchNormalization")
add("more outputs", lambda n: n.norm(n.conv(), outputs=5)[0], "Conv BatchNormalization", opset=9)
add(
    "into a BatchNormalization",
    lambda n: n.Add(n.Mul(n.norm(n.x), n.random(4, 1, 1)), 2.0),
    "BatchNormalization",
)
add(
    "weights that may be overridden are not scaled",
    lambda n: n.norm(n.conv(weights=n.overridable(n.random(4, 4, 3, 3)))),
    "Conv+bias+scale+shift",
)
add(
    "they still take a bias",
    lambda n: n.Relu(n.Add(n.conv(weights=n.overridable(n.random(4, 4, 3, 3))), n.random(4, 1, 1))),
    "Conv+bias+Relu",
)
add(
    "a bias that may be overridden",
    lambda n: n.Add(n.Conv(n.x, n.random(4, 4, 1, 1), n.overridable(n.random(4))), 2.0),
    "Conv+bias+shift",
)
add("a scale that may be overridden", lambda n: n.Mul(n.conv(), n.overridable(n.random(4, 1, 1))), "Conv Mul")


@cases("Conv Conv Conv")
def shared_weights(n):
    weights = n.constant(n.random(4, 4, 3, 3))
    return n.norm(n.conv(weights=weights)), n.norm(n.conv(weights=weights)), n.conv(weights=weights)


@cases("Conv")
def weights_that_are_an_output(n):
    weights = n.constant(n.random(4, 4, 3, 3))
    return n.norm(n.conv(weights=weights)), n.describe(weights, (4, 4, 3, 3))


for name, inputs, weights, factor in (("overflow", 1e-3, 300.0, 900.0), ("underflow", 1e3, 1e-3, 1e-4)):
    add(
        f"weights that would {name} in float16",
        lambda n, a=inputs, b=weights, c=factor: n.Mul(n.Conv(n.Mul(n.x, a), n.random(4, 4, 1, 1) * b), c),
        "Mul Conv+scale",
        dtype="float16",
    )
for groups in (1, 2):
    add(
        f"ConvTranspose in {groups} groups",
        lambda n, g=groups: n.norm(
            n.ConvTranspose(n.x, n.random(4, 3, 2, 2), group=g, strides=[2, 2]), 3 * g
        ),
        "ConvTranspose",
    )
for transposed in (0, 1):
    add(
        f"Gemm with transB {transposed}",
        lambda n, t=transposed: n.Mul(
            n.norm(n.Gemm(n.x, n.random(4, 4), n.random(1, 4), transB=t, alpha=0.5, beta=3.0)), n.random(4)
        ),
        "Gemm",
        shape=(4, 4),
    )
add("Gemm with no C", lambda n: n.Add(n.Gemm(n.x, n.random(4, 3)), n.random(3)), "Gemm", shape=(2, 4))
add(
    "Gemm with a C per row",
    lambda n: n.Mul(n.Gemm(n.x, n.random(4, 4), n.random(4, 1)), n.random(4)),
    "Gemm Mul",
    shape=(4, 4),
)

PADS = [0, 0, 1, 2, 0, 0, 0, 1]
DYNAMIC = ("n", 4, "h", "w")
add("Pad", lambda n: n.conv(n.Pad(n.x, PADS)), "Conv")
add("two Pads", lambda n: n.conv(n.Pad(n.Pad(n.x, PADS, 0.0), PADS)), "Conv", declared=DYNAMIC)
add("pads as an attribute", lambda n: n.conv(n.Pad(n.x, pads=PADS)), "Conv", opset=9)
add("pads with axes", lambda n: n.conv(n.Pad(n.x, [1, 0, 2, 3], "", [-1, 2])), "Conv", opset=18)
add("negative pads", lambda n: n.conv(n.Pad(n.x, [0, 0, -1, 0, 0, 0, 0, 0])), "Pad Conv")
add("a fill of one", lambda n: n.conv(n.Pad(n.x, PADS, 1.0)), "Pad Conv")
add("a fill of one as an attribute", lambda n: n.conv(n.Pad(n.x, pads=PADS, value=1.0)), "Pad Conv", opset=9)
add("a computed fill", lambda n: n.conv(n.Pad(n.x, PADS, n.input(()))), "Pad Conv")
add("reflection", lambda n: n.conv(n.Pad(n.x, PADS, mode="reflect")), "Pad Conv")
add("channel pads", lambda n: n.conv(n.Pad(n.x, [0, 1, 0, 0, 0, 0, 0, 0])), "Pad Conv", shape=(1, 3, 6, 6))
add("batch pads", lambda n: n.conv(n.Pad(n.x, [0, 0, 0, 0, 1, 0, 0, 0])), "Pad Conv")
add("computed pads", lambda n: n.conv(n.Pad(n.x, n.fed(np.array(PADS)))), "Pad Conv")
add("a Pad with a second reader", lambda n: [n.conv(y := n.Pad(n.x, PADS)), n.Neg(y)], "Pad Conv Neg")
for mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
    for stride in (1, 2):
        for declared in (None, DYNAMIC):
            add(
                f"Pad under {mode}, stride {stride}, {declared}",
                lambda n, m=mode, s=stride: n.conv(n.Pad(n.x, PADS), kernel=4, auto_pad=m, strides=[s, s]),
                "Pad Conv" if declared and stride > 1 and "SAME" in mode else "Conv",
                declared=declared,
            )


@cases.each
def test_structure(case):
    assert optimize(case.model()[0]).nodes == case.nodes


@cases.each
def test_numbers(case):
    assert_equivalent(*case.model())


@cases.each
def test_pads_and_auto_pad_are_never_both_set(case):
    for node in optimize(case.model()[0]).model.graph:
        assert not {"pads", "auto_pad"} <= set(node.attributes)


def test_a_fold_in_float16_is_rounded_once():
    net = Net(dtype="float16")
    weights = net.random(4, 4, 1, 1)
    model = net.model(net.Mul(net.Mul(net.Conv(net.x, weights), 3.0), 7.0))
    [conv] = optimize(model).model.graph
    expected = (weights.astype(np.float64) * 21).astype(np.float16)
    np.testing.assert_array_equal(conv.inputs[1].const_value.numpy(), expected, strict=True)


@pytest.mark.parametrize("op_type", ["Mul", "Div"])
def test_an_infinite_scale_is_not_folded(op_type):
    net = Net()
    model = net.model(getattr(net, op_type)(net.conv(), {"Mul": np.inf, "Div": 0.0}[op_type]))
    assert optimize(model).nodes == f"Conv {op_type}"


def test_shared_weights_are_not_copied_past_the_limit(monkeypatch):
    net = Net((1, 32, 2, 2))
    weights = net.constant(net.random(32, 32, 1, 1))
    model = net.model([net.Mul(net.Conv(net.x, weights), 2.0 + index) for index in range(4)])
    monkeypatch.setattr(budget, "MAX_TOTAL", 3 * 4096 + 100)
    assert optimize(model).nodes == "Conv Conv Conv+scale Conv+scale"
