"""An NVIDIA GPU, through cuda-bindings: where the same kernels can be run and timed without an AMD GPU."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fusion.errors import DeviceError, UsageError
from fusion.kernels.kernel import Kernel
from fusion.runtime.devices.gpu import Gpu, checked
from fusion.runtime.devices.protocol import Call, Memory
from fusion.support.extras import require
from fusion.targets import find_target

_RENAMED = {
    "Malloc": "MemAlloc",
    "Free": "MemFree",
    "HostMalloc": "MemHostAlloc",
    "HostFree": "MemFreeHost",
    "HostGetFlags": "MemHostGetFlags",
    "DeviceSynchronize": "CtxSynchronize",
    "StreamCreateWithFlags": "StreamCreate",
    "EventCreateWithFlags": "EventCreate",
    "GraphInstantiateWithFlags": "GraphInstantiate",
    "ModuleLaunchKernel": "LaunchKernel",
}


class CudaDevice(Gpu):
    end_of_launch_options = 0
    least_overlap = 0.0

    def __init__(self, index: int) -> None:
        self._driver = driver = require("cuda.bindings.driver", "the cuda device")
        self.location = (Memory.CUDA, index)
        try:
            checked(driver.cuInit, 0)
        except RuntimeError as error:
            raise DeviceError("cuda: NVIDIA's driver was not found") from error
        if index >= (count := checked(driver.cuDeviceGetCount)):
            raise DeviceError(f"cuda: there is no GPU {index} ({count} found)")
        self.count = count
        device = checked(driver.cuDeviceGet, index)
        major, minor, units = (
            checked(
                driver.cuDeviceGetAttribute,
                getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"),
                device,
            )
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        try:
            target = find_target(f"sm_{major}{minor}")
        except UsageError as error:
            raise DeviceError(
                f"cuda: the kernels need sm_80 or later, and this is sm_{major}{minor}"
            ) from error
        # Shared with every other library in the process, and kept for its lifetime as theirs is.
        self._context = checked(driver.cuDevicePrimaryCtxRetain, device)
        name = checked(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        self._pointer = functools.lru_cache(driver.CUdeviceptr)  # The bindings convert an int slowly.
        super().__init__(name, replace(target, compute_units=units))

    def _function(self, name: str) -> Callable[..., tuple[Any, ...]]:
        function: Callable[..., tuple[Any, ...]] = getattr(self._driver, f"cu{_RENAMED.get(name, name)}")
        return function

    def _add_node(self, graph: Any, after: Sequence[Any], call: Call, extra: int) -> Any:
        node = self._driver.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.extra, node.sharedMemBytes = call.function, extra, self.dynamic_lds(call.kernel)
        node.gridDimX, node.gridDimY, node.gridDimZ = *call.grid, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = call.kernel.threads, 1, 1
        return self.call("GraphAddKernelNode", graph, after, len(after), node)

    def select(self) -> None:
        checked(self._driver.cuCtxSetCurrent, self._context)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        super().copy(self._pointer(destination), self._pointer(source), nbytes)

    def load(self, kernel: Kernel, code: bytes) -> Any:
        function = super().load(kernel, code)
        limit = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call("FuncSetAttribute", function, limit, kernel.lds_bytes)
        return function

    def dynamic_lds(self, kernel: Kernel) -> int:
        return kernel.lds_bytes  # static LDS ends at 48 KiB
