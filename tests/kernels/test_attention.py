"""The kernel of attention on the emulator, against float64 NumPy."""

import numpy as np
import pytest

import fusion
from fusion.algebra.attention import AttentionProblem
from fusion.kernels import attention
from fusion.kernels.attention_tiles import Head, tiles_for
from fusion.targets import TARGETS, find_target
from fusion.tools import selftest
from tests.kernels.test_conv import FAMILIES, failures
from tests.runtime.execute.test_self_check import Faulty, warnings
from tests.runtime.operators.support import assert_close, build, noise
from tests.support import KERNEL_TOLERANCE, run_on_onnxruntime


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("chip", FAMILIES)
def test_every_variant_matches_numpy(chip, dtype):
    assert not failures(chip, selftest.attention_cases(dtype, find_target(chip)))


@pytest.mark.parametrize("chip", ["gfx1102", "sm_90"])
def test_every_size_of_head_matches_numpy(chip):
    problems = (AttentionProblem("float16", size, 136 - size, 1, 1, 1) for size in range(8, 129, 8))
    schedules = (attention.schedules(each, find_target(chip))[-1] for each in problems)
    assert not failures(chip, map(selftest.TrialCase, schedules))


@pytest.mark.parametrize("name", TARGETS)
def test_every_chip_has_a_tile_for_every_head(name):
    for head in (
        Head(dtype, size, size, masks)
        for dtype in ("float16", "float32")
        for size in (8, 96, 128)
        for masks in (0, 4)
    ):
        for tile in tiles_for(head, TARGETS[name]):
            assert head.lds_bytes(tile, TARGETS[name]) <= TARGETS[name].lds_per_unit
            assert tile.keys * head.panel_chunks(tile) >= tile.threads(TARGETS[name])


def attended():
    feed = {"q": noise(2, 9, 16), "k": noise(2, 16, 40, seed=1), "v": noise(2, 40, 8)}
    model = build("s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)", feed)
    return model, feed, run_on_onnxruntime(model, feed)


@pytest.mark.parametrize("keys", [7, 31])
def test_few_weights_in_float16_come_to_exactly_one(keys):
    """All keys but one are alike, so that their weights round the same way."""
    k = np.repeat(noise(2, 16, 2, seed=1) / 8, [1, keys - 1], axis=-1)
    feed = {"q": noise(2, 64, 16), "k": k, "v": np.full((2, keys, 8), 1.999)}
    feed = {name: each.astype(np.float16) for name, each in feed.items()}
    model = build("s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)", feed)
    [y] = fusion.InferenceSession(model, "emulator").run(None, feed)
    assert (y == np.float16(1.999)).all()


def test_the_path_for_large_tensors_matches(monkeypatch):
    monkeypatch.setattr("fusion.kernels.kernel.BUFFER_BYTES", 0)
    model, feed, expected = attended()
    results = fusion.InferenceSession(model, device := Faulty()).run(None, feed)
    assert_close(results, expected, KERNEL_TOLERANCE["float32"])
    assert device.launched and not any(each.uses_buffers for each in device.launched)


def test_a_gpu_that_gets_a_variant_wrong_runs_the_plain_one(tuning_folder, caplog):
    model, feed, expected = attended()
    device = Faulty(lambda kernel: kernel.uses_buffers, change=("totals[pixel] *= factor;", ""))
    results = fusion.InferenceSession(model, device).run(None, feed)
    assert_close(results, expected, KERNEL_TOLERANCE["float32"])
    [warning] = warnings(caplog)
    assert "miscomputes the kernel attention" in warning
