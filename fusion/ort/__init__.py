"""Our kernels as a plug-in execution provider of ONNX Runtime. docs/onnxruntime.md is its manual."""

from fusion.errors import FusionError
from fusion.ort import hook, log
from fusion.ort.plugin import Plugin, require_onnxruntime
from fusion.runtime.devices.protocol import Device
from fusion.runtime.options import PROVIDER, Options

__all__ = ["get_ep_name", "get_ep_names", "get_library_path", "prefer", "register"]

_plugins: dict[str, Plugin] = {}


def register(
    device: str | Device = "auto", *, fp16: bool = False, kernels: str = "all", tune: bool = False
) -> bool:
    """Make `FusionExecutionProvider` available, and return whether it is. If not, the log says why.

    The arguments are `InferenceSession`'s, and serve as defaults for the options of later sessions.

    Raises:
        UsageError: An argument is wrong.
        MissingDependencyError: ONNX Runtime is absent, or older than 1.24.
    """
    options = Options(device, fp16, kernels, tune)
    plugin = _plugin()
    plugin.defaults = options
    try:
        plugin.register()
    except FusionError as error:
        log.not_listed(error)
        return False
    return True


def prefer(
    device: str | Device = "auto", *, fp16: bool = False, kernels: str = "all", tune: bool = False
) -> bool:
    """As `register`, and put the provider first in every session that this process opens from now on."""
    log.show()
    is_listed = register(device, fp16=fp16, kernels=kernels, tune=tune)
    hook.install(_plugin())
    return is_listed


def get_library_path() -> str:
    """For `onnxruntime.register_execution_provider_library`. It holds only in this process."""
    return _plugin().path


def get_ep_name() -> str:
    return PROVIDER


def get_ep_names() -> list[str]:
    return [PROVIDER]


def _plugin() -> Plugin:
    require_onnxruntime()  # First: under `fuse exec`, to import it calls `prefer`.
    return _plugins.get(PROVIDER) or _plugins.setdefault(PROVIDER, Plugin(PROVIDER))
