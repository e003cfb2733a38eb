"""No output replaces a file that is read, or another output. Only a model may be rewritten in place."""

import itertools
import os
from collections.abc import Hashable, Iterable
from pathlib import Path

import onnx_ir as ir

from fusion.errors import UsageError
from fusion.files.loading import files_of
from fusion.files.output import check_writable


class Guard:
    """The files of one job. Its outputs are claimed before the work, which may take minutes."""

    def __init__(self, *models: ir.Model, also_read: Iterable[Path | None] = ()) -> None:
        origins = [files_of(model) for model in models]
        self._model_paths = [each.model_path for each in origins if each.model_path]
        self._models = _Files(self._model_paths)
        self._weights = _Files(path for each in origins for path in each.paths)
        self._has_weights_apart = any(each.paths for each in origins)
        self._others = _Files(filter(None, also_read))

    def claim(self, path: Path) -> None:
        check_writable(path)
        if self._models.find(path):
            raise UsageError(f"cannot write {path}: it is the model")
        self._refuse_weights(path)
        self._reserve(path)

    def claim_for_model(self, path: Path, *, external_data: bool | None) -> Path:
        """Claim `path`, which may be the input model, and its data file, which is returned."""
        check_writable(path)
        self._refuse_weights(path)
        self._reserve(path)
        data_path = self._data_path(path)
        # Left to the default, any model may outgrow one file.
        if external_data is not False:
            self._reserve(data_path)
            if external_data or self._has_weights_apart:
                check_writable(data_path)
        return data_path

    def _data_path(self, path: Path) -> Path:
        """`<path>.data`, unless the input needs that file and is not itself being replaced."""
        # A link to the input is replaced, not followed: the input stays, and needs its weights.
        in_place = path.parent.resolve() / path.name in (each.resolve() for each in self._model_paths)
        needed = [self._models] if in_place else [self._models, self._weights]
        # The name goes into the model, which takes only UTF-8.
        stem = path.name.encode(errors="xmlcharrefreplace").decode()
        names = (f"{stem}.{number}.data" if number else f"{stem}.data" for number in itertools.count())
        return next(
            each for each in map(path.with_name, names) if not any(files.find(each) for files in needed)
        )

    def _refuse_weights(self, path: Path) -> None:
        if self._weights.find(path):
            raise UsageError(f"cannot write {path}: it holds the weights of the input model")

    def _reserve(self, path: Path) -> None:
        if other := self._others.find(path):
            raise UsageError(f"cannot write {path}: it is given for another purpose too, as {other}")
        self._others.add(path)


class _Files:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = {_identity(path): path for path in paths}

    def add(self, path: Path) -> None:
        self._paths[_identity(path)] = path

    def find(self, path: Path) -> Path | None:
        """The spelling under which `path` is among them."""
        other = self._paths.get(identity := _identity(path))
        # Another writer may have replaced that file since, and the system has reused its inode.
        return other if other and _identity(other) == identity else None


def _identity(path: Path) -> Hashable:
    """The same for every spelling of a file, and for every link to it."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
