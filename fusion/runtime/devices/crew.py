"""Threads that help with one copy at a time, since one core is slower than the bus. See crew.c."""

import ctypes
import functools
import logging
import os
import platform
from pathlib import Path

from fusion.errors import DeviceError
from fusion.runtime.disk_cache import DiskCache
from fusion.support.native import build_library, open_library

FOLDER = "host-v1"
BYTES_PER_THREAD = 2**17
"""A core copies as much while another wakes."""

_SOURCE = Path(__file__).with_name("crew.c")
_log = logging.getLogger(__name__)


class Crew:
    """The helpers start at first need. One job is under way at a time."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._state = library, library.found()
        if not self._state:
            raise MemoryError
        self._max_bytes = ctypes.c_long.in_dll(library, "max_job_bytes").value
        self._max_helpers = len(os.sched_getaffinity(0)) - 1
        self._material: object = None

    def start(self, to: int, source: int, nbytes: int, material: object, *, is_for_bus: bool) -> None:
        """After the job before it. Whatever happens, `material` lives until this one is done."""
        assert nbytes <= self._max_bytes
        self.finish()
        self._material = material
        helpers = min(nbytes // BYTES_PER_THREAD, self._max_helpers)
        self._library.start(self._state, to, source, nbytes, is_for_bus, helpers)

    def reach(self, nbytes: int) -> int:
        """How many of the first bytes are copied, once that is at least so many, or all."""
        return int(self._library.reach(self._state, nbytes))

    def finish(self) -> None:
        """Ctrl-C can keep a job's owner from this, so the next user calls it again."""
        if self._material is not None:
            self.reach(self._max_bytes)
            self._material = None

    def close(self) -> None:
        """Once, and last."""
        self.finish()
        self._library.dismiss(self._state)


def new_crew() -> Crew | None:
    library = _library()
    return Crew(library) if library else None


def built() -> bytes:
    """Whichever compiler made it, so that an image which has none can use another's. Raises `DeviceError`."""
    cache, key = DiskCache(FOLDER), platform.machine() + _SOURCE.read_text(encoding="utf-8")
    if (code := cache.get(key)) is None:
        cache.put(key, code := build_library(_SOURCE, "-O2", "-pthread"))
    return code


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = open_library(built())
    except (DeviceError, OSError) as error:
        _log.info("the driver copies large arrays, which is slower: %s", error)
        return None
    for name, numbers in {"found": 0, "start": 6, "reach": 2, "dismiss": 1}.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [ctypes.c_long] * numbers, ctypes.c_long
    return library
