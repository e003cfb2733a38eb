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
from fusion.miopen.portable.finder import find_library
from fusion.miopen.probe import library_version
from fusion.runtime.compilers.hiprtc import HipCompiler
from fusion.runtime.devices import open_device
from fusion.support.storage import cache_folder
from fusion.targets import TARGETS

KFD_DEVICE = Path("/dev/kfd")
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    advice: str | None = None
    """Set if something is missing or wrong."""


def diagnose() -> Iterator[Finding]:
    system = f"Python {platform.python_version()}, {platform.platform()}"
    yield Finding("fuse", f"{_version('fuse') or 'from a checkout'}, {system}")
    yield from _driver()
    yield from _override()
    yield from _devices()
    yield _package("hip-python", "pip install hip-python, to run on an AMD GPU")
    yield _hip()
    yield _hiprtc()
    yield _miopen()
    compiler = shutil.which("c++")
    advice = "install g++ or clang, for the emulator and to probe MIOpen without a GPU"
    yield Finding("C++ compiler", compiler or "not found", None if compiler else advice)
    yield Finding("Cache", str(cache_folder()))


def _gfx_name(major: int, minor: int, stepping: int) -> str:
    """9.0.10 is gfx90a."""
    return f"gfx{major}{minor:x}{stepping:x}"


def _driver() -> Iterator[Finding]:
    """The chips as the kernel sees them: with no ROCm installed, and under no override."""
    chips = []
    for node in sorted(KFD_NODES.glob("*/properties")):
        with contextlib.suppress(OSError):  # A container may be denied some GPUs.
            if found := re.search(r"(?m)^gfx_target_version ([1-9]\d*)(\d\d)(\d\d)$", node.read_text()):
                chips.append(_gfx_name(*map(int, found.groups())))
    if not chips:
        yield Finding("AMD driver", "no GPU")
    elif os.access(KFD_DEVICE, os.R_OK | os.W_OK):
        yield Finding("AMD driver", ", ".join(chips))
    else:
        advice = "join the group `render`; give a container --device /dev/kfd --device /dev/dri"
        yield Finding("AMD driver", f"{', '.join(chips)}, but {KFD_DEVICE} cannot be opened", advice)


def _override() -> Iterator[Finding]:
    for name, value in sorted(os.environ.items()):
        if not name.startswith(_OVERRIDE):  # With a suffix, it is for one GPU.
            continue
        if version := re.fullmatch(r"([0-9]{1,2})\.([0-9]{1,2})\.([0-9]{1,2})", value):
            chip = _gfx_name(*map(int, version.groups()))
            yield Finding("Override", f"{name}={value}, so the effective target is {chip}")
        else:
            yield Finding("Override", f"{name}={value} names no chip", "write it as 11.0.2 for gfx1102")


def _devices() -> Iterator[Finding]:
    findings, causes = [], []
    for kind in ("hip", "cuda"):
        try:
            for index in itertools.count():
                with contextlib.closing(open_device(f"{kind}:{index}")) as device:
                    chip = f"target {device.target.name}, {device.target.compute_units} compute units"
                    findings.append(Finding(f"GPU {kind}:{index}", f"{device.name}, {chip}"))
        except (DeviceError, MissingDependencyError) as error:
            causes.append(str(error))
    advice = "name a --target to optimize, and --device emulator to run"
    yield from findings or [Finding("GPU", f"none usable ({causes[0]})", advice)]


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _package(distribution: str, advice: str) -> Finding:
    version = _version(distribution)
    return Finding(distribution, version or "not installed", None if version else advice)


def _hip() -> Finding:
    if path := find_library("libamdhip64"):
        return Finding("HIP", str(path.resolve()))
    return Finding(
        "HIP", "not found", "install ROCm's hip-runtime-amd, or set ROCM_PATH, to run on an AMD GPU"
    )


def _hiprtc() -> Finding:
    path = find_library("libhiprtc")
    if path is None:
        return Finding("hipRTC", "not found", "install ROCm's hip-runtime-amd, or set ROCM_PATH, to compile")
    try:
        HipCompiler(TARGETS["gfx1030"]).identity  # noqa: B018  # Loads it as a session would.
    except DeviceError as error:
        return Finding("hipRTC", f"{path.resolve()}, which the runtime cannot load", str(error))
    return Finding("hipRTC", str(path.resolve()))


def _miopen() -> Finding:
    path = find_library("libMIOpen")
    if path is None:
        advice = "optional: install ROCm's miopen-hip for --kernels miopen, or use --via or --table"
        return Finding("MIOpen", "not found", advice)
    try:
        return Finding("MIOpen", f"{library_version(path)} at {path.resolve()}")
    except DeviceError as error:
        return Finding("MIOpen", f"{path} does not load: {error}", "reinstall ROCm's miopen-hip")
