"""Which ROCm this process uses. Everything that loads HIP, hipRTC or MIOpen asks here."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

HIP = "libamdhip64"

_BUILD_ID_NOTE = b"\x03\x00\x00\x00GNU\x00"
# The probe sets these itself, or they only say where files and messages go.
_HARMLESS_SETTINGS = re.compile(r"MIOPEN_(USER_DB_PATH|CUSTOM_CACHE_DIR|DISABLE_CACHE|LOG_|ENABLE_LOGGING)")


@dataclass(frozen=True)
class Rocm:
    """The libraries of one installation; None for those that it lacks."""

    origin: str = ""
    """How it was found, in words."""
    hip: str | None = None
    hiprtc: str | None = None
    comgr: str | None = None
    miopen: str | None = None

    def lacks(self, library: str) -> str:
        """The cause, for an error message."""
        if not self.origin:
            return (
                f"no {library} was found in ROCM_PATH, Python's wheels, /opt/rocm or the system's libraries"
            )
        return f"no {library} was found beside {self.hip or self.hiprtc or self.miopen} ({self.origin})"


def find_rocm() -> Rocm:
    """The one whose HIP is loaded, as two would not know each other's memory; else the first with a HIP."""
    found = [_rocm_in(folders, origin) for origin, folders in _places()]
    if loaded := loaded_copies(HIP):
        rocm = next((each for each in found if each.hip and os.path.realpath(each.hip) in loaded), None)
        rocm = rocm or _rocm_in([Path(loaded[0]).parent], "", loaded[0])
        # A program may bundle HIP alone. Any hipRTC can serve it, from a process of its own.
        hiprtc = next(filter(None, (each.hiprtc for each in (rocm, *found))), None)
        return replace(rocm, origin="already loaded", hiprtc=hiprtc)
    usable = (each for each in found if each.hip or each.hiprtc or each.miopen)
    return min(usable, key=lambda each: each.hip is None, default=Rocm())


def loaded_copies(stem: str) -> list[str]:
    """The files of this library that the process has mapped."""
    return sorted(set(_paths_named(stem, Path("/proc/self/maps"), "\n")))


def identity(rocm: Rocm) -> str:
    """Changes with anything that may change MIOpen's answers: its build, compilers and debug settings."""
    assert rocm.miopen is not None
    library = Path(rocm.miopen)
    with library.open("rb") as file:
        head = file.read(2**20)  # Holds the linker's hash of the whole, which may be a gigabyte.
    status = library.stat()
    compilers = [Path(path).resolve() for path in (rocm.comgr, rocm.hiprtc) if path]
    facts = [
        status.st_size,
        None if _BUILD_ID_NOTE in head else status.st_mtime_ns,
        [(path.name, path.stat().st_size) for path in compilers],
        sorted(
            (name, value)
            for name, value in os.environ.items()
            if name.startswith("MIOPEN_") and not _HARMLESS_SETTINGS.match(name)
        ),
    ]
    import hashlib  # It is slow to import, and every command imports this module.

    return hashlib.sha256(head + ascii(facts).encode()).hexdigest()[:16]


def own_cpp_runtime(folder: Path) -> str | None:
    """The libstdc++ beside ROCm's libraries, where conda has one, if it is newer than the system's."""
    own, system = _best("libstdc++", _files_in([folder])), _in_loader_cache("libstdc++")
    return own if own and all(_version(own) > _version(path) for path in system) else None


def load_own_cpp_runtime() -> None:
    """A process has one libstdc++, the first to load. The system's may be too old for `$ROCM_PATH`."""
    if not loaded_copies("libstdc++") and (path := own_cpp_runtime(Path(os.environ["ROCM_PATH"], "lib"))):
        with contextlib.suppress(OSError):  # Loading HIP will name the cause.
            ctypes.CDLL(path)


def _places() -> Iterator[tuple[str, Sequence[Path]]]:
    """The folders of each possible installation, best first."""
    for variable in ("ROCM_PATH", "ROCM_HOME"):
        if chosen := os.environ.get(variable):
            root = Path(chosen)
            yield variable, [root / "lib", root / "lib64", *_glob(root / "lib", "*-linux-gnu")]
    # Before the system's: PyTorch loads these, even if it is imported after us.
    for packages in map(Path, filter(None, sys.path)):
        yield "AMD's wheels", _glob(packages, "_rocm_sdk_*/lib")
        yield "PyTorch's wheel", [packages / "torch/lib"]
    yield "LD_LIBRARY_PATH", [Path(each) for each in os.environ.get("LD_LIBRARY_PATH", "").split(":") if each]
    known = [path for stem in (HIP, "libhiprtc", "libMIOpen") for path in _in_loader_cache(stem)]
    releases = sorted(_glob(Path("/opt"), "rocm-*"), key=lambda root: _numbers(root.name), reverse=True)
    system = [
        Path("/opt/rocm/lib"),
        *(Path(path).parent for path in known),
        Path(sys.prefix, "lib"),
        Path("/usr/lib64"),
        Path("/usr/lib"),
        *(root / "lib" for root in releases),
    ]
    for folder in dict.fromkeys(system):
        yield "installed", [folder]


def _rocm_in(folders: Sequence[Path], origin: str, hip: str | None = None) -> Rocm:
    files = _files_in(folders)
    hip = hip or _best(HIP, files)
    hiprtc = _best("libhiprtc", files, like=hip)
    return Rocm(origin, hip, hiprtc, _best("libamd_comgr", files), _best("libMIOpen", files))


def _files_in(folders: Sequence[Path]) -> list[str]:
    files = []
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder.absolute()) as entries:
            files += sorted(entry.path for entry in entries)
    return files


def _best(stem: str, files: Sequence[str], like: str | None = None) -> str | None:
    """In the first folder that has any. Of several releases there, the one of `like`, or else the newest."""
    name = re.compile(f"/{_file_name(stem)}$")
    paths = [each for each in files if stem in each and name.search(each) and os.access(each, os.R_OK)]
    rivals = [path for path in paths if Path(path).parent == Path(paths[0]).parent]
    release = like and _version(like)[:1]
    return max(rivals, key=lambda path: (_version(path)[:1] == release, _version(path)), default=None)


def _file_name(stem: str) -> str:
    """A pattern. Only development packages have the name without a version; wheels may add a hash."""
    return rf"{re.escape(stem)}(?:-[0-9a-f]+)?\.so(?:\.\d[-.0-9a-f]*)?"


def _version(library: str) -> list[int]:
    return _numbers(Path(library).resolve().name.partition(".so")[2])


def _numbers(text: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", text)]


def _glob(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []


def _in_loader_cache(stem: str) -> list[str]:
    """Reads the paths out of ldconfig's cache, which spares a process."""
    return _paths_named(stem, Path("/etc/ld.so.cache"), "\0")


def _paths_named(stem: str, listing: Path, separator: str) -> list[str]:
    try:
        text = os.fsdecode(listing.read_bytes())
    except OSError:
        return []
    entries = (entry for entry in text.split(separator) if stem in entry)
    pattern = re.compile(f"/.*/{_file_name(stem)}$")
    return [found[0] for entry in entries if (found := pattern.search(entry))]
