"""Copies between arrays and a GPU, through pinned memory.

A large one goes in pieces, so that the bus moves one while the host's threads copy the next.
"""

import contextlib
import ctypes
import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy.typing as npt

from fusion.errors import DeviceError
from fusion.kernels.tensor import ceil_div
from fusion.runtime.devices.crew import Crew, new_crew
from fusion.runtime.devices.protocol import Milestone

if TYPE_CHECKING:
    from fusion.runtime.devices.gpu import Gpu

PIECE_BYTES = 2**19
"""The least that the bus is given at once. An array no larger needs no crew."""
MAX_PINNED_BYTES = 2**25
_PIECES_PER_WAIT = 4
_ALIGNMENT = 256

_Array: TypeAlias = npt.NDArray[Any]


class Staging:
    """The pinned memory is used from its start to its end, and again after a wait for the streams."""

    def __init__(self, gpu: "Gpu") -> None:
        self._gpu = gpu
        self._address = self._nbytes = self._used = 0
        self._crew: Crew | None = None
        self._side_stream: Any = None
        """Made at first need, since HIP deals its streams to a few queues of the hardware."""

    def upload(self, address: int, array: _Array) -> None:
        """Returns once the array has been read."""
        stream, nbytes = self._gpu.stream, array.nbytes
        if nbytes <= PIECE_BYTES and self._reserve(nbytes):
            ctypes.memmove(pinned := self._take(nbytes), array.ctypes.data, nbytes)
            self._gpu.call("MemcpyHtoDAsync", address, pinned, nbytes, stream)
        else:
            for _ in self._send(address, array, stream, [nbytes]):
                pass

    def upload_in_slices(self, address: int, array: _Array, milestones: Sequence[Milestone]) -> None:
        """On a stream beside the GPU's own. The last milestone is the array's end."""
        self.wait()
        if self._side_stream is None:
            self._side_stream = self._gpu.new_stream()
        ahead = deque(milestones)
        try:
            for sent in self._send(address, array, self._side_stream, [each.nbytes for each in ahead]):
                while ahead and ahead[0].nbytes <= sent:
                    self._gpu.follow(self._side_stream)
                    ahead.popleft().enqueue()
        except BaseException:  # The GPU's own stream may not have been told to wait for the other.
            self.wait()
            raise

    def download(self, array: _Array, address: int) -> None:
        host, nbytes = array.ctypes.data, array.nbytes
        if nbytes <= PIECE_BYTES and self._reserve(nbytes):
            self._fetch(pinned := self._take(nbytes), address, nbytes)
            ctypes.memmove(host, pinned, nbytes)
        elif crew := self._crew_for(nbytes):
            step = min(_PIECES_PER_WAIT * PIECE_BYTES, self._nbytes)
            for done in range(0, nbytes, step):
                length = min(nbytes - done, step)
                self._fetch(pinned := self._take(length), address + done, length)
                crew.start(host + done, pinned, length, array, is_for_bus=False)
            crew.finish()
        else:
            self._fetch(host, address, nbytes)

    def wait(self) -> None:
        """For all the work that is queued."""
        if self._crew:
            self._crew.finish()
        if self._side_stream is not None:
            self._gpu.call("StreamSynchronize", self._side_stream)
        self._gpu.call("StreamSynchronize", self._gpu.stream)
        self._used = 0

    def close(self) -> None:
        crew, self._crew = self._crew, None
        if crew:
            crew.close()
        self._unpin()

    def _send(self, address: int, array: _Array, stream: Any, ends: Sequence[int]) -> Iterator[int]:
        """How many bytes are on their way, again and again; soon after each of the `ends` at the latest."""
        host, nbytes = array.ctypes.data, array.nbytes
        send, sent = functools.partial(self._gpu.call, "MemcpyHtoDAsync"), 0
        if self._is_pinned(array) or not (crew := self._crew_for(nbytes)):
            for end in ends:
                send(address + sent, host + sent, end - sent, stream)
                yield (sent := end)
            self._gpu.call("StreamSynchronize", stream)
            return
        while (start := sent) < nbytes:
            length = min(nbytes - start, self._nbytes)
            crew.start(pinned := self._take(length), host + start, length, array, is_for_bus=True)
            while (at := sent - start) < length:
                ready = crew.reach(at + PIECE_BYTES)
                send(address + sent, pinned + at, ready - at, stream)
                yield (sent := start + ready)
        crew.finish()

    def _fetch(self, host: int, address: int, nbytes: int) -> None:
        self._gpu.call("MemcpyDtoHAsync", host, address, nbytes, self._gpu.stream)
        self._gpu.call("StreamSynchronize", self._gpu.stream)

    def _is_pinned(self, array: _Array) -> bool:
        """By its owner."""
        try:
            for offset in (0, array.nbytes - 1):
                self._gpu.call("HostGetFlags", array.ctypes.data + offset)
        except DeviceError:
            return False
        return True

    def _crew_for(self, nbytes: int) -> Crew | None:
        """With pinned memory for it. Without both, the driver's own copy is the quicker."""
        self._crew = self._crew or new_crew()
        return self._crew if self._crew and self._reserve(nbytes) else None

    def _take(self, nbytes: int) -> int:
        if self._used + nbytes > self._nbytes:
            self.wait()
        start = self._address + self._used
        self._used += ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT
        return start

    def _reserve(self, nbytes: int) -> bool:
        """Whether there is pinned memory, which a host may refuse."""
        if self._nbytes < min(nbytes, MAX_PINNED_BYTES):
            self._unpin()
            wanted = min(max(1 << nbytes.bit_length(), PIECE_BYTES), MAX_PINNED_BYTES)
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
