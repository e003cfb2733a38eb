"""Files that appear whole or not at all, and the folder of our caches."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def cache_folder() -> Path:
    """`$FUSE_CACHE_DIR`, or the platform's cache folder. It may be absent or read-only."""
    if chosen := os.environ.get("FUSE_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("fuse")


def names_file(path: Path, descriptor: int) -> bool:
    """Whether `path` still leads to a file that was opened."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a sibling of `path` that takes its place only if the block ends well."""
    draft = path.with_name(f".fuse-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
