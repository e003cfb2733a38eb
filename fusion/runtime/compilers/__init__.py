"""Turning kernel source into code objects. None of these needs a GPU."""

from typing import Protocol

from fusion.kernels.kernel import Kernel
from fusion.targets import Target


class Compiler(Protocol):
    """Safe to call from several threads."""

    @property
    def identity(self) -> str:
        """Changes whenever the same source could give another code object: compiler, options, chip."""

    def source(self, kernel: Kernel) -> str: ...

    def compile(self, source: str) -> bytes: ...


def compiler_for(target: Target) -> Compiler:
    """The vendor's compiler for a chip."""
    if target.is_amd:
        from fusion.runtime.compilers.hiprtc import HipCompiler

        return HipCompiler(target)
    from fusion.runtime.compilers.nvrtc import CudaCompiler

    return CudaCompiler(target)


def first_error(log: str) -> str:
    """The line of a compiler's output that names the cause."""
    lines = log.strip("\0 \n").splitlines() or ["it gave no message"]
    return next((line for line in lines if "error" in line.lower()), lines[-1]).strip()
