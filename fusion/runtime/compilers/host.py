"""The host's C++ compiler, which builds kernels as shared libraries for the emulator."""

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from fusion.errors import DeviceError
from fusion.kernels.kernel import Kernel
from fusion.runtime.compilers import first_error
from fusion.targets import Target

EMULATOR_FOLDER = Path(__file__).parent.parent / "devices" / "emulator"
ENTRY_POINT = "emulated_entry"

_OPTIONS = ("-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing", "-fwrapv", "-w", "-x", "c++", "-")
# Most kernels take longer to build than they ever run. These passes of GCC's -O1 cost more than they save.
_IDLE_PASSES = """
    branch-count-reg combine-stack-adjustments compare-elim cprop-registers dse forward-propagate
    if-conversion if-conversion2 ipa-modref ipa-profile ipa-pure-const ipa-reference reorder-blocks
    shrink-wrap split-wide-types ssa-phiopt thread-jumps tree-bit-ccp tree-ccp tree-copy-prop
    tree-dominator-opts tree-dse tree-pta tree-reassoc tree-sink tree-slsr
"""
_QUICK_GCC = (
    *(f"-fno-{name}" for name in _IDLE_PASSES.split()),
    *("-fira-region=one", "-fno-exceptions", "-fno-asynchronous-unwind-tables"),
    "-fvisibility-inlines-hidden",
    *("-nostdlib", "-lgcc"),  # Linking takes long, and the emulator has loaded libc and libm.
)


class HostCompiler:
    def __init__(self, target: Target, optimization: str | None = None) -> None:
        """With no `optimization` it builds only kernels, and as quickly as it can."""
        self.target = target
        compiler = tuple(_find_compiler())
        self._command = (*compiler, optimization or "-O1", *_OPTIONS)
        if optimization is None and "Free Software Foundation" in _describe(compiler):
            self._command += _QUICK_GCC

    @property
    def identity(self) -> str:
        return _describe(self._command)

    def source(self, kernel: Kernel) -> str:
        entry = f'extern "C" void {ENTRY_POINT}(const Arguments* a) {{ {kernel.name}(*a); }}\n'
        qualifiers = "#define EMULATED\n#define __device__\n#define __forceinline__ inline\n"
        return qualifiers + kernel.source(self.target, EMULATOR_FOLDER) + entry

    def compile(self, source: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="fuse-") as folder:
            library = Path(folder) / "kernel.so"
            command = [*self._command, "-o", str(library)]
            build = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
            if build.returncode:
                raise DeviceError(
                    f"{command[0]} cannot compile for the emulator: {first_error(build.stderr)}"
                )
            return library.read_bytes()


def _find_compiler() -> list[str]:
    for name in (os.environ.get("CXX", ""), "c++", "g++", "clang++"):
        if (words := shlex.split(name)) and shutil.which(words[0]):
            return words
    raise DeviceError("the emulator needs a C++20 compiler: install g++ or clang++, or set CXX")


@functools.cache
def _describe(command: tuple[str, ...]) -> str:
    answers = (
        subprocess.run([*command, question], capture_output=True, text=True, check=False).stdout
        for question in ("--version", "-dumpmachine")
    )
    return " ".join((*answers, *command))
