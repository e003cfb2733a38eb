"""Python functions that C may call, whatever they raise and whenever a signal comes.

An exception that leaves a ctypes callback is printed, and C gets a result that was never written.
"""

import ctypes
import dis
import functools
import inspect
import operator
import signal
import threading
import traceback
from collections.abc import Callable
from ctypes import c_size_t, c_void_p, py_object, pythonapi
from typing import Any

from fusion.errors import FusionError
from fusion.ort import shutdown
from fusion.ort.c_api import FAIL, OrtError, api

DO_NOTHING = ctypes.cast(ctypes.CDLL(None).sched_yield, c_void_p).value or 0
"""A C function that returns 0. It needs no interpreter, so it may be called as the process ends."""

_AFTER_YIELD_FROM = 2
"""An argument of the instruction RESUME."""


class _Interruption(threading.local):
    """What a signal's handler raised in one of our callbacks."""

    error: BaseException | None = None
    is_repeating = False

    def __bool__(self) -> bool:
        """`_raise_later` has the interpreter ask this, at the point where it would have run the handler."""
        error, self.error = self.error, None
        if error is not None:
            raise error
        return False


class _Undisturbed:
    """`_undisturbed[f]` calls a C function. Unlike `f()`, it is not followed by the signals' handlers."""

    __getitem__: Any = staticmethod(operator.call)


_interruption, _undisturbed = _Interruption(), _Undisturbed()
_raise_later = functools.partial(
    pythonapi.Py_AddPendingCall, pythonapi.PyObject_IsTrue, py_object(_interruption)
)


def callback(work: Callable[..., None]) -> int:
    """The address of a function that calls `work` with its arguments as numbers, and returns a status.

    Python runs a signal's handler in whatever Python code comes next, which may be ours. What that raises
    is the program's. So `work` is begun again, and the exception is raised once ONNX Runtime has returned,
    as it would be with any other provider. A second signal ends `work` with a failure.
    """

    def entry(*arguments: int) -> int | None:
        try:
            return _status_of(work, arguments)
        except BaseException as error:
            error.__traceback__ = error.__context__ = None  # Their frames may hold a lock.
            _interruption.is_repeating = True
            status: int | None
            try:
                status = _status_of(work, arguments)
            except BaseException:
                return _undisturbed[api.interruption]  # type: ignore[no-any-return]
            else:
                return status
            finally:
                _interruption.error, _interruption.is_repeating = error, False
                _undisturbed[_raise_later]

    _skip_first_check(entry)
    return _immortal(entry, len(inspect.signature(work).parameters))


def constant(value: int | str) -> int:
    """The address of a function that returns a number or a text. No Python code runs, and so no handler."""
    if isinstance(value, str):
        text = ctypes.create_string_buffer(value.encode())
        pythonapi.Py_IncRef(py_object(text))
        value = ctypes.addressof(text)
    return _immortal(value.__int__, 0)


def is_interrupted() -> bool:
    """Whether this call is being repeated after a signal, and should leave out all that it can."""
    return _interruption.is_repeating


def raise_if_from_signal(error: BaseException) -> None:
    """For whoever catches every `Exception`: one from a handler, such as a timeout, is the program's own."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    cause: BaseException | None = error
    while cause is not None:
        if any(frame.f_code in codes for frame, _ in traceback.walk_tb(cause.__traceback__)):
            raise cause
        cause = cause.__cause__


def describe(error: BaseException) -> str:
    is_worded = isinstance(error, FusionError | OrtError)
    return str(error) if is_worded else f"{type(error).__name__}: {error}"


def _status_of(work: Callable[..., None], arguments: tuple[int, ...]) -> int | None:
    is_main = threading.get_ident() == threading.main_thread().ident
    try:
        if is_main:
            work(*arguments)
        else:
            shutdown.run_unless_exiting(work, arguments)
    except BaseException as error:
        if is_main and not isinstance(error, Exception):
            raise
        raise_if_from_signal(error)
        code = error.code if isinstance(error, OrtError) else FAIL
        return int(api.raw["CreateStatus"](code, describe(error).encode(errors="backslashreplace")))
    return None


def _immortal(function: Callable[..., int | None], count: int) -> int:
    pointer = ctypes.CFUNCTYPE(c_void_p, *[c_size_t] * count)(function)
    pythonapi.Py_IncRef(py_object(pointer))
    return ctypes.cast(pointer, c_void_p).value or 0


def _skip_first_check(function: Callable[..., object]) -> None:
    """A function's first instruction runs the signals' handlers, before any `try`. This form does not."""
    start = next(each.offset for each in dis.get_instructions(function) if each.opname == "RESUME")
    code = bytearray(function.__code__.co_code)
    code[start + 1] = _AFTER_YIELD_FROM
    function.__code__ = function.__code__.replace(co_code=bytes(code))
