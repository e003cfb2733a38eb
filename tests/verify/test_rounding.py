"""--verify rounds each float16 value as a GPU does, which ONNX Runtime's CPU by itself does not."""

import numpy as np
import pytest

import fusion
from fusion.files.interop import to_ir
from fusion.verify.comparison import verify
from fusion.verify.execution import Evaluator
from tests.files.models import X, parse, two_layers
from tests.support import relative_error

ROOT = "p = Mul(h, h) r = Sqrt(p)"
FUNCTION = '<domain: "local", opset_import: ["": {}]> Root (h) => (r) {{ ' + ROOT + " }}"
PLACES = {
    "the graph": (ROOT, ""),
    "a function": ("r = local.Root(h)", FUNCTION.format(18)),
    "a branch": (
        """yes = Constant<value = bool {1}>()
        r = If(yes) <then_branch = t () => (s) { p = Mul(h, h) s = Sqrt(p) },
            else_branch = e () => (n) { n = Neg(h) }>""",
        "",
    ),
    "a loop": (
        """once = Constant<value_int = 1>()
        r = Loop(once, , h) <body = b (int64 i, bool c, float16[2] v) => (bool d, float16[2] w) {
            d = Identity(c) p = Mul(v, v) w = Sqrt(p) }>""",
        "",
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_value_between_two_nodes_overflows_and_vanishes(place):
    body, functions = PLACES[place]
    text = f"g (float[2] x) => (float[2] y) {{ h = Cast<to = 10>(x) {body} y = Cast<to = 1>(r) }} {functions}"
    results = Evaluator(to_ir(parse(text, domains=', "local": 1')), []).run({"x": np.float32([300, 1e-4])})
    assert results["y"].tolist() == [np.inf, 0]


@pytest.mark.parametrize("opset", [7, 13, 21])
def test_each_step_is_rounded_as_numpy_rounds_it(opset):
    text = "g (float16[512] x) => (y) { a = Mul(x, x) b = Add(a, x) c = Div(b, a) y = Sub(c, x) }"
    x = np.random.default_rng(0).uniform(0.5, 4, 512).astype(np.float16)
    results = Evaluator(to_ir(parse(text, opset)), []).run({"x": x})
    np.testing.assert_array_equal(results["y"], (x * x + x) / (x * x) - x)


@pytest.mark.parametrize("activation", ["y = Clip(c, low, high)", "k = Clip(c, low, high) y = Mul(k, high)"])
def test_a_fused_node_rounds_once(activation):
    """Its sum is too large for float16, and its result is not."""
    text = f"g (float[1, 1, 1, 1] x) => (float[1, 1, 1, 1] y) {{ c = Conv(x, w) {activation} }}"
    model = parse(text, w=np.full((1, 1, 1, 1), 500, np.float32), low=np.float32(0), high=np.float32(6))
    result = fusion.optimize(to_ir(model), target="gfx1102", kernels="hip", fp16=True)
    assert (len(result.report.fused), result.report.nodes_after) == (1, 3)
    assert verify(to_ir(model), result.model, {"x": np.full((1, 1, 1, 1), 500, np.float32)}).error == 0


def test_it_gives_what_our_kernels_give():
    model = two_layers()
    model.graph.node[2].op_type = "HardSwish"
    half = fusion.optimize(to_ir(model), target="gfx1102", kernels="hip", fp16=True).model
    with fusion.InferenceSession(half, "emulator") as session:
        [emulated] = session.run(None, X)
    exact, rounded = (Evaluator(each, []).run(X)["y"] for each in (to_ir(model), half))
    assert relative_error(rounded, emulated) < relative_error(rounded, exact) / 10


def test_a_float16_model_that_relies_on_rounding_agrees_with_itself():
    text = "g (float16[64] x) => (float16[64] y) { a = Add(x, shift) y = Sub(a, shift) }"
    model = parse(text, shift=np.float16(1536))
    assert fusion.optimize(model, target="gfx1102", kernels="hip", verify=True).report.verification.error == 0
