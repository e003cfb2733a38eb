"""The probe's far end. It never loads a library itself: its children do, and it replaces those that die.

A request names its `task`: identify, load or ask. Replies are lines of JSON on standard output,
each behind `MARK`, since an image's entry point may print there too.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import json
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from fusion.miopen.portable.binding import CallError, Hip, Library
from fusion.miopen.portable.examiner import Examiner, Log, StandIn, isolate
from fusion.miopen.portable.executor import Handle
from fusion.miopen.portable.finder import Rocm, find_rocm, identity
from fusion.miopen.portable.question import MARK, Outcome, Question, Row

_MOST_CHILDREN = 8
_QUESTIONS_PER_CHILD = 4
"""At least this many, or loading the library once more is not worth it."""
_TAINTING = (Outcome.FAILED, Outcome.WRONG_RESULT)
"""After these, a GPU's error or a stray write could spoil the same child's next answers."""


class Child:
    """A process that runs `work(connection)`, with `seconds` between one `restart_clock` and the next."""

    def __init__(self, work: Callable[[Connection], None], folder: Path, seconds: float) -> None:
        self.log = Log(folder / "log")
        self.question: Question | None = None
        self._seconds = seconds
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=self._main, args=(work, theirs, folder))
        self._process.start()
        theirs.close()

    def _main(self, work: Callable[[Connection], None], connection: Connection, folder: Path) -> None:
        self.connection.close()
        os.setpgrp()  # So that a compiler it started ends with it.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in (signal.SIGALRM, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        restart_clock(self._seconds)
        isolate(folder)
        self.log.capture()
        try:
            work(connection)
        except (OSError, CallError, AttributeError) as error:
            connection.send({"error": self.log.complaint() or str(error), "interrupted": True})

    def ask(self, question: Question) -> None:
        self.question = question
        with contextlib.suppress(ConnectionError):  # `receive` will report its death.
            self.connection.send(question)

    def receive(self) -> dict[str, Any]:
        """Its next message, or else `error` and `interrupted` for the way it died."""
        try:
            return dict(self.connection.recv())
        except (EOFError, ConnectionError):
            self._process.join(5)
        code = self._process.exitcode or 0
        if code == -signal.SIGALRM:
            return {"error": f"it was stopped after {self._seconds:g} s", "interrupted": True}
        how = f"it died of {signal.strsignal(-code)}" if code < 0 else f"it exited with status {code}"
        error = "; ".join(filter(None, [how, self.log.complaint()]))
        return {"error": error, "interrupted": code in (-signal.SIGKILL, -signal.SIGTERM)}

    def close(self) -> None:
        assert self._process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join(5)
        self.connection.close()


def restart_clock(seconds: float) -> None:
    """The alarm ends the process even inside a C call, and even if nobody is left to watch it."""
    signal.setitimer(signal.ITIMER_REAL, seconds)


def reply(**message: Any) -> None:
    print(f"\n{MARK}{json.dumps(message)}", flush=True)


def serve(request: dict[str, Any]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory(prefix="fuse-probe-") as folder:
        tasks = {"identify": _identify, "load": _load, "ask": _ask}
        tasks[request["task"]](request, Path(folder))
    reply(finished=True)


def _in_a_child(work: Callable[[], dict[str, Any]], folder: Path, seconds: float) -> dict[str, Any]:
    with contextlib.closing(Child(lambda connection: connection.send(work()), folder, seconds)) as child:
        return child.receive()


def _load(request: dict[str, Any], folder: Path) -> None:
    """The library's `version`, or the `error` of loading it."""
    rocm = Rocm(**request["rocm"])
    reply(**_in_a_child(lambda: {"version": Library.of(rocm).version}, folder, request["seconds"]))


def _identify(request: dict[str, Any], folder: Path) -> None:
    """Which ROCm there is, and with a MIOpen, which GPUs. Quick, since MIOpen is not loaded."""
    rocm = Rocm(**request["rocm"]) if request["rocm"] else find_rocm()
    seen = {}
    if rocm.hip and rocm.miopen:
        seen = _in_a_child(lambda: {"gpus": Hip(ctypes.CDLL(rocm.hip)).gpus()}, folder, request["seconds"])
    reply(rocm=dataclasses.asdict(rocm), identity=rocm.miopen and identity(rocm), gpus=seen.get("gpus", []))


def _start(request: dict[str, Any], folder: Path) -> tuple[Library, StandIn | None]:
    """In a child, whose folder is `folder`."""
    described = request["stand_in"]
    stand_in = StandIn(str(folder.parent / "standin.so"), *described["chip"]) if described else None
    library = Library.of(Rocm(**request["rocm"]), stand_in.library if stand_in else None)
    if stand_in:
        stand_in.take_over_compiling(library)
    library.hip.call("hipSetDevice", request["gpu"])
    return library, stand_in


def _examine(request: dict[str, Any], folder: Path, connection: Connection) -> None:
    """In a child: say that the library works, then answer questions until it is ended."""
    library, stand_in = _start(request, folder)
    Handle(library)
    examiner = Examiner(library, stand_in, Log(folder / "log"))
    connection.send({"version": library.version})
    while True:
        question = connection.recv()
        restart_clock(request["seconds"])
        connection.send({"row": examiner.answer(question)})


def _compilers_fault(request: dict[str, Any], folder: Path) -> str | None:
    """The control experiment: why not even the simplest kernel builds, if it does not."""

    def build() -> dict[str, Any]:
        Handle(_start(request, own)[0]).check_compiler()
        return {}

    own = Path(tempfile.mkdtemp(dir=folder))
    return _in_a_child(build, own, request["seconds"]).get("error")


def _ask(request: dict[str, Any], folder: Path) -> None:
    waiting = [Question(**fields) for fields in reversed(request["questions"])]
    working: dict[Any, Child] = {}
    compilers_fault = functools.lru_cache(lambda: _compilers_fault(request, folder))
    width = 1  # A GPU takes one question at a time.
    if request["stand_in"]:
        (folder / "standin.so").write_bytes(request["stand_in"]["binary"])
        width = min(len(os.sched_getaffinity(0)), _MOST_CHILDREN, len(waiting) // _QUESTIONS_PER_CHILD + 1)
    try:
        while waiting or working:
            while waiting and len(working) < width:
                own = Path(tempfile.mkdtemp(dir=folder))
                child = Child(functools.partial(_examine, request, own), own, request["seconds"])
                working[child.connection] = child
            child = working[wait(list(working))[0]]
            message = child.receive()
            is_sound = "error" not in message
            if child.question is not None:
                row = _row(message, child)
                if row.may_be_the_compilers_fault and compilers_fault():
                    reply(compiler=compilers_fault())
                    return
                reply(key=child.question.key, row=row.to_json())
                is_sound &= row.outcome not in _TAINTING
            else:
                reply(**message)
                if not is_sound:  # It did not even start, and no other would.
                    return
            if waiting and is_sound:
                child.ask(waiting.pop())
            else:
                working.pop(child.connection).close()
    finally:
        for child in working.values():
            child.close()


def _row(message: dict[str, Any], child: Child) -> Row:
    if isinstance(row := message.get("row"), Row):
        return row
    outcome = Outcome.INTERRUPTED if message.get("interrupted") else Outcome.CRASHED
    return Row(outcome, solver=child.log.solver(), message=message["error"])
