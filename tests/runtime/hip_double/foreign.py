"""Another library's tensor on a GPU, made of nothing but our own device calls."""

import numpy as np

from fusion.runtime.execute import dlpack


class ForeignTensor:
    """`view(array)` on `device`. Its values arrive by a copy that is only queued on that device's stream."""

    def __init__(self, device, array, view=lambda whole: whole):
        self._device, self._host = device, np.array(array, order="C")
        self._staging, self._address = (device.allocate(max(array.nbytes, 1)) for _ in range(2))
        device.upload(self._staging, self._host)
        device.copy(self._address, self._staging, array.nbytes)
        self.values = view(self._host)

    def __dlpack_device__(self):
        return self._device.location

    def __dlpack__(self, *, stream):
        event = self._device.call("EventCreateWithFlags", 0)
        self._device.call("EventRecord", event, self._device.stream)
        self._device.call("StreamWaitEvent", stream, event, 0)
        self._device.call("EventDestroy", event)
        capsule = self.values.view().__dlpack__()
        description = dlpack._description(capsule)
        description.memory, description.index = self._device.location
        description.byte_offset = description.data - self._host.ctypes.data
        description.data = self._address
        return capsule

    def close(self):
        self._device.free(self._staging)
        self._device.free(self._address)
