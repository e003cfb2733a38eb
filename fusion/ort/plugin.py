"""Our library as ONNX Runtime sees it: a factory that lists the GPUs, and makes each session's provider."""

import atexit
import re
import threading
from types import ModuleType
from typing import Any

from fusion import __version__
from fusion.errors import FusionError, MissingDependencyError
from fusion.ort import library, log
from fusion.ort.c_api import API_VERSION, Struct, api, word
from fusion.ort.callbacks import DO_NOTHING, callback, constant
from fusion.ort.gpus import AMD, find_gpus
from fusion.runtime.options import FORBID_THE_CPU, Options
from fusion.support.extras import require

_GPU = 1
"""An `OrtHardwareDeviceType`."""


def onnxruntime_release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", require("onnxruntime", "the provider").__version__)[:2]))


def require_onnxruntime() -> ModuleType:
    onnxruntime = require("onnxruntime", "the provider")
    if onnxruntime_release() < (1, API_VERSION):
        raise MissingDependencyError(
            f"the provider needs onnxruntime 1.{API_VERSION} or later, and this is {onnxruntime.__version__}"
        )
    return onnxruntime


class Plugin:
    """ONNX Runtime may call it until the process ends, so it is never freed."""

    def __init__(self, name: str) -> None:
        self._onnxruntime = require_onnxruntime()
        self.name, self.defaults = name, Options()
        self._first_number = 0
        self._registering = threading.Lock()
        self._get_name = constant(name)
        self._factory = Struct(
            "OrtEpFactory",
            GetName=self._get_name,
            GetVendor=constant("fuse"),
            GetVendorId=constant(AMD[1]),
            GetVersion=constant(__version__),
            GetSupportedDevices=callback(self._list_devices),
            CreateEp=callback(self._create_provider),
            ReleaseEp=DO_NOTHING,
            # With none of these three, tensors come and go through the host's memory.
            CreateAllocator=(no_object := callback(_no_object)),
            CreateSyncStreamForDevice=no_object,
            CreateDataTransfer=callback(_no_transfer),
            ReleaseAllocator=DO_NOTHING,
            IsStreamAware=DO_NOTHING,
        )
        symbols = {"CreateEpFactories": callback(self._create_factories), "ReleaseEpFactory": DO_NOTHING}
        self.path = library.export(symbols)
        self._factory.point("ReleaseEp", callback(_release_provider))
        atexit.register(self._factory.point, "ReleaseEp", DO_NOTHING)

    @property
    def devices(self) -> list[Any]:
        """ONNX Runtime's `OrtEpDevice` for each GPU, once it has registered the library."""
        return [each for each in self._onnxruntime.get_ep_devices() if each.ep_name == self.name]

    def register(self) -> None:
        """Raises `FusionError` if no GPU can be used."""
        find_gpus(self.defaults.device)
        with self._registering:
            if not self.devices:
                self._onnxruntime.register_execution_provider_library(self.name, self.path)

    def _create_factories(
        self, _name: int, base: int, _logger: int, out: int, _room: int, count: int
    ) -> None:
        api.bind(base)
        word(out).value, word(count).value = self._factory.address, 1

    def _list_devices(self, factory: int, _found: int, _count: int, out: int, room: int, count: int) -> None:
        word(count).value = 0
        try:
            gpus = find_gpus(self.defaults.device)
        except FusionError as error:
            log.not_listed(error)
            return
        self._first_number, (vendor, vendor_id) = gpus.first, gpus.vendor
        for index, number in enumerate(gpus.numbers[:room]):
            # ONNX Runtime matches a caller's `device_id` against this option.
            options = api.pairs({"device_id": str(number)})
            hardware = api.get("CreateHardwareDevice", _GPU, vendor_id, number, vendor.encode(), None)
            word(out, index).value = api.get("CreateEpDevice", factory, hardware, None, options)
            word(count).value = index + 1

    def _create_provider(
        self, _factory: int, _devices: int, _metadata: int, _count: int, settings: int, _logger: int, out: int
    ) -> None:
        from fusion.ort.provider import Provider  # It brings the whole runtime.

        entries, prefix = api.config_entries(settings), f"ep.{self.name.lower()}."
        given = {key.removeprefix(prefix): text for key, text in entries.items() if key.startswith(prefix)}
        if given.get("device_id") == str(self._first_number):  # What it fills in if the caller names none.
            del given["device_id"]
        options, may_use_cpu = self.defaults.updated(given), entries.get(FORBID_THE_CPU) != "1"
        word(out).value = Provider(self.name, self._get_name, options, may_use_cpu=may_use_cpu).struct.address


def _release_provider(_factory: int, address: int) -> None:
    from fusion.ort.provider import release

    release(address)


def _no_object(_factory: int, _subject: int, _options: int, out: int) -> None:
    word(out).value = 0


def _no_transfer(_factory: int, out: int) -> None:
    word(out).value = 0
