"""ONNX Runtime's layer normalizations, and RMSNormalization, as standard operators."""

import onnx_ir as ir

from fusion.errors import ModelError
from fusion.graph.emitter import Emitter, at_least_single
from fusion.graph.reading import float_dtype_of, known_dims, read_inputs

_FIRST_OPSET_WITH_NEGATIVE_AXES = 11
_FIRST_OPSET_WITH_LAYER_NORM = 17


def layer_norm(node: ir.Node, emit: Emitter) -> list[ir.Value | None]:
    inputs = read_inputs(node, "x scale", "shift")
    return [normalize(node, emit, inputs, default_epsilon=1e-5, centred=True), None, None]


def rms_norm(node: ir.Node, emit: Emitter) -> list[ir.Value | None]:
    inputs = read_inputs(node, "x scale")
    return [normalize(node, emit, inputs, default_epsilon=1e-5, centred=False), None]


def skip_layer_norm(node: ir.Node, emit: Emitter) -> list[ir.Value | None]:
    return _after_skip(node, emit, read_inputs(node, "x skip scale", "shift bias"), centred=True)


def skip_rms_norm(node: ir.Node, emit: Emitter) -> list[ir.Value | None]:
    return _after_skip(node, emit, read_inputs(node, "x skip scale", "bias"), centred=False)


def _after_skip(
    node: ir.Node, emit: Emitter, inputs: dict[str, ir.Value], *, centred: bool
) -> list[ir.Value | None]:
    """The fourth output is the sum that is normalized."""
    total = inputs["x"]
    for name in ("bias", "skip"):  # In this order the layer before it takes the bias.
        if name in inputs:
            total = emit.op("Add", [total, inputs[name]])
    y = normalize(node, emit, {**inputs, "x": total}, default_epsilon=1e-12, centred=centred)
    return [y, None, None, total]


def normalize(
    node: ir.Node,
    emit: Emitter,
    inputs: dict[str, ir.Value],
    *,
    default_epsilon: float,
    centred: bool,
    like: ir.Value | None = None,
) -> ir.Value:
    """`inputs["x"]` has the type of `like`, or else of the node's first input."""
    epsilon = node.attributes.get_float("epsilon", default_epsilon)
    x, scale, shift = inputs["x"], inputs["scale"], inputs.get("shift")
    if centred and emit.opset >= _FIRST_OPSET_WITH_LAYER_NORM:
        operands = [x, scale] if shift is None else [x, scale, shift]
        return emit.op("LayerNormalization", operands, [ir.AttrFloat32("epsilon", epsilon)])
    axes = _axes(node, emit.opset)
    # Squares overflow in float16, and epsilon vanishes there.
    like = like or node.inputs[0]
    given, wanted = float_dtype_of(like, scale), float_dtype_of(scale, like)
    precise = at_least_single(given)
    y = emit.cast(x, given, precise)
    if centred:
        y = emit.op("Sub", [y, emit.over_axes("ReduceMean", y, axes)])
    variance = emit.over_axes("ReduceMean", emit.op("Mul", [y, y]), axes)
    deviation = emit.op("Sqrt", [emit.op("Add", [variance, emit.constant(epsilon, precise)])])
    y = emit.op("Mul", [emit.cast(emit.op("Div", [y, deviation]), precise, wanted), scale])
    return y if shift is None else emit.op("Add", [y, shift])


def _axes(node: ir.Node, opset: int) -> list[int]:
    """From the node's `axis` to the last."""
    axis = node.attributes.get_int("axis", -1)
    if axis == -1 and opset >= _FIRST_OPSET_WITH_NEGATIVE_AXES:
        return [-1]
    rank = len(known_dims(node.inputs[0]))
    if not -rank <= axis < rank:
        raise ModelError(f"its axis is {axis}, for an input of rank {rank}")
    return list(range(axis % rank, rank))
