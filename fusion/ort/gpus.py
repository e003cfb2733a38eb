"""The GPUs that the provider offers.

Another process looks for them. Had this one started a driver, the workers that it forks could not.
"""

import contextlib
import functools
import json
import subprocess
import sys
from dataclasses import dataclass

from fusion.errors import DeviceError, FusionError
from fusion.miopen.portable.finder import HIP, loaded_copies
from fusion.runtime.compilers import first_error
from fusion.runtime.devices import open_device, parse_device
from fusion.runtime.devices.protocol import Device

AMD, NVIDIA = ("AMD", 0x1002), ("NVIDIA", 0x10DE)
_MAX_SECONDS = 60
_LOOK = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as gpus; gpus._print_found(sys.argv[1])"


@dataclass(frozen=True)
class Gpus:
    is_amd: bool
    first: int
    """The number of the one that a session gets unless it names another."""
    count: int

    @property
    def vendor(self) -> tuple[str, int]:
        return AMD if self.is_amd else NVIDIA

    @property
    def numbers(self) -> list[int]:
        return [*dict.fromkeys((self.first, *range(self.count)))]


def find_gpus(device: str | Device) -> Gpus:
    """Raises `FusionError` unless the device opens and has its compiler."""
    if not isinstance(device, str):
        return Gpus(device.target.is_amd, 0, 1)
    if parse_device(device)[0] == "emulator":
        return _look_here(device)
    found = _look_elsewhere(device)
    if isinstance(found, Gpus):
        return found
    if loaded_copies(HIP):  # The program may have brought one that no search finds.
        return _look_here(device)
    raise DeviceError(found)


def _look_here(spec: str) -> Gpus:
    with contextlib.closing(open_device(spec)) as device:
        _ = device.compiler.identity
        return Gpus(device.target.is_amd, device.location[1], getattr(device, "count", 1))


@functools.cache
def _look_elsewhere(spec: str) -> Gpus | str:
    """Or why there are none."""
    command = [sys.executable, "-c", _LOOK, spec, *map(str, sys.path)]
    try:
        child = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_MAX_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"the GPU's driver did not answer within {_MAX_SECONDS} s"
    for line in child.stdout.splitlines():  # among what a driver or a `sitecustomize` may print
        if line.startswith(__name__):
            found = json.loads(line.removeprefix(__name__))
            return found if isinstance(found, str) else Gpus(**found)
    return f"the search for a GPU ended with status {child.returncode}: {first_error(child.stderr)}"


def _print_found(spec: str) -> None:
    try:
        found: object = vars(_look_here(spec))
    except FusionError as error:
        found = str(error)
    print(f"\n{__name__}{json.dumps(found)}", flush=True)
