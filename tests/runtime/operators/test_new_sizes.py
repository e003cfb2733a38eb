"""A new size compiles nothing: whatever a run launches was loaded with the session."""

import numpy as np
import onnx
import pytest

import fusion
from tests.devices import Dry, zeros_for
from tests.runtime.operators.support import build, noise
from tests.runtime.operators.test_blocks import BLOCKS
from tests.runtime.operators.test_layouts import NODES
from tests.support import installed

TARGETS = ["gfx1102", "gfx90a", "sm_90"]


def load(model, chip, *, fp16=False):
    """The session, and its device."""
    fused, device = fusion.optimize(model, target=chip, kernels="hip", fp16=fp16).model, Dry(chip)
    return fusion.InferenceSession(fused, device, cpu_fallback=False), device


def assert_listed(loaded, *sizes):
    """Each of `sizes` holds a shape per input."""
    session, device = loaded
    listed = set(device.loaded)
    for shapes in sizes:
        session.run(None, zeros_for(session, shapes))
    assert not {str(call.kernel) for call in device.launched if call.kernel not in listed}


@pytest.mark.parametrize("chip", TARGETS)
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks(name, chip):
    body, constants, _ = BLOCKS[name]
    loaded = load(build(body, {"x": ["n", 16, "h", "w"]}, constants), chip, fp16=True)
    assert_listed(loaded, *([(n, 16, h, w)] for n, h, w in [(1, 1, 1), (3, 5, 7), (1, 16, 16), (32, 40, 33)]))


@pytest.mark.parametrize("nodes", NODES)
def test_operators(nodes):
    loaded = load(build(nodes, {"x": ["n", 16, "h", "w"]}, NODES[nodes](16)), "gfx1102")
    assert_listed(loaded, [(1, 16, 4, 11)], [(8, 16, 512, 11)])


def test_products_of_any_depth_and_width():
    loaded = load(build("y = MatMul(a, b)", {"a": ["n", "m", "k"], "b": ["n", "k", "c"]}), "sm_90", fp16=True)
    lengths = np.random.default_rng(0).choice([1, 2, 3, 8, 12, 64, 1000], (40, 4)).tolist()
    assert_listed(loaded, *([(n, m, k), (n, k, c)] for n, m, k, c in lengths))


@pytest.mark.parametrize("chip", TARGETS)
def test_a_branch_of_fixed_size_beside_one_that_varies(chip):
    body = "y = Conv(x, w) z = Conv(fixed, w)"
    model = build(
        body, {"x": ["n", 256, "h", "w"], "fixed": [4, 256, 9, 9]}, {"w": noise(96, 256, 3, 3)}, outputs="y z"
    )
    assert_listed(load(model, chip), [(1, 256, 9, 9), (4, 256, 9, 9)])


@pytest.mark.ci
@pytest.mark.parametrize("fp16", [False, True])
def test_the_text_detector_needs_few_kernels(fp16):
    model = onnx.load(installed("FUSE_TEST_CORPUS", "the PP-OCR models") / "ppocr_v4_det.onnx")
    loaded = load(model, "sm_90", fp16=fp16)
    assert_listed(loaded, *([(n, 3, h, w)] for n, h, w in [(1, 32, 32), (1, 736, 1280), (5, 96, 352)]))
    assert len(loaded[1].loaded) <= 64
