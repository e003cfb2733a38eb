"""NVRTC, which builds the same source for NVIDIA."""

from fusion.errors import DeviceError
from fusion.kernels.kernel import Kernel
from fusion.runtime.compilers import first_error
from fusion.support.extras import require
from fusion.targets import Target


class CudaCompiler:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._nvrtc = require("cuda.bindings.nvrtc", "compiling for NVIDIA")
        # Without the last, NVRTC 13.0 takes a generic lambda for host code.
        self._options = (f"--gpu-architecture={target.name}", "--std=c++20", "-default-device")
        try:
            _, major, minor = self._nvrtc.nvrtcVersion()
        except RuntimeError as error:
            raise DeviceError("NVRTC was not found: pip install nvidia-cuda-nvrtc") from error
        self.identity = " ".join((f"NVRTC {major}.{minor}", *self._options))

    def source(self, kernel: Kernel) -> str:
        return kernel.source(self.target)

    def compile(self, source: str) -> bytes:
        nvrtc = self._nvrtc
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.hip", 0, [], [])
        try:
            options = [option.encode() for option in self._options]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            if status:
                log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
                nvrtc.nvrtcGetProgramLog(program, log)
                raise DeviceError(f"NVRTC cannot compile for {self.target.name}: {first_error(log.decode())}")
            code = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, code)
            return bytes(code)
        finally:
            nvrtc.nvrtcDestroyProgram(program)
