"""Executing convolutions on a MIOpen handle, from any number of threads."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable
from ctypes import byref, c_void_p

from fusion.miopen.portable.binding import CallError, Library
from fusion.miopen.portable.plans import Buffers, FusionPlan, ImmediatePlan, Plan, ResidualPlan
from fusion.miopen.portable.question import Question


class Handle:
    """MIOpen keeps built kernels per handle, so plans are kept here and are never valid on another."""

    def __init__(self, library: Library, stream: int = 0) -> None:
        self._library = library
        self._handle = c_void_p()
        library.call("CreateWithStream", byref(self._handle), stream)
        self._owned = contextlib.ExitStack()
        self._owned.callback(library.call, "Destroy", self._handle)
        self._plans: dict[tuple[type[Plan], Question], Plan | CallError] = {}
        self._lock = threading.Lock()  # A handle is not safe for threads.
        # At exit the HIP runtime may already be gone.
        weakref.finalize(self, self._owned.close).atexit = False

    def prepare(self, question: Question, *, bias_apart: bool = False) -> Plan:
        """Searches and compiles once per question. Raises `CallError`, then and later, if that failed.

        With `bias_apart`, a convolution with nothing but a bias needs no fusion solver.
        """
        kind: type[Plan] = ResidualPlan if question.z else FusionPlan
        if not question.z and not question.activation and (bias_apart or not question.bias):
            kind = ImmediatePlan
        with self._lock:
            if (kind, question) not in self._plans:
                try:
                    self._plans[kind, question] = kind(self._library, self._handle, question, self._owned)
                except CallError as error:
                    self._plans[kind, question] = error
            plan = self._plans[kind, question]
        if isinstance(plan, CallError):
            raise plan
        return plan

    def bind(self, question: Question, buffers: Buffers, *, bias_apart: bool = False) -> Callable[[], None]:
        """One node: a function that enqueues `question` on `buffers`, and keeps this handle alive."""
        plan = self.prepare(question, bias_apart=bias_apart)
        node = contextlib.ExitStack()
        with self._lock:
            enqueue = plan.bind(buffers, node)

        def guarded() -> None:
            with self._lock:
                enqueue()

        weakref.finalize(guarded, node.close).atexit = False
        return guarded
