"""One device among threads, sessions and the arrays that outlive them."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator

from fusion.errors import DeviceError
from fusion.runtime.devices import forks
from fusion.runtime.devices.protocol import Device, Memory

_log = logging.getLogger(__name__)
_by_device: weakref.WeakValueDictionary[int, SharedDevice] = weakref.WeakValueDictionary()
_registering = threading.Lock()


class SharedDevice:
    """Whoever uses the device takes a `turn`."""

    def __init__(self, device: Device, *, owned: bool) -> None:
        self.device = device
        self._owned = owned
        self._holders = 0
        self.is_lost = False
        """Whether it is a GPU of the process that this one was forked from."""
        self._lock = threading.Lock()
        self._releases: deque[Callable[[], None]] = deque()

    @staticmethod
    def of(device: Device, *, owned: bool) -> SharedDevice:
        """The same for all who share `device`. One that is `owned` is closed after its last holder."""
        with _registering:
            return _by_device.setdefault(id(device), SharedDevice(device, owned=owned))

    @contextlib.contextmanager
    def turn(self) -> Iterator[Device]:
        if self.is_lost:
            raise DeviceError(forks.ADVICE)
        taken: list[bool] = []
        try:
            _take(self._lock, taken, blocking=True)
            self._run_releases()
            yield self.device
        finally:
            if taken:
                self._lock.release()
            self._run_releases_if_idle()

    def hold(self, holder: object, release: Callable[[], None]) -> Callable[[], None]:
        """Call `release` in a turn, once `holder` is collected or the returned function is called.

        The caller has the turn. A collection may come in the middle of any turn, even during the
        recording of a graph, so a release never waits: whoever ends the turn does it.
        """
        self._holders += 1
        finalizer = weakref.finalize(holder, self._release_soon, release)
        finalizer.atexit = False  # the driver may be gone by then, and frees everything anyway
        return finalizer

    def _after_fork(self) -> None:
        """The thread that had the turn is gone. On the parent's GPU, even to free memory may hang."""
        self._lock = threading.Lock()
        self.is_lost = self.device.location[0] != Memory.HOST

    def _release_soon(self, release: Callable[[], None]) -> None:
        self._releases.append(release)
        self._run_releases_if_idle()

    def _run_releases_if_idle(self) -> None:
        while self._releases and not self.is_lost:
            taken: list[bool] = []
            try:
                _take(self._lock, taken, blocking=False)
                if not taken:
                    return
                self._run_releases()
            finally:
                if taken:
                    self._lock.release()

    def _run_releases(self) -> None:
        while self._releases:
            self._holders -= 1
            _quietly(self._releases.popleft())
            if self._owned and not self._holders:
                _quietly(self.device.close)


def _take(lock: threading.Lock, taken: list[bool], *, blocking: bool) -> None:
    """Notes success in the same C call. Ctrl-C could come in between, in Python 3.14 even in a `with`."""
    taken.extend(filter(None, map(lock.acquire, [blocking])))


def _after_fork() -> None:
    global _registering
    _registering = threading.Lock()
    for shared in _by_device.values():
        shared._after_fork()


os.register_at_fork(after_in_child=_after_fork)


def _quietly(release: Callable[[], None]) -> None:
    """After a fault a GPU refuses every call, and that fault has been raised already."""
    try:
        release()
    except DeviceError as error:
        _log.info("could not release device memory: %s", error)
