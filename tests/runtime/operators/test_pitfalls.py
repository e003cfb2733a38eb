"""Kinds of fault that other runtimes' fused convolutions have had, through `InferenceSession`."""

import numpy as np
import pytest

from fusion.runtime.load.lowering import Lowering
from tests.runtime.operators.support import assert_close, build, check, noise, open_session
from tests.support import KERNEL_TOLERANCE, run_on_onnxruntime


def launches_of_conv_with_z(attributes, x, w, dtype="float32"):
    constants = {"w": noise(*w) / 4, "b": noise(w[0])}
    convolution = f"c = Conv{f'<{attributes}>' if attributes else ''}(x, w, b)"
    [c] = run_on_onnxruntime(build(convolution, {"x": x}, constants, outputs="c"), {"x": noise(*x)})
    inputs = {"x": noise(*x), "z": noise(*c.shape, seed=1)}
    return check(f"{convolution} s = Add(c, z) y = Relu(s)", inputs, constants, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("attributes", "x", "w"),
    [
        ("", (3, 8, 5, 7), (8, 8, 1, 1)),
        ("group = 2, pads = [1, 1, 1, 1]", (2, 16, 5, 7), (16, 8, 3, 3)),
        ("group = 8, pads = [1, 1, 1, 1]", (2, 8, 5, 7), (8, 1, 3, 3)),
        ("pads = [2, 1], dilations = [2]", (2, 8, 19), (8, 8, 3)),
        ("pads = [0, 2, 1, 0]", (2, 8, 5, 7), (8, 8, 3, 3)),
        ('auto_pad = "SAME_UPPER", strides = [2, 2]', (2, 8, 6, 7), (8, 8, 3, 3)),
        ('auto_pad = "SAME_UPPER", strides = [2, 2], group = 8', (2, 8, 6, 7), (8, 1, 3, 3)),
    ],
)
def test_z_on_every_kernel_path(attributes, x, w, dtype):
    layout_changes = 3
    assert launches_of_conv_with_z(attributes, x, w, dtype) == 1 + layout_changes


@pytest.mark.parametrize(
    ("attributes", "x", "w"),
    [
        ("pads = [1, 1, 1, 1]", (1, 3, 13, 11), (5, 3, 3, 3)),
        ("strides = [2, 2]", (2, 7, 9, 5), (3, 7, 3, 3)),
        ("group = 5, pads = [1, 1, 1, 1]", (1, 5, 7, 3), (5, 1, 3, 3)),
    ],
)
def test_odd_sizes_and_channels_that_fill_no_vector(attributes, x, w):
    launches_of_conv_with_z(attributes, x, w)


def test_same_shaped_nodes_keep_their_own_weights():
    constants = {name: noise(8, 8, 1, 1, seed=seed) for seed, name in enumerate("vw")}
    check("a = Conv(x, v) y = Conv(a, w)", {"x": noise(1, 8, 5, 7)}, constants)


@pytest.mark.parametrize(
    ("x", "filters"), [((2, 8, 5, 7), 8), ((2, 1, 5, 7), 8), ((2, 8, 5, 7), 1), ((3, 8, 1, 1), 8)]
)
def test_each_channel_gets_its_own_bias(x, filters):
    constants = {"w": noise(filters, x[1], 1, 1), "b": np.arange(1, filters + 1, dtype=np.float32) * 10}
    check("y = Conv(x, w, b)", {"x": noise(*x)}, constants)


def test_alternating_shapes_are_planned_once_each(monkeypatch):
    traces, trace = [], Lowering.trace
    monkeypatch.setattr(Lowering, "trace", lambda *arguments: traces.append(arguments) or trace(*arguments))
    model = build("y = Conv(x, w)", {"x": ["n", 8, "h", "w"]}, {"w": noise(8, 8, 1, 1)})
    with open_session(model) as session:
        compiles = session.stats.compiles
        for shape in [(1, 8, 5, 7), (2, 8, 33, 20)] * 2:
            feed = {"x": noise(*shape)}
            assert_close(
                session.run(None, feed), run_on_onnxruntime(model, feed), KERNEL_TOLERANCE["float32"]
            )
        assert (len(traces), session.stats.compiles) == (2, compiles)
