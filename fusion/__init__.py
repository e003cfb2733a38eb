"""Fuse ONNX convolutions only where one real kernel will execute them, and run the result.

The names here are the public interface. Each is imported on first use, so that `fuse --help`
loads neither onnx nor numpy.
"""

import importlib
import logging
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusion import ort as ort
    from fusion.api.check import check as check
    from fusion.api.optimize import Result as Result
    from fusion.api.optimize import list_passes as list_passes
    from fusion.api.optimize import optimize as optimize
    from fusion.api.unfuse import unfuse as unfuse
    from fusion.errors import DeviceError as DeviceError
    from fusion.errors import FusionError as FusionError
    from fusion.errors import MissingDependencyError as MissingDependencyError
    from fusion.errors import ModelError as ModelError
    from fusion.errors import UsageError as UsageError
    from fusion.errors import VerificationError as VerificationError
    from fusion.results.findings import CheckResult as CheckResult
    from fusion.results.findings import Finding as Finding
    from fusion.results.report import Report as Report
    from fusion.runtime.session import InferenceSession as InferenceSession

_HOMES = {
    "CheckResult": "results.findings",
    "DeviceError": "errors",
    "Finding": "results.findings",
    "FusionError": "errors",
    "InferenceSession": "runtime.session",
    "MissingDependencyError": "errors",
    "ModelError": "errors",
    "Report": "results.report",
    "Result": "api.optimize",
    "UsageError": "errors",
    "VerificationError": "errors",
    "check": "api.check",
    "list_passes": "api.optimize",
    "optimize": "api.optimize",
    "unfuse": "api.unfuse",
}

__all__ = sorted(_HOMES)
__version__ = "0.1.0"

# The functions on models print nothing. `fusion.runtime` gets no handler, so that a session's warnings,
# above all that the CPU runs part of a model, reach standard error unless logging is configured.
for _part in ("api", "capability", "files", "miopen", "passes", "pipeline", "verify"):
    logging.getLogger(f"{__name__}.{_part}").addHandler(logging.NullHandler())

# Here, since NumPy and onnx are about to load the system's.
if os.environ.get("ROCM_PATH"):
    from fusion.miopen.portable.finder import load_own_cpp_runtime

    load_own_cpp_runtime()


def __getattr__(name: str) -> Any:
    if name == "ort":
        return importlib.import_module(f"{__name__}.ort")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
