import logging

import pytest
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

import fusion
from fusion.ort.log import logger
from tests.devices import Logged


@pytest.fixture
def device():
    """The provider is registered on it."""
    device = Logged()
    assert fusion.ort.register(device)
    return device


@pytest.fixture
def preferred(device, monkeypatch):
    """The same device, under `prefer` until the test ends."""
    monkeypatch.setattr(
        InferenceSession, "_create_inference_session", InferenceSession._create_inference_session
    )
    monkeypatch.setattr(logger, "handlers", [])
    assert fusion.ort.prefer(device)
    return device


@pytest.fixture
def lines(caplog):
    """Gives what we have logged since it was last called."""
    caplog.set_level(logging.INFO, logger.name)

    def take():
        found = [each.getMessage() for each in caplog.records if each.name.startswith("fusion")]
        caplog.clear()
        return found

    return take
