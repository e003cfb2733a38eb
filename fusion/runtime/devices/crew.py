"""A few threads that help with one job at a time: one core cannot copy as fast as the bus does."""

import contextlib
import ctypes
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

MAX_THREADS = 4
"""With the caller's. More would mostly wait for Python's lock."""

_current_core = ctypes.PyDLL(None).sched_getcpu


class _Job:
    def __init__(self, tasks: Iterable[Callable[[], None]], material: object) -> None:
        self.tasks, self.material = deque(tasks), material
        self.helpers: set[object] = set()
        """Those that may have a task in hand."""
        self.departures: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.error: Exception | None = None

    def work(self) -> None:
        while True:
            try:
                task = self.tasks.popleft()
            except IndexError:
                return
            task()

    def help(self, helper: object) -> None:
        self.helpers.add(helper)
        try:
            self.work()
        except Exception as error:
            self.error = error
        finally:
            self.helpers.remove(helper)
            if not self.helpers:
                self.departures.put(None)


class _Helper(NamedTuple):
    thread_id: int
    jobs: queue.SimpleQueue[_Job | None]
    """Its own, since the readers of one queue wake one after another."""


class Crew:
    """The threads start at first need. The caller works too, so it never waits for one to wake."""

    def __init__(self) -> None:
        self._cores = sorted(os.sched_getaffinity(0))
        self.size = min(len(self._cores), MAX_THREADS)
        self._helpers: list[_Helper] = []
        self._spread_for: tuple[int, int] | None = None
        """The caller's core, and the number of helpers."""
        self._job: _Job | None = None

    def run(self, tasks: Iterable[Callable[[], None]], material: object) -> None:
        """Returns when all are done. Whatever happens, `material` lives as long as any is under way."""
        self._job = job = _Job(tasks, material)
        try:
            for helper in self._hire(min(len(job.tasks), self.size) - 1):
                helper.jobs.put(job)
            job.work()
            while job.helpers:
                job.departures.get()
        finally:
            self.settle()
        if job.error:
            raise job.error

    def settle(self) -> None:
        """Ends a job that was cut short. Ctrl-C can cut this short too, so the next user calls it again."""
        if self._job:
            self._job.tasks.clear()
            while self._job.helpers:
                time.sleep(1e-4)
            self._job.material = None
            self._job = None

    def close(self) -> None:
        self.settle()
        self._spread_for = None
        while self._helpers:
            self._helpers.pop().jobs.put(None)

    def _hire(self, wanted: int) -> list[_Helper]:
        """Not an executor's threads, which refuse work once the main thread has ended."""
        while len(self._helpers) < wanted:
            jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
            thread = threading.Thread(target=_serve, args=[jobs], name="fuse-copy", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # No more are to be had.
                break
            assert thread.native_id is not None
            self._helpers.append(_Helper(thread.native_id, jobs))
        self._spread()
        return self._helpers[:wanted]

    def _spread(self) -> None:
        """Deals the other cores among the helpers. Linux may else wake them all on the caller's, in turn."""
        own, count = _current_core(), len(self._helpers)
        if self._spread_for != (own, count):
            self._spread_for, others = (own, count), [core for core in self._cores if core != own]
            for index, helper in enumerate(self._helpers):
                with contextlib.suppress(OSError):  # The process may have lost those cores.
                    os.sched_setaffinity(helper.thread_id, others[index::count])


def _serve(jobs: queue.SimpleQueue[_Job | None]) -> None:
    while job := jobs.get():
        job.help(jobs)
