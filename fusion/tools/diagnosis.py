"""What this machine has of the things that `fuse` uses, and what to do about those it lacks."""

import contextlib
import importlib.metadata
import itertools
import os
import platform
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fusion.errors import DeviceError, MissingDependencyError
from fusion.miopen.portable.finder import Rocm, find_rocm
from fusion.miopen.probe import library_version
from fusion.runtime.compilers.hiprtc import OLDEST_CHIP, HipCompiler
from fusion.runtime.devices import open_device
from fusion.runtime.devices.hip import load_hip
from fusion.support.storage import cache_folder

KFD_DEVICE = Path("/dev/kfd")
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


@dataclass(frozen=True)
class Fact:
    subject: str
    found: str
    advice: str | None = None
    """Set if something is missing or wrong."""


def diagnose() -> Iterator[Fact]:
    system = f"Python {platform.python_version()}, {platform.platform()}"
    yield Fact("fuse", f"{_version('fuse') or 'from a checkout'}, {system}")
    rocm = find_rocm()  # Before a device loads it.
    yield from _driver()
    yield from _override()
    yield from _devices()
    yield _package("hip-python", "pip install 'hip-python>=10', to run on an AMD GPU")
    yield _hip(rocm)
    yield _hiprtc(rocm)
    yield _miopen(rocm)
    compiler = shutil.which("c++")
    advice = "install g++ or clang, for the emulator and to probe MIOpen without a GPU"
    yield Fact("C++ compiler", compiler or "not found", None if compiler else advice)
    yield Fact("Cache", str(cache_folder()))


def _gfx_name(major: int, minor: int, stepping: int) -> str:
    """9.0.10 is gfx90a."""
    return f"gfx{major}{minor:x}{stepping:x}"


def _driver() -> Iterator[Fact]:
    """The chips as the kernel sees them: with no ROCm installed, and under no override."""
    chips = []
    for node in sorted(KFD_NODES.glob("*/properties")):
        with contextlib.suppress(OSError):  # A container may be denied some GPUs.
            if found := re.search(r"(?m)^gfx_target_version ([1-9]\d*)(\d\d)(\d\d)$", node.read_text()):
                chips.append(_gfx_name(*map(int, found.groups())))
    if not chips:
        yield Fact("AMD driver", "no GPU")
    elif os.access(KFD_DEVICE, os.R_OK | os.W_OK):
        yield Fact("AMD driver", ", ".join(chips))
    else:
        advice = "join the group `render`; give a container --device /dev/kfd --device /dev/dri"
        yield Fact("AMD driver", f"{', '.join(chips)}, but {KFD_DEVICE} cannot be opened", advice)


def _override() -> Iterator[Fact]:
    for name, value in sorted(os.environ.items()):
        if not name.startswith(_OVERRIDE):  # With a suffix, it is for one GPU.
            continue
        if version := re.fullmatch(r"([0-9]{1,2})\.([0-9]{1,2})\.([0-9]{1,2})", value):
            chip = _gfx_name(*map(int, version.groups()))
            yield Fact("Override", f"{name}={value}, so the effective target is {chip}")
        else:
            yield Fact("Override", f"{name}={value} names no chip", "write it as 11.0.2 for gfx1102")


def _devices() -> Iterator[Fact]:
    findings, causes = [], []
    for kind in ("hip", "cuda"):
        try:
            for index in itertools.count():
                with contextlib.closing(open_device(f"{kind}:{index}")) as device:
                    chip = f"target {device.target.name}, {device.target.compute_units} compute units"
                    findings.append(Fact(f"GPU {kind}:{index}", f"{device.name}, {chip}"))
        except (DeviceError, MissingDependencyError) as error:
            causes.append(str(error))
    advice = "name a --target to optimize, and --device emulator to run"
    yield from findings or [Fact("GPU", f"none usable ({causes[0]})", advice)]


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _package(distribution: str, advice: str) -> Fact:
    version = _version(distribution)
    return Fact(distribution, version or "not installed", None if version else advice)


def _hip(rocm: Rocm) -> Fact:
    if rocm.hip is None:
        advice = "install ROCm's hip-runtime-amd, or set ROCM_PATH, to run on an AMD GPU"
        return Fact("HIP", "not found", advice)
    found = f"{os.path.realpath(rocm.hip)} ({rocm.origin})"
    try:
        load_hip()
    except (DeviceError, MissingDependencyError) as error:
        return Fact("HIP", f"{found}, which cannot be used", str(error))
    return Fact("HIP", found)


def _hiprtc(rocm: Rocm) -> Fact:
    if rocm.hiprtc is None:
        return Fact("hipRTC", "not found", "install ROCm's hip-runtime-amd, or set ROCM_PATH, to compile")
    found = os.path.realpath(rocm.hiprtc)
    if fault := HipCompiler(OLDEST_CHIP).fault():
        return Fact("hipRTC", f"{found}, which compiles nothing", fault)
    return Fact("hipRTC", found)


def _miopen(rocm: Rocm) -> Fact:
    if rocm.miopen is None:
        advice = "optional: install ROCm's miopen-hip for --kernels miopen, or use --via or --table"
        return Fact("MIOpen", "not found", advice)
    try:
        return Fact("MIOpen", f"{library_version(rocm)} at {os.path.realpath(rocm.miopen)}")
    except DeviceError as error:
        return Fact("MIOpen", f"{rocm.miopen} does not load: {error}", "reinstall ROCm's miopen-hip")
