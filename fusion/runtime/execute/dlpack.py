"""Tensors in GPU memory, from other libraries through DLPack."""

import ctypes
import functools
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


class _ExchangeApi(ctypes.Structure):
    """DLPackExchangeAPI. Its functions hold the GIL, and fail by raising."""

    _fields_ = (
        ("major_version", ctypes.c_uint32),
        ("minor_version", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("describe", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_Description))),
        (
            "current_stream",
            ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p)),
        ),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(slots=True)
class Borrowed:
    """A tensor on our device, outside the arena. Work that we queue from now on sees its values."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements. They may be zero or negative."""
    owner: object
    """Keeps the memory alive: a tensor, or a capsule, which stays unconsumed so that it gives it back."""

    @property
    def reach(self) -> tuple[int, int]:
        """The lowest and the highest element, counted from the first."""
        steps = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)

    def copy_to(self, engine: Engine, destination: Tensor, address: int) -> None:
        """Queues the copy to a tensor of its own that lies at `address`."""
        nbytes = destination.storage.nbytes
        if self.strides == destination.strides:
            engine.device.copy(address, self.address, nbytes)
            return
        start = self.address - self.address % VECTOR_BYTES
        offset = (self.address - start) // self.dtype.itemsize
        source = Tensor(Storage(0), self.dtype, self.shape, self.strides, offset)
        if min(self.strides) > 0 and source.is_contiguous:
            engine.device.copy(address, self.address, nbytes)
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


def borrow(tensor: Any, device: Device) -> Borrowed | None:
    """None unless it is on a GPU. The caller has the turn, since our stream will wait for its owner's."""
    if type(tensor) is np.ndarray:
        return None
    return _borrow_directly(tensor, device) or _borrow_by_capsule(tensor, device)


def _borrow_directly(tensor: Any, device: Any) -> Borrowed | None:
    """Through its library's table of C functions, which is quicker. It leaves refusals to the capsule."""
    api = _exchange_api(tensor.__class__)
    if api is None or not hasattr(device, "wait_for_stream") or getattr(tensor, "requires_grad", False):
        return None
    found, stream = _Description(), ctypes.c_void_p()
    try:
        if api.describe(tensor, found) or (found.memory, found.index) != device.location:
            return None
        borrowed = _borrowed(found, tensor)
        if api.current_stream(*device.location, stream):
            return None
    except (BufferError, RuntimeError):
        return None
    device.wait_for_stream(stream.value or 0)
    return borrowed


@functools.lru_cache
def _exchange_api(kind: type) -> _ExchangeApi | None:
    try:
        capsule = kind.__dlpack_c_exchange_api__  # type: ignore[attr-defined]
        api = _ExchangeApi.from_address(_capsule_pointer(capsule, b"dlpack_exchange_api"))
    except (AttributeError, ValueError):
        return None
    return api if api.major_version == 1 and api.describe else None


def _borrow_by_capsule(tensor: Any, device: Device) -> Borrowed | None:
    if not hasattr(tensor, "__dlpack_device__"):
        return None
    if (location := tuple(map(int, tensor.__dlpack_device__())))[0] in _HOST_MEMORIES:
        return None
    if location != device.location:
        raise UsageError(
            f"it is on {spell_location(*location)}, and the session is on {spell_location(*device.location)}"
        )
    stream = device.stream_handle()
    try:
        try:
            capsule = tensor.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # before DLPack 1.0
            capsule = tensor.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        raise UsageError(f"its library does not hand it over: {' '.join(str(error).split())}") from error
    return _borrowed(description_in(capsule), capsule)


def _borrowed(found: _Description, owner: object) -> Borrowed:
    dtype, shape = _dtype(found.kind, found.bits, found.lanes), tuple(found.shape[: found.rank])
    strides = tuple(found.strides[: found.rank]) if found.strides else Tensor.empty(shape, dtype).strides
    address = (found.data or 0) + found.byte_offset
    if address % dtype.itemsize:
        raise UsageError("its elements are not aligned to their size")
    return Borrowed(address, dtype, shape, strides, owner)


def description_in(capsule: object) -> _Description:
    name = _capsule_name(capsule)
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise UsageError("its DLPack capsule is used up")
    header = _VERSIONED_HEADER_BYTES if name == b"dltensor_versioned" else 0
    return _Description.from_address(_capsule_pointer(capsule, name) + header)


@functools.cache
def _dtype(kind: int, bits: int, lanes: int) -> np.dtype[Any]:
    if (kind, bits, lanes) == (_BOOL, 8, 1):
        return np.dtype(bool)
    name = f"{_KINDS.get(kind)}{bits}"
    if lanes != 1 or name not in np.sctypeDict:
        raise UsageError(f"its type (DLPack code {kind}, {bits} bits) is not one of NumPy's")
    return np.dtype(name)


def spell_location(memory: int, index: int) -> str:
    names: dict[int, str] = {
        Memory.HOST: "the host",
        Memory.CUDA: f"cuda:{index}",
        Memory.ROCM: f"hip:{index}",
    }
    return names.get(memory, f"a device of DLPack type {memory}")
