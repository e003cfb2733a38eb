"""Whole models of other people's making, as a server would run them, on the emulator."""

import runpy

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw, ImageFont

import fusion
from tests.devices import Logged
from tests.runtime.models import assert_matches, noise
from tests.support import REPOSITORY, installed

pytestmark = pytest.mark.ci


def test_the_ocr_example_reads_a_picture_as_onnx_runtime_does(tmp_path, capsys):
    corpus = installed("FUSE_TEST_CORPUS", "the PP-OCR models")
    picture = Image.new("RGB", (96, 64), "white")
    ImageDraw.Draw(picture).multiline_text(
        (8, 4), "Fuse 42\nRadeon", "black", ImageFont.load_default(20), spacing=10
    )
    picture.save(tmp_path / "picture.png")
    files = [corpus / "ppocr_v4_det.onnx", corpus / "ppocr_v4_rec.onnx", tmp_path / "picture.png"]
    main = runpy.run_path(str(REPOSITORY / "examples" / "ocr.py"))["main"]
    assert main([*map(str, files), "--device", "emulator"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["Fuse 42", "Radeon"]
    assert "with 0 nodes on the CPU" in lines[3]


SPEECH = {"input": np.array([[1, 20, 2]]), "input_lengths": np.array([3]), "scales": np.float32([0, 1, 0])}
"""Both noise scales are zero."""


def test_models_with_nodes_that_have_no_kernel_match():
    """Piper is among them where the corpus has it."""
    corpus = installed("FUSE_TEST_CORPUS", "the PP-OCR models")
    classifier = onnx.load(corpus / "ppocr_v2_cls.onnx")
    scores = classifier.graph.output[0].name
    classifier.graph.node.append(onnx.helper.make_node("Hardmax", [scores], ["choice"]))
    classifier.graph.output.append(onnx.helper.make_tensor_value_info("choice", onnx.TensorProto.FLOAT, None))
    cases = [(classifier, {"x": noise(2, 3, 48, 32)})]
    cases += [(path, SPEECH) for path in corpus.glob("piper_*.onnx")]
    for model, feed in cases:
        with fusion.InferenceSession(model, device := Logged()) as session:
            at_load = len(device.loaded)
            assert_matches(session.run(None, feed), model, feed)
            assert session.stats.cpu_nodes and session.stats.launches > len(session.stats.cpu_nodes)
            assert len(device.loaded) == at_load
