"""Compiles standard input to standard output. Its arguments are the path of hipRTC, then the options.

With no options it prints which compiler that is. It needs only the standard library, and so starts quickly.
"""

import ctypes
import re
import resource
import sys
import zlib
from pathlib import Path

_COMPILER_PARTS = re.compile(r"(?m)/.*/lib(?:hiprtc|amd_comgr|LLVM|clang)[^/\n]*$")


def describe_compiler() -> str:
    """hiprtcVersion() is the same for years of releases; the files that make up the compiler are not."""
    parts = []
    for path in map(Path, set(_COMPILER_PARTS.findall(Path("/proc/self/maps").read_text()))):
        with path.open("rb") as file:  # Its head has the sections' sizes, and any build ID.
            parts.append(f"{path.name}:{path.stat().st_size}:{zlib.crc32(file.read(2**16)):08x}")
    return " ".join(sorted(parts))


class Program:
    """Making one loads comgr, the code generator, which hipRTC does not link."""

    def __init__(self, hiprtc: ctypes.CDLL, source: bytes) -> None:
        self._hiprtc, self._handle = hiprtc, ctypes.c_void_p()
        hiprtc.hiprtcGetErrorString.restype = ctypes.c_char_p
        if status := hiprtc.hiprtcCreateProgram(
            ctypes.byref(self._handle), source, b"kernel.hip", 0, None, None
        ):
            sys.exit(self._name(status))

    def compile(self, options: list[str]) -> bytes:
        array = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        if status := self._hiprtc.hiprtcCompileProgram(self._handle, len(options), array):
            log = self._fetch("ProgramLog").decode(errors="replace").strip("\0")
            sys.exit(f"{log}\n{self._name(status)}")
        return self._fetch("Code")

    def _fetch(self, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._hiprtc[f"hiprtcGet{what}Size"](self._handle, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value + 1)
        self._hiprtc[f"hiprtcGet{what}"](self._handle, content)
        return content.raw[: size.value]

    def _name(self, status: int) -> str:
        return str(self._hiprtc.hiprtcGetErrorString(status).decode())


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, path, *options = sys.argv
    try:
        hiprtc = ctypes.CDLL(path)
    except OSError as error:
        sys.exit(str(error))
    program = Program(hiprtc, sys.stdin.buffer.read() or b"\n")
    sys.stdout.buffer.write(program.compile(options) if options else describe_compiler().encode())


if __name__ == "__main__":
    main()
