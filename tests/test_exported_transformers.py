"""Hugging Face's transformers as PyTorch exports them, narrow and with two layers; and pretrained ones."""

import runpy
import subprocess
from collections import Counter
from unittest import mock

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnxruntime.transformers import optimizer

import fusion
from tests.devices import Dry, Logged
from tests.fusions.support import assert_same
from tests.support import MODEL_TOLERANCE, REPOSITORY, installed, run_on_onnxruntime

pytestmark = pytest.mark.ci

EXPORTS = ("torchscript:14", "torchscript:17", "dynamo:18", "dynamo:23")
"""Norms spelled out, and as operators; attention spelled in two ways, and as an operator."""
ENCODER, DETR = {"attention": 2, "norm": 5}, {"attention": 6, "norm": 11}
FIXED = [f"{name}:torchscript:17:fixed" for name in ("bert", "clip_text", "whisper", "detr", "swin")]
DETECTORS = [f"{name}:torchscript:17{sizes}" for name in ("rt_detr", "d_fine") for sizes in ("", ":fixed")]
WHOLE = [*FIXED, *DETECTORS, "swin:torchscript:17", "bert:dynamo:23:fixed", "rf_detr:dynamo:18"]


def export(folder, exports):
    python = installed("FUSE_TEST_TORCH_PYTHON", "a Python with torch, transformers and onnxscript")
    subprocess.run(
        [python, REPOSITORY / "benchmarks" / "export_transformers.py", folder, *exports], check=True
    )
    return {each: folder / f"{each.replace(':', '_')}.onnx" for each in exports}


def run_in_one_piece(model, feed, **options):
    """The results, and the launches. A piece is recorded as one graph."""
    device = Logged()
    with (
        mock.patch.object(device, "record", wraps=device.record) as record,
        fusion.InferenceSession(model, device, cpu_fallback=False, **options) as session,
    ):
        results = session.run(None, feed)
    assert record.call_count == 1
    return results, device.launched


@pytest.mark.parametrize("name", ["bert", "vit", "dinov2", "clip_text", "clip_vision", "whisper", "detr"])
def test_every_attention_and_norm_is_fused_and_right(name, tmp_path):
    for path in export(tmp_path, [f"{name}:{each}" for each in EXPORTS]).values():
        feed = dict(np.load(path.with_suffix(".npz")))
        expected = run_on_onnxruntime(path, feed)
        for dtype, tolerance in MODEL_TOLERANCE.items():
            result = fusion.optimize(path, target="gfx1102", kernels="hip", fp16=dtype == "float16")
            entries = [each for each in result.report.fusions if each.kind in ENCODER]
            assert Counter(each.kind for each in entries) == (DETR if name == "detr" else ENCODER)
            assert all(each.fused for each in entries)

            results, launched = run_in_one_piece(result.model, feed)
            assert_same(results, expected, tolerance)
            places = [at for at, call in enumerate(launched) if call.kernel.name == "attention"]
            first = name == "detr"  # whose decoder starts before its encoder
            assert places[first + 1] - places[first] == 7, path.name


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return export(tmp_path_factory.mktemp("exports"), WHOLE)


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_model_stays_on_the_device(name, exported):
    model, feed = onnx.load(exported[name]), dict(np.load(exported[name].with_suffix(".npz")))
    assert_same(run_in_one_piece(model, feed)[0], run_on_onnxruntime(model, feed), MODEL_TOLERANCE["float32"])


def with_its_queries_fed(model, feed):
    """Rounding lets a detector choose other queries, so they become an input, and its scores an output."""
    choice = next(node for node in model.graph.node if node.op_type == "TopK")
    name, outputs = choice.output[1], model.graph.output
    outputs.extend(onnx.ValueInfoProto(name=each) for each in (choice.input[0], name))
    chosen = run_on_onnxruntime(model, feed)[-1]
    outputs.pop()
    choice.output[1] = "unused"
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, chosen.shape))
    return model, feed | {name: chosen}


@pytest.mark.parametrize("name", ["rt_detr:torchscript:17", "rf_detr:dynamo:18"])
def test_a_detector_in_float16(name, exported):
    path = exported[name]
    model, feed = with_its_queries_fed(onnx.load(path), dict(np.load(path.with_suffix(".npz"))))
    results, _ = run_in_one_piece(model, feed, fp16=True)
    assert_same(results, run_on_onnxruntime(model, feed), MODEL_TOLERANCE["float16"])


def test_minilm_after_onnx_runtimes_optimizer():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = optimizer.optimize_model(path, opt_level=0).model
    assert {"Attention", "EmbedLayerNormalization"} <= {node.op_type for node in model.graph.node}
    ids = np.array([[101, 2256, 4937, 2003, 5665, 102], [101, 2053, 102, 0, 0, 0]])
    feed = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}
    assert_same(run_in_one_piece(model, feed)[0], run_on_onnxruntime(path, feed), MODEL_TOLERANCE["float32"])


def test_piper_leaves_only_what_is_random_or_of_an_unknown_length():
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    op_types = {node.name: node.op_type for node in onnx.load(path).graph.node}
    with fusion.InferenceSession(path, Dry()) as session:
        assert Counter(map(op_types.get, session.stats.cpu_nodes)) == {"NonZero": 6, "RandomNormalLike": 2}


def test_the_search_example_finds_a_sentence_by_its_meaning(capsys):
    runpy.run_path(str(REPOSITORY / "examples" / "search.py"))["main"](
        ["a pet is ill", "--device", "emulator"]
    )
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split(maxsplit=1) == ["0.46", "Our cat has not eaten for two days."]
    assert "6 attention, 24 matmul, 13 norm" in lines[-1]
