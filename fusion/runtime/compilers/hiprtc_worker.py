"""Compiles standard input to standard output, with hipRTC's options as its arguments.

With no arguments it prints which hipRTC and code generator are installed.
"""

import re
import resource
import sys
from pathlib import Path
from typing import Any


def installed_libraries() -> str:
    """hiprtcVersion() is the same for years of releases; the names and sizes of the files are not."""
    mapped = re.findall(
        r"/.*lib(?:hiprtc|amd_comgr)[^/\n]*$", Path("/proc/self/maps").read_text(), re.MULTILINE
    )
    return " ".join(f"{Path(path).name}:{Path(path).stat().st_size}" for path in sorted(set(mapped)))


def compile_source(hiprtc: Any, source: bytes, options: list[bytes]) -> bytearray:
    status, program = hiprtc.hiprtcCreateProgram(source, b"kernel.hip", 0, [], [])
    if status:
        sys.exit(status.name)
    (status,) = hiprtc.hiprtcCompileProgram(program, len(options), options)
    if status:
        log = bytearray(hiprtc.hiprtcGetProgramLogSize(program)[1] + 1)
        hiprtc.hiprtcGetProgramLog(program, log)
        sys.exit(f"{log.decode(errors='replace').strip(chr(0))}\n{status.name}")
    code = bytearray(hiprtc.hiprtcGetCodeSize(program)[1])
    hiprtc.hiprtcGetCode(program, code)
    return code


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        from rocm.bindings import hiprtc

        hiprtc.hiprtcVersion()
    except ImportError:
        sys.exit("hip-python is not installed: pip install hip-python")
    except RuntimeError:
        sys.exit("libhiprtc.so was not found; install ROCm's HIP runtime, or set ROCM_PATH to its folder")
    if options := [option.encode() for option in sys.argv[1:]]:
        sys.stdout.buffer.write(compile_source(hiprtc, sys.stdin.buffer.read(), options))
    else:
        sys.stdout.write(installed_libraries())


if __name__ == "__main__":
    main()
