"""Whole models, as ONNX Runtime's quantizer writes them."""

import click
import numpy as np
import onnx
import pytest
import quantizing
import reference
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quant_pre_process

import fusion
from fusion.commands.summary import summarize
from tests.devices import Dry
from tests.fusions.contract import assert_the_report_is_what_runs, parse
from tests.quantized.support import run
from tests.runtime.operators.support import DEVICE
from tests.support import installed, relative_error, run_on_onnxruntime

TOLERANCE = 2e-2
NETS = {
    "residual": """(float[n, 3, 24, 24] x, float[16, 3, 7, 7] A, float[16] B, float[16, 16, 3, 3] C,
        float[32, 16, 1, 1] D, float[32, 16, 1, 1] E, float[32, 1, 3, 3] F, float[10, 32] G,
        float[10] H) => (y) <float zero = {0}, float six = {6}> {
        a = Conv<strides = [2, 2], pads = [3, 3, 3, 3]>(x, A, B)  b = Relu(a)
        p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(b)
        c = Conv<pads = [1, 1, 1, 1]>(p, C, B)  r = Relu(c)  d = Conv(r, D)  e = Conv(p, E)
        s = Add(d, e)  t = Relu(s)
        f = Conv<group = 32, pads = [1, 1, 1, 1]>(t, F)  u = Clip(f, zero, six)  v = Add(u, t)
        m = GlobalAveragePool(v)  l = Flatten(m)  y = Gemm<transB = 1>(l, G, H) }""",
    "detector": """(float[1, 16, 12, 12] x, float[32, 16, 3, 3] A, float[32] B, float[16, 16, 3, 3] C,
        float[8, 48, 1, 1] D) => (y) <float[4] twice = {1, 1, 2, 2}> {
        a = Conv<pads = [1, 1, 1, 1]>(x, A, B)  g = Sigmoid(a)  s = Mul(a, g)
        left, right = Split<axis = 1>(s)
        c = Conv<pads = [1, 1, 1, 1]>(right, C)  l = LeakyRelu<alpha = 0.1>(c)
        j = Concat<axis = 1>(left, right, l)  u = Resize(j, , twice)  y = Conv(u, D) }""",
    "transformer": """(float[n, 6, 32] x, float[32, 32] Q, float[32, 32] K, float[32, 32] V, float[32] B,
        float[32] G) => (y) {
        l = LayerNormalization(x, G, B)  p = MatMul(l, Q)  q = Add(p, B)  k = MatMul(l, K)  v = MatMul(l, V)
        t = Transpose<perm = [0, 2, 1]>(k)  s = MatMul(q, t)  w = Softmax<axis = -1>(s)  a = MatMul(w, v)
        o = MatMul(a, Q)  y = Add(o, x) }""",
}


def results_of(model, feed):
    return run(model, feed).results


def weights_of(model):
    return {(each.data_type, each.raw_data) for each in model.graph.initializer if np.prod(each.dims) > 32}


def launches_of(model, feed):
    with fusion.InferenceSession(model, Dry(), cpu_fallback=False, kernels="hip") as session:
        session.run(None, feed)
        return session.stats.launches


def assert_each_layer_agrees(model, feed):
    shares, steps = zip(*quantizing.layer_by_layer(model, feed, results_of), strict=True)
    assert max(shares) < 2e-3
    assert max(steps) <= 2  # one in the layer, which the ratio of a residual's scales may double


@pytest.mark.parametrize("way", quantizing.WAYS)
@pytest.mark.parametrize("name", NETS)
def test_a_quantized_net_agrees_and_its_file_stays_quantized(name, way):
    original, feed = parse(NETS[name])
    model = quantizing.quantized(original, way, [feed])
    [expected] = run_on_onnxruntime(model, feed)
    result = fusion.optimize(model, target="gfx1102", kernels="hip")

    assert weights_of(result.model) == weights_of(model) != set()
    np.testing.assert_array_equal(run_on_onnxruntime(result.model, feed)[0], expected)
    assert fusion.check(result.model, cpu_fallback=False).ok

    layers = [each for each in result.report.fusions if each.kind in ("conv", "matmul")]
    assert layers and all(each.fused and each.kernel.startswith("integer") for each in layers)
    if DEVICE == "emulator":
        assert_the_report_is_what_runs(result.model, result.report, feed)
    assert relative_error(results_of(result.model, feed)[0], expected) <= TOLERANCE
    assert_each_layer_agrees(model, feed)
    if name == "residual":
        assert launches_of(model, feed) <= launches_of(original, feed) + 5


def test_a_quantized_net_runs_under_fp16_too():
    original, feed = parse(NETS["transformer"])
    model = quantizing.quantized(original, "dynamic")
    assert (
        relative_error(run(model, feed, fp16=True).results[0], run_on_onnxruntime(model, feed)[0])
        <= TOLERANCE
    )


def test_the_summary_says_that_quantized_convolutions_are_fused_at_load():
    original, feed = parse(NETS["residual"])
    report = fusion.optimize(
        quantizing.quantized(original, "QDQ", [feed]), target="gfx1102", kernels="hip"
    ).report
    text = click.unstyle("\n".join(summarize(report)))
    assert "5 quantized convolutions: kept as they are, and fused at load." in text
    assert "integer implicit GEMM" in text and "Not fused" not in text and "No node on the CPU" in text


@pytest.mark.ci
@pytest.mark.parametrize("way", ["QDQ", "QOperator, per channel", "dynamic"])
def test_a_pretrained_classifier_agrees_in_each_layer(way, tmp_path):
    original = onnx.load(installed("FUSE_TEST_CORPUS", "the corpus") / "ppocr_v2_cls.onnx")
    onnx.save(onnx.version_converter.convert_version(original, 13), path := tmp_path / "float.onnx")
    quant_pre_process(path, path, skip_symbolic_shape=True)
    feed = {"x": reference.page(192)[:, :, :48].copy()}
    assert_each_layer_agrees(quantizing.quantized(onnx.load(path), way, [feed]), feed)


@pytest.mark.ci
def test_minilm_as_it_is_published_quantized_agrees():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    ids = np.array([[101, 1037, 3899, 3216, 2408, 1996, 2395, 2012, 2305, 1012, 102]])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    assert relative_error(results_of(path, feed)[0], run_on_onnxruntime(path, feed)[0]) <= TOLERANCE
    assert_each_layer_agrees(onnx.load(path), feed)
