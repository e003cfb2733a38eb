"""An AMD GPU, through hip-python."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from fusion.errors import DeviceError, UsageError
from fusion.miopen.portable.finder import HIP, find_rocm, loaded_copies, own_cpp_runtime
from fusion.runtime.devices.gpu import Gpu, checked
from fusion.runtime.devices.protocol import Call, Memory
from fusion.support.extras import require
from fusion.targets import find_target

_loading = threading.Lock()


class HipDevice(Gpu):
    """With no `index`, the first GPU that we have kernels for, and rather a card than the processor's own."""

    end_of_launch_options = 3
    least_overlap = 1 / 3
    """HIP builds a chain's packets once. With one branch, ROCm 6 queues each node anew at every launch."""

    def __init__(self, index: int | None) -> None:
        self._hip, self.library = load_hip()
        status, count = self._hip.hipGetDeviceCount()
        if status or (index or 0) >= count:
            cause = status.name if status else f"{count} found"
            raise DeviceError(f"hip: there is no GPU {index or 0} ({cause})")
        self.index = min(range(count), key=self._drawbacks) if index is None else index
        self.count = count
        self.location = (Memory.ROCM, self.index)
        properties = checked(self._hip.hipGetDeviceProperties, self.index)
        # Under HSA_OVERRIDE_GFX_VERSION this is the overridden chip, which is the one to compile for.
        try:
            target = find_target(_text(properties.gcnArchName))
        except UsageError as error:
            raise DeviceError(f"hip: {error}") from error
        # On RDNA, HIP counts workgroup processors, which have two compute units each.
        units = properties.multiProcessorCount * (2 if target.wave_size == 32 else 1)
        self._has_shared_its_stream = False
        super().__init__(_text(properties.name), replace(target, compute_units=units))

    def _drawbacks(self, index: int) -> tuple[bool, bool]:
        """Whether its chip is unknown, and whether it is integrated, which not every ROCm reports."""
        properties = checked(self._hip.hipGetDeviceProperties, index)
        try:
            chip = find_target(_text(properties.gcnArchName))
        except UsageError:
            return True, False
        return False, bool(properties.integrated) or chip.is_integrated

    def _function(self, name: str) -> Callable[..., tuple[Any, ...]]:
        function: Callable[..., tuple[Any, ...]] = getattr(self._hip, f"hip{name}")
        return function

    def _add_node(self, graph: Any, after: Sequence[Any], call: Call, extra: int) -> Any:
        node = self._hip.hipKernelNodeParams(func=call.function, extra=extra)
        grid, block = node.gridDim, node.blockDim
        grid.x, grid.y, grid.z = *call.grid, 1
        block.x, block.y, block.z = call.kernel.threads, 1, 1
        handles = (ctypes.c_void_p * len(after))(*map(int, after))
        return self.call("GraphAddKernelNode", graph, ctypes.addressof(handles), len(after), node)

    def call(self, name: str, *arguments: Any) -> Any:
        try:
            return super().call(name, *arguments)
        except DeviceError:
            self._hip.hipGetLastError()  # or the next library to ask would take this failure for its own
            raise

    def select(self) -> None:
        checked(self._hip.hipSetDevice, self.index)

    def stream_handle(self) -> int:
        self._check_one_runtime()
        return super().stream_handle()

    def wait_for_stream(self, stream: int) -> None:
        self._check_one_runtime()
        super().wait_for_stream(stream)

    def _check_one_runtime(self) -> None:
        if not self._has_shared_its_stream and len(copies := loaded_copies(HIP)) > 1:
            raise UsageError(
                f"this process has loaded {' and '.join(copies)}, which cannot share GPU tensors; "
                "import the tensor's library before the first session"
            )
        self._has_shared_its_stream = True


@functools.cache
def load_hip() -> tuple[ModuleType, str]:
    """hip-python, bound to the HIP runtime that `find_rocm` chooses, and that library's path."""
    rocm = find_rocm()
    if rocm.hip is None:
        raise DeviceError(f"hip: {rocm.lacks(HIP)}; install ROCm's HIP runtime, or set ROCM_PATH")
    hip, paths = (require(f"rocm.bindings.{name}", "the hip device") for name in ("hip", "util.paths"))
    _open(rocm.hip)
    # hip-python opens its library at the first call, by a search of its own that cannot be told a file.
    with _loading:
        search, path = paths.get_library_path, os.fsencode(rocm.hip)
        vars(paths)["get_library_path"] = lambda name: path if name == "amdhip64" else search(name)
        try:
            hip.hipGetDeviceCount()
        finally:
            vars(paths)["get_library_path"] = search
    return hip, rocm.hip


def _open(path: str) -> None:
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        if "libstdc++" in str(error) and (newer := own_cpp_runtime(Path(path).parent)):
            raise DeviceError(
                f"hip: {path} needs a newer libstdc++ than this process has loaded; set LD_PRELOAD={newer}"
            ) from error
        raise DeviceError(f"hip: {path} does not load: {error}") from error
    if not hasattr(library, "hipGetDevicePropertiesR0600"):
        raise DeviceError(f"hip: {path} is too old; ROCm 6 or later is needed")


def _text(field: bytes | str) -> str:
    return (field if isinstance(field, str) else field.decode(errors="replace")).partition("\0")[0]
