"""The sessions that we open on ONNX Runtime's CPU provider."""

import ctypes
import importlib
import os
import re
import threading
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


def is_installed() -> bool:
    try:
        importlib.import_module("onnxruntime")
    except ImportError:
        return False
    return True


def open_plainly(model: bytes, threads: int = 1) -> Any:
    """To run each node as it stands. 0 `threads` are as many as there are cores."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Its folds would take ONNX's word for sizes on which its own kernels disagree.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Both would keep memory for every size that has been seen.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return open_on_cpu(model, options)


def refusal(model: bytes) -> str | None:
    """Why ONNX Runtime does not load a model; None if it does."""
    try:
        open_plainly(model)
    except Exception as error:
        return gist(error)
    return None


def run_once(model: bytes, seconds: float) -> list[Any]:
    """The outputs of a model that has no inputs. It is stopped after `seconds`, with an error."""
    import onnxruntime

    options = onnxruntime.RunOptions()
    options.log_severity_level = FATAL_ONLY
    timer = threading.Timer(seconds, setattr, (options, "terminate", True))
    timer.daemon = True
    timer.start()
    try:
        return list(open_plainly(model).run(None, {}, options))
    finally:
        timer.cancel()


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
