"""A layer between DequantizeLinears, as one on integers, rounded as ONNX Runtime's QLinearConv is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fusion.errors import UnsupportedError
from fusion.graph.editing import constant, input_at, is_op, sole_reader
from fusion.graph.emitter import Emitter
from fusion.graph.quantizers import BYTES, Quantizer, dequantized_from, read_quantizer
from fusion.graph.reading import float_dtype_of, known_dims
from fusion.graph.sizes import dims_of

_SINGLE = np.dtype(np.float32)
_LARGEST_PRODUCT, _LARGEST_SUM = 255 * 255, 2**31 - 1


@dataclass(frozen=True)
class Layer:
    """A Conv, a MatMul or a Gemm of quantized factors. Raises `UnsupportedError` if no kernel takes it."""

    op_type: str
    x: Quantizer
    weights: Quantizer
    node: ir.Node
    """It has the attributes."""

    def __post_init__(self) -> None:
        dims, weights = known_dims(self.weights.x), self.weights
        if self.x.x.dtype not in BYTES or weights.x.dtype not in BYTES or self.x.axis is not None:
            raise UnsupportedError("its factors are not bytes, or its input has several scales")
        if self.op_type == "Conv" and (len(dims) not in (3, 4) or None in dims):
            raise UnsupportedError("it is no 1-D or 2-D convolution with weights of a known shape")
        is_per_filter = weights.axis is None or (
            len(dims) > 1 and weights.axis_in(len(dims)) == self._filter_axis
        )
        if weights.block_size or not is_per_filter:
            raise UnsupportedError("its weights' scales differ within a sum")

    @property
    def alpha(self) -> float:
        return self.node.attributes.get_float("alpha", 1.0)

    @property
    def room(self) -> int:
        """For a bias, beside the largest sum that there can be. One of unknown depth is of activations."""
        dims = [length or 1 for length in known_dims(self.weights.x)]
        if self.op_type == "MatMul":
            return _LARGEST_SUM - dims[-2:][0] * _LARGEST_PRODUCT
        return _LARGEST_SUM - math.prod(dims) // dims[self._filter_axis] * _LARGEST_PRODUCT

    @property
    def _filter_axis(self) -> int:
        is_first = self.op_type == "Conv" or self.node.attributes.get_int("transB")
        return 0 if is_first else len(known_dims(self.weights.x)) - 1

    def per_filter(self, emit: Emitter, value: ir.Value) -> ir.Value:
        """Lined up with the result."""
        spatial = len(known_dims(self.weights.x)) - 2
        return emit.reshape(value, -1, *[1] * spatial) if self.op_type == "Conv" else value

    def write(self, emit: Emitter, bias: ir.Value | None = None, y_scale: ir.Value | None = None) -> ir.Value:
        """Its result in float32, in steps of `y_scale`. The bias is in int32."""
        y = self._sums(emit)
        if bias is not None:
            y = emit.op("Add", [y, self.per_filter(emit, bias)])
        scale = _single(emit, self.x.scale)
        if self.alpha != 1:
            scale = emit.op("Mul", [emit.constant(self.alpha, _SINGLE), scale])
        scale = emit.op("Mul", [scale, _single(emit, self.weights.scale)])
        if y_scale is not None:
            scale = emit.op("Div", [scale, _single(emit, y_scale)])
        scale = scale if self.weights.axis is None else self.per_filter(emit, scale)
        return emit.op("Mul", [emit.cast(y, np.dtype(np.int32), _SINGLE), scale])

    def _sums(self, emit: Emitter) -> ir.Value:
        attributes, zeros = self.node.attributes, [self.x.zero, self.weights.zero]
        if self.op_type == "Conv":
            return emit.op("ConvInteger", [self.x.x, self.weights.x, *zeros], attributes.values())
        factors = zip((self.x.x, self.weights.x), ("transA", "transB"), strict=True)
        flipped = [emit.transpose(each, 1, 0) if attributes.get_int(name) else each for each, name in factors]
        return emit.op("MatMulInteger", [*flipped, *zeros])


def on_integers(node: ir.Node, emit: Emitter) -> dict[ir.Value, ir.Value] | None:
    if not is_op(node, "Conv", "Gemm", "MatMul"):
        return None
    x, weights = (dequantized_from(input_at(node, index)) for index in (0, 1))
    if x is None or weights is None or (layer := Layer(node.op_type, x, weights, node)).room < 0:
        return None
    result, bias, beta = node.outputs[0], input_at(node, 2), node.attributes.get_float("beta", 1.0)
    dtype, levels = float_dtype_of(x.scale), _levels_of_bias(layer, bias) if beta == 1 else None
    if dtype != _SINGLE and dtype != np.float16:
        return None
    reader = sole_reader(result)
    if (bias is None or levels) and reader and is_op(reader, "QuantizeLinear") and reader.inputs[0] is result:
        quantizer = read_quantizer(reader)
        if quantizer.axis is None and quantizer.scale.producer() is None:
            steps = layer.write(emit, levels, quantizer.scale)
            reader.replace_input_with(1, emit.constant(1, _SINGLE))
            return {result: steps}
    y = layer.write(emit, levels)
    if bias is not None and levels is None and beta:
        addend = layer.per_filter(emit, emit.cast(bias, dtype, _SINGLE))
        y = emit.op(
            "Add", [y, addend if beta == 1 else emit.op("Mul", [addend, emit.constant(beta, _SINGLE)])]
        )
    return {result: emit.cast(y, _SINGLE, dtype)}


def _levels_of_bias(layer: Layer, bias: ir.Value | None) -> ir.Value | None:
    """If they are in the steps of the sums, and can be added to those."""
    if (quantizer := dequantized_from(bias)) is None or quantizer.x.dtype != ir.DataType.INT32:
        return None
    values: Sequence[ir.Value] = [quantizer.x, layer.x.scale, layer.weights.scale, *quantizer.parameters]
    arrays = [array.astype(np.float64) for each in values if (array := constant(each)) is not None]
    if len(arrays) < len(values):
        return None
    levels, x_scale, weight_scales, scales, *zeros = arrays
    fits = levels.ndim == 1 and abs(levels).max(initial=0) <= layer.room and not np.any(zeros)
    if not fits or not {scales.size, weight_scales.size} <= {1, levels.size}:
        return None
    return quantizer.x if np.allclose(scales, layer.alpha * x_scale * weight_scales, 1e-6, 0) else None


def _single(emit: Emitter, scale: ir.Value) -> ir.Value:
    """In float32, and with no axis if it is one number."""
    wide = emit.cast(scale, float_dtype_of(scale), _SINGLE)
    return emit.reshape(wide) if dims_of(scale) == (1,) else wide
