"""Optional packages, imported when they are needed."""

import importlib
import re
from types import ModuleType

from fusion.errors import MissingDependencyError

FATAL_ONLY = 4
"""A severity in ONNX Runtime's log."""
_DISTRIBUTIONS = {
    "cuda": "cuda-bindings nvidia-cuda-nvrtc",
    "onnx_graphsurgeon": "onnx-graphsurgeon",
    "onnxruntime": "onnxruntime",
    "rocm": "'hip-python>=10'",
}


def require(module: str, purpose: str) -> ModuleType:
    """Import `module`, or say that `purpose` needs it and how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingDependencyError(
            f"{purpose} needs {package}, which is not installed: pip install {_DISTRIBUTIONS[package]}"
        ) from error


def gist(error: Exception) -> str:
    """ONNX Runtime's message, without the status code and the places in its source."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return re.sub(r"\S+\.(cc|h):\d+ .*?\)( const)?( \[with .*?\])? ", "", text)[:400]
