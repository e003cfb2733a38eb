"""Our options as ONNX Runtime's callers give them, to a session of ours or to our provider."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from fusion.errors import UsageError
from fusion.runtime.devices import CHOICES, parse_device
from fusion.runtime.devices.protocol import Device
from fusion.runtime_rules import check_kernels

PROVIDER = "FusionExecutionProvider"
FORBID_THE_CPU = "session.disable_cpu_ep_fallback"
"""An entry of ONNX Runtime's `SessionOptions`."""

_TRUTHS = {"1": True, "true": True, "0": False, "false": False}
_NAMES = ("device", "device_id", "fp16", "kernels", "tune")


@dataclass(frozen=True)
class Options:
    device: str | Device = "auto"
    fp16: bool = False
    kernels: str = "all"
    tune: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.device, str):
            parse_device(self.device)
        elif not hasattr(self.device, "compiler"):
            raise UsageError(f"the device must be {CHOICES}, not {type(self.device).__name__}")
        check_kernels(self.kernels)

    def updated(self, given: Mapping[str, Any]) -> Self:
        """With a provider's options, which are text. `device_id` numbers a GPU if `device` does not."""
        for name in given:
            if name not in _NAMES:
                raise UsageError(f"{PROVIDER} has no option {name!r}; its options are {', '.join(_NAMES)}")
        device = given.get("device", self.device)
        if "device_id" in given and isinstance(device, str):
            kind, detail = parse_device(device)
            if kind != "emulator" and not (detail and "device" in given):
                device = f"{kind}:{_index(given['device_id'])}"
        switches = {name: _truth(name, given[name]) for name in ("fp16", "tune") if name in given}
        return replace(self, device=device, kernels=given.get("kernels", self.kernels), **switches)


def options_by_provider(providers: object, provider_options: object) -> dict[str, dict[str, Any]]:
    """ONNX Runtime's two arguments as one dict, in their order."""
    if providers is None:
        return {}
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise UsageError(f"providers must be a list, not {type(providers).__name__}")
    if provider_options is None:
        pairs = [each if isinstance(each, tuple) else (each, {}) for each in providers]
    elif isinstance(provider_options, Sequence) and len(provider_options) == len(providers):
        pairs = [*zip(providers, provider_options, strict=True)]
    else:
        raise UsageError("provider_options must be a list with one dict for each provider")
    found: dict[str, dict[str, Any]] = {}
    for pair in pairs:
        match pair:
            case (str(name), dict(options)):
                found.setdefault(name, options)
            case _:
                raise UsageError("each provider must be a name, and its options a dict")
    return found


def _truth(name: str, given: object) -> bool:
    if (text := str(given).lower()) not in _TRUTHS:
        raise UsageError(f"the option {name} must be true or false, not {given!r}")
    return _TRUTHS[text]


def _index(given: object) -> int:
    if not str(given).isdecimal():
        raise UsageError(f"the option device_id must be a GPU's number, not {given!r}")
    return int(str(given))
