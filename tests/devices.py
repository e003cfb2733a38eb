"""Devices of a caller's own, through which tests see what a session loads and launches."""

import itertools
from types import SimpleNamespace

import numpy as np

from fusion.runtime.devices import open_device
from fusion.runtime.devices.protocol import Memory
from fusion.targets import find_target


class Logged:
    """Hands everything on to another device, but for `launch`: so no trial runs, or shows in its log."""

    def __init__(self, device="emulator"):
        self.device = open_device(device) if isinstance(device, str) else device
        self.loaded, self.launched = {}, []

    def __getattr__(self, name):
        if name == "launch":
            raise AttributeError(name)
        return getattr(self.device, name)

    def load(self, kernel, code):
        self.loaded[kernel] = self.device.load(kernel, code)
        return self.loaded[kernel]

    def record(self, calls):
        recording = self.device.record(calls)

        def replay():
            self.launched += calls
            recording.replay()

        return SimpleNamespace(replay=replay, close=recording.close)


class Dry(Logged):
    """Compiles nothing, holds nothing and computes nothing, so any size is quick."""

    def __init__(self, target="gfx1102", compiler=None):
        def ignore(*_):
            return None

        addresses = itertools.count(256, 256)
        device = SimpleNamespace(
            name="dry",
            target=find_target(target) if isinstance(target, str) else target,
            compiler=compiler or SimpleNamespace(identity="dry", source=lambda _: "", compile=lambda _: b""),
            location=(Memory.HOST, 0),
            allocate=lambda _: next(addresses),
            record=lambda _: SimpleNamespace(replay=ignore, close=ignore),
            **dict.fromkeys(("load", "free", "upload", "download", "synchronize", "close"), ignore),
        )
        super().__init__(device)


def zeros_for(session, shapes):
    """Inputs in float32 or float16, as the session wants them."""
    types = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
    inputs = zip(session.get_inputs(), shapes, strict=True)
    return {each.name: np.zeros(shape, types[each.type]) for each, shape in inputs}
