"""A GPU that gets a variant wrong must not get a model wrong."""

import logging

import numpy as np
import pytest
import quantizing

import fusion
from fusion.errors import DeviceError
from fusion.runtime.devices.emulator import Emulator
from fusion.runtime.disk_cache import DiskCache
from fusion.runtime.execute import self_check
from fusion.targets import Family, find_target
from tests.runtime.models import assert_matches, noise, parse, two_convs
from tests.support import run_on_onnxruntime

FEED = {"x": noise(1, 8, 5, 6)}
FIXED = two_convs("1, 8, 5, 6")


class Faulty(Emulator):
    """Builds the kernels that `is_broken` picks with one piece of their source changed."""

    def __init__(
        self, is_broken=lambda _: False, chip="gfx1102", change=("Form::of(sums[i]", "Form::of(-sums[i]")
    ):
        super().__init__(find_target(chip))
        self._is_broken, self._change = is_broken, change
        self.loaded, self.launched = [], []

    def load(self, kernel, code):
        self.loaded.append(kernel)
        if self._is_broken(kernel):
            source = self.compiler.source(kernel)
            assert self._change[0] in source
            code = self.compiler.compile(source.replace(*self._change))
        return super().load(kernel, code)

    def launch(self, call):
        self.launched.append(call.kernel)
        super().launch(call)


@pytest.fixture(autouse=True)
def verdicts(tuning_folder):
    return DiskCache(self_check.FOLDER).folder


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


def uses_buffers(kernel):
    return kernel.uses_buffers


def test_a_sound_gpu_tries_each_variant_once_and_loads_nothing_else(caplog):
    session = fusion.InferenceSession(FIXED, device := Faulty())
    assert device.launched == [each for each in device.loaded if each.name == "gemm"] != []
    session.run(None, FEED)
    assert set(device.loaded) == set(device.launched)
    fusion.InferenceSession(FIXED, again := Faulty())
    assert not again.launched and not warnings(caplog)


@pytest.mark.parametrize("change", ["product", "compiler", "corrupt verdict"])
def test_a_verdict_holds_only_for_what_was_tried(change, verdicts):
    fusion.InferenceSession(FIXED, Faulty())
    device = Faulty()
    if change == "product":
        device.name = "another"
    elif change == "compiler":
        device.compiler = type(device.compiler)(device.target, "-O0")
    else:
        for entry in verdicts.iterdir():
            entry.write_bytes(b"junk")
    fusion.InferenceSession(FIXED, device)
    assert device.launched


@pytest.mark.parametrize("model", [FIXED, two_convs()], ids=["fixed", "symbolic"])
def test_a_wrong_variant_is_replaced_with_one_warning_in_every_session(model, caplog):
    for _ in range(2):  # The second has the verdicts from the cache.
        caplog.clear()
        session = fusion.InferenceSession(model, device := Faulty(uses_buffers))
        loaded = [*device.loaded]
        for shape in [(1, 8, 5, 6)] if model is FIXED else [(1, 8, 5, 6), (2, 8, 40, 33)]:
            feed = {"x": noise(*shape)}
            assert_matches(session.run(None, feed), model, feed)
        [warning] = warnings(caplog)
        assert "miscomputes the kernel gemm" in warning and "fuse doctor --self-test" in warning
        assert device.loaded == loaded


LAYERS = {
    "depthwise": ("y = Conv<group = 8, pads = [1, 1, 1, 1]>(x, W)", (8, 1, 3, 3)),
    "grouped": ("y = Conv<group = 2, strides = [2, 1]>(x, W)", (6, 4, 2, 3)),
    "transposed": ("y = ConvTranspose<strides = [2, 2]>(x, W)", (8, 4, 3, 3)),
    "product": ("y = MatMul(x, W)", (6, 20)),
    "batched": ("y = MatMul(x, W)", (8, 6, 3)),
}


@pytest.mark.parametrize(("body", "shape"), LAYERS.values(), ids=LAYERS)
def test_every_kind_of_layer_has_a_plain_path(body, shape, caplog):
    model = parse(f"g (float[1, 8, 5, 6] x) => (y) {{ {body} }}", W=noise(*shape))
    session = fusion.InferenceSession(model, Faulty(uses_buffers, "gfx942"))
    assert_matches(session.run(None, FEED), model, FEED)
    assert len(warnings(caplog)) == 1


@pytest.mark.parametrize(
    "change",
    [
        ("return run * 16 + lane_index() / 16 * 8;", "return run * 16 + (1 - lane_index() / 16) * 8;"),
        ("offset * SIZE : RANGE", "offset * SIZE : 0"),
        ("for (int split = 0; split < splits;", "for (int split = 1; split < splits;"),
        ("(e, at, sums, is_real);", "(e, at, sums, is_real && at.pixel);"),
    ],
    ids=["another layout of the sums", "no range check", "a lost partial sum", "a lost store"],
)
def test_what_a_new_chip_may_do_differently_is_noticed(change, caplog):
    model = fusion.optimize(FIXED, target="gfx1102", kernels="hip", fp16=True).model
    device = Faulty(lambda kernel: kernel.family is Family.WMMA_GFX11, change=change)
    assert_matches(fusion.InferenceSession(model, device).run(None, FEED), FIXED, FEED, "float16")
    assert len(warnings(caplog)) == 1


def test_only_the_wrong_variant_is_replaced():
    model = parse(
        "g (float[1, 8, 5, 6] x) => (y) { a = Conv(x, W)  b = Relu(a)  y = Conv<strides = [2, 1]>(b, W) }",
        W=noise(8, 8, 1, 1),
    )
    session = fusion.InferenceSession(model, device := Faulty(lambda it: it.label.endswith("Relu")))
    device.launched.clear()
    assert_matches(session.run(None, FEED), model, FEED)
    assert [each.uses_buffers for each in device.launched if each.name == "gemm"] == [False, True]


def test_a_wrong_plain_path_is_an_error_that_is_not_cached(verdicts):
    with pytest.raises(DeviceError, match=r"miscomputes the kernel gemm .* and the plain one too"):
        fusion.InferenceSession(FIXED, device := Faulty(lambda it: it.name == "gemm"))
    assert not device.allocations and not verdicts.exists()


def test_a_tuned_schedule_is_checked_too(caplog):
    session = fusion.InferenceSession(two_convs(), Faulty(uses_buffers), tune=True)
    assert_matches(session.run(None, FEED), two_convs(), FEED)
    assert len(warnings(caplog)) == 1


def test_a_nan_is_wrong(caplog):
    device = Faulty(uses_buffers, change=("Form::of(sums[i]", 'Form::of(__builtin_nanf("")'))
    assert np.isfinite(fusion.InferenceSession(two_convs(), device).run(None, FEED)[1]).all()
    assert warnings(caplog)


@pytest.mark.parametrize("way", ["QOperator, unsigned weights", "dynamic"])
@pytest.mark.parametrize("is_faulty", [False, True], ids=["sound", "with no range check"])
def test_a_layer_of_integers_is_tried_and_has_a_plain_path(is_faulty, way, caplog):
    body = (
        "c = Conv<pads = [1, 1, 1, 1]>(x, W)  d = Conv<group = 8, pads = [1, 1, 1, 1]>(c, D)  y = Add(d, c)"
    )
    original = parse(
        f"g (float[1, 8, 5, 6] x) => (float[1, 8, 5, 6] y) {{ {body} }}",
        W=noise(8, 8, 3, 3),
        D=noise(8, 1, 3, 3),
    )
    model = quantizing.quantized(original, way, [FEED])
    device = Faulty(
        lambda it: is_faulty and it.uses_buffers, change=("offset * SIZE : RANGE", "offset * SIZE : 0")
    )
    session = fusion.InferenceSession(model, device)
    assert {each.name for each in device.launched} == {"integer_gemm", "integer_depthwise"}
    np.testing.assert_array_equal(session.run(None, FEED)[0], run_on_onnxruntime(model, FEED)[0])
    assert len(warnings(caplog)) == is_faulty
