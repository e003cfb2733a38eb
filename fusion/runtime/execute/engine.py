"""What one session holds on its device: loaded kernels, constants and the arena."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Storage
from fusion.runtime.compilers.code_cache import build_all
from fusion.runtime.devices.protocol import Device
from fusion.runtime.execute.spares import Spares
from fusion.support.progress import Progress, silent


class Buffer:
    """Device memory that grows on demand, losing its contents and its address when it does."""

    def __init__(self, device: Device, *, zeroed: bool = False) -> None:
        self._device, self._zeroed = device, zeroed
        self.address = self.nbytes = 0

    def reserve(self, nbytes: int) -> None:
        if nbytes <= self.nbytes:
            return
        self.close()
        self.address = self._device.allocate(nbytes)
        if self._zeroed:
            self._device.upload(self.address, np.zeros(nbytes, np.uint8))
        self.nbytes = nbytes

    def close(self) -> None:
        address, self.address, self.nbytes = self.address, 0, 0
        if address:
            self._device.free(address)


class Engine:
    def __init__(self, device: Device, progress: Progress = silent) -> None:
        self.device, self.progress = device, progress
        self.functions: dict[Kernel, Any] = {}
        self.compiles = 0
        self.arena, self.counters = Buffer(device), Buffer(device, zeroed=True)
        self.spares = Spares(device)
        self.demands: dict[object, int] = {}
        """The bytes of arena that each open plan needs."""
        self._constants: dict[weakref.ref[Storage], Buffer] = {}
        self._loans: list[Buffer] = []
        self._idle: list[Buffer] = []

    @property
    def held_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers()) + self.spares.nbytes

    def reserve_arena(self, nbytes: int) -> None:
        """A run's results fit in it, so as many bytes of spares are enough."""
        if nbytes > self.arena.nbytes:
            self.spares.reset(nbytes)
            self.arena.reserve(nbytes)

    def lend(self, nbytes: int, lent: list[Buffer]) -> int:
        """The address of some bytes that outlast the arena's contents. Their buffer is added to `lent`."""
        if not self._idle:
            self._loans.append(Buffer(self.device))
            self._idle.append(self._loans[-1])
        lent.append(self._idle.pop())
        lent[-1].reserve(max(nbytes, 1))
        return lent[-1].address

    def take_back(self, lent: list[Buffer]) -> None:
        """Later runs use them again, since to free memory waits for all that the GPU is doing."""
        self._idle.extend(lent[::-1])

    def load(self, kernels: Iterable[Kernel]) -> None:
        wanted = [kernel for kernel in kernels if kernel not in self.functions]
        for kernel, code, compiled in build_all(self.device.compiler, wanted, self.progress):
            self.functions[kernel] = self.device.load(kernel, code)
            self.compiles += compiled

    def constant_address(self, storage: Storage) -> int:
        """Uploads the constant the first time."""
        key = weakref.ref(storage)
        if key not in self._constants:
            assert storage.contents is not None
            buffer = Buffer(self.device)
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(buffer.close)
                buffer.reserve(max(storage.nbytes, 1))
                if storage.nbytes:
                    self.device.upload(buffer.address, storage.contents)
                on_failure.pop_all()
            self._constants[key] = buffer
        return self._constants[key].address

    def trim(self) -> None:
        """Frees the constants of plans that are gone, and an arena twice as large as the others need."""
        for key in [key for key in self._constants if key() is None]:
            self._constants.pop(key).close()
        if self.arena.nbytes > 2 * max(self.demands.values(), default=0):
            self.spares.reset(0)
            self.arena.close()

    def close(self) -> None:
        with contextlib.ExitStack() as all_of_them:  # even if one fails
            for buffer in self._buffers():
                all_of_them.callback(buffer.close)
            all_of_them.callback(self.spares.reset, 0)
            self._constants.clear()

    def _buffers(self) -> list[Buffer]:
        return [self.arena, self.counters, *self._constants.values(), *self._loans]
