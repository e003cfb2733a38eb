"""Reading a QuantizeLinear or a DequantizeLinear, and computing one over constants."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from fusion.errors import ModelError
from fusion.graph.editing import Array, constant, is_op
from fusion.graph.reading import known_dims, read_inputs

BYTES = (ir.DataType.INT8, ir.DataType.UINT8)


class Quantizer(NamedTuple):
    """x, with how its levels stand for floats."""

    x: ir.Value
    scale: ir.Value
    zero: ir.Value | None
    axis: int | None = None
    """None if there is one scale."""
    block_size: int = 0

    def axis_in(self, rank: int) -> int:
        """Counted from the front."""
        if self.axis is None or not -rank <= self.axis < rank:
            raise ModelError(f"its axis {self.axis} does not fit a tensor of rank {rank}")
        return self.axis % rank

    @property
    def parameters(self) -> list[ir.Value]:
        return [self.scale, *filter(None, [self.zero])]


def read_quantizer(node: ir.Node) -> Quantizer:
    inputs = read_inputs(node, "x scale", "zero")
    dims, block_size = known_dims(inputs["scale"]), node.attributes.get_int("block_size", 0)
    if len(dims) > 1 and not block_size:
        raise ModelError(f"its scale has {len(dims)} axes, but it has no block_size")
    axis = None if dims in ((), (1,)) else node.attributes.get_int("axis", 1)
    return Quantizer(inputs["x"], inputs["scale"], inputs.get("zero"), axis, block_size * (axis is not None))


def dequantized_from(value: ir.Value | None) -> Quantizer | None:
    """If a DequantizeLinear gives it."""
    node = value.producer() if value else None
    return read_quantizer(node) if node is not None and is_op(node, "DequantizeLinear") else None


def is_range(node: ir.Node) -> bool:
    """Whether a DynamicQuantizeLinear is there only for its scale and its zero point."""
    is_whole = len(node.outputs) == 3 and [each and each.dtype for each in node.inputs] == [ir.DataType.FLOAT]
    return is_whole and not (node.outputs[0].uses() or node.outputs[0].is_graph_output())


def evaluate(node: ir.Node, dtype: np.dtype[Any]) -> Array | None:
    """Its result in `dtype`, if its inputs are constant, and it quantizes to nothing but integers."""
    quantizer = read_quantizer(node)
    if any(each is not None and not each.is_initializer() for each in node.inputs):
        return None
    x, scale = constant(quantizer.x), constant(quantizer.scale)
    zero = constant(quantizer.zero) if quantizer.zero else np.zeros(())
    if x is None or scale is None or zero is None:
        return None
    scale, zero = (_spread(each.astype(np.float32), quantizer, x.shape) for each in (scale, zero))
    if node.op_type == "DequantizeLinear":
        return np.asarray((x.astype(np.float32) - zero) * scale, dtype)
    if "int" not in dtype.name:
        return None
    ends = ml_dtypes.iinfo(dtype)
    levels = np.rint(x.astype(np.float32) / scale) + zero
    return np.asarray(np.fmin(np.fmax(levels, ends.min), ends.max)).astype(dtype)


def _spread(parameter: Array, quantizer: Quantizer, shape: tuple[int, ...]) -> Array:
    """So that it broadcasts to the shape."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = quantizer.axis_in(len(shape))
    if quantizer.block_size:
        return parameter.take(np.arange(shape[axis]) // quantizer.block_size, axis)
    if parameter.shape != (shape[axis],):
        raise ModelError(f"it has {parameter.size} scales or zero points for an axis of {shape[axis]}")
    return parameter.reshape(-1, *(1,) * (len(shape) - 1 - axis))
