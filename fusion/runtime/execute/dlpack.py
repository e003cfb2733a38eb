"""Tensors in GPU memory, to and from other libraries through DLPack."""

from __future__ import annotations

import ctypes
import math
import types
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from fusion.errors import UsageError
from fusion.kernels import copy
from fusion.kernels.arguments import INDEX_LIMIT, pack
from fusion.kernels.tensor import VECTOR_BYTES, Storage, Tensor
from fusion.runtime.devices.protocol import Call, Device, Memory
from fusion.runtime.execute.engine import Engine
from fusion.runtime.execute.sharing import SharedDevice

_HOST_MEMORIES = (Memory.HOST, 3, 11)
"""With CUDA's and ROCm's pinned memory."""
_KINDS = {0: "int", 1: "uint", 2: "float"}
_BOOL = 6
_VERSIONED_HEADER_BYTES = 32


class _Description(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("memory", ctypes.c_int32),
        ("index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Borrowed:
    """A tensor on our device, outside the arena. Work that we queue from now on sees its values."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements. They may be zero or negative."""
    capsule: object
    """Keeps the memory alive. It stays unconsumed, so its destructor gives the memory back."""

    @property
    def reach(self) -> tuple[int, int]:
        """The lowest and the highest element, counted from the first."""
        steps = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)

    def copy_to(self, engine: Engine, destination: Tensor, address: int) -> None:
        """Queues the copy to a contiguous tensor that lies at `address`."""
        start = self.address - self.address % VECTOR_BYTES
        offset = (self.address - start) // self.dtype.itemsize
        source = Tensor(Storage(0), self.dtype, self.shape, self.strides, offset)
        if source.strides == destination.strides or (min(self.strides) > 0 and source.is_contiguous):
            engine.device.copy(address, self.address, source.size * self.dtype.itemsize)
            return
        low, high = self.reach
        if max(high - low, source.size) >= INDEX_LIMIT:
            raise UsageError(
                "an input's strides reach beyond the kernels' 32-bit indices; make it contiguous"
            )
        launch = copy.launch(source, destination)
        engine.load([launch.kernel])
        arguments = pack(launch, lambda tensor: self.address if tensor is source else address)
        engine.device.launch(Call(launch.kernel, engine.functions[launch.kernel], launch.grid, arguments, ()))

    def download(self, device: Device) -> npt.NDArray[Any]:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        (low, high), itemsize = self.reach, self.dtype.itemsize
        block = np.empty(high - low + 1, self.dtype)
        device.download(block, self.address + low * itemsize)
        strides = [stride * itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, block.data, -low * itemsize, strides)


def is_on_a_gpu(tensor: Any) -> bool:
    return hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] not in _HOST_MEMORIES


def borrow(tensor: Any, device: Device) -> Borrowed:
    """The caller has the device's turn, since the owner of `tensor` makes our stream wait for its own."""
    if (location := tuple(map(int, tensor.__dlpack_device__()))) != device.location:
        raise UsageError(f"it is on {_spell(*location)}, and the session is on {_spell(*device.location)}")
    stream = device.stream_handle()
    try:
        try:
            capsule = tensor.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # before DLPack 1.0
            capsule = tensor.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        raise UsageError(f"its library does not hand it over: {' '.join(str(error).split())}") from error
    found = _description(capsule)
    dtype, shape = _dtype(found), tuple(found.shape[: found.rank])
    strides = tuple(found.strides[: found.rank]) if found.strides else Tensor.empty(shape, dtype).strides
    address = (found.data or 0) + found.byte_offset
    if address % dtype.itemsize:
        raise UsageError("its elements are not aligned to their size")
    return Borrowed(address, dtype, shape, strides, capsule)


class DeviceArray:
    """A finished result in device memory of its own, for `torch.from_dlpack` and its like.

    The memory lasts until this and every tensor made of it are gone, even if the session is closed.
    """

    def __init__(self, shared: SharedDevice, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self._shared, device = shared, shared.device
        self._address = address = device.allocate(max(math.prod(shape) * dtype.itemsize, 1))
        shared.hold(self, lambda: device.free(address))

    @staticmethod
    def copy_of(shared: SharedDevice, address: int, tensor: Tensor) -> DeviceArray:
        """Queues the copy of a contiguous tensor. The caller has the turn, and waits for it."""
        result = DeviceArray(shared, tensor.shape, tensor.dtype)
        if tensor.size:
            shared.device.copy(result._address, address, tensor.size * tensor.dtype.itemsize)
        return result

    @staticmethod
    def holding(shared: SharedDevice, array: npt.NDArray[Any]) -> DeviceArray:
        result = DeviceArray(shared, array.shape, array.dtype)
        if array.size:
            shared.device.upload(result._address, np.ascontiguousarray(array))
        return result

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
        # NumPy never reads this array. It makes the capsule, with a deleter in C that is safe at any time.
        interface = {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self._address, False),
        }
        disguise = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=self))
        capsule = disguise.__dlpack__(max_version=max_version) if max_version else disguise.__dlpack__()
        description = _description(capsule)
        description.memory, description.index = location
        return capsule

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype} {list(self.shape)} on {_spell(*self.__dlpack_device__())})"


def _description(capsule: object) -> _Description:
    name = _capsule_name(capsule)
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise UsageError("its DLPack capsule is used up")
    header = _VERSIONED_HEADER_BYTES if name == b"dltensor_versioned" else 0
    return _Description.from_address(_capsule_pointer(capsule, name) + header)


def _dtype(found: _Description) -> np.dtype[Any]:
    if (found.kind, found.bits, found.lanes) == (_BOOL, 8, 1):
        return np.dtype(bool)
    name = f"{_KINDS.get(found.kind)}{found.bits}"
    if found.lanes != 1 or name not in np.sctypeDict:
        raise UsageError(f"its type (DLPack code {found.kind}, {found.bits} bits) is not one of NumPy's")
    return np.dtype(name)


def _spell(memory: int, index: int) -> str:
    names: dict[int, str] = {
        Memory.HOST: "the host",
        Memory.CUDA: f"cuda:{index}",
        Memory.ROCM: f"hip:{index}",
    }
    return names.get(memory, f"a device of DLPack type {memory}")
