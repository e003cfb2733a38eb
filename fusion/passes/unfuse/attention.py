"""ONNX's Attention, and ONNX Runtime's Attention and MultiHeadAttention, as standard operators.

Where their documents and ONNX Runtime's CPU differ, these follow the CPU.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fusion.errors import ModelError, UnsupportedError
from fusion.graph.emitter import Emitter, at_least_single
from fusion.graph.reading import float_dtype_of, known_dims, read_inputs
from fusion.graph.sizes import Dim, dims_of, nominal

_CACHES = ("past", "past_key", "past_value", "past_length", "nonpad_kv_seqlen", "cache_indirection")
_FIRST_OPSET_WITH_RANGE = 11


def attention(node: ir.Node, emit: Emitter) -> list[ir.Value | None]:
    inputs = _without_cache(node, emit, "q k v", "mask past_key past_value nonpad_kv_seqlen")
    settings, is_flat = node.attributes, len(known_dims(inputs["q"])) == 3
    if max(settings.get_int(f"{side}_window_size", -1) for side in ("left", "right")) >= 0:
        raise UnsupportedError("it has a sliding window")
    q, k, v = (
        _split_heads(emit, inputs[role], settings.get_int(count, 0)) if is_flat else _heads(inputs[role])
        for role, count in zip("qkv", ("q_num_heads", "kv_num_heads", "kv_num_heads"), strict=True)
    )
    scores = _Scores(emit, q, _repeated(emit, k, q), settings.get_float("scale"))
    if cap := settings.get_float("softcap", 0.0):
        scores.combine("Div", cap)
        scores.value = emit.op("Tanh", [scores.value])
        scores.combine("Mul", cap)
    if mask := inputs.get("mask"):
        _apply_mask(emit, scores, mask, k.dims[2])
    if settings.get_int("is_causal"):
        scores.hide_later_keys()
    y = scores.weigh(_repeated(emit, v, q), is_guarded=mask is not None)
    return [_merge_heads(emit, y, q, v) if is_flat else y, None, None, None]


def packed_attention(node: ir.Node, emit: Emitter) -> list[ir.Value | None]:
    """com.microsoft's Attention, which has its own projection."""
    inputs = _without_cache(node, emit, "x weights", "bias mask past attention_bias past_length")
    if node.attributes.get_int("do_rotary"):
        raise UnsupportedError("it has a rotary embedding of its own")
    x, [columns] = _of_rank(inputs["x"], 3), _known(_of_rank(inputs["weights"], 2)[1:])
    widths = node.attributes.get_ints("qkv_hidden_sizes") or [columns // 3] * 3
    if len(widths) != 3 or sum(widths) != columns:
        raise ModelError(f"its {columns} columns do not split into queries, keys and values")
    packed = emit.op("MatMul", [inputs["x"], inputs["weights"]])
    packed = emit.op("Add", [packed, inputs["bias"]]) if "bias" in inputs else packed
    q, k, v = (
        _split_heads(emit, emit.slice(packed, *span, axis=2), _head_count(node), (*x[:2], width), inputs["x"])
        for span, width in zip(_spans(widths), widths, strict=True)
    )
    return [_as_microsoft(node, emit, inputs, q, k, v), None]


def multi_head_attention(node: ir.Node, emit: Emitter) -> list[ir.Value | None]:
    optional = "k v bias mask attention_bias past_key past_value past_length cache_indirection"
    inputs = _without_cache(node, emit, "q", optional)
    if not inputs.keys() >= {"k", "v"}:
        raise UnsupportedError("its queries, keys and values are packed for NVIDIA's kernels")
    shapes = [known_dims(inputs[role]) for role in "qkv"]
    widths = [math.prod(_known(shape[1::2] if len(shape) == 4 else shape[-1:])) for shape in shapes]
    heads = []
    for role, shape, span in zip("qkv", shapes, _spans(widths), strict=True):
        x = inputs[role]
        if len(shape) == 4 and role != "q":  # Those of an encoder, which have their bias already.
            heads.append(_heads(x))
            continue
        biased = emit.op("Add", [x, emit.slice(inputs["bias"], *span, axis=0)]) if "bias" in inputs else x
        heads.append(_split_heads(emit, biased, _head_count(node), _of_rank(x, 3), x))
    return [_as_microsoft(node, emit, inputs, *heads), None, None, None]


class _Heads(NamedTuple):
    """[batch, head, position, element]. A value that was just emitted does not know this of itself."""

    value: ir.Value
    dims: tuple[Dim, ...]
    dtype: np.dtype[Any]


class _Scores:
    """In float32 at least, as every runtime has them."""

    def __init__(self, emit: Emitter, q: _Heads, k: _Heads, scale: float | None) -> None:
        self._emit, self._q, self._k, self.dtype = emit, q, k, at_least_single(q.dtype)
        scale, queries = scale or _known(q.dims[3:])[0] ** -0.5, q.value
        if q.dtype != self.dtype and 2**-10 < scale < 1:
            # A power of two is exact in any type, and keeps the product in range.
            early = 2.0 ** math.floor(math.log2(scale))
            scale, queries = scale / early, emit.op("Mul", [queries, emit.constant(early, q.dtype)])
        product = emit.op("MatMul", [queries, emit.transpose(k.value, 0, 1, 3, 2)])
        self.value = emit.cast(product, q.dtype, self.dtype)
        self.combine("Mul", scale)

    def number(self, number: float) -> ir.Value:
        return self._emit.constant(number, self.dtype)

    def combine(self, op_type: str, operand: ir.Value | float) -> None:
        other = operand if isinstance(operand, ir.Value) else self.number(operand)
        self.value = self._emit.op(op_type, [self.value, other])

    def add(self, bias: ir.Value) -> None:
        self.combine("Add", self._emit.cast(bias, float_dtype_of(bias), self.dtype))

    def key_positions(self) -> ir.Value:
        return self._emit.positions(self._k.value, 2)

    def hide_later_keys(self) -> None:
        emit = self._emit
        queries = emit.over_axes("Unsqueeze", emit.positions(self._q.value, 2), [1])
        is_later = emit.op("Less", [queries, self.key_positions()])
        self.value = emit.op("Where", [is_later, self.number(-math.inf), self.value])

    def weigh(self, v: _Heads, *, is_guarded: bool = False) -> ir.Value:
        emit = self._emit
        weights = emit.op("Softmax", [self.value], [ir.AttrInt64("axis", 3)])
        if is_guarded:
            weights = emit.op("Where", [emit.op("IsNaN", [weights]), self.number(0), weights])
        return emit.op("MatMul", [emit.cast(weights, self.dtype, v.dtype), v.value])


def _apply_mask(emit: Emitter, scores: _Scores, mask: ir.Value, keys: Dim) -> None:
    """Of ONNX's Attention, to which the type's lowest number hides a key as minus infinity does."""
    length = (known_dims(mask) or (1,))[-1]
    if isinstance(keys, int) and length not in (None, keys):
        raise UnsupportedError("its mask is shorter than its keys")
    hidden = scores.number(-math.inf)
    if mask.dtype == ir.DataType.BOOL:
        scores.value = emit.op("Where", [mask, scores.value, hidden])
        return
    dtype = float_dtype_of(mask)
    wide = emit.cast(mask, dtype, scores.dtype)
    is_seen = emit.op("Greater", [wide, scores.number(float((mask.dtype or ir.DataType.FLOAT).min))])
    scores.combine("Add", emit.op("Where", [is_seen, wide, hidden]))


def _as_microsoft(
    node: ir.Node, emit: Emitter, inputs: dict[str, ir.Value], q: _Heads, k: _Heads, v: _Heads
) -> ir.Value:
    scores = _Scores(emit, q, k, node.attributes.get_float("scale"))
    if mask := inputs.get("mask"):
        is_seen, filler = (
            _seen_keys(emit, scores, mask, q.dims[0]),
            node.attributes.get_float("mask_filter_value", -1e4),
        )
        scores.combine("Add", emit.op("Where", [is_seen, scores.number(0), scores.number(filler)]))
    if bias := inputs.get("attention_bias"):
        scores.add(bias)
    if node.attributes.get_int("unidirectional"):
        if nominal(q.dims)[2] != nominal(k.dims)[2]:
            raise UnsupportedError("it is unidirectional, and may have more keys than queries")
        scores.hide_later_keys()
    return _merge_heads(emit, scores.weigh(v), q, v)


def _seen_keys(emit: Emitter, scores: _Scores, mask: ir.Value, batch: Dim) -> ir.Value:
    """From a flag for each key, or from each sequence's end and perhaps its start."""
    rank, numbers = len(known_dims(mask)), emit.op("Cast", [mask], [ir.AttrInt64("to", ir.DataType.INT64)])
    if rank in (2, 3):
        flags = emit.over_axes("Unsqueeze", numbers, [1, 2] if rank == 2 else [1])
        return emit.op("Greater", [flags, emit.constant(0, np.int64)])
    [count, batch] = nominal(((dims_of(mask) or (0,))[0], batch))
    if rank != 1 or not (count == batch or (isinstance(batch, int) and count == 2 * batch)):
        raise UnsupportedError("the form of its mask is unknown")
    bounds, positions = emit.reshape(numbers, -1, 1, 1, 1), scores.key_positions()
    if not isinstance(batch, int) or count == batch:
        return emit.op("Less", [positions, bounds])
    ends, starts = (emit.slice(bounds, *span, axis=0) for span in _spans([batch, batch]))
    return emit.op(
        "And", [emit.op("Less", [positions, ends]), emit.op("Not", [emit.op("Less", [positions, starts])])]
    )


def _without_cache(node: ir.Node, emit: Emitter, required: str, optional: str) -> dict[str, ir.Value]:
    inputs = read_inputs(node, required, optional)
    if not inputs.keys().isdisjoint(_CACHES):
        raise UnsupportedError("it has a cache of keys and values")
    if any(each.uses() or each.is_graph_output() for each in node.outputs[1:]):
        raise UnsupportedError("its keys, values or scores are also wanted")
    if emit.opset < _FIRST_OPSET_WITH_RANGE:
        raise UnsupportedError(f"its standard form needs opset {_FIRST_OPSET_WITH_RANGE} or later")
    return inputs


def _heads(x: ir.Value) -> _Heads:
    return _Heads(x, _of_rank(x, 4), float_dtype_of(x))


def _split_heads(
    emit: Emitter, x: ir.Value, count: int, dims: Sequence[Dim] = (), like: ir.Value | None = None
) -> _Heads:
    """If `x` was just emitted, `dims` are its own, and it has the type of `like`."""
    batch, length, width = dims or _of_rank(x, 3)
    if count < 1 or (columns := _known([width])[0]) % count:
        raise ModelError(f"its input does not split into {count} heads")
    heads = emit.transpose(emit.reshape(x, 0, 0, count, columns // count), 0, 2, 1, 3)
    return _Heads(heads, (batch, count, length, columns // count), float_dtype_of(like or x))


def _merge_heads(emit: Emitter, y: ir.Value, q: _Heads, v: _Heads) -> ir.Value:
    return emit.reshape(emit.transpose(y, 0, 2, 1, 3), 0, 0, math.prod(_known([q.dims[1], v.dims[3]])))


def _repeated(emit: Emitter, shared: _Heads, q: _Heads) -> _Heads:
    """With a head for each of q's."""
    own, wanted = shared.dims[1], q.dims[1]
    if own in (1, wanted):
        return shared
    if isinstance(own, int) and isinstance(wanted, int) and (own < 1 or wanted % own):
        raise ModelError(f"its {wanted} heads of queries cannot share {own} of keys")
    shape, heads = emit.op("Shape", [shared.value]), emit.slice(emit.op("Shape", [q.value]), 1, 2, axis=0)
    batch, count, rest = (emit.slice(shape, *span, axis=0) for span in _spans([1, 1, 2]))
    times = emit.concat([emit.op("Div", [heads, count]), emit.constant([1, 1], np.int64)], 0)
    repeats = emit.op("Expand", [emit.over_axes("Unsqueeze", shared.value, [2]), times])
    return shared._replace(value=emit.op("Reshape", [repeats, emit.concat([batch, heads, rest], 0)]))


def _head_count(node: ir.Node) -> int:
    return node.attributes.get_int("num_heads", 0)


def _spans(lengths: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))


def _of_rank(value: ir.Value, rank: int) -> tuple[Dim, ...]:
    if len(known_dims(value)) != rank:
        raise ModelError(f"its input {value.name!r} has {len(known_dims(value))} axes, not {rank}")
    return dims_of(value) or ()


def _known(dims: Sequence[Dim | None]) -> list[int]:
    if not all(isinstance(each, int) for each in dims):
        raise UnsupportedError("the size of its heads is unknown")
    return [each for each in dims if isinstance(each, int)]
