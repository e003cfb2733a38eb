"""The one gate for every fold and saved fusion: which layers are rewritten at all."""

import onnx_ir as ir

from fusion.graph.declarations import known_lengths
from fusion.graph.editing import input_at, is_op
from fusion.results.report import QUANTIZED

FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def why_left_alone(layer: ir.Node) -> str | None:
    """Of a Conv, ConvTranspose or Gemm; None if it may be rewritten."""
    x, weights = input_at(layer, 0), input_at(layer, 1)
    if x is None or weights is None or len(layer.outputs) != 1:
        return "it is malformed"
    if is_quantized(layer):
        return QUANTIZED
    dtype, shape = weights.dtype or x.dtype, known_lengths(weights)
    if dtype is None or shape is None or None in shape:
        return "the type or shape of its weights is unknown"
    if dtype not in FLOAT_TYPES:
        return f"it computes in {dtype.numpy().name}; only float32 and float16 are fused"
    if len(shape) > 4:
        return f"it is a {len(shape) - 2}-D convolution; only 1-D and 2-D are fused"
    return None


def is_quantized(layer: ir.Node) -> bool:
    """Whether it reads a DequantizeLinear, together with which runtimes execute it on integers."""
    producers = (value.producer() for value in layer.inputs[:2] if value is not None)
    return any(each is not None and each.op_type == "DequantizeLinear" for each in producers)


def is_rewritable(node: ir.Node, *op_types: str) -> bool:
    """Whether it is one of these operators, and may be rewritten."""
    return is_op(node, *op_types) and why_left_alone(node) is None
