"""What float16 cannot hold stays in float32, and no more than that.

Each model runs with every float16 value rounded, and each element of its result is checked.
"""

import re

import numpy as np
import onnx_ir as ir
import pytest

import fusion
from fusion.files.interop import to_ir
from fusion.passes.precision.operators import is_layer
from fusion.verify.execution import Evaluator
from tests.files.models import parse
from tests.support import MODEL_TOLERANCE, run_on_onnxruntime

f32, i64 = np.float32, np.int64
CONSTANTS = {
    "eye": np.eye(4, dtype=f32),
    "mean": np.full((4, 4), 0.25, f32),
    "small": np.eye(4, dtype=f32) / 1000,
    "taps": np.eye(4, dtype=f32).reshape(4, 4, 1),
    "rates": f32([[1, 0.3, 0.07, 0.011]]),
    "epsilons": f32([1e-8, 1e-3, 1e-3, 1e-3]),
    "by_channel": f32([[1e-8], [1e-3], [1e-3], [1e-3]]),
    "factors": f32([[1e-8], [1], [1], [1]]),
    "keep": np.tri(4, k=-1, dtype=bool),
    "causal": np.triu(np.full((4, 4), -1e9, f32)),
    "mild": np.triu(np.full((4, 4), -1e4, f32)),
    "ones": np.ones(4, f32),
    "zeros": np.zeros(4, f32),
    "lowest": np.finfo(f32).min,
    "lowest_half": f32(-65504),
    **{name: f32(each) for name, each in {"zero": 0, "one": 1, "two": 2, "half": 0.5, "six": 6}.items()},
    **{name: f32(each) for name, each in {"tiny": 1e-12, "slight": 1e-4, "huge": 1e8}.items()},
    **{name: i64(each) for name, each in {"first": [0], "last": [-1], "start": 0, "step": 1}.items()},
    "column": i64([-1, 1]),
    "square": i64([4, 4]),
}
FUNCTIONS = """
<domain: "local", opset_import: ["": 18]> Square (v) => (w) { w = Mul(v, v) }
<domain: "local", opset_import: ["": 18]> Decibels (v) => (w) { w = Log(v) }
"""
NOISE = np.random.default_rng(0).standard_normal((1, 4, 4)).astype(f32)
LOUD, NEGATIVE = np.abs(NOISE) * 100 + 300, -np.abs(NOISE)
LOOP = """Loop(turns, , {}) <body = g (int64 i, bool c, float[1, 4, 4] v) => (bool d, float[1, 4, 4] w) {{
    d = Identity(c) {} }}>"""


def build(body, feeds, opset=18):
    kinds = {"float32": "float", "int32": "int32", "int64": "int64", "uint8": "uint8", "bool": "bool"}
    inputs = ", ".join(f"{kinds[each.dtype.name]}{list(each.shape)} {name}" for name, each in feeds.items())
    words = set(re.findall(r"\w+", body))
    constants = {name: each for name, each in (CONSTANTS | {"turns": i64(2)}).items() if name in words}
    functions, domains = (FUNCTIONS, ', "local": 1') if "local" in words else ("", "")
    return parse(f"g ({inputs}) => (y) {{ {body} }} {functions}", opset, domains=domains, **constants)


def halve(model):
    return fusion.optimize(to_ir(model), target="gfx1102", kernels="hip", fp16=True)


def assert_right(body, feeds, opset=18):
    model = build(body, feeds, opset)
    result = halve(model)
    [expected] = run_on_onnxruntime(model, feeds)
    assert np.isfinite(expected).all()
    tolerance = MODEL_TOLERANCE["float16"]
    floor = min(np.abs(expected).max() / 10, 1) * tolerance
    np.testing.assert_allclose(Evaluator(result.model, []).run(feeds)["y"], expected, tolerance, floor)
    again = halve(result.model)
    assert ir.to_proto(again.model) == ir.to_proto(result.model)
    return result


WIDE = {
    "a power": "p = Pow(a, two) m = MatMul(p, mean) y = Log(m)",
    "a square": "p = Mul(a, a) y = MatMul(p, small)",
    "a square of a transposed value": "t = Abs(a) p = Mul(a, t) y = MatMul(p, small)",
    "an exponential": """h = MatMul(a, small) k = Constant<value_float = 40.0>() s = Mul(h, k) e = Exp(s)
        y = MatMul(e, small)""",
    "a clipped exponential": """k = Constant<value_float = 10.5>() c = Clip(a, zero, k) e = Exp(c)
        w = Add(mean, mean) y = MatMul(e, w)""",
    "a sum of squares": "s = ReduceSumSquare(a, first) y = MatMul(s, small)",
    "a product": "s = ReduceProd(a, last) t = Expand(s, square) y = MatMul(t, small)",
    "a sum": """n = Constant<value_ints = [300, 4, 4]>() t = Expand(a, n) s = ReduceSum(t, first)
        y = MatMul(s, small)""",
    "a running sum": """n = Constant<value_ints = [300, 4, 4]>() t = Expand(a, n) s = CumSum(t, start)
        y = MatMul(s, small)""",
    "an Einsum": 'p = Einsum<equation = "bij,bkj->bik">(a, a) y = MatMul(p, small)',
    "a quotient": "r = Neg(a) z = Relu(r) d = Add(z, slight) q = Div(a, d) y = MatMul(q, small)",
    "a large factor": "p = Mul(a, huge) m = MatMul(p, small) y = MatMul(m, small)",
    "a small factor": "p = Mul(a, tiny) m = MatMul(p, mean) y = Mul(m, huge)",
    "through layers": """p = Pow(a, two) m = Conv(p, taps) r = Relu(m) t = Transpose<perm = [0, 2, 1]>(r)
        y = MatMul(t, small)""",
    "beside an ordinary value": "p = Pow(a, two) c = Concat<axis = 1>(a, p) y = MatMul(c, small)",
    "through a sequence": """p = Pow(a, two) s = SequenceConstruct(p) t = SequenceAt(s, start)
        y = MatMul(t, small)""",
    "from a function": "p = local.Square(a) y = MatMul(p, small)",
    "from a branch": """m = ReduceMax<keepdims = 0>(x) c = Greater(m, zero) p = If(c) <
        then_branch = t () => (u) { u = Mul(a, a) }, else_branch = e () => (v) { v = Neg(a) }>
        y = MatMul(p, small)""",
    "into a loop": "p = Pow(a, two) y = " + LOOP.format("p", "w = MatMul(v, small)"),
    "round a loop": "y = " + LOOP.format("a", "m = MatMul(v, mean) w = Mul(m, m)"),
}


@pytest.mark.parametrize("name", WIDE)
def test_a_wide_value_is_not_narrowed(name):
    assert_right(f"a = MatMul(x, eye) {WIDE[name]}", {"x": LOUD})


SMALL = {
    "an epsilon among larger ones": "r = Relu(a) d = Add(r, by_channel) y = Div(r, d)",
    "along another axis": "r = Relu(a) d = Add(r, epsilons) y = Log(d)",
    "as a bound": "d = Max(a, by_channel) y = Log(d)",
    "before a layer": "r = Relu(a) d = Add(r, epsilons) m = MatMul(d, eye) y = Log(m)",
    "before a mean": "r = Relu(a) d = Add(r, by_channel) m = ReduceMean(d, last) y = Reciprocal(m)",
    "folded into a bias": "r = Relu(a) c = Conv(r, taps) d = Add(c, by_channel) y = Log(d)",
    "folded into weights": "c = Mul(a, factors) n = Neg(c) y = Log(n)",
    "made by folding": "r = Relu(a) d = Add(r, slight) e = Mul(d, slight) y = Log(e)",
    "in a BatchNormalization": """r = Relu(a) d = BatchNormalization(r, ones, epsilons, zeros, ones)
        y = Log(d)""",
    "as a variance": """r = Abs(a) s = Sub(r, r) d = Add(s, slight)
        y = BatchNormalization<epsilon = 1e-12>(d, ones, zeros, zeros, epsilons)""",
    "as a divisor": "r = Relu(a) y = Div(r, epsilons)",
    "scaled back up": "c = Mul(a, factors) r = Abs(c) s = Gather<axis = 1>(r, first) y = Mul(s, huge)",
    "as a threshold": "r = Relu(a) l = Less(r, epsilons) y = Cast<to = 1>(l)",
    "in an output": "r = Abs(a) s = Mul(r, factors) y = Gather<axis = 1>(s, first)",
    "read in a function": "r = Relu(a) d = Add(r, by_channel) y = local.Decibels(d)",
    "through an activation": "r = Relu(a) d = Add(r, epsilons) t = Tanh(d) y = Log(t)",
    "in a length": "r = Relu(a) d = Add(r, epsilons) u = LpNormalization<axis = 1>(d) y = MatMul(u, eye)",
    "a square before its root": "s = Mul(a, slight) p = Mul(s, s) m = MatMul(p, eye) y = Sqrt(m)",
    "a tail": "k = Constant<value_float = 30.0>() b = Sub(a, k) s = Softplus(b) y = Log(s)",
    "a mixture of probabilities": """k = Constant<value_floats = [0.0, -30.0, -30.0, -30.0]>()
        b = Add(a, k) s = Softmax(b) m = MatMul(s, eye) y = Log(m)""",
}


@pytest.mark.parametrize("name", SMALL)
def test_a_small_number_that_matters_is_kept(name):
    assert_right(f"a = Conv(x, taps) {SMALL[name]}", {"x": NEGATIVE})


MASKS = {
    "added": "s = Add(a, causal)",
    "small enough to hold": "s = Add(a, mild)",
    "chosen": "s = Where(keep, a, lowest)",
    "float16's own lowest, twice": "t = Where(keep, a, lowest_half) s = Add(t, t)",
    "multiplied": "k = Cast<to = 1>(keep) d = Sub(one, k) t = Mul(a, k) n = Mul(d, lowest) s = Add(t, n)",
    "filled": "z = Shape(a) f = ConstantOfShape<value = float[1] {-1e9}>(z) u = Trilu(f) s = Add(a, u)",
    "an input": "s = Add(a, mask)",
    "before a layer": "t = Add(a, causal) s = MatMul(t, eye)",
    "a Gemm's constant addend": "t = Squeeze(a, first) s = Gemm(t, eye, causal)",
    "a Gemm's addend from outside": "t = Squeeze(a, first) s = Gemm(t, eye, mask)",
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_hides_even_a_whole_row(name):
    body = f"a = MatMul(x, eye) {MASKS[name]} p = Softmax(s) y = MatMul(p, a)"
    result = assert_right(body, {"x": NOISE, "mask": CONSTANTS["causal"]})
    assert [node for node in result.model.graph if is_layer(node)][-1].outputs[0].dtype == ir.DataType.FLOAT16


@pytest.mark.parametrize("mask", ["causal", "mild", "mask"])
def test_a_mask_of_the_attention_operator(mask):
    body = f"a = MatMul(x, eye) y = Attention(a, a, a, {mask})"
    assert_right(body, {"x": NOISE[None], "mask": CONSTANTS["causal"]}, opset=23)


PLACES = np.arange(0, 70_000, 7001)
POSITIONS = {
    "a Range": ("r = Range(start, n, step) p = Cast<to = 1>(r)", {"n": np.array(2050)}),
    "integers": ("p = Cast<to = 1>(n)", {"n": PLACES}),
    "a running count": ("f = Cast<to = 1>(n) p = CumSum(f, start)", {"n": np.ones(2050, bool)}),
}
USES = {
    "a product and Cos": "m = MatMul(c, rates) y = Cos(m)",
    "learned rates": "w = MatMul(x, eye) m = Mul(c, w) y = Sin(m)",
    "two layers": "m = MatMul(c, rates) k = MatMul(m, eye) y = Sin(k)",
    "differences": "m = MatMul(c, rates) k = Mul(c, rates) d = Sub(m, k) y = Add(d, one)",
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("source", POSITIONS)
def test_positions_stay_exact(source, use):
    body, feeds = POSITIONS[source]
    assert_right(f"{body} c = Reshape(p, column) {USES[use]}", feeds | {"x": CONSTANTS["rates"]})


def test_times_given_as_floats_stay_exact():
    assert_right("m = MatMul(x, rates) y = Cos(m)", {"x": f32([[999.3], [2049]])})


def test_a_grid_stays_exact():
    image = np.random.default_rng(0).standard_normal((1, 1, 2, 4000)).astype(f32)
    body = "w = Constant<value = float[2, 2] {1, 0, 0, 1}>() g = MatMul(x, w) y = GridSample(image, g)"
    assert_right(body, {"x": np.tanh(NOISE).reshape(1, 2, 4, 2), "image": image})


def test_a_scatter_with_a_reduction_still_runs_on_onnx_runtime():
    body = """a = MatMul(x, eye) i = Constant<value = int64[1, 1] {0}>() n = Neg(a)
        s = ScatterND<reduction = "max">(a, i, n) y = MatMul(s, mean)"""
    assert_right(body, {"x": NOISE})


CENTRED = "m = ReduceMean(p, last) c = Sub(p, m)"
BACK = {
    "Log": "b = Log(p)",
    "Sqrt": "b = Sqrt(p)",
    "Tanh": "b = Tanh(p)",
    "Clip": "b = Clip(p, zero, six)",
    "LayerNormalization": "b = LayerNormalization(p, ones)",
    "a spelled LayerNorm": f"""{CENTRED} q = Pow(c, two) v = ReduceMean(q, last) e = Add(v, tiny)
        s = Sqrt(e) b = Div(c, s)""",
    "TensorFlow's": f"""{CENTRED} q = Mul(c, c) v = ReduceMean(q, last) e = Add(v, tiny) s = Sqrt(e)
        i = Reciprocal(s)
        l = Mul(p, i) r = Mul(m, i) b = Sub(l, r)""",
    "RMSNorm": """q = Pow(p, two) v = ReduceMean(q, last) e = Add(v, tiny) s = Sqrt(e) i = Div(one, s)
        b = Mul(p, i)""",
    "a unit length": "n = ReduceL2(p, last) e = Clip(n, tiny) s = Expand(e, square) b = Div(p, s)",
    "a spelled Softmax": """t = Tanh(a) k = Mul(t, a) h = MatMul(k, small) e = Exp(h)
        s = ReduceSum(e, last) b = Div(e, s)""",
    "a spelled Sigmoid": "n = Neg(p) e = Exp(n) d = Add(e, one) b = Div(one, d)",
    "a squared gate": "s = Sigmoid(a) q = Pow(s, two) b = Mul(a, q)",
    "a sum of few": "t = Concat<axis = 0>(a, a) b = ReduceSum(t, first)",
    "pixels": "k = Cast<to = 2>(x) b = Cast<to = 1>(k)",
    "activated positions": "k = Cast<to = 7>(x) f = Cast<to = 1>(k) m = MatMul(f, small) b = Relu(m)",
}


@pytest.mark.parametrize("name", BACK)
def test_a_layer_is_float16_once_the_range_is_back(name):
    result = assert_right(f"a = MatMul(x, eye) p = Pow(a, two) {BACK[name]} y = MatMul(b, eye)", {"x": LOUD})
    assert [node for node in result.model.graph if is_layer(node)][-1].outputs[0].dtype == ir.DataType.FLOAT16


@pytest.mark.parametrize(
    "ending", ["y = Conv(r, taps)", "n = ReduceL2(r, last) e = Max(n, tiny) y = Div(r, e)"]
)
def test_tiny_weights_and_biases_among_trained_ones_do_not_matter(ending):
    weights, bias = NOISE.reshape(4, 4, 1).copy(), f32([1e-9, -0.3, 0.2, 0.5])
    weights[0], weights[1, 1] = 1e-12, 1e-9
    text = f"g (float[1, 4, 4] x) => (y) {{ c = Conv(x, w, b) r = Relu(c) {ending} }}"
    constants = {name: CONSTANTS[name] for name in ("taps", "last", "tiny")}
    report = halve(parse(text, opset=18, w=weights, b=bias, **constants)).report
    assert (report.kept_in_float32, report.fused[0].chain) == ((), "Conv+bias+Relu")


def test_the_report_says_where_the_range_was_left():
    model = build("p = Pow(x, two) r = Relu(p) y = MatMul(r, small)", {"x": LOUD})
    [kept] = halve(model).report.kept_in_float32
    assert (kept.node, kept.op_type, kept.overflows) == ("y", "MatMul", False)
    assert kept.reason.endswith("from Pow 'p'")
