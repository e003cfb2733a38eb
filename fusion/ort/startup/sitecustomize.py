"""`fuse exec` puts this folder on PYTHONPATH, so every Python that the command starts runs this file.

It may be any Python 3.7 or later, with or without fuse. Nothing is loaded until onnxruntime is.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120


class _WaitForOnnxRuntime:
    """A finder that finds nothing itself."""

    def find_spec(self, name: str, path: None = None, target: None = None) -> object:
        if name != "onnxruntime":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # type: ignore[arg-type]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _ThenPrefer(spec.loader)  # type: ignore[assignment]
        return spec


class _ThenPrefer:
    """A loader. Finding is no importing: libraries also find a module only to see whether it is there."""

    def __init__(self, loader: object) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: object) -> None:
        self._loader.exec_module(module)  # type: ignore[attr-defined]
        try:
            _import_fusion()
            from fusion.ort.launcher import prefer_as_launched

            prefer_as_launched()
        except Exception as error:
            cause = " ".join(str(error).split())
            print(f"fuse: warning: {sys.executable} runs without our kernels: {cause}", file=sys.stderr)


def _import_fusion() -> None:
    """That of the `fuse` that was run, if this Python has none of its own."""
    import importlib.machinery
    import importlib.util

    if "fusion" not in sys.modules and importlib.util.find_spec("fusion") is None:
        home = os.path.normpath(f"{_FOLDER}/../../..")
        spec = importlib.machinery.PathFinder.find_spec("fusion", [home])
        assert spec is not None and spec.loader is not None
        sys.modules["fusion"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["fusion"])


def _run_the_programs_own() -> None:
    """The `sitecustomize` that this one hides, which also takes its place in `sys.modules`."""
    place = sys.path.index(_FOLDER)
    del sys.path[place]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)
        sys.path.insert(place, _FOLDER)  # Some programs make their workers' PYTHONPATH from it.


sys.meta_path.insert(0, _WaitForOnnxRuntime())  # type: ignore[arg-type]
_run_the_programs_own()
