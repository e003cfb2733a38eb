"""The child processes that run hiprtc_worker.py. One that has finished waits a little for the next kernel."""

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Hashable, Sequence

from fusion.errors import DeviceError
from fusion.runtime.compilers import first_error

IDLE_SECONDS = 3.0
MAX_JOBS = 64
"""Then a worker ends, with whatever the compiler has leaked."""
PATIENCE_SECONDS = 600.0


class WorkerError(DeviceError):
    """The compiler failed or crashed, and its worker has ended."""


class Worker:
    def __init__(self, command: Sequence[str]) -> None:
        self.jobs = 0
        with contextlib.ExitStack() as files:
            self._log = files.enter_context(tempfile.TemporaryFile(buffering=0))
            # To write to a dead worker's pipe would raise SIGPIPE, which the program may not ignore.
            self._socket, theirs = map(files.enter_context, socket.socketpair())
            for end in (self._socket, theirs):
                end.setblocking(True)  # whatever `socket.setdefaulttimeout` was given
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=self._log
            )
            theirs.close()
            self._files = files.pop_all()
        _everyone.add(self)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, options: Sequence[str], source: str) -> bytes:
        self.jobs += 1
        self._log.seek(0)
        self._log.truncate()
        job = json.dumps([options, source, PATIENCE_SECONDS]).encode() + b"\n"
        try:
            self._socket.sendall(job, socket.MSG_NOSIGNAL)
            return self._receive(int.from_bytes(self._receive(8)))
        except (ConnectionError, EOFError):
            raise self._cause_of_death() from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._files.close()

    def disown(self) -> None:
        """In a forked child, whose copy of the socket would keep the worker from seeing its parent end."""
        self._files.close()
        self._process.returncode = 0  # or Python would warn that it still runs

    def _receive(self, nbytes: int) -> bytes:
        received = b""
        while len(received) < nbytes:
            if not (part := self._socket.recv(nbytes - len(received))):
                raise EOFError
            received += part
        return received

    def _cause_of_death(self) -> DeviceError:
        status = self._process.wait()
        if -status in (signal.SIGKILL, signal.SIGTERM):
            return DeviceError("hipRTC was killed from outside, as it is when the host runs out of memory")
        if -status == signal.SIGALRM:
            return DeviceError(f"hipRTC hangs: it gave no answer in {PATIENCE_SECONDS:g} s")
        self._log.seek(0)
        crash = f" ({signal.strsignal(-status)})" if status < 0 else ""
        return WorkerError(first_error(self._log.read().decode(errors="replace")) + crash)


def ask_afresh(command: Sequence[str], options: Sequence[str], source: str) -> bytes:
    with contextlib.closing(Worker(command)) as worker:
        return worker.ask(options, source)


def ask(command: Sequence[str], build: str, options: Sequence[str], source: str) -> bytes:
    """`build` tells which compiler `command` loads, since that may have changed since a worker started."""
    key = (*command, build)
    worker = _take(key) or Worker(command)
    try:
        code = worker.ask(options, source)
    except BaseException:
        worker.close()
        raise
    if worker.jobs < MAX_JOBS:
        _park(worker, key)
    else:
        worker.close()
    return code


_everyone: weakref.WeakSet[Worker] = weakref.WeakSet()
_idle: dict[Worker, tuple[Hashable, threading.Timer]] = {}
"""A worker belongs to the thread that pops it."""


def _park(worker: Worker, key: Hashable) -> None:
    timer = threading.Timer(IDLE_SECONDS, _dismiss, [worker])
    timer.daemon = True
    _idle[worker] = key, timer
    timer.start()


def _claim(worker: Worker) -> bool:
    if entry := _idle.pop(worker, None):
        entry[1].cancel()
    return entry is not None


def _take(key: Hashable) -> Worker | None:
    """The one that was busy last, so that those beyond the need end."""
    for worker, (its_key, _) in reversed(_idle.copy().items()):
        if its_key == key and _claim(worker):
            if worker.is_alive:
                return worker
            worker.close()
    return None


def _dismiss(worker: Worker) -> None:
    if _claim(worker):
        worker.close()


@atexit.register
def dismiss_all() -> None:
    for worker in _idle.copy():
        _dismiss(worker)


def _after_fork() -> None:
    for worker in _everyone:
        worker.disown()
    _idle.clear()


os.register_at_fork(after_in_child=_after_fork)
