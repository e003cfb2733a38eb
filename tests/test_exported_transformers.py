"""Hugging Face's transformers as PyTorch exports them, narrow and with two layers; and a pretrained one."""

import runpy
import subprocess
from collections import Counter

import numpy as np
import pytest

import fusion
from tests.devices import Logged
from tests.fusions.support import assert_same
from tests.support import MODEL_TOLERANCE, REPOSITORY, installed, run_on_onnxruntime

pytestmark = pytest.mark.ci

EXPORTS = ("torchscript:14", "torchscript:17", "dynamo:18", "dynamo:23")
"""Norms spelled out, and as operators; attention spelled in two ways, and as an operator."""
ENCODER, DETR = {"attention": 2, "norm": 5}, {"attention": 6, "norm": 11}
UNRELATED_ON_THE_CPU = {"CumSum", "GatherND"}
"""For DETR's positions, and for a mask."""


@pytest.mark.parametrize("name", ["bert", "vit", "dinov2", "clip_text", "clip_vision", "whisper", "detr"])
def test_every_attention_and_norm_is_fused_and_right(name, tmp_path):
    python = installed("FUSE_TEST_TORCH_PYTHON", "a Python with torch, transformers and onnxscript")
    script = REPOSITORY / "benchmarks" / "export_transformers.py"
    subprocess.run([python, script, tmp_path, *(f"{name}:{each}" for each in EXPORTS)], check=True)
    paths = sorted(tmp_path.glob("*.onnx"))
    assert len(paths) == len(EXPORTS)
    for path in paths:
        feed = dict(np.load(path.with_suffix(".npz")))
        expected = run_on_onnxruntime(path, feed)
        for dtype, tolerance in MODEL_TOLERANCE.items():
            result = fusion.optimize(path, target="gfx1102", kernels="hip", fp16=dtype == "float16")
            entries = [each for each in result.report.fusions if each.kind in ENCODER]
            assert Counter(each.kind for each in entries) == (DETR if name == "detr" else ENCODER)
            assert all(each.fused for each in entries)

            with fusion.InferenceSession(result.model, device := Logged()) as session:
                assert_same(session.run(None, feed), expected, tolerance)
                on_cpu = {it.op_type for it in result.model.graph if it.name in session.stats.cpu_nodes}
            assert on_cpu <= UNRELATED_ON_THE_CPU
            places = [at for at, call in enumerate(device.launched) if call.kernel.name == "attention"]
            first = name == "detr"  # whose decoder starts before its encoder
            assert places[first + 1] - places[first] == 7, path.name


def test_the_search_example_finds_a_sentence_by_its_meaning(capsys):
    runpy.run_path(str(REPOSITORY / "examples" / "search.py"))["main"](
        ["a pet is ill", "--device", "emulator"]
    )
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split(maxsplit=1) == ["0.46", "Our cat has not eaten for two days."]
    assert "6 attention, 24 matmul, 13 norm" in lines[-1]
