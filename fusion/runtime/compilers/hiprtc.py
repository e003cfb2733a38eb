"""hipRTC, in child processes: it crashes on a chip that it does not know, and is not parallel."""

import functools
import signal
import subprocess
import sys
from pathlib import Path

from fusion.errors import DeviceError
from fusion.kernels.kernel import Kernel
from fusion.runtime.compilers import first_error
from fusion.targets import Target

_WORKER = Path(__file__).with_name("hiprtc_worker.py")
_OPTIONS = ("-O3", "-std=c++20")


class HipCompiler:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._options = (f"--offload-arch={target.name}", *_OPTIONS)

    @functools.cached_property
    def identity(self) -> str:
        return " ".join((self._ask_worker((), "").decode(), *self._options))

    def source(self, kernel: Kernel) -> str:
        return kernel.source(self.target)

    def compile(self, source: str) -> bytes:
        return self._ask_worker(self._options, source)

    def _ask_worker(self, options: tuple[str, ...], source: str) -> bytes:
        command = [sys.executable, "-P", str(_WORKER), *options]
        worker = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
        if worker.returncode == 0:
            return worker.stdout
        if -worker.returncode in (signal.SIGKILL, signal.SIGTERM):
            raise DeviceError("hipRTC was killed from outside, as it is when the host runs out of memory")
        if worker.returncode < 0:
            raise DeviceError(
                f"the installed hipRTC crashed, as it does on a chip that it does not know; "
                f"{self.target.name} may need a newer ROCm"
            )
        cause = first_error(worker.stderr.decode(errors="replace"))
        raise DeviceError(f"hipRTC cannot compile for {self.target.name}: {cause}")
