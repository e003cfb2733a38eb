"""Loads a model through ONNX Runtime only to compile it. The provider sees another graph than the file's."""

import contextlib
import functools
import logging
from collections.abc import Iterator

from fusion.errors import ModelError
from fusion.ort import log
from fusion.ort.plugin import Plugin, require_onnxruntime
from fusion.ort.provider import watching
from fusion.runtime.options import Options
from fusion.support.cpu_sessions import FATAL_ONLY, LEAVE_ALONE, gist

_NAME = "FusionRehearsalExecutionProvider"
"""A plug-in of its own, so that the process's real one keeps its device."""
_LEVELS = ("ORT_ENABLE_BASIC", "ORT_DISABLE_ALL")
"""ONNX Runtime's higher ones come after we have taken our nodes."""


def rehearse(model: str | bytes, options: Options) -> int:
    """The count of kernels compiled. Raises `ModelError` if ONNX Runtime or the provider cannot load it."""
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
