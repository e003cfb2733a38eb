"""Loads a model through ONNX Runtime only to compile it. The provider sees another graph than the file's."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from fusion.errors import MissingDependencyError, ModelError
from fusion.files.saving import to_bytes
from fusion.ort import log
from fusion.ort.plugin import Plugin, require_onnxruntime
from fusion.ort.provider import watching
from fusion.runtime.options import Options
from fusion.support.cpu_sessions import FATAL_ONLY, LEAVE_ALONE, gist

_NAME = "FusionRehearsalExecutionProvider"
"""A plug-in of its own, so that the process's real one keeps its device."""
_LEVELS = ("ORT_ENABLE_BASIC", "ORT_DISABLE_ALL")
"""ONNX Runtime's higher ones come after we have taken our nodes."""


def rehearse(path: Path, model: ir.Model, options: Options) -> int:
    """The count of kernels compiled. `model` was read from `path`, which may be a pipe."""
    try:
        return _load_at_each_level(str(path) if path.is_file() else to_bytes(model), options)
    except MissingDependencyError:  # Then no program can use the provider either.
        return 0
    except ModelError as error:
        log.tell(str(path), f"is not compiled for `fuse exec`: {error}", is_warning=True)
        return 0


def _load_at_each_level(model: str | bytes, options: Options) -> int:
    onnxruntime, compiles = require_onnxruntime(), 0
    for level in _LEVELS:
        with _registered(options) as plugin, watching() as providers:
            settings = onnxruntime.SessionOptions()
            settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
            settings.log_severity_level, settings.intra_op_num_threads = FATAL_ONLY, 1
            settings.add_session_config_entry(LEAVE_ALONE, "1")
            settings.add_provider_for_devices(plugin.devices, {})
            try:
                onnxruntime.InferenceSession(model, settings, enable_fallback=False)
            except Exception as error:
                raise ModelError(gist(error)) from error
        for piece in providers[0].pieces.values():
            if piece.session is None:
                raise ModelError(piece.failure)
            compiles += piece.session.stats.compiles
    return compiles


@contextlib.contextmanager
def _registered(options: Options) -> Iterator[Plugin]:
    def is_of_a_real_session(_record: logging.LogRecord) -> bool:
        return False

    plugin = _plugin()
    plugin.defaults = options
    plugin.register()
    log.logger.addFilter(is_of_a_real_session)
    try:
        yield plugin
    finally:
        log.logger.removeFilter(is_of_a_real_session)
        require_onnxruntime().unregister_execution_provider_library(_NAME)


@functools.cache
def _plugin() -> Plugin:
    return Plugin(_NAME)
