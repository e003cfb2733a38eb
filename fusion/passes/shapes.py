"""Shape inference."""

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass


def infer_shapes(model: ir.Model) -> None:
    """Put a type and a shape on every value for which they can be known. Reads no large weights."""
    ShapeInferencePass(strict_mode=False)(model)
