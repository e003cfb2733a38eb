"""What all tests share: the tolerances, and the tools that a machine may lack."""

import os
from pathlib import Path

import numpy as np
import pytest

REPOSITORY = Path(__file__).parent.parent
KERNEL_TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "int8": 0}
MODEL_TOLERANCE = {"float32": 1e-4, "float16": 2e-2}
ROOTS = {"ROCm 6.4": "FUSE_TEST_MIOPEN_ROOT", "ROCm 7.2": "FUSE_TEST_MIOPEN_7_ROOT"}


def relative_error(actual, expected):
    """The norm of the difference over that of `expected`; NaN, which fails any bound, if either has one."""
    assert actual.shape == expected.shape
    expected = expected.astype(np.float64)
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-300)


def installed(variable, what):
    """The folder that an environment variable names; skips the test if it is not set."""
    if not os.environ.get(variable):
        pytest.skip(f"needs {what}: set {variable}")
    return Path(os.environ[variable])


def prefix_of(release):
    """The command that runs another beside one of `ROOTS`."""
    return str(installed(ROOTS[release], f"the root with {release} that .ci/miopen-root.sh builds") / "enter")


def run_on_onnxruntime(model, inputs):
    """The outputs of a ModelProto or a file on ONNX Runtime's CPU, with its optimizer off."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.add_session_config_entry("fusion.leave_alone", "1")  # also under `fusion.ort.prefer`
    source = str(model) if isinstance(model, str | Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, inputs)
