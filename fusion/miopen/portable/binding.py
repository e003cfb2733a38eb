"""libMIOpen's C interface, and the few HIP calls that go with it."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_double, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from fusion.miopen.portable.finder import Rocm

DATA_TYPES = {"float16": 0, "float32": 1}
ITEM_SIZES = {"float16": 2, "float32": 4}
TENSOR_LAYOUTS = {"NCHW": 0, "NHWC": 1}
ACTIVATION_MODES = {
    "PASTHRU": 0,
    "LOGISTIC": 1,
    "TANH": 2,
    "RELU": 3,
    "CLIPPEDRELU": 7,
    "LEAKYRELU": 8,
    "ELU": 9,
    "CLAMP": 10,  # From ROCm 7 on.
    "NONSENSE": 99,  # In no version: the probe's control experiment.
}
BAD_PARAMETER, NOT_IMPLEMENTED, UNSUPPORTED_OP = 3, 6, 8

# Of hipDeviceProp_tR0600, whose layout is frozen from ROCm 6 on.
PROPERTIES_SIZE, UNITS_OFFSET, INTEGRATED_OFFSET, ARCH_OFFSET = 1472, 388, 396, 1160

_ARGUMENT_TYPES = {"p": c_void_p, "i": c_int, "z": c_size_t, "u": c_uint64, "d": c_double}
SIGNATURES = {
    "GetVersion": "ppp",
    "CreateWithStream": "pp",
    "Destroy": "p",
    "CreateTensorDescriptor": "p",
    "SetNdTensorDescriptorWithLayout": "piipi",
    "DestroyTensorDescriptor": "p",
    "CreateConvolutionDescriptor": "p",
    "InitConvolutionDescriptor": "piiiiiii",
    "SetConvolutionGroupCount": "pi",
    "DestroyConvolutionDescriptor": "p",
    "CreateActivationDescriptor": "p",
    "SetActivationDescriptor": "piddd",
    "DestroyActivationDescriptor": "p",
    "CreateFusionPlan": "pip",
    "CreateOpConvForward": "pppp",
    "CreateOpBiasForward": "ppp",
    "CreateOpActivationForward": "ppi",
    "CompileFusionPlan": "pp",
    "FusionPlanGetWorkSpaceSize": "pppi",
    "DestroyFusionPlan": "p",
    "CreateOperatorArgs": "p",
    "SetOpArgsConvForward": "ppppp",
    "SetOpArgsBiasForward": "ppppp",
    "SetOpArgsActivForward": "ppppddd",
    "DestroyOperatorArgs": "p",
    "ExecuteFusionPlan": "ppppppp",
    "ExecuteFusionPlan_v2": "ppppppppz",
    "ConvolutionBiasActivationForward": "pppppppipzpppppppp",
    "ConvolutionForwardGetSolution": "pppppzpp",
    "ConvolutionForwardCompileSolution": "pppppu",
    "ConvolutionForwardImmediate": "pppppppppzu",
    "OpTensor": "pippppppppp",
}
"""Without the prefix `miopen`; a letter of `_ARGUMENT_TYPES` per argument."""


class Solution(ctypes.Structure):
    """miopenConvSolution_t."""

    _fields_ = (("time", ctypes.c_float), ("workspace", c_size_t), ("id", c_uint64), ("algorithm", c_int))


class CallError(Exception):
    """MIOpen or HIP returned a failure."""

    def __init__(self, function: str, status: int) -> None:
        super().__init__(f"{function} returned status {status}")
        self.function, self.status = function, status


class Hip:
    """Through `library` or, as the loader goes on to search them, the libraries that it links."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise CallError(name, status)

    def is_from(self, path: str) -> bool:
        """Whether these are the functions of the libamdhip64 at `path`, and not of another copy."""
        ours, theirs = (ctypes.cast(each.hipMalloc, c_void_p) for each in (self._library, ctypes.CDLL(path)))
        return ours.value == theirs.value

    def gpus(self) -> list[dict[str, Any]]:
        """Each one's `arch`, which obeys HSA_OVERRIDE_GFX_VERSION, its `units`, and whether `integrated`."""
        count = c_int()
        if self._library.hipGetDeviceCount(byref(count)):
            return []
        return [self._gpu(index) for index in range(count.value)]

    def _gpu(self, index: int) -> dict[str, Any]:
        properties = ctypes.create_string_buffer(PROPERTIES_SIZE)
        self.call("hipGetDevicePropertiesR0600", properties, index)
        return {
            "arch": properties.raw[ARCH_OFFSET:].partition(b"\0")[0].decode(errors="replace"),
            "units": c_int.from_buffer(properties, UNITS_OFFSET).value,
            "integrated": bool(c_int.from_buffer(properties, INTEGRATED_OFFSET).value),
        }

    @contextlib.contextmanager
    def scratch(self, size: int) -> Iterator[int]:
        """The address of `size` bytes on the device."""
        address = c_void_p()
        self.call("hipMalloc", byref(address), c_size_t(max(size, 1)))
        try:
            yield address.value or 0
        finally:
            self._library.hipFree(address)

    def upload(self, address: int, content: bytes) -> None:
        self.call("hipMemcpy", c_void_p(address), content, c_size_t(len(content)), 1)

    def download(self, address: int, size: int) -> bytes:
        """Waits for the null stream."""
        content = ctypes.create_string_buffer(size)
        self.call("hipMemcpy", content, c_void_p(address), c_size_t(size), 2)
        return content.raw


class Library:
    """A loaded libMIOpen. Raises `OSError` if it does not load."""

    def __init__(self, path: str, hip: ctypes.CDLL | None = None) -> None:
        self._library = library = ctypes.CDLL(path)
        self.hip = Hip(hip or library)
        self._functions = {}
        for name, letters in SIGNATURES.items():
            if function := getattr(library, f"miopen{name}", None):
                function.argtypes = [_ARGUMENT_TYPES[letter] for letter in letters]
                self._functions[name] = function
        if missing := sorted(SIGNATURES.keys() - self._functions.keys() - {"ExecuteFusionPlan_v2"}):
            raise OSError(f"{path} lacks miopen{missing[0]}; ROCm 6 or later is needed")

    @classmethod
    def of(cls, rocm: Rocm, hip: ctypes.CDLL | None = None) -> Library:
        """After the HIP and hipRTC of its own installation, which the loader then links it to."""
        assert rocm.miopen is not None
        for path in filter(None, (rocm.hip, rocm.hiprtc)):
            ctypes.CDLL(path)
        return cls(rocm.miopen, hip)

    def has(self, name: str) -> bool:
        return name in self._functions

    def address_of(self, symbol: str) -> int | None:
        """In the libraries that it links, even if another hides the symbol from it."""
        return ctypes.cast(getattr(self._library, symbol, 0), c_void_p).value

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            raise CallError(f"miopen{name}", status)

    def create(self, kind: str, owner: contextlib.ExitStack, *arguments: Any) -> c_void_p:
        """A new object, which is destroyed when `owner` closes."""
        made = c_void_p()
        self.call(f"Create{kind}", byref(made), *arguments)
        owner.callback(self._functions[f"Destroy{kind}"], made)
        return made

    @property
    def version(self) -> str:
        parts = [c_size_t() for _ in range(3)]
        self.call("GetVersion", *map(byref, parts))
        return ".".join(str(part.value) for part in parts)
