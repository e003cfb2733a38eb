"""Puts our provider first in every session, since applications choose theirs from fixed lists."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fusion.errors import FusionError, UnsupportedError, UsageError
from fusion.ort import log
from fusion.ort.callbacks import describe, raise_if_from_signal
from fusion.ort.plugin import Plugin, onnxruntime_release, require_onnxruntime
from fusion.runtime.options import options_by_provider
from fusion.support.cpu_sessions import LEAVE_ALONE, gist, is_set

_FIRST_RELEASE_WITH_NAMES = (1, 25)
"""Before it, a plug-in can be chosen only by its devices."""
_ADDED_BY_US = "fusion.added_by_prefer"
"""An entry of the `SessionOptions` to which our devices were added for that reason."""

Create = Callable[[list[str], list[dict[str, Any]]], None]


def install(plugin: Plugin) -> None:
    """Around the method that the constructor and `set_providers` share, which also reaches subclasses."""
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    original = InferenceSession._create_inference_session
    if original.__module__ == __name__:
        return

    def create_session(session: Any, providers: Any, provider_options: Any, *more: Any, **named: Any) -> None:
        def create(names: Any, options: Any) -> None:
            original(session, names, options, *more, **named)

        try:
            chosen = options_by_provider(providers, provider_options)
        except UsageError:
            return create(providers, provider_options)  # for ONNX Runtime's own words
        if is_set(session._sess_options, LEAVE_ALONE):
            return create(providers, provider_options)
        return _create_preferring(plugin, session, create, chosen)

    InferenceSession._create_inference_session = create_session


def _create_preferring(plugin: Plugin, session: Any, create: Create, chosen: dict[str, Any]) -> None:
    settings, ours = session._sess_options, chosen.pop(plugin.name, {})
    try:
        if _create_with_us(plugin, session, create, ours, chosen):
            return
        cause = None
    except Exception as error:
        raise_if_from_signal(error)
        cause = describe(error) if isinstance(error, FusionError | ImportError) else gist(error)
    session._sess_options = settings
    if is_set(settings, _ADDED_BY_US):
        warnings.filterwarnings("ignore", "Specified 'providers'/'provider_options' when creating")
        chosen = chosen or {"CPUExecutionProvider": {}}
    create([*chosen], [*chosen.values()])  # If this fails too, the fault is not ours.
    if cause:
        log.passed_over(Path(session._model_path).name if session._model_path else log.UNNAMED, cause)


def _create_with_us(
    plugin: Plugin, session: Any, create: Create, ours: dict[str, Any], others: dict[str, Any]
) -> bool:
    """Whether the session is to be kept. If it is not, the log has said why."""
    settings = session._sess_options or require_onnxruntime().SessionOptions()
    if settings.optimized_model_filepath:
        raise UnsupportedError("it is to be saved optimized, which ONNX Runtime cannot do with our nodes")
    plugin.defaults.updated(ours)  # ONNX Runtime would print a wrong option, and go on.
    if not plugin.devices:
        plugin.register()
    from fusion.ort.provider import watching  # It brings the whole runtime.

    with watching() as providers:
        if settings.has_providers() and (not others or is_set(settings, _ADDED_BY_US)):
            create([], [])
        elif onnxruntime_release() >= _FIRST_RELEASE_WITH_NAMES:
            create([plugin.name, *others], [ours, *others.values()])
        else:
            # There is no way to copy SessionOptions, nor to name other providers as well.
            settings.add_provider_for_devices(plugin.devices[:1], {k: str(v) for k, v in ours.items()})
            settings.add_session_config_entry(_ADDED_BY_US, "1")
            session._sess_options = settings
            create([], [])
    if not providers:
        raise UnsupportedError("ONNX Runtime chose another provider")
    providers[-1].report()
    return bool(providers[-1].is_of_use)
