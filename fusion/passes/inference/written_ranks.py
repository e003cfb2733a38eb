"""What the specifications of some operators say of their results, and no runtime's inference does."""

import onnx_ir as ir

from fusion.graph.domains import MICROSOFT_DOMAIN
from fusion.graph.editing import input_at
from fusion.graph.sizes import Dims, Size, dims_of
from fusion.passes.inference.onnx_inference import ML_DOMAIN

_KEEPING_SHAPE = {
    ("", "MeanVarianceNormalization"),
    (ML_DOMAIN, "Imputer"),
    (ML_DOMAIN, "Normalizer"),
    (ML_DOMAIN, "Scaler"),
}
_RANKS = {
    (MICROSOFT_DOMAIN, "CDist"): (2,),
    (ML_DOMAIN, "FeatureVectorizer"): (2,),
    (ML_DOMAIN, "LinearRegressor"): (2,),
    (ML_DOMAIN, "SVMClassifier"): (1, 2),
    (ML_DOMAIN, "SVMRegressor"): (2,),
    (ML_DOMAIN, "TreeEnsembleClassifier"): (1, 2),
    (ML_DOMAIN, "TreeEnsembleRegressor"): (2,),
}


def as_written(node: ir.Node, index: int) -> Dims | None:
    """Of one of its outputs."""
    if (node.domain, node.op_type) in _KEEPING_SHAPE:
        return dims_of(input_at(node, 0))
    ranks = _RANKS.get((node.domain, node.op_type), ())
    return tuple(Size() for _ in range(ranks[index])) if index < len(ranks) else None
