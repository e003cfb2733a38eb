"""The probe's far end. It never loads a library itself: its children do, and it replaces those that die.

A request names its `task`: identify, load or ask. Replies are lines of JSON on standard output,
each behind `MARK`, since an image's entry point may print there too.
"""

from __future__ import annotations

import contextlib
import ctypes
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

from fusion.miopen.portable import finder
from fusion.miopen.portable.binding import CallError, Hip, Library
from fusion.miopen.portable.examiner import Examiner, Log, StandIn, isolate
from fusion.miopen.portable.executor import Handle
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
    reply(**_in_a_child(lambda: {"version": Library(request["library"]).version}, folder, request["seconds"]))


def _identify(request: dict[str, Any], folder: Path) -> None:
    """Which MIOpen there is, and which GPUs. Quick, since MIOpen is not loaded."""
    library = Path(request["library"]) if request["library"] else finder.find_library("libMIOpen")
    if library is None:
        return
    gpus = []
    if hip := finder.find_library("libamdhip64", library.resolve().parent):
        seen = _in_a_child(lambda: {"gpus": Hip(ctypes.CDLL(str(hip))).gpus()}, folder, request["seconds"])
        gpus = seen.get("gpus", [])
    reply(library=str(library), identity=finder.identity(library), gpus=gpus)


def _examine(request: dict[str, Any], folder: Path, connection: Connection) -> None:
    """In a child: say that the library works, then answer questions until it is ended."""
    described = request["stand_in"]
    stand_in = StandIn(str(folder.parent / "standin.so"), *described["chip"]) if described else None
    library = Library(request["library"], stand_in.library if stand_in else None)
    library.hip.call("hipSetDevice", request["gpu"])
    Handle(library)
    examiner = Examiner(library, stand_in, Log(folder / "log"))
    connection.send({"version": library.version})
    while True:
        question = connection.recv()
        restart_clock(request["seconds"])
        connection.send({"row": examiner.answer(question)})


def _ask(request: dict[str, Any], folder: Path) -> None:
    waiting = [Question(**fields) for fields in reversed(request["questions"])]
    working: dict[Any, Child] = {}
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
