"""Copies between arrays and a GPU, through pinned memory.

A large one goes in chunks, so that the bus moves one while the host's threads copy others.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy.typing as npt

from fusion.errors import DeviceError
from fusion.kernels.tensor import ceil_div
from fusion.runtime.devices.crew import Crew

if TYPE_CHECKING:
    from fusion.runtime.devices.gpu import Gpu

MIN_CHUNK_BYTES = 2**19
"""A core copies as much while another wakes."""
MAX_PINNED_BYTES = 2**25
_CHUNKS_PER_THREAD = 2
"""The bus moves the first during the second. Each one more would cost a wait for Python's lock."""
_ALIGNMENT = 256

_Array: TypeAlias = npt.NDArray[Any]


class Staging:
    """The pinned memory is used from its start to its end, and again once the stream has been waited for."""

    def __init__(self, gpu: "Gpu") -> None:
        self._gpu, self._crew = gpu, Crew()
        self._address = self._nbytes = self._used = 0

    def upload(self, address: int, array: _Array) -> None:
        """Returns once the array has been read."""
        if not self._is_pinned(array) and self._reserve(array.nbytes):
            self._move(self._up, address, array)
        else:
            self._gpu.call("MemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self._gpu.stream)
            self.wait()

    def download(self, array: _Array, address: int) -> None:
        if self._reserve(array.nbytes):
            if array.nbytes >= 2 * MIN_CHUNK_BYTES:
                self.wait()  # or each thread would spin for the whole run
            self._move(self._down, address, array)
        else:
            self._gpu.call("MemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self._gpu.stream)
            self.wait()

    def wait(self) -> None:
        """For all the work that is queued."""
        self._crew.settle()
        self._gpu.call("StreamSynchronize", self._gpu.stream)
        self._used = 0

    def close(self) -> None:
        self._crew.close()
        self._unpin()

    def _is_pinned(self, array: _Array) -> bool:
        """By its owner. Of a small array, the copy takes less time than to ask and then to wait."""
        if array.nbytes <= MIN_CHUNK_BYTES:
            return False
        try:
            for offset in (0, array.nbytes - 1):
                self._gpu.call("HostGetFlags", array.ctypes.data + offset)
        except DeviceError:
            return False
        return True

    def _up(self, device: int, pinned: int, host: int, nbytes: int) -> None:
        ctypes.memmove(pinned, host, nbytes)
        self._gpu.call("MemcpyHtoDAsync", device, pinned, nbytes, self._gpu.stream)

    def _down(self, device: int, pinned: int, host: int, nbytes: int) -> None:
        self._gpu.call("MemcpyDtoHAsync", pinned, device, nbytes, self._gpu.stream)
        self._gpu.call("StreamSynchronize", self._gpu.stream)
        ctypes.memmove(host, pinned, nbytes)

    def _move(self, move: Callable[[int, int, int, int], None], device: int, array: _Array) -> None:
        host, nbytes = array.ctypes.data, array.nbytes
        for done in range(0, nbytes, self._nbytes):
            length = min(nbytes - done, self._nbytes)
            there, pinned, here = device + done, self._take(length), host + done
            if (count := min(length // MIN_CHUNK_BYTES, _CHUNKS_PER_THREAD * self._crew.size)) < 2:
                move(there, pinned, here, length)
                continue
            size = _aligned(ceil_div(length, count))
            chunks = [
                functools.partial(move, there + at, pinned + at, here + at, min(size, length - at))
                for at in range(0, length, size)
            ]
            self._crew.run(chunks, array)

    def _take(self, nbytes: int) -> int:
        if self._used + nbytes > self._nbytes:
            self.wait()
        start = self._address + self._used
        self._used += _aligned(nbytes)
        return start

    def _reserve(self, nbytes: int) -> bool:
        """Whether to stage them. A host may refuse pinned memory, and on one core the driver is quicker."""
        if self._crew.size == 1 and nbytes > MIN_CHUNK_BYTES:
            return False
        self._crew.settle()
        if self._nbytes < min(nbytes, MAX_PINNED_BYTES):
            self._unpin()
            wanted = min(max(1 << nbytes.bit_length(), MIN_CHUNK_BYTES), MAX_PINNED_BYTES)
            with contextlib.suppress(DeviceError):
                self._address, self._nbytes = int(self._gpu.call("HostMalloc", wanted, 0)), wanted
        return bool(self._nbytes)

    def _unpin(self) -> None:
        address, self._address, self._nbytes = self._address, 0, 0
        if address:
            try:
                self.wait()
            finally:
                self._gpu.call("HostFree", address)


def _aligned(nbytes: int) -> int:
    return ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT
