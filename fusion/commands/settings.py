"""Defaults for the command line, from `[tool.fuse]` in the user's pyproject.toml."""

import codecs
import difflib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusion.errors import UsageError
from fusion.runtime_rules import KERNELS, RUNTIMES
from fusion.targets import find_target, target_id

_KEYS = ("target", "runtime", "kernels", "table", "cpu-fallback")


@dataclass(frozen=True)
class Settings:
    targets: tuple[str, ...] = ()
    runtime: str | None = None
    kernels: str | None = None
    tables: tuple[Path, ...] = ()
    """One for each target, in the same order."""
    cpu_fallback: bool = True
    path: Path | None = field(default=None, compare=False)
    """The file that gave them."""

    def tables_for(self, targets: Sequence[str]) -> tuple[Path, ...]:
        """A table goes with its target: none is given if a flag chose a target that has none."""
        if not (self.targets and self.tables):
            return self.tables
        by_target = {
            find_target(name).name: table for name, table in zip(self.targets, self.tables, strict=True)
        }
        chosen = [find_target(name).name for name in targets]
        return tuple(by_target[name] for name in chosen) if by_target.keys() >= set(chosen) else ()


def find_settings(folder: Path) -> Settings:
    """The nearest `[tool.fuse]` at or above `folder`, within its repository."""
    for parent in (folder, *folder.parents):
        path = parent / "pyproject.toml"
        try:
            section = _read_section(path) if path.is_file() else None
            if section is not None:
                # Relative, so that it reads well in the commands that `check` suggests.
                return _interpret(section, Path(os.path.relpath(path)))
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from error
        if (parent / ".git").exists():
            break
    return Settings()


def _read_section(path: Path) -> dict[str, Any] | None:
    import tomllib

    text = _decode(path.read_bytes())
    # A file that is not addressed to us is none of our business, even if it is broken.
    if "fuse" not in text.lower():
        return None
    try:
        document = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"not valid TOML: {error}") from error
    section = _entry(_entry(document, "tool"), "fuse")
    if section is not None and not isinstance(section, dict):
        raise UsageError("tool.fuse must be a table, written [tool.fuse]")
    return section


def _decode(data: bytes) -> str:
    """PowerShell writes UTF-16. What is not UTF-8 otherwise stands in comments, or is a path as it is."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    return data.decode("utf-8-sig", "surrogateescape")


def _entry(table: object, name: str) -> Any:
    if not isinstance(table, dict):
        return None
    for key in table:
        if key != name and key.lower() == name:
            raise UsageError(f"[tool.fuse] is written in lower case; found {key!r}")
    return table.get(name)


def _interpret(section: dict[str, Any], path: Path) -> Settings:
    for key in section:
        if key not in _KEYS:
            raise UsageError(f"unknown key {key!r} in [tool.fuse]; {_advice(key, _KEYS)}")
    targets = tuple(target_id(find_target(name)) for name in _strings(section, "target"))
    tables = tuple(path.parent / text.replace("\\", "/") for text in _strings(section, "table"))
    if tables and len(tables) != max(len(targets), 1):
        raise UsageError("a table is for one target: [tool.fuse] needs one for each, in the same order")
    cpu_fallback = section.get("cpu-fallback", True)
    if not isinstance(cpu_fallback, bool):
        raise UsageError(
            f"cpu-fallback in [tool.fuse] must be true or false, with no quotes, not {cpu_fallback!r}"
        )
    runtime, kernels = _choice(section, "runtime", RUNTIMES), _choice(section, "kernels", KERNELS)
    return Settings(targets, runtime, kernels, tables, cpu_fallback, path)


def _strings(section: dict[str, Any], key: str) -> list[str]:
    value = section.get(key, [])
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) and each.strip() and "\0" not in each for each in values):
        raise UsageError(f"{key} in [tool.fuse] must be a string or a list of strings, not {value!r}")
    return [each.strip() for each in values]


def _choice(section: dict[str, Any], key: str, choices: Collection[str]) -> str | None:
    if key not in section:
        return None
    value = section[key]
    if not isinstance(value, str) or value.strip().lower() not in choices:
        raise UsageError(f"unknown {key} {value!r} in [tool.fuse]; {_advice(str(value), choices)}")
    return value.strip().lower()


def _advice(text: str, choices: Collection[str]) -> str:
    nearest = difflib.get_close_matches(text.lower(), choices, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"expected one of {', '.join(choices)}"
