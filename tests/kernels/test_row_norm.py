"""The kernel of norms and Softmax on each family's branch, against float64 NumPy."""

import numpy as np
import pytest

import fusion
from tests.kernels.test_conv import FAMILIES
from tests.runtime.operators.support import assert_close, build, noise
from tests.support import KERNEL_TOLERANCE


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("length", [24, 197, 1536], ids=["a few lanes", "no whole vectors", "several waves"])
@pytest.mark.parametrize("chip", FAMILIES)
def test_it_matches_numpy(chip, length, dtype):
    feed = {name: noise(11, length, seed=seed).astype(dtype) for seed, name in enumerate("abg")}
    model = build("s = Add(a, b) y = LayerNormalization(s, g) p = Softmax(a)", feed, outputs="s y p")
    with fusion.InferenceSession(model, f"emulator:{chip}", cpu_fallback=False) as session:
        results = session.run(None, feed)
        assert session.stats.launches == 2

    a, b, g = (each.astype(float) for each in feed.values())
    centred = a + b - (a + b).mean(1, keepdims=True)
    normal = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)
    expected = a + b, normal * g, np.exp(a) / np.exp(a).sum(1, keepdims=True)
    assert_close(results, expected, KERNEL_TOLERANCE[dtype])
