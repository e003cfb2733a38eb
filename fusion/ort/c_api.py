"""ONNX Runtime's C API through ctypes. Its wheel has no header, and a struct is only a row of pointers."""

import ctypes
import functools
from collections.abc import Callable, Mapping
from ctypes import byref, c_bool, c_char_p, c_size_t, c_void_p
from typing import Any

API_VERSION = 24
"""That of ONNX Runtime 1.24. Later releases only append to each struct."""
FAIL = 1

FUNCTIONS = {
    "OrtApi": {
        "CreateStatus": (0, 2),
        "GetErrorCode": (1, 1),
        "GetErrorMessage": (2, 1),
        "CastTypeInfoToTensorInfo": (55, 2),
        "GetTensorElementType": (60, 2),
        "GetDimensionsCount": (61, 2),
        "GetDimensions": (62, 3),
        "GetSymbolicDimensions": (63, 3),
        "GetTensorTypeAndShape": (65, 2),
        "KernelContext_GetInput": (90, 3),
        "KernelContext_GetOutput": (91, 5),
        "ReleaseStatus": (93, 1),
        "ReleaseValue": (96, 1),
        "ReleaseTensorTypeAndShapeInfo": (99, 1),
        "ReadOpAttr": (272, 5),
        "GetValueInfoName": (289, 2),
        "GetValueInfoTypeInfo": (290, 2),
        "CreateKeyValuePairs": (295, 1),
        "AddKeyValuePair": (296, 3),
        "GetKeyValuePairs": (298, 4),
        "ReleaseKeyValuePairs": (300, 1),
        "GetEpApi": (317, 0),
        "GetTensorSizeInBytes": (318, 2),
        "ValueInfo_GetInitializerValue": (326, 2),
        "ValueInfo_IsConstantInitializer": (331, 2),
        "Graph_GetName": (333, 2),
        "Graph_GetModelPath": (334, 2),
        "Graph_GetOnnxIRVersion": (335, 2),
        "Graph_GetNumOperatorSets": (336, 2),
        "Graph_GetOperatorSets": (337, 4),
        "Graph_GetNumInputs": (338, 2),
        "Graph_GetInputs": (339, 3),
        "Graph_GetNumOutputs": (340, 2),
        "Graph_GetOutputs": (341, 3),
        "Graph_GetNumInitializers": (342, 2),
        "Graph_GetInitializers": (343, 3),
        "Graph_GetNumNodes": (344, 2),
        "Graph_GetNodes": (345, 3),
        "Graph_GetParentNode": (346, 2),
        "Node_GetName": (349, 2),
        "Node_GetOperatorType": (350, 2),
        "Node_GetDomain": (351, 2),
        "Node_GetNumInputs": (353, 2),
        "Node_GetInputs": (354, 3),
        "Node_GetNumOutputs": (355, 2),
        "Node_GetOutputs": (356, 3),
        "Node_GetNumImplicitInputs": (357, 2),
        "Node_GetImplicitInputs": (358, 3),
        "Node_GetNumAttributes": (359, 2),
        "Node_GetAttributes": (360, 3),
        "OpAttr_GetTensorAttributeAsOrtValue": (362, 2),
        "OpAttr_GetType": (363, 2),
        "OpAttr_GetName": (364, 2),
        "Node_GetNumSubgraphs": (365, 2),
        "Node_GetSubgraphs": (366, 4),
        "Node_GetEpName": (368, 2),
        "GetTensorData": (378, 2),
        "GetSessionOptionsConfigEntries": (379, 2),
        "TensorTypeAndShape_HasShape": (390, 1),
    },
    "OrtEpApi": {
        "CreateEpDevice": (0, 5),
        "EpGraphSupportInfo_AddNodesToFuse": (2, 4),
        "CreateHardwareDevice": (16, 6),
    },
}
"""What we call: each function's word in its struct, and the count of its arguments."""

CALLBACKS = {
    "OrtEpFactory": {
        "GetName": (1, 1),
        "GetVendor": (2, 1),
        "GetSupportedDevices": (3, 6),
        "CreateEp": (4, 7),
        "ReleaseEp": (5, 2),
        "GetVendorId": (6, 1),
        "GetVersion": (7, 1),
        "CreateAllocator": (9, 4),
        "ReleaseAllocator": (10, 2),
        "CreateDataTransfer": (11, 2),
        "IsStreamAware": (12, 1),
        "CreateSyncStreamForDevice": (13, 4),
    },
    "OrtEp": {
        "GetName": (1, 1),
        "GetCapability": (2, 3),
        "Compile": (3, 6),
        "ReleaseNodeComputeInfos": (4, 3),
    },
    "OrtNodeComputeInfo": {"CreateState": (1, 3), "Compute": (2, 3), "ReleaseState": (3, 2)},
}
"""What we fill in, likewise. Word 0 is the version."""

_STRUCT_VERSION = 23
"""It has all of `CALLBACKS`, and ONNX Runtime looks for no member of a later one."""
_STRUCT_WORDS = 32
_RESULTS: dict[str, Any] = {"GetErrorCode": ctypes.c_int, "TensorTypeAndShape_HasShape": c_bool}
_WRITABLE = 0x200
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class OrtError(Exception):
    """A status of ONNX Runtime's, from a call or for a callback to return."""

    def __init__(self, message: str, code: int = FAIL) -> None:
        super().__init__(message)
        self.code = code


class Api:
    """A process has one ONNX Runtime, which hands over its functions as it loads our library."""

    def bind(self, base: int) -> None:
        self.raw = _bind(_function(word(base).value, 1)(API_VERSION), "OrtApi")
        """For the functions that return no status."""
        self.raw |= _bind(self.raw["GetEpApi"](), "OrtEpApi")
        self.interruption = functools.partial(self.raw["CreateStatus"], FAIL, b"interrupted")

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.raw[name](*arguments):
            message = ctypes.string_at(self.raw["GetErrorMessage"](status))
            code = self.raw["GetErrorCode"](status)
            self.raw["ReleaseStatus"](status)
            raise OrtError(decode(message), code)

    def get(self, name: str, *arguments: Any, kind: Any = c_size_t) -> Any:
        """What a function writes to its last argument. A null pointer is 0."""
        result = kind()
        self.call(name, *arguments, byref(result))
        return result.value

    def text(self, name: str, handle: int) -> str:
        return decode(self.get(name, handle, kind=c_char_p))

    def items(self, name: str, handle: int) -> list[int]:
        """Of a function such as `Graph_GetNodes`, whose count comes from `Graph_GetNumNodes`."""
        items = (c_size_t * self.get(name.replace("_Get", "_GetNum"), handle))()
        self.call(name, handle, items, len(items))
        return [*items]

    def dimensions(self, info: int) -> list[int]:
        lengths = (ctypes.c_int64 * self.get("GetDimensionsCount", info))()
        self.call("GetDimensions", info, lengths, len(lengths))
        return [*lengths]

    def layout(self, value: int) -> tuple[int, list[int]]:
        """A tensor's type of element and its shape."""
        info = self.get("GetTensorTypeAndShape", value)
        try:
            return self.get("GetTensorElementType", info, kind=ctypes.c_int), self.dimensions(info)
        finally:
            self.raw["ReleaseTensorTypeAndShapeInfo"](info)

    def memory(self, value: int) -> memoryview:
        """A tensor's bytes, which stay ONNX Runtime's."""
        size = self.get("GetTensorSizeInBytes", value)
        if not size:  # It may have no address.
            return memoryview(bytearray())
        view: memoryview = _memory_at(self.get("GetTensorData", value), size, _WRITABLE)
        return view

    def pairs(self, entries: Mapping[str, str]) -> int:
        """They are made once for each GPU, and never released."""
        pairs = c_size_t()
        self.raw["CreateKeyValuePairs"](byref(pairs))
        for key, value in entries.items():
            self.raw["AddKeyValuePair"](pairs.value, key.encode(), value.encode())
        return pairs.value

    def config_entries(self, session_options: int) -> dict[str, str]:
        pairs = self.get("GetSessionOptionsConfigEntries", session_options)
        keys, values, count = ctypes.POINTER(c_char_p)(), ctypes.POINTER(c_char_p)(), c_size_t()
        self.raw["GetKeyValuePairs"](pairs, byref(keys), byref(values), byref(count))
        entries = {decode(keys[index]): decode(values[index]) for index in range(count.value)}
        self.raw["ReleaseKeyValuePairs"](pairs)
        return entries


api = Api()


class Struct:
    """One of `CALLBACKS`, at `address`."""

    def __init__(self, kind: str, **members: int) -> None:
        self._members = CALLBACKS[kind]
        self._words = (c_size_t * _STRUCT_WORDS)(_STRUCT_VERSION)
        self.address = ctypes.addressof(self._words)
        for name in self._members:
            self.point(name, members[name])

    def point(self, member: str, function: int) -> None:
        self._words[self._members[member][0]] = function


def word(address: int, index: int = 0) -> c_size_t:
    """An element of an array of pointers or sizes, to read or write through its `value`."""
    return c_size_t.from_address(address + index * ctypes.sizeof(c_size_t))


def decode(text: bytes | None) -> str:
    return (text or b"").decode(errors="backslashreplace")


def _bind(table: int, struct: str) -> dict[str, Callable[..., Any]]:
    return {
        name: _function(word(table, index).value, count, _RESULTS.get(name, c_void_p))
        for name, (index, count) in FUNCTIONS[struct].items()
    }


def _function(address: int, count: int, result: Any = c_void_p) -> Callable[..., Any]:
    """It keeps the GIL: beside a busy thread, to give it up for a call costs milliseconds."""
    return ctypes.PYFUNCTYPE(result, *[c_void_p] * count)(address)
