"""The conversion to float16."""

import cProfile

import numpy as np
import onnx_ir as ir
import pytest

from tests.passes.support import Cases, Net, assert_equivalent, optimize
from tests.passes.test_growth import SHAPES
from tests.support import MODEL_TOLERANCE

cases = Cases()
add = cases.add


def silu(n, y):
    return n.Mul(y, n.Sigmoid(y))


add("a residual from the input", lambda n: n.Relu(n.Add(n.norm(n.conv()), n.x)), "Cast Conv+bias+Z+Relu Cast")
add("preprocessing stays", lambda n: n.conv(n.Div(n.Mul(n.x, 1e6), 3e6)), "Mul Div Cast Conv Cast")
add(
    "it spreads",
    lambda n: n.norm(n.Concat(y := n.conv(), n.MaxPool(y, kernel_shape=[1, 1]), axis=1), 8),
    "Cast Conv MaxPool Concat BatchNormalization Cast",
)
add("an output halfway", lambda n: [y := n.Relu(n.conv()), n.conv(y)], "Cast Conv+bias+Relu Cast Conv Cast")
add("scales stay", lambda n: n.Resize(n.conv(), "", np.array([1, 1, 2, 2], "f")), "Cast Conv Resize Cast")
add("Exp stays", lambda n: n.Log(n.Exp(n.Add(n.conv(), 20.0))), "Cast Conv Cast Exp Log")
add(
    "a variance stays",
    lambda n: n.MeanVarianceNormalization(n.conv(), axes=[2, 3]),
    "Cast Conv Cast MeanVarianceNormalization",
)
add("a square stays", lambda n: n.Mul(y := n.Mul(n.conv(), 500.0), y), "Cast Conv Cast Mul")
add("a large constant stays", lambda n: n.Max(n.conv(), n.positive(6) * 1e9), "Cast Conv Cast Max")
add(
    "a tiny constant stays",
    lambda n: n.Min(n.Relu(n.conv()), n.positive(6) * 1e-9),
    "Cast Conv+bias+Relu Cast Min",
)
add("a tiny bias", lambda n: n.Conv(n.x, n.random(4, 4, 1, 1), n.random(4) * 1e-9), "Cast Conv Cast")
add("large weights stay", lambda n: n.Relu(n.conv(weights=n.random(4, 4, 3, 3) * 1e6)), "Conv+bias+Relu")
add(
    "Exp inside an activation goes along",
    lambda n: n.Div(y := n.conv(), n.Add(n.Exp(n.Neg(y)), 1.0)),
    "Cast Conv+bias+SiLU Cast",
)
add(
    "a spelled activation with constants",
    lambda n: n.Mul(y := n.conv(), n.Div(n.clip(n.Add(y, 3.0), 0.0, 6.0), 6.0)),
    "Cast Conv+bias+HardSwish Cast",
    opset=13,
)
add(
    "weights that may be overridden",
    lambda n: n.conv(weights=n.overridable(n.random(4, 4, 3, 3))),
    "Cast Cast Conv Cast",
)
add(
    "a comparison",
    lambda n: n.Where(n.Greater(y := n.conv(), 99.0), n.Neg(y), y),
    "Cast Conv Greater Neg Where Cast",
)
add(
    "a branch",
    lambda n: [y := n.conv(), n.branch(lambda: silu(n, n.conv(y)), lambda: n.Neg(n.x))][1],
    "Cast Conv Neg Conv+bias+SiLU Cast If",
)
add("a loop", lambda n: n.loop(n.x, lambda x: n.Tanh(n.conv(x))), "Identity Cast Conv+bias+Tanh Cast Loop")
add("Gemm", lambda n: n.Relu(n.Gemm(n.x, n.random(4, 3), n.random(3))), "Cast Gemm Relu Cast", shape=(2, 4))
add("an old opset", lambda n: n.clip(n.conv(), 0.0, 6.0), "Cast Conv+bias+Clip(0, 6) Cast", opset=7)
add("float16 already", lambda n: n.Relu(n.conv()), "Conv+bias+Relu", dtype="float16")


@cases.each
def test_structure(case):
    assert optimize(case.model()[0], fp16=True).nodes == case.nodes


@cases.each
def test_numbers(case):
    assert_equivalent(*case.model(), tolerance=MODEL_TOLERANCE["float16"], fp16=True)


def test_folds_come_first():
    net = Net()
    weights = net.random(4, 4, 1, 1) * 1e6
    outcome = optimize(net.model(net.Div(net.Conv(net.x, weights), 1e6)), fp16=True)
    [stored] = outcome.model.graph.initializers.values()
    assert stored.dtype == ir.DataType.FLOAT16
    np.testing.assert_allclose(stored.const_value.numpy(), weights / 1e6, rtol=1e-3)


def test_nodes_that_were_fused_in_float32_are_converted():
    net = Net()
    fused = optimize(net.model(silu(net, net.conv(net.Relu(net.conv()))))).proto
    outcome = optimize(fused, fp16=True)
    assert [decision.problem.dtype for decision in outcome.decisions] == ["float16"] * 2
    assert [function.name for function in outcome.proto.functions] == ["Conv2d_bias_SiLU_float16"]
    assert_equivalent(fused, net.feeds, tolerance=MODEL_TOLERANCE["float16"], fp16=True)


@pytest.mark.parametrize("shape", SHAPES)
def test_twice_the_graph_is_twice_the_work(shape):
    def calls(count):
        net = Net()
        results = SHAPES[shape](net, count)
        model = net.model(results if isinstance(results, list) else [net.Log(results), net.Sin(results)])
        with cProfile.Profile() as profile:
            optimize(model, fp16=True)
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)  # Fills the caches.
    assert calls(80) < 2.05 * calls(40)
