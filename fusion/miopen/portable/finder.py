"""Where ROCm's libraries are, and what tells one MIOpen from another. Nothing is loaded here."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_BUILD_ID_NOTE = b"\x03\x00\x00\x00GNU\x00"
_COMPILERS = ("libamd_comgr", "libhiprtc")
# The probe sets these itself, or they only say where files and messages go.
_HARMLESS_SETTINGS = re.compile(r"MIOPEN_(USER_DB_PATH|CUSTOM_CACHE_DIR|DISABLE_CACHE|LOG_|ENABLE_LOGGING)")


def find_library(stem: str, beside: Path | None = None) -> Path | None:
    """The first `stem`.so in ROCM_PATH, the usual folder, the loader's path, AMD's wheels or PyTorch."""
    for path in _candidates(stem, beside):
        if os.access(path, os.R_OK) and path.is_file():
            return path
    return None


def identity(library: Path) -> str:
    """Changes with anything that may change an answer: the build, its compilers, its debug settings."""
    library = library.resolve()
    with library.open("rb") as file:
        head = file.read(2**20)  # Holds the linker's hash of the whole, which may be a gigabyte.
    status = library.stat()
    compilers = [find_library(stem, library.parent) for stem in _COMPILERS]
    facts = [
        status.st_size,
        None if _BUILD_ID_NOTE in head else status.st_mtime_ns,
        [(path.resolve().name, path.stat().st_size) for path in compilers if path],
        sorted(
            (name, value)
            for name, value in os.environ.items()
            if name.startswith("MIOPEN_") and not _HARMLESS_SETTINGS.match(name)
        ),
    ]
    return hashlib.sha256(head + ascii(facts).encode()).hexdigest()[:16]


def _candidates(stem: str, beside: Path | None) -> Iterator[Path]:
    def inside(*folders: Path) -> Iterator[Path]:
        for folder in folders:
            yield from sorted(_glob(folder, f"{stem}.so*"))

    if beside:
        yield from inside(beside)
    chosen = os.environ.get("ROCM_PATH")
    for root in map(Path, [chosen, "/opt/rocm"] if chosen else ["/opt/rocm"]):
        yield from inside(root / "lib", root / "lib64")
    yield from inside(*map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))))
    yield from _in_loader_cache(stem)
    yield from inside(Path(sys.prefix, "lib"), Path("/usr/lib64"), Path("/usr/lib"))
    versions = _glob(Path("/opt"), "rocm-*")
    versions.sort(key=lambda root: [int(part) for part in re.findall(r"\d+", root.name)], reverse=True)
    yield from inside(*(root / "lib" for root in versions))
    for pattern in ("_rocm_sdk_libraries*/lib", "_rocm_sdk_core/lib", "torch/lib"):
        for packages in filter(None, sys.path):
            yield from inside(*sorted(_glob(Path(packages), pattern)))


def _glob(folder: Path, pattern: str) -> list[Path]:
    try:
        return list(folder.glob(pattern))
    except OSError:
        return []


def _in_loader_cache(stem: str) -> list[Path]:
    """Reads the paths out of ldconfig's cache, which spares a process."""
    try:
        cache = Path("/etc/ld.so.cache").read_bytes()
    except OSError:
        return []
    paths = re.findall(rb"\x00(/[^\x00]*/" + re.escape(stem.encode()) + rb"\.so[.\d]*)(?=\x00)", cache)
    return [Path(os.fsdecode(path)) for path in paths]
