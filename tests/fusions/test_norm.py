"""LayerNorm and RMSNorm however they are spelled, and Softmax, which shares their kernel."""

import re

import numpy as np
import pytest

from tests.fusions.support import refusal, run
from tests.runtime.operators.support import check, noise

X = {"x": noise(2, 5, 24) * 2 + 1}
CONSTANTS = {"g": noise(24), "b": noise(24, seed=1), "last": np.array([-1])} | {
    name: np.float32(number)
    for name, number in {
        "e": 0.01,
        "one": 1,
        "two": 2,
        "n": 24,
        "zero": 0,
        "minus": -0.5,
        "fix": 24 / 23,
    }.items()
}
CENTRED = "m = ReduceMean(x, last) d = Sub(x, m)"
ROOT = f"{CENTRED} p = Pow(d, two) v = ReduceMean(p, last) s = Add(v, e) r = Sqrt(s)"
SQUARES = "p = Mul(x, x) v = ReduceMean(p, last) s = Add(e, v)"
SPELLINGS = {
    "the operator": "y = LayerNormalization(x, g, b)",
    "the operator over two axes": "y = LayerNormalization<axis = 1>(x, g)",
    "PyTorch's": f"{ROOT} q = Div(d, r) t = Mul(q, g) y = Add(t, b)",
    "with no weights": f"{ROOT} y = Div(d, r)",
    "with only a bias": f"{ROOT} q = Div(d, r) y = Sub(q, b)",
    "TensorFlow's": f"""{ROOT} i = Reciprocal(r) f = Mul(i, g) t = Mul(x, f) u = Mul(m, f) w = Sub(b, u)
        y = Add(t, w)""",
    "Flax's": """m = ReduceMean(x, last) p = Mul(x, x) a = ReduceMean(p, last) c = Mul(m, m) v = Sub(a, c)
        k = Max(zero, v) s = Add(k, e) i = Pow(s, minus) f = Mul(i, g) d = Sub(x, m) t = Mul(d, f)
        y = Add(t, b)""",
    "by sums": """t = ReduceSum(x, last) m = Div(t, n) d = Sub(x, m) p = ReduceSumSquare(d, last)
        v = Div(p, n)
        s = Add(v, e) r = Sqrt(s) y = Div(d, r)""",
    "unbiased": f"""{CENTRED} p = Mul(d, d) a = ReduceMean(p, last) v = Mul(a, fix) s = Add(v, e)
        r = Sqrt(s) y = Div(d, r)""",
    "RMS, the operator": "y = RMSNormalization(x, g)",
    "RMS, Llama's": f"{SQUARES} r = Sqrt(s) i = Div(one, r) q = Mul(x, i) y = Mul(g, q)",
    "RMS, by the root of a reciprocal": f"""{SQUARES} i = Reciprocal(s) r = Sqrt(i) q = Mul(x, r)
        y = Mul(q, g)""",
}


@pytest.mark.parametrize("fp16", [False, True], ids=["float32", "float16"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_between_two_layers_is_one_launch(name, fp16):
    body = f"x = MatMul(input, first) {SPELLINGS[name]} z = MatMul(y, first)"
    feed, first = {"input": noise(2, 5, 24)}, {"first": noise(24, 24) / 4}
    outcome = run(body, feed, CONSTANTS | first, outputs="z", opset=23, fp16=fp16)
    assert outcome.launches[fp16 : 3 + fp16] == ["gemm", "row_norm", "gemm"]
    assert [each.fused for each in outcome.fusions if each.kind == "norm"] == [True]


NEAR_MISSES = {
    "epsilon after the root": f"""{CENTRED} p = Mul(d, d) v = ReduceMean(p, last) r = Sqrt(v)
        s = Add(r, e) y = Div(d, s)""",
    "not centred again": f"{ROOT} y = Div(x, r)",
    "multiplied by the root": f"{ROOT} y = Mul(d, r)",
    "the mean of another axis": ROOT.replace("ReduceMean(x, last)", "ReduceMean(x, middle)")
    + " q = Div(x, r) y = Sub(q, m)",
    "fourth powers": f"""{CENTRED} o = Mul(d, d) p = Mul(o, o) v = ReduceMean(p, last) r = Sqrt(v)
        y = Div(d, r)""",
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not_taken(name):
    assert "row_norm" not in run(NEAR_MISSES[name], X, CONSTANTS | {"middle": np.array([1])}).launches


def test_a_variance_that_is_also_an_output():
    outcome = run(SPELLINGS["PyTorch's"], X, CONSTANTS, outputs="y v")
    assert "its inner value 'v' is also wanted" in refusal(outcome, "norm")


def test_weights_that_add_an_axis_stay_outside():
    outcome = run(f"{ROOT} q = Div(d, r) y = Mul(q, wide)", X, CONSTANTS | {"wide": noise(3, 1, 1, 24)})
    assert outcome.launches == ["row_norm", "elementwise"]


@pytest.mark.parametrize("outputs", ["y", "y x", "x y"])
@pytest.mark.parametrize("shape", [(2, 5, 24), (5, 1), (24,), (3, 1, 1, 24)], ids=str)
@pytest.mark.parametrize("name", ["the operator", "PyTorch's"])
def test_the_add_before_it_may_broadcast_and_be_wanted(name, shape, outputs):
    feed = {"a": X["x"], "other": noise(*shape)}
    outcome = run(f"x = Add(other, a) {SPELLINGS[name]}", feed, CONSTANTS, outputs=outputs)
    assert outcome.launches == ["row_norm"] or (shape == (5, 1) and outcome.launches == ["copy", "row_norm"])


def test_a_scale_that_is_computed_from_the_sum():
    body = "s = Add(x, x) w = Relu(s) y = LayerNormalization(s, w)"
    assert run(body, X).launches[-1] == "row_norm"


def test_two_spelled_norms_in_a_row():
    second = re.sub(r"\b([mdpvsrqt])\b", r"\g<1>1", SPELLINGS["PyTorch's"]).replace("(x", "(y0")
    first = SPELLINGS["PyTorch's"].replace("y = ", "y0 = ")
    assert run(f"{first} {second}", X, CONSTANTS).launches == ["row_norm"] * 2


@pytest.mark.parametrize("fp16", [False, True], ids=["float32", "float16"])
@pytest.mark.parametrize("shape", [(2, 5, 24), (5, 24), (3, 1, 5, 24)], ids=str)
def test_positions_that_are_added_for_the_queries(shape, fp16):
    body = """s = Sin(places) x = MatMul(input, w) y = LayerNormalization(x, g, b) t = Add(y, s)
        q = MatMul(t, w) v = MatMul(y, u)"""
    feed, weights = (
        {"input": X["x"], "places": noise(*shape)},
        {"w": noise(24, 24) / 4, "u": noise(24, 24, seed=1) / 4},
    )
    outcome = run(body, feed, CONSTANTS | weights, outputs="q v", fp16=fp16)
    assert [each.chain for each in outcome.fusions if each.kind == "norm"] == ["LayerNormalization+Add"]
    assert outcome.launches.count("gemm") == 2 + (len(shape) > 3)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("operator", ["Softmax(x)", "LogSoftmax(x)", "LayerNormalization(x, g)"])
@pytest.mark.parametrize(
    ("rows", "length"), [(3, 8), (3, 1), (40, 384), (2, 1001), (1024, 27), (2, 4096), (1, 8200), (1, 9001)]
)
def test_a_row_that_registers_hold_or_do_not(rows, length, operator, dtype):
    assert check(f"y = {operator}", {"x": noise(rows, length) * 2}, {"g": noise(length)}, dtype=dtype) == 1
