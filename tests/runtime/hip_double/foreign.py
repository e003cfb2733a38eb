"""Another library's tensor on a GPU, made of nothing but our own device calls."""

import ctypes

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
        return self._capsule()

    def _capsule(self):
        capsule = self.values.view().__dlpack__()
        description = dlpack.description_in(capsule)
        description.memory, description.index = self._device.location
        description.byte_offset = description.data - self._host.ctypes.data
        description.data = self._address
        return capsule

    def close(self):
        self._device.free(self._staging)
        self._device.free(self._address)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
def _describe(tensor, address):
    tensor.described = tensor._capsule()
    found = dlpack.description_in(tensor.described)
    ctypes.memmove(address, ctypes.addressof(found), ctypes.sizeof(found))
    ExchangedTensor.stream = int(tensor._device.stream)
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p))
def _current_stream(_memory, _index, stream):
    stream[0] = ExchangedTensor.stream
    return 0


_NAME, _VERSION_1_3 = b"dlpack_exchange_api", 1 | 3 << 32
_TABLE = (ctypes.c_void_p * 7)(
    _VERSION_1_3, 0, 0, 0, 0, *(ctypes.cast(each, ctypes.c_void_p) for each in (_describe, _current_stream))
)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class ExchangedTensor(ForeignTensor):
    """It is handed over only by DLPack's table of C functions, which leaves the waiting to the taker."""

    __dlpack_c_exchange_api__ = _new_capsule(_TABLE, _NAME, None)

    def __dlpack__(self, *, stream):
        raise BufferError("not by a capsule")
