"""Where kernels run: `hip` on AMD, `cuda` on NVIDIA, and `emulator` on the host."""

import contextlib
import re

from fusion.errors import DeviceError, MissingDependencyError, UsageError
from fusion.runtime.devices import forks
from fusion.runtime.devices.protocol import Device
from fusion.targets import Target, find_target

CHOICES = "auto[:N], hip[:N], cuda[:N] or emulator[:TARGET]"
EMULATED_BY_DEFAULT = "gfx1102"


def parse_device(spec: str) -> tuple[str, str]:
    """The kind, and the GPU's number or the emulated chip, which may be empty."""
    kind, _, detail = spec.strip().lower().partition(":")
    if kind == "emulator":
        find_target(detail or EMULATED_BY_DEFAULT)
    elif kind not in ("auto", "hip", "cuda") or not re.fullmatch(r"[0-9]{0,4}", detail):
        raise UsageError(f"unknown device {spec!r}; choose {CHOICES}")
    return kind, detail


def open_device(spec: str) -> Device:
    """The device that one of `CHOICES` names. The caller closes it."""
    kind, detail = parse_device(spec)
    if kind == "emulator":
        from fusion.runtime.devices.emulator import Emulator

        return Emulator(find_target(detail or EMULATED_BY_DEFAULT))
    index = int(detail) if detail else None
    if kind != "auto":
        return _open_gpu(kind, index)
    return _first_gpu("choose a device: hip[:N], cuda[:N], or emulator[:TARGET], which needs no GPU", index)


def present_target() -> Target:
    """The chip of the GPU that `auto` takes."""
    with contextlib.closing(_first_gpu("name a target, such as --target gfx1102")) as device:
        return device.target


def _first_gpu(advice: str, index: int | None = None) -> Device:
    forks.check_driver()
    causes = []
    for kind in ("hip", "cuda"):
        try:
            return _open_gpu(kind, index)
        except (DeviceError, MissingDependencyError) as error:
            causes.append(str(error))
    raise DeviceError(f"no GPU found; {advice} ({'; '.join(causes)})")


def _open_gpu(kind: str, index: int | None) -> Device:
    forks.check_driver()
    if kind == "hip":
        from fusion.runtime.devices.hip import HipDevice

        return HipDevice(index)
    from fusion.runtime.devices.cuda import CudaDevice

    return CudaDevice(index or 0)
