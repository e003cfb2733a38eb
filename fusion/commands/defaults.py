"""Fills in, from `[tool.fuse]`, the options that the command line left out."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from fusion.errors import UsageError

_SETTINGS_FILE = "fusion.settings_file"


def with_project_defaults(command: Callable[..., None]) -> Callable[..., None]:
    """For a command with any of the options target(s), runtime, kernels, table(s) and cpu_fallback."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        context = click.get_current_context()
        flags = {name for name in arguments if context.get_parameter_source(name) != ParameterSource.DEFAULT}
        defaults = _defaults(arguments, flags)
        command(
            **{
                name: value if name in flags else defaults.get(name, value)
                for name, value in arguments.items()
            }
        )

    return wrapper


def settings_file() -> Path | None:
    """The pyproject.toml that gave the running command its defaults."""
    return click.get_current_context().meta.get(_SETTINGS_FILE)


def _defaults(arguments: dict[str, Any], flags: set[str]) -> dict[str, Any]:
    from fusion.commands.settings import find_settings

    settings = find_settings(Path.cwd())
    click.get_current_context().meta[_SETTINGS_FILE] = settings.path
    given = arguments.get("targets") or ([arguments["target"]] if "target" in flags else [])
    targets = tuple(given) or settings.targets
    if "target" in arguments and len(targets) > 1:
        raise UsageError(f"[tool.fuse] names several targets; choose one with --target: {', '.join(targets)}")
    tables = () if "via" in flags else settings.tables_for(targets)
    defaults: dict[str, Any] = {
        "targets": targets,
        "target": next(iter(targets), None),
        "tables": tables,
        "table": next(iter(tables), None),
    }
    if settings.runtime is not None:
        defaults["runtime"] = settings.runtime
    # Only our runtime can call our kernels or say what leaves the GPU, and a flag that chooses another wins.
    is_another = "runtime" in flags and arguments["runtime"] != "fusion"
    if settings.kernels is not None and not (is_another and settings.kernels == "hip"):
        defaults["kernels"] = settings.kernels
    defaults["cpu_fallback"] = settings.cpu_fallback or is_another
    return defaults
