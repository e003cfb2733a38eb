"""Building the stand-in device, which lets MIOpen compile for a chip that is not there."""

import functools
from pathlib import Path

from fusion.errors import DeviceError
from fusion.support.native import build_library
from fusion.targets import Target, target_id

SOURCE = Path(__file__).with_name("standin.c")


def describe_chip(target: Target) -> tuple[str, int, int]:
    """The arch, wave size and units that HIP would report. On RDNA it counts pairs of compute units."""
    units = target.compute_units // 2 if target.wave_size == 32 else target.compute_units
    return target_id(target), target.wave_size, units


@functools.cache
def build_stand_in() -> bytes:
    try:
        return build_library(SOURCE, "-nostdlib", "-ffreestanding", "-fno-stack-protector")
    except DeviceError as error:
        need = "probing without the target GPU needs a C compiler on this machine, or --table"
        raise DeviceError(f"{need}: {error}") from error
