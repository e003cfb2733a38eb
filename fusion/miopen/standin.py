"""Building the stand-in device, which lets MIOpen compile for a chip that is not there."""

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from fusion.errors import DeviceError
from fusion.targets import Target, target_id

SOURCE = Path(__file__).with_name("standin.c")
_FLAGS = ("-x", "c", "-shared", "-fPIC", "-nostdlib", "-ffreestanding", "-fno-stack-protector")


def describe_chip(target: Target) -> tuple[str, int, int]:
    """The arch, wave size and units that HIP would report. On RDNA it counts pairs of compute units."""
    units = target.compute_units // 2 if target.wave_size == 32 else target.compute_units
    return target_id(target), target.wave_size, units


@functools.cache
def build_stand_in() -> bytes:
    """The shared library, from `$CC` or the first C compiler on the path."""
    need = "probing without the target GPU needs a C compiler on this machine"
    found = next(filter(None, map(shutil.which, ("cc", "gcc", "clang", "c++"))), "")
    compiler = shlex.split(os.environ.get("CC") or shlex.quote(found))
    if not any(compiler):
        raise DeviceError(f"{need}; install gcc or clang, or give --table")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "standin.so")
        command = [*compiler, *_FLAGS, str(SOURCE), "-o", str(built)]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
            return built.read_bytes()
        except OSError as error:
            raise DeviceError(f"{need}, and {compiler[0]} fails: {error.strerror}") from error
        except subprocess.CalledProcessError as error:
            complaint = error.stderr.strip().partition("\n")[0] or f"status {error.returncode}"
            raise DeviceError(f"{need}, and {compiler[0]} fails: {complaint}") from error
