"""Reading a QuantizeLinear or a DequantizeLinear."""

from typing import NamedTuple

import onnx_ir as ir

from fusion.errors import ModelError
from fusion.graph.editing import is_op
from fusion.graph.reading import known_dims, read_inputs

BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
_KEEPS_LEVELS = "fusion.keeps_levels"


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


def keep_levels(dequantized: ir.Value) -> None:
    """Its reader computes from the levels, so they must not be folded into floats."""
    dequantized.meta[_KEEPS_LEVELS] = True


def keeps_levels(node: ir.Node) -> bool:
    return is_op(node, "DequantizeLinear") and _KEEPS_LEVELS in node.outputs[0].meta.data


def is_range(node: ir.Node) -> bool:
    """Whether a DynamicQuantizeLinear is there only for its scale and its zero point."""
    is_whole = len(node.outputs) == 3 and [each and each.dtype for each in node.inputs] == [ir.DataType.FLOAT]
    return is_whole and not (node.outputs[0].uses() or node.outputs[0].is_graph_output())
