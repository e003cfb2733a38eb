"""Small shared libraries, built on this machine from our C sources."""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from fusion.errors import DeviceError


def build_library(source: Path, *flags: str) -> bytes:
    """By `$CC` or the first C compiler on the path. The `DeviceError` says only what is wrong with that."""
    found = next(filter(None, map(shutil.which, ("cc", "gcc", "clang", "c++"))), "")
    compiler = shlex.split(os.environ.get("CC") or shlex.quote(found))
    if not any(compiler):
        raise DeviceError("neither gcc nor clang is installed")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "library.so")
        command = [*compiler, "-x", "c", "-shared", "-fPIC", *flags, str(source), "-o", str(built)]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
            return built.read_bytes()
        except OSError as error:
            raise DeviceError(f"{compiler[0]} fails: {error.strerror}") from error
        except subprocess.CalledProcessError as error:
            complaint = error.stderr.strip().partition("\n")[0] or f"status {error.returncode}"
            raise DeviceError(f"{compiler[0]} fails: {complaint}") from error


@functools.cache
def open_library(code: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix="fuse-", suffix=".so") as file:
        file.write(code)
        file.flush()
        return ctypes.CDLL(file.name, mode)
