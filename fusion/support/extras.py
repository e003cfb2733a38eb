"""Optional packages, imported when they are needed."""

import importlib
from types import ModuleType

from fusion.errors import MissingDependencyError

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
