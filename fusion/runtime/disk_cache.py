"""Bytes on disk, by key. Safe between processes; a corrupt entry or a read-only folder costs only time."""

import hashlib
import logging
from pathlib import Path

from fusion.support.storage import cache_folder, replacing

_log = logging.getLogger(__name__)
_DIGEST_BYTES = hashlib.sha256().digest_size


class DiskCache:
    """An entry is a file named by its key's hash: a checksum of key and value, then the value."""

    def __init__(self, name: str) -> None:
        """`name` is the folder's, and holds the format's version."""
        self.folder = cache_folder() / name

    def is_empty(self) -> bool:
        try:
            return not any(self.folder.iterdir())
        except OSError:
            return True

    def get(self, key: str) -> bytes | None:
        try:
            entry = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, value = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        return value if checksum == _checksum(key, value) else None

    def put(self, key: str, value: bytes) -> bool:
        """Whether it was stored."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(self._path(key)) as file:
                file.write(_checksum(key, value) + value)
        except OSError as error:
            _log.info("not cached in %s: %s", self.folder, error)
            return False
        return True

    def _path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(key.encode()).hexdigest()[:40]


def _checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode() + value).digest()
