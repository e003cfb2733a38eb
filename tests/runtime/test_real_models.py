"""Whole models of other people's making, as a server would run them, on the emulator."""

import runpy

import pytest
from PIL import Image, ImageDraw, ImageFont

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
