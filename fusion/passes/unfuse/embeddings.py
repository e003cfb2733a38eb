"""ONNX's RotaryEmbedding and ONNX Runtime's EmbedLayerNormalization, as standard operators."""

import onnx_ir as ir

from fusion.errors import ModelError, UnsupportedError
from fusion.graph.emitter import Emitter
from fusion.graph.reading import known_dims, read_inputs
from fusion.passes.unfuse.normalization import normalize


def rotary_embedding(node: ir.Node, emit: Emitter) -> list[ir.Value]:
    """Each pair (a, b) becomes a * (cos, sin) + b * (-sin, cos), which is one pass over the input."""
    inputs = read_inputs(node, "x cos sin", "positions")
    x, dims, heads = inputs["x"], known_dims(inputs["x"]), node.attributes.get_int("num_heads", 0)
    if len(dims) not in (3, 4) or (len(dims) == 3 and (heads < 1 or (dims[2] or 0) % heads)):
        raise ModelError(f"its input of {len(dims)} axes does not split into {heads} heads")
    if (width := dims[-1]) is None:
        raise UnsupportedError("the size of its heads is unknown")
    is_flat = len(dims) == 3
    size = width // heads if is_flat else width
    turned = node.attributes.get_int("rotary_embedding_dim", 0) or size
    if turned % 2 or not 0 < turned <= size:
        raise ModelError(f"it turns {turned} elements of a head of {size}")
    x = emit.reshape(x, 0, 0, heads, size) if is_flat else x
    axis, pairs = (4, (turned // 2, 2)) if node.attributes.get_int("interleaved") else (3, (2, turned // 2))

    def table(role: str) -> ir.Value:
        rows = (
            emit.op("Gather", [inputs[role], inputs["positions"]]) if "positions" in inputs else inputs[role]
        )
        return emit.over_axes("Unsqueeze", rows, [2 if is_flat else 1, axis])

    cos, sin = table("cos"), table("sin")
    paired = emit.reshape(emit.slice(x, 0, turned, axis=3) if turned < size else x, 0, 0, 0, *pairs)
    terms = [
        emit.op("Mul", [emit.slice(paired, index, index + 1, axis=axis), emit.concat(factors, axis)])
        for index, factors in enumerate(([cos, sin], [emit.op("Neg", [sin]), cos]))
    ]
    y = emit.reshape(emit.op("Add", terms), 0, 0, 0, turned)
    y = emit.concat([y, emit.slice(x, turned, size, axis=3)], 3) if turned < size else y
    return [emit.reshape(y, 0, 0, width) if is_flat else y]


def embed_layer_norm(node: ir.Node, emit: Emitter) -> list[ir.Value | None]:
    """The other outputs are each sequence's count of tokens, and the sum that is normalized."""
    names = "segment_ids words places segments scale shift mask place_ids"
    inputs = read_inputs(node, "ids", names)
    if missing := {"words", "places", "scale"} - inputs.keys():
        raise ModelError(f"it lacks its input {min(missing)}")
    places = inputs.get("place_ids") or emit.positions(inputs["ids"], 1)
    words = emit.op("Gather", [inputs["words"], inputs["ids"]])
    total = emit.op("Add", [words, emit.op("Gather", [inputs["places"], places])])
    if inputs.keys() >= {"segments", "segment_ids"}:
        total = emit.op("Add", [total, emit.op("Gather", [inputs["segments"], inputs["segment_ids"]])])
    counts = None
    if len(node.outputs) > 1 and node.outputs[1].name:
        counts = _counts(emit, inputs["ids"], inputs.get("mask"))
    y = normalize(
        node, emit, {**inputs, "x": total}, default_epsilon=1e-12, centred=True, like=inputs["words"]
    )
    return [y, counts, total]


def _counts(emit: Emitter, ids: ir.Value, mask: ir.Value | None) -> ir.Value:
    """Of the ones in each row of the mask. With no mask, ONNX Runtime gives zeros."""
    flags = emit.op("Equal", [mask, emit.constant(1, "int32")]) if mask else emit.op("Less", [ids, ids])
    ones = emit.op("Cast", [flags], [ir.AttrInt64("to", ir.DataType.INT32)])
    return emit.over_axes("Squeeze", emit.over_axes("ReduceSum", ones, [1]), [1])
