"""Moves QuantizeLinear and DequantizeLinear, so that what only moves data moves integers."""

import onnx_ir as ir

from fusion.fusions.chains import is_link
from fusion.fusions.integer_mean import between_quantizers
from fusion.graph.editing import constant_tensor, input_at, is_op, remove, scalar, sole_reader
from fusion.graph.emitter import Emitter
from fusion.graph.quantizers import BYTES, Quantizer, dequantized_from, read_quantizer
from fusion.graph.reading import known_dims

_Results = dict[ir.Value, ir.Value] | None

_MOVERS = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "Reshape", "Slice"),
    *("SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_TAKING_LEVELS = ("Conv", "Gemm", "MatMul", "QuantizeLinear", "Shape", "Size")
_FIRST_OPSET_THAT_POOLS_BYTES = 12
_MOST_MOVERS = 8


def move(node: ir.Node, emit: Emitter) -> _Results:
    if is_op(node, "Concat"):
        return _quantize_before(node, emit)
    if (source := dequantized_from(input_at(node, 0))) is None:
        return None
    if is_op(node, "Shape", "Size"):
        return {node.outputs[0]: emit.op(node.op_type, [source.x], node.attributes.values())}
    if is_op(node, "QuantizeLinear") and _undoes(node, source):
        return {node.outputs[0]: emit.op("Identity", [source.x])}
    return _dequantize_after(node, source, emit)


def copy_for_each_reader(node: ir.Node, emit: Emitter) -> _Results:
    """A fusion takes in a node that only it reads. Each reader gets its own, if all of them would take it.

    Products that share an input have so many filters that they are quicker if it is quantized once.
    """
    if is_op(node, "ConvInteger"):
        wanted = [each for each in node.inputs[:1] if each and _is_dynamic(each.producer())]
        shared = [each for each in wanted if all(it.op_type == node.op_type for it in each.consumers())]
    else:
        wanted = [each for each in node.inputs if each and is_op(each.producer(), "DequantizeLinear")]
        shared = [each for each in wanted if all(map(_dequantizes_itself, each.consumers()))]
    for value in shared:
        if (source := value.producer()) and len(value.consumers()) > 1 and not value.is_graph_output():
            own = emit.op(source.op_type, source.inputs, source.attributes.values())
            inputs = [own if each is value else each for each in node.inputs]
            results = emit.several(node.op_type, inputs, len(node.outputs), node.attributes.values())
            return dict(zip(node.outputs, results, strict=True))
    return None


def _dequantizes_itself(node: ir.Node) -> bool:
    return is_link(node) or between_quantizers(node) is not None


def _is_dynamic(node: ir.Node | None) -> bool:
    scale = input_at(node, 1) if node and is_op(node, "QuantizeLinear") else None
    return scale is not None and is_op(scale.producer(), "DynamicQuantizeLinear")


def _undoes(node: ir.Node, source: Quantizer) -> bool:
    """Whether a QuantizeLinear gives the very levels that were dequantized for it."""
    own = read_quantizer(node)
    these, those = ((scalar(each.scale), scalar(each.zero) if each.zero else 0) for each in (own, source))
    is_known = None not in these and 1e-30 < abs(these[0] or 0) < 1e30
    return is_known and these == those and source.x.dtype == node.outputs[0].dtype and source.x.dtype in BYTES


def _dequantize_after(node: ir.Node, source: Quantizer, emit: Emitter) -> _Results:
    """Where levels are wanted again, and where only some rows of a table are."""
    is_lookup = is_op(node, "Gather") and constant_tensor(source.x) is not None
    if source.x.dtype not in BYTES or not _only_moves(node, emit.opset):
        return None
    if not is_lookup and not _leads_to_levels(node, emit.opset):
        return None
    attributes = []
    if source.axis is not None:
        rank = len(known_dims(source.x))
        if source.block_size or not is_op(node, "Transpose"):
            return None
        order = list(node.attributes.get_ints("perm") or reversed(range(rank)))
        attributes.append(ir.AttrInt64("axis", order.index(source.axis_in(rank))))
    elif is_op(node, "MaxPool") and (scalar(source.scale) or 0) <= 0:
        return None
    if node.outputs[0].dtype != source.scale.dtype:
        return None
    moved = emit.several(
        node.op_type, [source.x, *node.inputs[1:]], len(node.outputs), node.attributes.values()
    )
    results = (emit.op("DequantizeLinear", [each, *source.parameters], attributes) for each in moved)
    return dict(zip(node.outputs, results, strict=True))


def _only_moves(node: ir.Node, opset: int) -> bool:
    """Whether each element of its results is one of its first input."""
    if is_op(node, "MaxPool"):
        return len(node.outputs) == 1 and opset >= _FIRST_OPSET_THAT_POOLS_BYTES
    if is_op(node, "Resize"):
        crops = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
        return node.attributes.get_string("mode", "nearest") == "nearest" and not crops
    return is_op(node, *_MOVERS)


def _leads_to_levels(node: ir.Node, opset: int, movers: int = _MOST_MOVERS) -> bool:
    def takes_levels(reader: ir.Node) -> bool:
        goes_on = movers > 0 and _only_moves(reader, opset)
        return is_op(reader, *_TAKING_LEVELS) or (goes_on and _leads_to_levels(reader, opset, movers - 1))

    return all(
        not each.is_graph_output() and all(map(takes_levels, each.consumers())) for each in node.outputs
    )


def _quantize_before(concat: ir.Node, emit: Emitter) -> _Results:
    """The layers that make its parts can then store them in their places."""
    reader = sole_reader(concat.outputs[0])
    if reader is None or not is_op(reader, "QuantizeLinear") or not all(map(dequantized_from, concat.inputs)):
        return None
    quantizer = read_quantizer(reader)
    if quantizer.axis is not None or not all(map(constant_tensor, quantizer.parameters)):
        return None
    attributes = reader.attributes.values()
    parts = [emit.op("QuantizeLinear", [each, *quantizer.parameters], attributes) for each in concat.inputs]
    results = {reader.outputs[0]: emit.op("Concat", parts, concat.attributes.values())}
    remove(reader)
    return results
