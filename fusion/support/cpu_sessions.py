"""The sessions that we open on ONNX Runtime's CPU provider."""

import ctypes
import os
import re
import weakref
from typing import Any

FATAL_ONLY = 4
"""A severity in ONNX Runtime's log."""
LEAVE_ALONE = "fusion.leave_alone"
"""An entry of `SessionOptions`. `fusion.ort.prefer` passes over a session in which it is 1."""

_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def open_on_cpu(model: str | bytes, options: Any) -> Any:
    """Also in a program that has put us first, or our class in the place of ONNX Runtime's."""
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    options.log_severity_level = FATAL_ONLY
    options.add_session_config_entry(LEAVE_ALONE, "1")
    session = InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    _sessions.add(session)
    return session


def _never_free_inherited() -> None:
    """To free a session waits for its threads, and a forked child has none of them."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


os.register_at_fork(after_in_child=_never_free_inherited)


def is_set(options: Any, entry: str) -> bool:
    """Whether an entry of ONNX Runtime's `SessionOptions`, which may be None, is 1."""
    try:
        return options is not None and options.get_session_config_entry(entry) == "1"
    except RuntimeError:  # It is absent.
        return False


def gist(error: Exception) -> str:
    """ONNX Runtime's message, without the status code and the places in its source."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return re.sub(r"\S+\.(cc|h):\d+ .*?\)( const)?( \[with .*?\])? ", "", text)[:400]
