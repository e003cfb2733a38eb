"""Graphs that are hard to read back, or are ours only in part. These also run on ONNX Runtime 1.24."""

import numpy as np
import onnx
import onnxruntime
import pytest

import fusion
from tests.devices import Dry
from tests.ort.support import US, WHOLLY_OURS, X, load, options_with
from tests.runtime.models import assert_matches, noise, parse, two_convs, weights

IMAGE = "float[n, 8, h, w]"
CONV = "Conv<pads = [1, 1, 1, 1]>"


def check(device, model, feed, session=None):
    session = session or load(model)
    device.launched.clear()
    assert_matches(session.run(None, feed), model, feed)
    assert device.launched
    return session


def test_a_file_that_we_fused_takes_as_many_launches_as_its_original(preferred, lines):
    check(preferred, two_convs(), {"x": X})
    launches = len(preferred.launched)
    fused = fusion.optimize(two_convs(), target="gfx1102", kernels="hip").model
    lines()
    check(preferred, fused, {"x": X})
    assert len(preferred.launched) == launches
    assert lines() == [f"a model in memory {WHOLLY_OURS}"]


def test_a_function_is_inlined_for_us(preferred, lines):
    model = parse(
        f"""g ({IMAGE} x) => ({IMAGE} y) {{ h = local.Block(x, W) y = {CONV}(h, W) }}
        <domain: "local", opset_import: ["": 17]> Block (a, w) => (b) {{ c = {CONV}(a, w) b = Relu(c) }}""",
        '"": 17, "local": 1',
        W=weights()["W"],
    )
    check(preferred, model, {"x": X})
    assert lines() == [f"a model in memory {WHOLLY_OURS}"]


def test_external_weights_and_the_ort_format(preferred, tmp_path):
    onnx.save(two_convs(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    check(preferred, two_convs(), {"x": X}, onnxruntime.InferenceSession(tmp_path / "m.onnx"))
    basic = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    load(
        two_convs(),
        options_with(optimized_model_filepath=str(tmp_path / "m.ort"), graph_optimization_level=basic),
    )
    check(preferred, two_convs(), {"x": X}, onnxruntime.InferenceSession(tmp_path / "m.ort"))


@pytest.mark.parametrize("size", [8, 256], ids=["copied", "shared with ONNX Runtime"])
def test_an_initializer_that_is_replaced_or_overridden(preferred, size):
    def product(matrix, more=""):
        return parse(
            f"g (float[n, {size}] x {more}) => (float[n, {size}] y) {{ y = MatMul(x, W) }}", W=matrix
        )

    first, second, feed = noise(size, size), noise(size, size, seed=1), {"x": noise(2, size, seed=2)}
    options, value = options_with(), onnxruntime.OrtValue.ortvalue_from_numpy(second)
    options.add_initializer("W", value)
    check(preferred, product(second), feed, load(product(first), options))

    model = product(first, f", float[{size}, {size}] W")
    session = load(model, options_with(log_severity_level=3))
    for given in ({}, {"W": second}, {}):
        check(preferred, model, feed | given, session)


@pytest.mark.parametrize("is_taken", [True, False])
def test_layers_inside_a_branch_run_on_the_gpu(preferred, lines, is_taken):
    model = parse(
        f"""g ({IMAGE} x, bool c) => ({IMAGE} y) {{
            y = If (c) <
                then_branch = a () => ({IMAGE} p) {{ t = {CONV}(x, W, B) p = Relu(t) }},
                else_branch = b () => ({IMAGE} q) {{ u = {CONV}(x, V, B) q = Relu(u) }}>
        }}""",
        **weights(),
    )
    check(preferred, model, {"x": X, "c": np.array(is_taken)})
    [line] = lines()
    assert "with 1 node on the CPU" in line and "If" in line


def test_a_node_that_we_leave_between_two_of_ours(preferred, lines):
    model = parse(
        f"""g ({IMAGE} x) => ({IMAGE} y) <int64 first = {{0}}> {{
            a = {CONV}(x, W, B)
            s = SequenceConstruct(a, x)
            b = SequenceAt(s, first)
            c = {CONV}(b, V)
            y = Add(c, a)
        }}""",
        **weights(),
    )
    check(preferred, model, {"x": X})
    assert "with 2 nodes on the CPU" in lines()[0]


def test_text_and_classical_operators_stay_with_onnx_runtime(preferred, lines):
    model = parse(
        """g (string[n] words) => (float[n] y) {
            y = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_floats = [1.0, 2.0]>(words)
        }""",
        '"": 17, "ai.onnx.ml": 2',
    )
    session = load(model)
    assert session.run(None, {"words": np.array(["b", "a"])})[0].tolist() == [2, 1]
    assert US not in session.get_providers()
    [line] = lines()
    assert "without our kernels" in line and "LabelEncoder" in line


def test_scalars_empty_tensors_and_inputs_that_are_outputs(preferred):
    model = parse(
        f"""g ({IMAGE} x, float s) => ({IMAGE} y, float t, {IMAGE} x) {{
            c = {CONV}(x, W) y = Mul(c, s) t = Neg(s)
        }}""",
        W=weights()["W"],
    )
    session = check(preferred, model, {"x": X, "s": np.array(2, np.float32)})
    y, t, _ = session.run(None, {"x": X[:0], "s": np.array(2, np.float32)})
    assert y.shape == (0, 8, 5, 6) and t.shape == () and t == -2


def test_products_stay_joined_when_onnx_runtime_makes_gemms_of_some(preferred):
    tokens = "float[1, 6, 16]"
    model = parse(
        f"""g ({tokens} x) => ({tokens} y) {{
            a = MatMul(x, Q) q = Add(a, B) k = MatMul(x, K) b = MatMul(x, V) v = Add(b, B)
            y = Sum(q, k, v)
        }}""",
        **{name: noise(16, 16, seed=seed) for seed, name in enumerate("QKV")},
        B=noise(16),
    )
    feed, direct = {"x": noise(1, 6, 16)}, fusion.InferenceSession(model, Dry())
    direct.run(None, feed)
    check(preferred, model, feed)
    assert len(preferred.launched) == direct.stats.launches
