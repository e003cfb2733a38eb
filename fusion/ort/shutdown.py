"""Brings other threads out of our callbacks before the interpreter ends.

From then on, Python ends a thread that asks for the GIL. Inside ONNX Runtime, that aborts the process.
"""

import atexit
import os
import threading
import time
import traceback
from collections.abc import Callable

MAX_SECONDS = 10
"""That the exit waits for runs under way."""
_PAUSE_SECONDS = 0.02

_running: list[None] = []
_is_exiting = threading.Event()


def run_unless_exiting(work: Callable[..., None], arguments: tuple[int, ...]) -> None:
    """On a thread other than the main one."""
    _stay_if_exiting()
    _running.append(None)
    try:
        work(*arguments)
    finally:
        _running.pop()
        _stay_if_exiting()


def _stay_if_exiting() -> None:
    """Only a daemon thread. One of ONNX Runtime's own has no frame below ours, and will be joined."""
    if _is_exiting.is_set():
        *_, (outermost, _) = traceback.walk_stack(None)
        if outermost.f_globals["__package__"] != __package__:
            threading.Event().wait()


class _LastWord:
    """`atexit` lets go of its handlers after all have run, and one of them may still need the threads."""

    is_due = False

    def fall_due(self) -> None:
        self.is_due = True

    def __del__(self) -> None:
        if not self.is_due or (threading.active_count() == 1 and not _running):
            return
        _is_exiting.set()
        deadline = time.monotonic() + MAX_SECONDS
        time.sleep(_PAUSE_SECONDS)  # for those that are on their way in
        while _running and time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)


atexit.register(_LastWord().fall_due)
os.register_at_fork(after_in_child=_running.clear)
