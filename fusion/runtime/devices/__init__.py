"""Where kernels run: `hip` on AMD, `cuda` on NVIDIA, and `emulator` on the host."""

import contextlib
import re

from fusion.errors import DeviceError, MissingDependencyError, UsageError
from fusion.runtime.devices.protocol import Device
from fusion.targets import Target, find_target

CHOICES = "auto, hip[:N], cuda[:N] or emulator[:TARGET]"
EMULATED_BY_DEFAULT = "gfx1102"


def open_device(spec: str) -> Device:
    """The device that `auto`, `hip[:N]`, `cuda[:N]` or `emulator[:TARGET]` names. The caller closes it."""
    kind, _, detail = spec.strip().lower().partition(":")
    if kind == "emulator":
        from fusion.runtime.devices.emulator import Emulator

        return Emulator(find_target(detail or EMULATED_BY_DEFAULT))
    if kind in ("hip", "cuda") and re.fullmatch(r"[0-9]{0,4}", detail):
        return _open_gpu(kind, int(detail) if detail else None)
    if (kind, detail) != ("auto", ""):
        raise UsageError(f"unknown device {spec!r}; choose {CHOICES}")
    return _first_gpu("choose a device: hip[:N], cuda[:N], or emulator[:TARGET], which needs no GPU")


def present_target() -> Target:
    """The chip of the GPU that `auto` takes."""
    with contextlib.closing(_first_gpu("name a target, such as --target gfx1102")) as device:
        return device.target


def _first_gpu(advice: str) -> Device:
    causes = []
    for kind in ("hip", "cuda"):
        try:
            return _open_gpu(kind, None)
        except (DeviceError, MissingDependencyError) as error:
            causes.append(str(error))
    raise DeviceError(f"no GPU found; {advice} ({'; '.join(causes)})")


def _open_gpu(kind: str, index: int | None) -> Device:
    if kind == "hip":
        from fusion.runtime.devices.hip import HipDevice

        return HipDevice(index)
    from fusion.runtime.devices.cuda import CudaDevice

    return CudaDevice(index or 0)
