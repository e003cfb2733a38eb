"""Arrays in .npy and .npz files."""

import io
import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from fusion.errors import UsageError
from fusion.files.output import write_file


def read_inputs(arguments: Iterable[str], names: Sequence[str]) -> dict[str, npt.NDArray[Any]]:
    """The arrays that `--input` arguments give to a model whose inputs are `names`.

    An argument is `NAME=x.npy`, an .npz file of named arrays, or a bare `x.npy` for a model's only input.
    """
    arrays: dict[str, npt.NDArray[Any]] = {}
    for argument in arguments:
        for name, array in _read_argument(argument, names).items():
            if name not in names:
                raise UsageError(f"the model has no input {name!r}; its inputs are {_listed(names)}")
            if name in arrays:
                raise UsageError(f"input {name!r} is given twice")
            arrays[name] = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
    return arrays


def input_files(arguments: Iterable[str], names: Sequence[str]) -> list[Path]:
    """The files that `read_inputs` reads."""
    return [_split(argument, names)[1] for argument in arguments]


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """An .npz file, or the only array if `path` ends in .npy. `numpy.savez` would refuse the name `file`."""
    encoded = {name: _encode(name, array) for name, array in arrays.items()}
    if path.suffix == ".npy":
        write_file(path, encoded.values())
        return
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in encoded.items():
            archive.writestr(f"{name}.npy", content)
    write_file(path, [buffer.getvalue()])


def _encode(name: str, array: Any) -> bytes:
    if not isinstance(array, np.ndarray):
        raise UsageError(f"{name!r} is a {type(array).__name__}, and a NumPy file holds only tensors")
    buffer = io.BytesIO()
    np.save(buffer, array.astype(str) if array.dtype.hasobject else array, allow_pickle=False)
    return buffer.getvalue()


def _split(argument: str, names: Sequence[str]) -> tuple[str | None, Path]:
    """The input that an argument names, if any, and its file. Both may hold an equals sign."""
    name = max((name for name in names if argument.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in argument and not Path(argument).exists():
        raise UsageError(
            f"the model has no input {argument.partition('=')[0]!r}; its inputs are {_listed(names)}"
        )
    # Unlike Path's, this one leaves the name of an unknown user as it is.
    return name, Path(os.path.expanduser(argument if name is None else argument[len(name) + 1 :]))  # noqa: PTH111


def _read_argument(argument: str, names: Sequence[str]) -> dict[str, npt.NDArray[Any]]:
    name, path = _split(argument, names)
    content = _read_file(path)
    if name is not None:
        if not isinstance(content, dict):
            return {name: content}
        if name not in content and len(content) != 1:
            raise UsageError(f"{path} has no array {name!r}; it has {_listed(content)}")
        return {name: content[name] if name in content else content.popitem()[1]}
    if isinstance(content, dict):
        return content
    if len(names) != 1:
        raise UsageError(f"write --input NAME={argument}; the model's inputs are {_listed(names)}")
    return {names[0]: content}


def _read_file(path: Path) -> npt.NDArray[Any] | dict[str, npt.NDArray[Any]]:
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else _arrays_of(content)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"{path} is not a whole .npy or .npz file of numbers, as numpy.save writes"
        ) from error


def _arrays_of(archive: np.lib.npyio.NpzFile) -> dict[str, npt.NDArray[Any]]:
    arrays = dict(archive)
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError("a zip archive of other files")
    return arrays


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
