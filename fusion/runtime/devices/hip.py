"""An AMD GPU, through hip-python."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fusion.errors import DeviceError, UsageError
from fusion.runtime.devices.gpu import Gpu, checked
from fusion.runtime.devices.protocol import Memory
from fusion.support.extras import require
from fusion.targets import find_target


class HipDevice(Gpu):
    end_of_launch_options = 3

    def __init__(self, index: int) -> None:
        self._hip = hip = require("rocm.bindings.hip", "the hip device")
        self.index, self.location = index, (Memory.ROCM, index)
        try:
            status, count = hip.hipGetDeviceCount()
        except RuntimeError as error:
            if "libamdhip64.so: cannot open" not in str(error):
                raise DeviceError(f"hip: {error}") from error
            raise DeviceError("hip: libamdhip64.so was not found; install ROCm or set ROCM_PATH") from error
        if status or index >= count:
            raise DeviceError(f"hip: there is no GPU {index} ({status.name if status else f'{count} found'})")
        properties = checked(hip.hipGetDeviceProperties, index)
        # Under HSA_OVERRIDE_GFX_VERSION this is the overridden chip, which is the one to compile for.
        try:
            target = find_target(_text(properties.gcnArchName))
        except UsageError as error:
            raise DeviceError(f"hip: {error}") from error
        # On RDNA, HIP counts workgroup processors, which have two compute units each.
        units = properties.multiProcessorCount * (2 if target.wave_size == 32 else 1)
        capture_mode = hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed
        super().__init__(_text(properties.name), replace(target, compute_units=units), capture_mode)

    def _function(self, name: str) -> Callable[..., tuple[Any, ...]]:
        function: Callable[..., tuple[Any, ...]] = getattr(self._hip, f"hip{name}")
        return function

    def call(self, name: str, *arguments: Any) -> Any:
        try:
            return super().call(name, *arguments)
        except DeviceError:
            self._hip.hipGetLastError()  # or the next library to ask would take this failure for its own
            raise

    def select(self) -> None:
        checked(self._hip.hipSetDevice, self.index)


def _text(field: bytes | str) -> str:
    return (field if isinstance(field, str) else field.decode(errors="replace")).partition("\0")[0]
