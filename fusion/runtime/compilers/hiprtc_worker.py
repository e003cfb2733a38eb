"""Compiles with the hipRTC whose path is its argument, until its input ends or a job fails.

A job is a line of JSON: the options, the source, and the seconds that it may take. The answer is
8 bytes of length and the code object; with no options, which compiler this is.
It needs only the standard library, and so starts quickly.
"""

import ctypes
import json
import os
import re
import resource
import signal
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

    def close(self) -> None:
        self._hiprtc.hiprtcDestroyProgram(ctypes.byref(self._handle))

    def _fetch(self, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._hiprtc[f"hiprtcGet{what}Size"](self._handle, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value + 1)
        self._hiprtc[f"hiprtcGet{what}"](self._handle, content)
        return content.raw[: size.value]

    def _name(self, status: int) -> str:
        return str(self._hiprtc.hiprtcGetErrorString(status).decode())


def answer(path: str, options: list[str], source: str) -> bytes:
    try:
        hiprtc = ctypes.CDLL(path)
    except OSError as error:
        sys.exit(str(error))
    program = Program(hiprtc, source.encode() or b"\n")
    result = program.compile(options) if options else describe_compiler().encode()
    program.close()
    return result


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # What Ctrl-C means is up to the parent.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # It ends a hang even if the parent is gone.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # for what the compiler prints
        for job in sys.stdin.buffer:
            options, source, seconds = json.loads(job)
            signal.setitimer(signal.ITIMER_REAL, seconds)
            result = answer(sys.argv[1], options, source)
            signal.setitimer(signal.ITIMER_REAL, 0)
            answers.write(len(result).to_bytes(8) + result)
            answers.flush()


if __name__ == "__main__":
    main()
