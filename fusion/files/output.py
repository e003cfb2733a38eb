"""The user's output files, each whole or absent at every moment."""

import contextlib
import fcntl
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fusion.errors import ModelError, UsageError
from fusion.support.storage import names_file


def check_writable(path: Path) -> None:
    """Refuse, before any work is done, a path that cannot take an output."""
    with _naming_failures(path):
        if not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a folder")
        # /dev/stdout passes for a regular file when it is redirected to one.
        if (path.exists() and not path.is_file()) or path.parent.resolve() == Path("/dev"):
            raise UsageError(f"cannot write {path}: it is not a regular file")
        if not os.access(path.parent, os.W_OK):
            raise UsageError(f"cannot write {path}: its folder is read-only")


def write_file(path: Path, content: Iterable[bytes]) -> None:
    with _drafting(path) as drafts:
        drafts.write(path, content).replace(path)


def write_pair(
    path: Path, content: Callable[[str], Iterable[bytes]], data_path: Path, data: Iterable[bytes]
) -> None:
    """Write a model and its data file. `content` gives the model for a data file of a given name.

    Two files cannot be renamed at once, and an old model would silently read new data at its old
    offsets. So a stopgap model, which reads the new data under another name, bridges the exchange.
    Writers take turns at it.
    """
    check_writable(data_path)
    with _drafting(path) as drafts:
        new_data = drafts.write(data_path, data)
        new_model = drafts.write(path, content(data_path.name))
        drafts.lock(path.parent)
        if not (path.exists() and data_path.exists()):
            with _uninterrupted():
                new_data.replace(data_path)
                drafts.paths.append(data_path)
                new_model.replace(path)
                drafts.paths.remove(data_path)
            return
        spare_data = drafts.duplicate(new_data)
        stopgap = drafts.write(path, content(spare_data.name))
        with _uninterrupted():
            stopgap.replace(path)
            drafts.paths.remove(spare_data)
            new_data.replace(data_path)
            new_model.replace(path)
            spare_data.unlink()


class _Drafts:
    """Hidden files beside the outputs."""

    def __init__(self) -> None:
        self.paths: list[Path] = []
        self.locks = contextlib.ExitStack()

    def remove(self) -> None:
        """The latest first, so that what was begun under the lock is undone under it."""
        while self.paths:
            self.paths.pop().unlink(missing_ok=True)

    def lock(self, folder: Path) -> None:
        """Wait for the other writers in `folder`, be they processes or threads. The lock is a draft too."""
        path = folder / ".fuse-lock.tmp"
        while True:
            with contextlib.ExitStack() as attempt:
                file = attempt.enter_context(path.open("ab"))
                with contextlib.suppress(OSError):  # Some network file systems have no locks.
                    fcntl.flock(file, fcntl.LOCK_EX)
                    attempt.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A forked child may share the file.
                # Whoever held it has removed it, and the next may hold a new one.
                if names_file(path, file.fileno()):
                    self.paths.append(path)
                    self.locks.push(attempt.pop_all())
                    return

    def write(self, destination: Path, content: Iterable[bytes]) -> Path:
        draft = self._beside(destination)
        with draft.open("xb") as file:
            replaces_a_file = destination.exists()
            if replaces_a_file:
                with contextlib.suppress(PermissionError):
                    shutil.copymode(destination, draft)
            file.writelines(content)
            if replaces_a_file:
                # Or a power cut could take both the old file and the new.
                file.flush()
                os.fsync(file.fileno())
        return draft

    def duplicate(self, original: Path) -> Path:
        draft = self._beside(original)
        try:
            draft.hardlink_to(original)
        except OSError:
            shutil.copyfile(original, draft)
        return draft

    def _beside(self, path: Path) -> Path:
        draft = path.with_name(f".fuse-{os.urandom(8).hex()}.tmp")
        self.paths.append(draft)
        return draft


@contextlib.contextmanager
def _drafting(path: Path) -> Iterator[_Drafts]:
    """Drafts that were not renamed are removed at the end, also if the process is told to terminate."""
    drafts = _Drafts()

    def terminate(number: int) -> None:
        drafts.remove()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with _naming_failures(path), drafts.locks, contextlib.ExitStack() as stack:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.enter_context(_handling(signal.SIGTERM, terminate))
        stack.callback(drafts.remove)
        yield drafts


@contextlib.contextmanager
def _naming_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C and termination to the end of the block."""
    received: list[int] = []
    try:
        with _handling(signal.SIGINT, received.append), _handling(signal.SIGTERM, received.append):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


@contextlib.contextmanager
def _handling(number: int, handler: Callable[[int], None]) -> Iterator[None]:
    """Only the main thread can have a handler, and only one that Python installed can be put back."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(number) is None:
        yield
        return
    previous = signal.signal(number, lambda number, _frame: handler(number))
    try:
        yield
    finally:
        signal.signal(number, previous)
