"""What one session holds on its device: loaded kernels, constants and the arena."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Storage
from fusion.progress import Progress, silent
from fusion.runtime.code_cache import build_all
from fusion.runtime.devices.protocol import Device


class Buffer:
    """Device memory that grows on demand, losing its contents and its address when it does."""

    def __init__(self, device: Device, *, zeroed: bool = False) -> None:
        self._device, self._zeroed = device, zeroed
        self.address = self.nbytes = 0

    def reserve(self, nbytes: int) -> None:
        if nbytes <= self.nbytes:
            return
        self.close()
        self.address, self.nbytes = self._device.allocate(nbytes), nbytes
        if self._zeroed:
            self._device.upload(self.address, np.zeros(nbytes, np.uint8))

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
        self._constants: dict[weakref.ref[Storage], int] = {}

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
            self._constants[key] = self.device.allocate(max(storage.nbytes, 1))
            if storage.nbytes:
                self.device.upload(self._constants[key], storage.contents)
        return self._constants[key]

    def free_unused_constants(self) -> None:
        """Those that were made for one shape, once its plan is gone."""
        for key in [key for key in self._constants if key() is None]:
            self.device.free(self._constants.pop(key))

    def close(self) -> None:
        self.arena.close()
        self.counters.close()
        while self._constants:
            self.device.free(self._constants.popitem()[1])
