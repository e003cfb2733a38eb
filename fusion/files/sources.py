"""Where weights stay until they are needed."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Protocol

from fusion.errors import ModelError
from fusion.support.storage import names_file

# Some exporters write a file per tensor, and a process may open about a thousand.
_MOST_OPEN_FILES = 32


class Source(Protocol):
    def read(self, offset: int, length: int) -> bytes: ...


class MemorySource:
    def __init__(self, content: bytes | memoryview) -> None:
        self._content = content

    def read(self, offset: int, length: int) -> bytes:
        return bytes(self._content[offset : offset + length])


class FileSource:
    """A file as it was when the model was loaded.

    Held open, it stays readable after an output has taken its name. One that is rewritten in place
    gives an error, never other numbers.
    """

    def __init__(self, path: Path, *, hold_open: bool = True) -> None:
        self.path = path
        self._held: int | None = None
        if hold_open:
            self._held = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._held)
        with self._opened() as descriptor:
            self._version = _version(descriptor)
        self.size = self._version[0]

    @property
    def is_replaced(self) -> bool:
        with self._opened() as descriptor:
            return not names_file(self.path, descriptor)

    def read(self, offset: int, length: int) -> bytes:
        if length == 0:
            return b""
        margin = offset % mmap.ALLOCATIONGRANULARITY
        with self.mapped(offset - margin, margin + length) as mapping:
            return mapping[margin:]

    @contextlib.contextmanager
    def mapped(self, offset: int, length: int) -> Iterator[mmap.mmap]:
        """A short-lived mapping, so that what was read does not stay in the process's memory."""
        try:
            with self._opened() as descriptor:
                if _version(descriptor) != self._version:
                    raise ModelError(f"{self.path} has changed since the model was loaded")
                mapping = mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=offset)
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}") from error
        with mapping:
            yield mapping

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        if self._held is not None:
            yield self._held
        else:
            with self.path.open("rb") as file:
                yield file.fileno()


def _version(descriptor: int) -> tuple[int, int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ino


class DataFiles:
    """The external data files of one model."""

    def __init__(self, model_path: Path | None = None) -> None:
        self.model_path = model_path and model_path.absolute()
        self._sources: dict[tuple[str, str], FileSource] = {}

    @property
    def paths(self) -> set[Path]:
        return {source.path for source in self._sources.values()}

    def open(self, location: str, folder: str = "") -> FileSource:
        """The file at `location` in `folder`, which is the model's own by default."""
        if (folder, location) not in self._sources:
            path = self._find(location, folder)
            hold_open = len(self._sources) < _MOST_OPEN_FILES
            self._sources[folder, location] = FileSource(path, hold_open=hold_open)
        return self._sources[folder, location]

    def _find(self, location: str, folder: str) -> Path:
        if folder:
            homes = [Path(folder)]
        elif self.model_path:
            # In Hugging Face's cache, the model and its data are both links into one other folder.
            homes = [self.model_path.parent, self.model_path.resolve().parent]
        else:
            raise ModelError(
                f"weights are in the external file {location!r}, which only the model's path can locate; "
                "pass the path, or load the model with its external data"
            )
        if not location or "\0" in location:
            raise ModelError(f"{location!r} is not the name of an external data file")
        path = Path(os.path.realpath(homes[0] / location))
        is_absolute = bool(PureWindowsPath(location).root)
        if is_absolute or not any(path.is_relative_to(home.resolve()) for home in homes):
            raise ModelError(f"the external data path {location!r} leaves the model's folder")
        if not path.is_file():
            raise ModelError(f"the external data file {location!r} is missing from {homes[0]}")
        return path
