"""The head of the script that `python3 -` reads. It makes the sources that follow it importable."""

from __future__ import annotations

import sys

sys.path[:] = filter(None, sys.path)  # A json.py in the current folder is not the one we mean.

import importlib.machinery  # noqa: E402
from types import ModuleType  # noqa: E402

_PACKAGE = "fusion.miopen.portable"


class _SentModules:
    """Imports `_PACKAGE` from its sources, and its parents as empty packages."""

    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = {f"{_PACKAGE}.{name}": source for name, source in sources.items()}

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != "fusion":
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=name not in self._sources)  # type: ignore[arg-type]

    def create_module(self, _spec: object) -> None:
        """The default module will do."""

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._sources.get(module.__name__, ""), module.__name__, "exec"), vars(module))


def install(sources: dict[str, str]) -> None:
    sys.meta_path.insert(0, _SentModules(sources))
