"""The types and ranks of what ONNX's inference does not know, against what ONNX Runtime computes."""

import numpy as np
import pytest

from fusion.files.interop import to_ir
from fusion.graph.sizes import dims_of
from fusion.passes.inference.shapes import infer_shapes
from tests.runtime.models import noise, parse
from tests.support import run_on_onnxruntime

STUMP = """nodes_treeids = [0], nodes_nodeids = [0], nodes_featureids = [0], nodes_modes = ["LEAF"],
    nodes_values = [0.0], nodes_truenodeids = [0], nodes_falsenodeids = [0]"""
LINEAR = 'kernel_type = "LINEAR", kernel_params = [0.0, 0.0, 0.0], rho = [0.0]'


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.Inverse(x)",
        "y = com.microsoft.SampleOp(scalar)",
        "y, z, w = com.microsoft.Unique(row)",
        "y = com.microsoft.MurmurHash3(x)",
        'y = com.microsoft.CDist<metric = "euclidean">(x, x)',
        "y = MeanVarianceNormalization<axes = [0]>(x)",
        "y = ai.onnx.ml.Imputer<imputed_value_floats = [1.0]>(row)",
        "y = ai.onnx.ml.Normalizer(row)",
        "y = ai.onnx.ml.Scaler<scale = [2.0], offset = [1.0]>(row)",
        "y = ai.onnx.ml.FeatureVectorizer<inputdimensions = [2]>(row)",
        "y = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0]>(row)",
        f"y = ai.onnx.ml.SVMRegressor<{LINEAR}, coefficients = [1.0, 2.0]>(row)",
        f"y, z = ai.onnx.ml.SVMClassifier<{LINEAR}, coefficients = [1.0, 2.0, 3.0, 4.0],"
        " classlabels_ints = [0, 1]>(row)",
        f"y = ai.onnx.ml.TreeEnsembleRegressor<{STUMP}, n_targets = 1, target_treeids = [0],"
        " target_nodeids = [0], target_ids = [0], target_weights = [1.0]>(row)",
        f"y, z = ai.onnx.ml.TreeEnsembleClassifier<{STUMP}, classlabels_int64s = [0, 1], class_treeids = [0],"
        " class_nodeids = [0], class_ids = [0], class_weights = [1.0]>(row)",
    ],
    ids=lambda body: body.partition("= ")[2].partition("<")[0],
)
def test_the_type_and_the_rank_are_those_of_the_result(body):
    model = parse(
        f"g (float[2, 2] x, float[2] row, float scalar) => ({body.partition(' =')[0]}) {{ {body} }}",
        '"": 17, "com.microsoft": 1, "ai.onnx.ml": 1',
    )
    feed = {"x": noise(2, 2), "row": noise(2), "scalar": np.array(1, np.float32)}
    infer_shapes(inferred := to_ir(model))
    for value, result in zip(inferred.graph.outputs, run_on_onnxruntime(model, feed), strict=True):
        assert (value.dtype.numpy(), len(dims_of(value))) == (result.dtype, result.ndim)


def test_an_unknown_rank_is_not_taken_for_a_scalars():
    model = parse("g (float[] x) => (y) { y = com.microsoft.SampleOp(x) }", '"": 17, "com.microsoft": 1')
    infer_shapes(inferred := to_ir(model))
    [y] = inferred.graph.outputs
    assert y.dtype.numpy() == np.float32 and dims_of(y) is None
