"""Executing convolutions on a MIOpen handle, from any number of threads."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable
from ctypes import byref, c_void_p

from fusion.miopen.portable.binding import CallError, Library
from fusion.miopen.portable.plans import (
    Buffers,
    FusionPlan,
    ImmediatePlan,
    Plan,
    ResidualPlan,
    add_two_numbers,
)
from fusion.miopen.portable.question import Question


class Handle:
    """MIOpen keeps built kernels per handle, so plans are kept here and are never valid on another."""

    def __init__(self, library: Library, stream: int = 0) -> None:
        self._library = library
        self._handle = c_void_p()
        library.call("CreateWithStream", byref(self._handle), stream)
        self._owned = contextlib.ExitStack()
        self._owned.callback(library.call, "Destroy", self._handle)
        self._plans: dict[Question, Plan] = {}
        self._failures: dict[Question, tuple[str, int]] = {}
        self._lock = threading.Lock()  # A handle is not safe for threads.
        # At exit the HIP runtime may already be gone.
        weakref.finalize(self, self._owned.close).atexit = False

    def check_compiler(self) -> None:
        """Raises `CallError` if MIOpen builds nothing here."""
        with self._lock:
            add_two_numbers(self._library, self._handle)

    def prepare(self, question: Question) -> Plan:
        """Searches and compiles once per question. Raises `CallError`, then and later, if that failed."""
        kind = ResidualPlan if question.z else FusionPlan if question.is_fused else ImmediatePlan
        with self._lock:
            if question in self._failures:
                raise CallError(*self._failures[question])
            if question not in self._plans:
                try:
                    self._plans[question] = kind(self._library, self._handle, question, self._owned)
                except CallError as error:
                    self._failures[question] = (error.function, error.status)
                    raise
            return self._plans[question]

    def bind(self, question: Question, buffers: Buffers) -> Callable[[], None]:
        """One node: a function that enqueues `question` on `buffers`, and keeps this handle alive."""
        plan = self.prepare(question)
        node = contextlib.ExitStack()
        with self._lock:
            enqueue = plan.bind(buffers, node)

        def guarded() -> None:
            with self._lock:
                enqueue()

        weakref.finalize(guarded, node.close).atexit = False
        return guarded
