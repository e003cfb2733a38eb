"""A new size compiles nothing: whatever a trace launches, the lowering listed at load."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from fusion import pipeline
from fusion.capability import CapabilityTable
from fusion.kernels import conv
from fusion.kernels.tensor import Tensor
from fusion.runtime.load.placement import Survey
from fusion.targets import find_target
from tests.runtime.operators.support import build, noise
from tests.runtime.operators.test_blocks import BLOCKS
from tests.runtime.operators.test_layouts import NODES
from tests.support import installed

TARGETS = ["gfx1102", "gfx90a", "sm_90"]


def lower(proto, chip, *, fp16=False):
    model, target = ir.from_proto(proto), find_target(chip)
    pipeline.run(model, CapabilityTable(target, kernels="hip"), pipeline.Options(fp16=fp16))
    graph, survey = model.graph, Survey(model.graph, model.opset_imports[""])
    assert not survey.refusals and not survey.cuts
    return survey.lower(list(graph), graph.inputs, graph.outputs, target)


def assert_listed(lowering, *sizes):
    """Each of `sizes` holds a shape per input."""
    listed = set(lowering.kernels())
    for shapes in sizes:
        inputs = [
            Tensor.empty(shape, value.dtype.numpy())
            for shape, value in zip(shapes, lowering.inputs, strict=True)
        ]
        trace = lowering.trace(inputs, lambda problem, built: conv.best(problem, lowering.target, built))
        assert not {str(step.work.kernel) for step in trace.steps if step.work.kernel not in listed}


@pytest.mark.parametrize("chip", TARGETS)
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks(name, chip):
    body, constants, _ = BLOCKS[name]
    lowering = lower(build(body, {"x": ["n", 16, "h", "w"]}, constants), chip, fp16=True)
    assert_listed(
        lowering, *([(n, 16, h, w)] for n, h, w in [(1, 1, 1), (3, 5, 7), (1, 16, 16), (32, 40, 33)])
    )


@pytest.mark.parametrize("nodes", NODES)
def test_operators(nodes):
    lowering = lower(build(nodes, {"x": ["n", 16, "h", "w"]}, NODES[nodes](16)), "gfx1102")
    assert_listed(lowering, [(1, 16, 4, 11)], [(8, 16, 512, 11)])


def test_products_of_any_depth_and_width():
    lowering = lower(
        build("y = MatMul(a, b)", {"a": ["n", "m", "k"], "b": ["n", "k", "c"]}), "sm_90", fp16=True
    )
    lengths = np.random.default_rng(0).choice([1, 2, 3, 8, 12, 64, 1000], (40, 4)).tolist()
    assert_listed(lowering, *([(n, m, k), (n, k, c)] for n, m, k, c in lengths))


@pytest.mark.parametrize("chip", TARGETS)
def test_a_branch_of_fixed_size_beside_one_that_varies(chip):
    body = "y = Conv(x, w) z = Conv(fixed, w)"
    model = build(
        body, {"x": ["n", 256, "h", "w"], "fixed": [4, 256, 9, 9]}, {"w": noise(96, 256, 3, 3)}, outputs="y z"
    )
    assert_listed(lower(model, chip), [(1, 256, 9, 9), (4, 256, 9, 9)])


@pytest.mark.ci
@pytest.mark.parametrize("fp16", [False, True])
def test_the_text_detector_needs_few_kernels(fp16):
    model = onnx.load(installed("FUSE_TEST_CORPUS", "the PP-OCR models") / "ppocr_v4_det.onnx")
    lowering = lower(model, "sm_90", fp16=fp16)
    assert_listed(lowering, *([(n, 3, h, w)] for n, h, w in [(1, 32, 32), (1, 736, 1280), (5, 96, 352)]))
    assert len(lowering.kernels()) <= 64
