"""Models that other people exported. `.ci/fetch_models.py` fetches them."""

import numpy as np
import onnx
import pytest

from tests.passes.support import assert_equivalent, optimize, without_negatives
from tests.support import MODEL_TOLERANCE, installed

pytestmark = pytest.mark.ci

NODES_LEFT = {
    "light_bvlc_alexnet": 18,
    "light_densenet121": 308,
    "light_inception_v1": 85,
    "light_inception_v2": 95,
    "light_resnet50": 58,
    "light_shufflenet": 111,
    "light_squeezenet": 39,
    "light_vgg19": 29,
    "light_zfnet512": 18,
    "ppocr_v2_cls": 77,
    "ppocr_v4_det": 104,
    "ppocr_v4_rec": 157,
    "ppocr_v6_det": 133,
}
INPUT_SHAPES = {
    "ppocr_v2_cls": [(2, 3, 48, 192), (1, 3, 47, 101)],
    "ppocr_v4_det": [(1, 3, 64, 96), (2, 3, 32, 64)],
    "ppocr_v4_rec": [(2, 3, 48, 96), (1, 3, 48, 131)],
    "ppocr_v6_det": [(1, 3, 64, 96), (2, 3, 32, 64)],
}


def load(name):
    return onnx.load(installed("FUSE_TEST_CORPUS", "the real models") / f"{name}.onnx")


def unsaturated(name):
    """On noise a detector's last Sigmoid gives almost zero everywhere, which hides any error."""
    model = load(name)
    if name.endswith("_det"):
        assert model.graph.node[-1].op_type == "Sigmoid"
        model.graph.node[-1].op_type = "Neg"
    return model


def noise(shape):
    return {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


@pytest.mark.parametrize("name", NODES_LEFT)
def test_structure(name):
    model = load(name)
    after = optimize(model).proto
    onnx.checker.check_model(after, full_check=True)
    assert len(after.graph.node) <= NODES_LEFT[name]
    weights = {each.name for each in model.graph.initializer}
    assert list(after.graph.input) == [
        without_negatives(each) for each in model.graph.input if each.name not in weights
    ]


def test_resnet50_has_49_fused_nodes_and_16_with_z():
    fused = [each for each in optimize(load("light_resnet50")).decisions if each.fused]
    assert (len(fused), sum(each.problem.epilogue.z for each in fused)) == (49, 16)


@pytest.mark.parametrize("name", INPUT_SHAPES)
def test_numbers(name):
    for shape in INPUT_SHAPES[name]:
        assert_equivalent(unsaturated(name), noise(shape))


@pytest.mark.parametrize("name", INPUT_SHAPES)
def test_numbers_in_float16_at_a_fixed_size(name):
    shape = INPUT_SHAPES[name][0]
    options = {"fp16": True, "input_shapes": {"x": shape}}
    assert_equivalent(unsaturated(name), noise(shape), tolerance=MODEL_TOLERANCE["float16"], **options)
