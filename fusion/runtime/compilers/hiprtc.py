"""hipRTC, in child processes: it may crash on a chip that it does not know, and is not parallel."""

import functools
import signal
import subprocess
import sys
from pathlib import Path

from fusion.errors import DeviceError
from fusion.kernels.kernel import Kernel
from fusion.miopen.portable.finder import find_rocm
from fusion.runtime.compilers import first_error
from fusion.targets import TARGETS, Target

OLDEST_CHIP = TARGETS["gfx900"]
"""Every hipRTC knows it."""
WORKER = Path(__file__).with_name("hiprtc_worker.py")

_OPTIONS = ("-O3", "-std=c++20")
_SIMPLEST_KERNEL = 'extern "C" __global__ void simplest(int* out) { *out = threadIdx.x; }'
"""Like every real kernel, and unlike an empty one, it needs the device libraries."""


class _WorkerError(DeviceError):
    pass


class HipCompiler:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._options = (f"--offload-arch={target.name}", *_OPTIONS)

    @functools.cached_property
    def identity(self) -> str:
        try:
            return " ".join((self._ask_worker((), "").decode(), *self._options))
        except _WorkerError as error:
            raise DeviceError(f"hipRTC does not start: {error}") from error

    def source(self, kernel: Kernel) -> str:
        return kernel.source(self.target)

    def compile(self, source: str) -> bytes:
        try:
            return self._ask_worker(self._options, source)
        except _WorkerError as error:
            raise DeviceError(self._blame(str(error))) from error

    def fault(self) -> str | None:
        """Why not even the simplest kernel compiles, if it does not."""
        try:
            self._ask_worker(self._options, _SIMPLEST_KERNEL)
        except _WorkerError as error:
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

    def _ask_worker(self, options: tuple[str, ...], source: str) -> bytes:
        command = [*self._command, *options]
        worker = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
        if worker.returncode == 0:
            return worker.stdout
        if -worker.returncode in (signal.SIGKILL, signal.SIGTERM):
            raise DeviceError("hipRTC was killed from outside, as it is when the host runs out of memory")
        crash = f" ({signal.strsignal(-worker.returncode)})" if worker.returncode < 0 else ""
        raise _WorkerError(first_error(worker.stderr.decode(errors="replace")) + crash)
