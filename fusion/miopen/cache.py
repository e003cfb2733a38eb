"""Rows that were probed before: a table file per library, target and device, shared by parallel runs."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator

from fusion.errors import UsageError
from fusion.miopen.table_file import TableFile, load_table
from fusion.support.storage import cache_folder
from fusion.targets import Target, target_id

FOLDER = "miopen-2"
"""Its number rises whenever the probe would answer a question differently."""

_logger = logging.getLogger(__name__)


class RowCache:
    def __init__(self, identity: str, target: Target, device: str) -> None:
        self._target = target
        self.path = cache_folder() / FOLDER / f"{identity}-{target_id(target)}-{device}.json"

    def load(self) -> TableFile | None:
        """None if nothing is cached. A damaged file is reported, and goes with the next `add`."""
        try:
            return load_table(self.path, self._target) if os.access(self.path, os.F_OK) else None
        except UsageError as error:
            _logger.warning("probing again, since the cache is damaged: %s", error)
            return None

    def add(self, table: TableFile) -> None:
        """Merges with what other runs have added meanwhile. A cache that cannot be written is skipped."""
        rows = {key: row for key, row in table.rows.items() if row.is_lasting}
        try:
            with self._locked():
                with contextlib.suppress(UsageError):  # There is none yet, or `load` has reported it.
                    rows = load_table(self.path, self._target).rows | rows
                TableFile(table.target, table.miopen, rows).save(self.path)
        except OSError as error:
            _logger.warning("MIOpen's answers cannot be cached in %s: %s", self.path.parent, error.strerror)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Readers need no lock, since the file is replaced whole."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.with_suffix(".lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
