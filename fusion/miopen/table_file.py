"""MIOpen's rows as a JSON file: what a team commits, and what the cache keeps."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusion.errors import UsageError
from fusion.miopen.portable.question import Question, Row
from fusion.support.storage import replacing
from fusion.targets import Target, find_target, target_id

FORMAT = "fuse-capability-table"
VERSION = 1
_LARGEST_FILE = 256 * 2**20


@dataclass
class TableFile:
    target: str
    miopen: dict[str, str]
    """The `version` and `identity` of the library that answered."""
    rows: dict[str, Row] = field(default_factory=dict)
    """By `Question.key`."""

    def learn(self, questions: Iterable[Question]) -> None:
        """A file knows what it knows."""

    def describe(self) -> str:
        return f"a table of MIOpen {self.miopen.get('version', '')}".rstrip()

    def save(self, path: Path) -> None:
        """Sorted, a row a line, with no date or path: the same answers give the same bytes."""
        head = {"format": FORMAT, "miopen": self.miopen, "target": self.target, "version": VERSION}
        members = {name: json.dumps(value, sort_keys=True) for name, value in head.items()}
        rows = {key: json.dumps(row.to_json(), sort_keys=True) for key, row in self.rows.items()}
        members["rows"] = _json_object(rows, indent="  ")
        with replacing(path) as file:
            file.write(f"{_json_object(members, indent='')}\n".encode())


def same_chip(one: Target, other: Target) -> bool:
    """Whether MIOpen treats both alike: its assembly solvers step back under `xnack+`."""
    return one.name == other.name and ("xnack+" in one.features) == ("xnack+" in other.features)


def load_table(path: Path, target: Target) -> TableFile:
    """Raises `UsageError` if the file is unreadable, damaged in any row, or for another target."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE)
        table = _parse(json.loads(content, object_pairs_hook=_without_repeats))
        made_for = find_target(table.target)
    except OSError as error:
        raise UsageError(f"cannot read the table {path}: {error.strerror}") from error
    except (json.JSONDecodeError, UnicodeError) as error:
        cause = _why_not_json(content, error)
        raise UsageError(f"{path} is not a usable capability table: {cause}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a usable capability table: {error}") from error
    if not same_chip(made_for, target):
        raise UsageError(f"the table {path} is for {table.target}, not for {target_id(target)}")
    return table


def _why_not_json(content: bytes, error: ValueError) -> str:
    if content.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch it with `git lfs pull`"
    if b"\n<<<<<<< " in content:
        cause = "it has a merge conflict"
    elif not content.strip():
        cause = "it is empty"
    elif isinstance(error, json.JSONDecodeError):
        cause = f"it is not valid JSON at line {error.lineno}"
    else:
        cause = "it is not text"
    return f"{cause}; write it again with `fuse probe`"


def _json_object(members: dict[str, str], indent: str) -> str:
    lines = [f"\n{indent}  {json.dumps(name)}: {text}" for name, text in sorted(members.items())]
    return f"{{{','.join(lines)}\n{indent}}}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A careless merge leaves two answers to one question, and the last need not be the right one."""
    members: dict[str, Any] = {}
    for name, value in pairs:
        if members.setdefault(name, value) != value:
            raise ValueError(f"{name!r} appears twice, with different values")
    return members


def _parse(document: Any) -> TableFile:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError("`fuse probe` did not write it")
    if document.get("version") != VERSION:
        raise ValueError(f"its format version is {document.get('version')!r}, and this fuse reads {VERSION}")
    for name, kind in (("target", str), ("miopen", dict), ("rows", dict)):
        if not isinstance(document.get(name), kind):
            raise ValueError(f"its {name!r} is missing or malformed")
    table = TableFile(document["target"], document["miopen"])
    for key, fields in document["rows"].items():
        try:
            table.rows[key] = Row.from_json(fields)
        except ValueError as error:
            raise ValueError(f"row {key!r}: {error}") from error
    return table
