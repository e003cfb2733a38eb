import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support import MODEL_TOLERANCE, REPOSITORY, installed, relative_error, run_on_onnxruntime


def run_example(python, name, folder):
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    return subprocess.check_output(
        [python, REPOSITORY / "examples" / name, folder], env=environment, text=True
    )


def test_the_graphsurgeon_pipeline(tmp_path):
    printed = run_example(sys.executable, "with_graphsurgeon.py", tmp_path)
    assert printed == "Fused: Conv+bias+Relu, Conv+bias+HardSwish\n"
    onnx.checker.check_model(path := tmp_path / "backbone.onnx")
    assert len(onnx.load(path).graph.node) == 3
    [features] = run_on_onnxruntime(path, {"pixels": np.ones((5, 3, 32, 32), np.uint8)})
    assert features.shape == (5, 8, 32, 32)


@pytest.mark.ci
def test_from_torch_to_a_fused_model(tmp_path):
    python = installed("FUSE_TEST_TORCH_PYTHON", "a Python with torch and onnxscript")
    *fused, last = run_example(python, "from_torch.py", tmp_path).splitlines()
    assert [line.split()[0] for line in fused] == ["Conv+bias+SiLU", "Conv+bias+Relu", "Conv+bias+Z+Relu"]
    assert last == "result.model is an ONNXProgram"
    onnx.checker.check_model(path := tmp_path / "fused.onnx")
    assert len(onnx.load(path).graph.node) == 3
    [output] = run_on_onnxruntime(path, {"image": np.load(tmp_path / "image.npy")})
    assert relative_error(output, np.load(tmp_path / "expected.npy")) < MODEL_TOLERANCE["float32"]
