"""What ONNX Runtime's quantizer writes as one operator, spelled out. A new one is a line here."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from fusion.errors import ModelError, UnsupportedError
from fusion.graph.domains import MICROSOFT_DOMAIN
from fusion.graph.editing import input_at, is_op
from fusion.graph.emitter import Emitter
from fusion.graph.quantizers import BYTES, Quantizer, is_range, keep_levels, read_quantizer
from fusion.graph.reading import dtype_of, known_dims, read_inputs
from fusion.graph.sizes import dims_of
from fusion.passes.quantized.layers import Layer

_SINGLE = np.dtype(np.float32)
_FIRST_OPSET, _FIRST_WITH_AXES, _FIRST_WITH_16_BITS = 10, 13, 21


def spell_out(node: ir.Node, emit: Emitter) -> dict[ir.Value, ir.Value] | None:
    rule = RULES.get((node.domain, node.op_type))
    if rule is None or emit.opset < _FIRST_OPSET or any(each and not each.dtype for each in node.inputs):
        return None
    results = rule(node, emit)
    if any(each.uses() or each.is_graph_output() for each in node.outputs[len(results) :]):
        return None
    return dict(zip(node.outputs, results, strict=False))


def spread_blocks(node: ir.Node, emit: Emitter) -> dict[ir.Value, ir.Value] | None:
    """With a scale for each block, as arithmetic on a scale for each element."""
    if not is_op(node, "QuantizeLinear", "DequantizeLinear") or not (it := read_quantizer(node)).block_size:
        return None
    axis = it.axis_in(len(known_dims(it.x)))
    blocks = emit.op("Div", [emit.positions(it.x, axis), emit.constant(it.block_size, np.int64)])
    spread = [emit.op("Gather", [each, blocks], [ir.AttrInt64("axis", axis)]) for each in it.parameters]
    pairs = zip(spread, it.parameters, strict=True)
    wide = [emit.cast(each, dtype_of(original), _SINGLE) for each, original in pairs]
    return {node.outputs[0]: _as_arithmetic(node, emit, *wide)}


def _as_arithmetic(node: ir.Node, emit: Emitter, scale: ir.Value, zero: ir.Value | None = None) -> ir.Value:
    """A QuantizeLinear or a DequantizeLinear, for parameters in float32 that broadcast."""
    quantizer, is_quantizing = read_quantizer(node), node.op_type == "QuantizeLinear"
    like = quantizer.zero if is_quantizing else quantizer.scale
    levels = (node.outputs[0].dtype or (like and like.dtype)) if is_quantizing else quantizer.x.dtype
    if not levels or not levels.is_integer() or levels.bitwidth < 8:
        raise UnsupportedError("no kernel takes its levels")
    x = emit.cast(quantizer.x, dtype_of(quantizer.x), _SINGLE)
    if not is_quantizing:
        y = emit.op("Mul", [emit.op("Sub", [x, zero]) if zero else x, scale])
        return emit.cast(y, _SINGLE, dtype_of(node.outputs[0] if node.outputs[0].dtype else like))
    y, ends = emit.op("Round", [emit.op("Div", [x, scale])]), np.iinfo(levels.numpy())
    bounds = emit.constant(ends.min, _SINGLE), emit.constant(ends.max, _SINGLE)
    y = emit.op("Clip", [emit.op("Add", [y, zero]) if zero else y, *bounds])
    return emit.cast(y, _SINGLE, levels.numpy())


def _standard_twin(node: ir.Node, emit: Emitter) -> list[ir.Value]:
    """Of Microsoft's QuantizeLinear or DequantizeLinear, which took more types before ONNX's did."""
    quantizer = read_quantizer(node)
    levels = quantizer.zero if node.op_type == "QuantizeLinear" else quantizer.x
    is_old = levels is None or levels.dtype in (*BYTES, ir.DataType.INT32)
    if emit.opset >= _FIRST_WITH_16_BITS or (is_old and quantizer.scale.dtype == ir.DataType.FLOAT):
        if quantizer.axis is None:
            return [emit.op(node.op_type, node.inputs)]
        if emit.opset >= _FIRST_WITH_AXES:
            return [emit.op(node.op_type, node.inputs, node.attributes.values())]
    if quantizer.axis is not None or emit.opset == _FIRST_OPSET or quantizer.x.is_initializer():
        raise UnsupportedError("the opset has no such operator")
    return [
        _as_arithmetic(node, emit, *(emit.cast(it, dtype_of(it), _SINGLE) for it in quantizer.parameters))
    ]


def _range_and_levels(node: ir.Node, emit: Emitter) -> Sequence[ir.Value]:
    """Whatever makes the tensor can find its range, and whatever reads it can quantize it."""
    if is_range(node):
        raise UnsupportedError("it is spelled out already")
    return _dynamically(emit, read_inputs(node, "x")["x"])


def _dynamically(emit: Emitter, x: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    _, scale, zero = emit.several("DynamicQuantizeLinear", [x], 3)
    levels = emit.op("QuantizeLinear", [x, scale, zero])
    levels.dtype, scale.dtype = ir.DataType.UINT8, ir.DataType.FLOAT
    return levels, scale, zero


def _quantizer(node: ir.Node, x: int, scale: int, zero: int, axis: int = -1) -> Quantizer:
    """From the inputs at these positions."""
    levels, scales = input_at(node, x), input_at(node, scale)
    if levels is None or scales is None:
        raise ModelError(f"it lacks its input {x if levels is None else scale}")
    if len(dims := known_dims(scales)) > 1:
        raise UnsupportedError("its scales have several axes")
    return Quantizer(levels, scales, input_at(node, zero), None if dims in ((), (1,)) else axis)


def _dequantized(node: ir.Node, emit: Emitter, first: int) -> ir.Value:
    """The input at `first`, by the two after it."""
    quantizer = _quantizer(node, first, first + 1, first + 2)
    return emit.op("DequantizeLinear", [quantizer.x, *quantizer.parameters])


def _quantized(node: ir.Node, emit: Emitter, y: ir.Value, scale: int, *, is_scaled: bool = False) -> ir.Value:
    """By the input at `scale`, and the one after it. With no zero point, in the first input's type."""
    parameters = _quantizer(node, 0, scale, scale + 1)
    zero = parameters.zero or emit.constant(0, dtype_of(parameters.x))
    return emit.op("QuantizeLinear", [y, emit.constant(1, _SINGLE) if is_scaled else parameters.scale, zero])


def _layer(op_type: str, bias: int | None, y_scale: int, node: ir.Node, emit: Emitter) -> list[ir.Value]:
    """`bias` and `y_scale` are the positions of those inputs."""
    is_first = op_type == "Conv" or node.attributes.get_int("transB")
    layer = Layer(op_type, _quantizer(node, 0, 1, 2), _quantizer(node, 3, 4, 5, 0 if is_first else -1), node)
    scale = input_at(node, y_scale)
    if scale and _quantizer(node, 0, y_scale, y_scale + 1).axis is not None:
        raise UnsupportedError("its result has several scales")
    y = layer.write(emit, input_at(node, bias) if bias else None, scale)
    return [_quantized(node, emit, y, y_scale, is_scaled=True) if scale else y]


def _to_floats(node: ir.Node, emit: Emitter) -> list[ir.Value]:
    """MatMulIntegerToFloat, or DynamicQuantizeMatMul."""
    if node.op_type == "DynamicQuantizeMatMul":
        inputs = read_inputs(node, "A B b_scale", "b_zero bias")
        x, weights = Quantizer(*_dynamically(emit, inputs["A"])), _quantizer(node, 1, 2, 3)
    else:
        inputs = read_inputs(node, "A B a_scale b_scale", "a_zero b_zero bias")
        x, weights = _quantizer(node, 0, 2, 4), _quantizer(node, 1, 3, 5)
    y = emit.cast(Layer("MatMul", x, weights, node).write(emit), _SINGLE, dtype_of(weights.scale))
    return [emit.op("Add", [y, inputs["bias"]]) if "bias" in inputs else y]


def _unary(op_type: str, node: ir.Node, emit: Emitter) -> list[ir.Value]:
    y = emit.op(op_type, [_dequantized(node, emit, 0)], node.attributes.values())
    return [_quantized(node, emit, y, 3)]


def _sum(node: ir.Node, emit: Emitter) -> list[ir.Value]:
    """Rounded as in ONNX Runtime, where an addend that repeats along the last axis comes second.

    Calibration makes ties common: in a GELU, 1 is 127.5 steps of its sum with the Erf.
    """
    repeats = [(dims_of(_quantizer(node, at, at + 1, at + 2).x) or (1,))[-1] == 1 for at in (0, 3)]
    addends = [_dequantized(node, emit, at) for at in ((3, 0) if repeats == [True, False] else (0, 3))]
    for each in addends:
        keep_levels(each)
    return [_quantized(node, emit, emit.op("Add", addends), 6)]


def _product(node: ir.Node, emit: Emitter) -> list[ir.Value]:
    """Rounded as in ONNX Runtime, which scales the levels' exact product."""
    a, b, y = (_quantizer(node, *at) for at in ((0, 1, 2), (3, 4, 5), (0, 6, 7)))
    one = emit.constant(1, _SINGLE)
    factors = [emit.op("DequantizeLinear", [each.x, one, each.zero]) for each in (a, b)]
    ratio = emit.op("Div", [emit.op("Mul", [a.scale, b.scale]), y.scale])
    return [_rounded_with_zero(emit, emit.op("Mul", [emit.op("Mul", factors), ratio]), y)]


def _rounded_with_zero(emit: Emitter, steps: ir.Value, like: Quantizer) -> ir.Value:
    """The zero point comes before the rounding, and so decides the ties."""
    levels = dtype_of(like.x)
    if like.zero:
        steps = emit.op("Add", [steps, emit.cast(like.zero, levels, _SINGLE)])
    return emit.op("QuantizeLinear", [steps, emit.constant(1, _SINGLE), emit.constant(0, levels)])


def _pool(op_type: str, node: ir.Node, emit: Emitter) -> list[ir.Value]:
    attributes = [each for name, each in node.attributes.items() if name != "channels_last"]
    x, rank = _dequantized(node, emit, 0), len(known_dims(node.inputs[0]))

    def pooled(x: ir.Value) -> ir.Value:
        y, like = emit.op(op_type, [x], attributes), _quantizer(node, 0, 3, 4)
        if op_type == "AveragePool":
            return _rounded_with_zero(emit, emit.op("Div", [y, like.scale]), like)
        return _quantized(node, emit, y, 3)

    if not node.attributes.get_int("channels_last"):
        return [pooled(x)]
    y = pooled(emit.transpose(x, 0, rank - 1, *range(1, rank - 1)))
    return [emit.transpose(y, 0, *range(2, rank), 1)]


def _softmax(node: ir.Node, emit: Emitter) -> list[ir.Value]:
    """ONNX Runtime rounds the reciprocal of the result's scale down to a whole number."""
    is_old, rank = node.attributes.get_int("opset", 13) < 13, len(known_dims(node.inputs[0]))
    axis = node.attributes.get_int("axis", 1 if is_old else -1)
    if is_old != (emit.opset < 13) and axis not in (-1, rank - 1):
        raise UnsupportedError("its axis means something else at the model's opset")
    y = emit.op("Softmax", [_dequantized(node, emit, 0)], [ir.AttrInt64("axis", axis)])
    steps = emit.op("Floor", [emit.op("Reciprocal", [_quantizer(node, 0, 3, 4).scale])])
    return [_quantized(node, emit, emit.op("Mul", [y, steps]), 3, is_scaled=True)]


def _concat(node: ir.Node, emit: Emitter) -> list[ir.Value]:
    parts = [_dequantized(node, emit, first) for first in range(2, len(node.inputs), 3)]
    return [_quantized(node, emit, emit.op("Concat", parts, node.attributes.values()), 0)]


def _where(node: ir.Node, emit: Emitter) -> list[ir.Value]:
    y = emit.op("Where", [node.inputs[0], _dequantized(node, emit, 1), _dequantized(node, emit, 4)])
    return [_quantized(node, emit, y, 7)]


def _attention(node: ir.Node, emit: Emitter) -> list[ir.Value]:
    """Its layer, and then a MultiHeadAttention, which is unfused in its turn."""
    inputs = read_inputs(node, "x weights bias x_scale weight_scale", "mask x_zero weight_zero past")
    layer, width = (
        Layer("MatMul", _quantizer(node, 0, 3, 6), _quantizer(node, 1, 4, 7), node),
        known_dims(inputs["weights"])[-1],
    )
    mask = inputs.get("mask")
    if (
        "past" in inputs
        or node.attributes.get_int("do_rotary")
        or not width
        or len(known_dims(mask) if mask else ()) > 2
    ):
        raise UnsupportedError("it has a cache, rotates, or has a mask for each query")
    y = emit.op("Add", [emit.cast(layer.write(emit), _SINGLE, dtype_of(inputs["bias"])), inputs["bias"]])
    parts = [emit.slice(y, width // 3 * index, width // 3 * (index + 1), axis=2) for index in range(3)]
    settings = ("num_heads", "scale", "unidirectional", "mask_filter_value")
    attributes = [each for name, each in node.attributes.items() if name in settings]
    emit.nodes.append(ir.Node(MICROSOFT_DOMAIN, "MultiHeadAttention", [*parts, None, mask], attributes))
    return [emit.nodes[-1].outputs[0]]


def _embeddings(node: ir.Node, emit: Emitter) -> Sequence[ir.Value]:
    """Its five tables each have a scale six inputs on, and a zero point eleven on."""
    tables = [
        input_at(node, index) and _quantizer(node, index, index + 6, index + 11) for index in range(2, 7)
    ]
    floats = [each and emit.op("DequantizeLinear", [each.x, *each.parameters]) for each in tables]
    inputs = [*node.inputs[:2], *floats, input_at(node, 7)]
    plain = ir.Node(MICROSOFT_DOMAIN, "EmbedLayerNormalization", inputs, node.attributes, num_outputs=2)
    emit.nodes.append(plain)
    return plain.outputs


_Rule = Callable[[ir.Node, Emitter], Sequence[ir.Value]]
_MICROSOFT: dict[str, _Rule] = {
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _standard_twin),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), _to_floats),
    **{f"QLinear{name}": partial(_unary, name) for name in ("LeakyRelu", "Sigmoid")},
    **{f"QLinear{name}": partial(_pool, name) for name in ("AveragePool", "GlobalAveragePool")},
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embeddings,
    "QGemm": partial(_layer, "Gemm", 6, 7),
    "QLinearAdd": _sum,
    "QLinearConcat": _concat,
    "QLinearMul": _product,
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
}
RULES: dict[tuple[str, str], _Rule] = {
    **{(MICROSOFT_DOMAIN, name): rule for name, rule in _MICROSOFT.items()},
    ("", "DynamicQuantizeLinear"): _range_and_levels,
    ("", "QLinearConv"): partial(_layer, "Conv", 8, 6),
    ("", "QLinearMatMul"): partial(_layer, "MatMul", None, 6),
}
