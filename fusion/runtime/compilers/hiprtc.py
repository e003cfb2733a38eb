"""hipRTC, in child processes: it may crash on a chip that it does not know, and is not parallel."""

import functools
import sys
from pathlib import Path

from fusion.errors import DeviceError
from fusion.kernels.kernel import Kernel
from fusion.miopen.portable.finder import find_rocm
from fusion.runtime.compilers import workers
from fusion.targets import TARGETS, Target

OLDEST_CHIP = TARGETS["gfx900"]
"""Every hipRTC knows it."""
WORKER = Path(__file__).with_name("hiprtc_worker.py")

_OPTIONS = ("-O3", "-std=c++20")
_NO_HEADER = ("--hiprtc-no-builtin-header", "-nogpuinc")
"""hip_builtins.h stands in. A hipRTC that refuses these compiles the same source with its own header."""
_SIMPLEST_KERNEL = """
extern "C" __attribute__((device)) float __ocml_erf_f32(float);
extern "C" __attribute__((global)) void simplest(float* x) { *x = __ocml_erf_f32(*x); }
"""
"""Unlike an empty one, it needs the device libraries."""


class HipCompiler:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._options = (f"--offload-arch={target.name}", *_OPTIONS)
        self._needs_header = False

    @property
    def identity(self) -> str:
        return " ".join((self._build, *self._options, *_NO_HEADER))

    def source(self, kernel: Kernel) -> str:
        return kernel.source(self.target)

    def compile(self, source: str) -> bytes:
        extra = () if self._needs_header else _NO_HEADER
        try:
            return workers.ask(self._command, self._build, (*self._options, *extra), source)
        except workers.WorkerError as error:
            if not (extra and self.fault(*extra) and not self.fault()):
                raise DeviceError(self._blame(str(error))) from error
        self._needs_header = True
        return self.compile(source)

    def fault(self, *options: str) -> str | None:
        """Why not even the simplest kernel compiles, if it does not."""
        try:
            workers.ask_afresh(self._command, (*self._options, *options), _SIMPLEST_KERNEL)
        except workers.WorkerError as error:
            return str(error)
        return None

    def _blame(self, message: str) -> str:
        """By experiment, since hipRTC crashes alike, or keeps silent, whatever the cause."""
        chip = self.target.name
        if self.fault() is None:
            return f"hipRTC fails on one of our kernels for {chip}: {message}"
        if HipCompiler(OLDEST_CHIP).fault() is None:
            return f"the installed hipRTC does not know {chip} ({message}); it needs a newer ROCm"
        return f"the installed hipRTC compiles nothing: {message}"

    @functools.cached_property
    def _command(self) -> list[str]:
        rocm = find_rocm()
        if rocm.hiprtc is None:
            raise DeviceError(f"{rocm.lacks('libhiprtc')}; install ROCm's HIP runtime, or set ROCM_PATH")
        return [sys.executable, "-P", "-S", str(WORKER), rocm.hiprtc]

    @functools.cached_property
    def _build(self) -> str:
        try:
            return workers.ask_afresh(self._command, (), "").decode()
        except workers.WorkerError as error:
            raise DeviceError(f"hipRTC does not start: {error}") from error
