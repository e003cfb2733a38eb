"""With inputs, `fp16` keeps in float32 the nodes that overflow on them, and says which."""

import json
import logging

import numpy as np
import pytest

import fusion
from fusion.files.interop import to_ir
from fusion.verify.comparison import verify
from tests.files.models import fuse, parse, write

WEIGHTS = {
    name: np.eye(2, dtype=np.float32) * gain for name, gain in {"up": 900, "down": 1 / 900, "same": 1}.items()
}
LOUD, QUIET = ({"x": np.float32([[1, size]])} for size in (100, 10))
CORE = "[grow] g = MatMul({0}, up) [shrink] {1} = MatMul(g, down)"
IF = """m = ReduceMax<keepdims = 0>(x) zero = Constant<value_float = 0.0>() c = {}(m, zero)
    b = If(c) <then_branch = t () => (u) {{ {} }}, else_branch = e () => (v) {{ {} }}>"""
LOOP = """n = Constant<value_int = {}>()
    b = Loop(n, , a) <body = l (int64 i, bool k, float[1, 2] s) => (bool d, float[1, 2] u) {{
        d = Identity(k) {} }}>"""
PLACES = {
    "the graph": CORE.format("a", "b"),
    "then": IF.format("Greater", CORE.format("a", "u"), "v = MatMul(a, same)"),
    "else": IF.format("Less", "u = MatMul(a, same)", CORE.format("a", "v")),
    "a Loop": LOOP.format(2, CORE.format("s", "u")),
    "a Scan": f"""b = Scan(a) <num_scan_inputs = 1, scan_output_axes = [0],
        body = l (float[2] s) => (float[2] u) {{ {CORE.format("s", "u")} }}>""",
}


def between_layers(body):
    text = f"g (float[1, 2] x) => (float[1, 2] y) {{ a = MatMul(x, same) {body} y = MatMul(b, same) }}"
    return parse(text, **WEIGHTS)


def halve(model, inputs):
    return fusion.optimize(to_ir(model), target="gfx1102", kernels="hip", fp16=True, inputs=inputs)


def overflowing(result):
    return [each.node for each in result.report.kept_in_float32 if each.overflows]


@pytest.mark.parametrize("place", PLACES)
def test_just_the_nodes_that_overflow_stay(place):
    model = between_layers(PLACES[place])
    unaware, aware = halve(model, QUIET), halve(model, LOUD)
    assert unaware.report.kept_in_float32 == ()
    with pytest.raises(fusion.VerificationError, match="infinity"):
        verify(to_ir(model), unaware.model, LOUD)
    assert overflowing(aware) == ["grow", "shrink"]
    assert len(aware.report.kept_in_float32) == 2
    assert verify(to_ir(model), aware.model, LOUD).error < 1e-3


def test_a_loop_that_takes_no_turn_overflows_nowhere():
    assert overflowing(halve(between_layers(LOOP.format(0, CORE.format("s", "u"))), LOUD)) == []


@pytest.mark.parametrize(("size", "nodes"), [(1e5, ["y"]), (-np.inf, [])])
def test_an_input_may_overflow_but_infinity_does_not(size, nodes):
    model = parse("g (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, same) }", opset=7, **WEIGHTS)
    assert overflowing(halve(model, {"x": np.float32([[1, 2], [3, size]])})) == nodes


def test_the_summary_the_report_and_the_log_name_them(tmp_path, caplog):
    model = between_layers("t = MatMul(x, up) [gate] p = Mul(a, t) [shrink] b = MatMul(p, down)")
    np.save(tmp_path / "x.npy", QUIET["x"])
    flags = ["--fp16", "--input", tmp_path / "x.npy", "--report", tmp_path / "r.json"]
    with caplog.at_level(logging.INFO, "fusion"):
        summary = fuse(write(model, tmp_path / "m.onnx"), *flags).stdout
    assert "Mul     gate    it overflows float16 on the given input" in summary
    assert "Mul 'gate' stays in float32: it overflows float16 on the given input" in caplog.messages
    kept = json.loads((tmp_path / "r.json").read_text())["kept_in_float32"]
    assert [(each["node"], each["overflows"]) for each in kept] == [("gate", True), ("shrink", True)]


def test_a_model_that_does_not_run_is_an_error():
    model = parse(
        "g (float[1, 2] x) => (y) { a = MatMul(x, same) y = my.Op(a) }", domains=', "my": 1', **WEIGHTS
    )
    with pytest.raises(fusion.ModelError, match=r"cannot look for overflows: .*my"):
        halve(model, LOUD)
