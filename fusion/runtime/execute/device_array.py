"""What `run_on_device` returns."""

import math
import types
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from fusion.runtime.execute.dlpack import description_in, spell_location
from fusion.runtime.execute.sharing import SharedDevice
from fusion.runtime.execute.spares import Spares


class DeviceArray:
    """A finished result in device memory of its own, for `torch.from_dlpack` and its like.

    The memory lasts until this and every tensor made of it are gone, even if the session is closed.
    """

    def __init__(
        self, shared: SharedDevice, spares: Spares, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        """The caller has the turn."""
        self.shape, self.dtype = shape, dtype
        self._shared, self._nbytes = shared, math.prod(shape) * dtype.itemsize
        self._address = address = spares.take(nbytes := max(self._nbytes, 1))
        self._was_shared = was_shared = set[bool]()  # a flag that outlives this
        shared.hold(self, lambda: spares.give_back(address, nbytes, was_shared=bool(was_shared)))

    def copied_from(self, address: int) -> Self:
        """Queues the copy of a contiguous tensor, which the caller waits for."""
        if self._nbytes:
            self._shared.device.copy(self._address, address, self._nbytes)
        return self

    def holding(self, array: npt.NDArray[Any]) -> Self:
        if self._nbytes:
            self._shared.device.upload(self._address, np.ascontiguousarray(array))
            self._shared.device.synchronize()
        return self

    def numpy(self) -> npt.NDArray[Any]:
        """A copy on the host."""
        array = np.empty(self.shape, self.dtype)
        if array.size:
            with self._shared.turn() as device:
                device.download(array, self._address)
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        memory, index = self._shared.device.location
        return int(memory), index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        location = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != location):
            raise BufferError("a DeviceArray is handed over in place; numpy() copies it to the host")
        self._was_shared.add(True)
        # NumPy never reads this array. It makes the capsule, with a deleter in C that is safe at any time.
        interface = {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self._address, False),
        }
        disguise = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=self))
        capsule = disguise.__dlpack__(max_version=max_version) if max_version else disguise.__dlpack__()
        description = description_in(capsule)
        description.memory, description.index = location
        return capsule

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype} {list(self.shape)} on {spell_location(*self.__dlpack_device__())})"
