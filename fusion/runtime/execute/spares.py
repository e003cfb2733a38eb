"""The memory of results that have been dropped, kept for the next ones: to allocate and to free is slow."""

import contextlib

from fusion.runtime.devices.protocol import Device

MAX_BLOCKS = 64


class Spares:
    """Used in a turn of the device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._blocks: list[tuple[int, int]] = []
        """Their bytes and addresses, the oldest first."""
        self.nbytes = self._limit = 0

    def take(self, nbytes: int) -> int:
        for index, (size, _) in enumerate(self._blocks):
            if size == nbytes:
                return self._pop(index)
        return self._device.allocate(nbytes)

    def give_back(self, address: int, nbytes: int, *, was_shared: bool) -> None:
        """A library that has had the memory may still have work on it queued, on any stream."""
        synchronize_all = getattr(self._device, "synchronize_all", None)
        if nbytes > self._limit or synchronize_all is None:
            self._device.free(address)
            return
        if was_shared:
            try:
                synchronize_all()
            except BaseException:
                self._device.free(address)
                raise
        self._blocks.append((nbytes, address))
        self.nbytes += nbytes
        while len(self._blocks) > MAX_BLOCKS or self.nbytes > self._limit:
            self._device.free(self._pop(0))

    def reset(self, limit: int) -> None:
        """Frees them all, and keeps up to `limit` bytes from now on."""
        self._limit = limit
        with contextlib.ExitStack() as all_of_them:  # even if one fails
            while self._blocks:
                all_of_them.callback(self._device.free, self._pop(0))

    def _pop(self, index: int) -> int:
        nbytes, address = self._blocks.pop(index)
        self.nbytes -= nbytes
        return address
