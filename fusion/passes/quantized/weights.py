"""Quantizes and dequantizes constants, once."""

import numpy as np
import onnx_ir as ir

from fusion.errors import ModelError
from fusion.graph import quantizers
from fusion.graph.domains import MICROSOFT_DOMAIN
from fusion.graph.editing import Array, Names, constant, input_at
from fusion.graph.emitter import Emitter
from fusion.graph.reading import read_inputs

OPERATORS = {
    *((domain, name) for domain in ("", MICROSOFT_DOMAIN) for name in ("QuantizeLinear", "DequantizeLinear")),
    (MICROSOFT_DOMAIN, "MatMulNBits"),
}


class Folder:
    """A rule for some of `OPERATORS`."""

    def __init__(self, names: Names, *op_types: str) -> None:
        self._names, self._operators = names, {each for each in OPERATORS if each[1] in op_types}

    def __call__(self, node: ir.Node, emit: Emitter) -> dict[ir.Value, ir.Value] | None:
        if (node.domain, node.op_type) not in self._operators:
            return None
        is_product, result = node.op_type == "MatMulNBits", node.outputs[0]
        if (array := _unpacked_weights(node) if is_product else _evaluated(node)) is None:
            return None
        folded = self._names.add_constant(node, f"{result.name}_constant", array)
        if not is_product:
            return {result: emit.op("Identity", [folded])}
        y, bias = emit.op("MatMul", [node.inputs[0], folded]), input_at(node, 5)
        return {result: emit.op("Add", [y, bias]) if bias else y}


def _evaluated(node: ir.Node) -> Array | None:
    like = input_at(node, 2 if node.op_type == "QuantizeLinear" else 1)
    dtype = node.outputs[0].dtype or (like.dtype if like else ir.DataType.UINT8)
    return quantizers.evaluate(node, dtype.numpy()) if dtype else None


def _unpacked_weights(node: ir.Node) -> Array | None:
    """Of a MatMulNBits, whose columns come in blocks, each with a scale and a zero point."""
    inputs = read_inputs(node, "x weights scales", "zeros groups bias")
    bits, block = node.attributes.get_int("bits", 4), node.attributes.get_int("block_size", 0)
    depth, columns = (node.attributes.get_int(name, 0) for name in "KN")
    is_plain = (
        "groups" not in inputs and not node.attributes.get_int("weight_prepacked") and bits in (2, 4, 8)
    )
    packed, scales, zeros = (constant(inputs.get(name)) for name in ("weights", "scales", "zeros"))
    if not is_plain or packed is None or scales is None or ("zeros" in inputs and zeros is None):
        return None
    if min(block, depth, columns) < 1:
        raise ModelError("its K, N and block_size are not all positive")

    def unpacked(array: Array) -> Array:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        return (array.reshape(columns, -1, 1) >> shifts & (2**bits - 1)).reshape(columns, -1)

    try:
        levels = unpacked(packed).reshape(columns, -(-depth // block), block).astype(np.float32)
        if zeros is None:
            levels -= 2 ** (bits - 1)
        else:
            zeros = unpacked(zeros) if zeros.dtype == np.uint8 else zeros.reshape(columns, -1)
            levels -= zeros[:, : levels.shape[1], None]
        levels *= scales.reshape(*levels.shape[:2], 1)
    except (TypeError, ValueError):
        raise ModelError("its weights, scales or zero points do not fit its K, N and block_size") from None
    return np.ascontiguousarray(levels.reshape(columns, -1)[:, :depth].T, scales.dtype)
