"""Quantizes and dequantizes constants, once. Each is computed only if it is read: not by `check`."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from fusion.errors import ModelError
from fusion.graph.domains import MICROSOFT_DOMAIN
from fusion.graph.editing import Array, Names, add_initializer, constant_tensor, input_at
from fusion.graph.emitter import Emitter
from fusion.graph.quantizers import Quantizer, keeps_levels, read_quantizer
from fusion.graph.reading import read_inputs
from fusion.graph.sizes import tensor_dims
from fusion.kernels.tensor import ceil_div

OPERATORS = {
    *((domain, name) for domain in ("", MICROSOFT_DOMAIN) for name in ("QuantizeLinear", "DequantizeLinear")),
    (MICROSOFT_DOMAIN, "MatMulNBits"),
}


class Folder:
    """A rule for some of `OPERATORS`."""

    def __init__(self, names: Names, *op_types: str) -> None:
        self._names, self._operators = names, {each for each in OPERATORS if each[1] in op_types}

    def __call__(self, node: ir.Node, emit: Emitter) -> dict[ir.Value, ir.Value] | None:
        if (node.domain, node.op_type) not in self._operators or node.graph is None or keeps_levels(node):
            return None
        is_product, result = node.op_type == "MatMulNBits", node.outputs[0]
        if (tensor := _unpacked_weights(node) if is_product else _converted(node)) is None:
            return None
        folded = add_initializer(node.graph, self._names.fresh(f"{result.name}_constant"), tensor)
        if not is_product:
            return {result: emit.op("Identity", [folded])}
        y, bias = emit.op("MatMul", [node.inputs[0], folded]), input_at(node, 5)
        return {result: emit.op("Add", [y, bias]) if bias else y}


def _converted(node: ir.Node) -> ir.TensorProtocol | None:
    """What a QuantizeLinear or a DequantizeLinear makes of constants, unless it quantizes to floats."""
    quantizer, is_quantizing = read_quantizer(node), node.op_type == "QuantizeLinear"
    like = quantizer.zero if is_quantizing else quantizer.scale
    dtype = node.outputs[0].dtype or (like and like.dtype) or ir.DataType.UINT8
    tensors = [tensor for each in (quantizer.x, *quantizer.parameters) if (tensor := constant_tensor(each))]
    if len(tensors) <= len(quantizer.parameters) or (is_quantizing and not dtype.is_integer()):
        return None
    x, *parameters = tensors
    spreads = [_spreader(tensor_dims(each), quantizer, tensor_dims(x)) for each in parameters]

    def compute() -> Array:
        pairs = zip(spreads, parameters, strict=True)
        scale, zero, *_ = *(spread(each.numpy().astype(np.float32)) for spread, each in pairs), np.float32(0)
        values = x.numpy().astype(np.float32)
        if not is_quantizing:
            return np.asarray((values - zero) * scale)
        return np.asarray(np.fmin(np.fmax(np.rint(values / scale) + zero, dtype.min), dtype.max))

    return _deferred(compute, dtype, tensor_dims(x))


def _spreader(own: tuple[int, ...], quantizer: Quantizer, shape: tuple[int, ...]) -> Callable[[Array], Array]:
    """What makes scales or zero points of the shape `own` broadcast to `shape`."""
    if own in ((), (1,)):
        return lambda parameter: parameter.reshape(())
    axis, block = quantizer.axis_in(len(shape)), quantizer.block_size
    blocks = (*shape[:axis], ceil_div(shape[axis], block or 1), *shape[axis + 1 :])
    if own != (blocks if block else (shape[axis],)):
        raise ModelError(f"its scales or zero points of shape {list(own)} do not fit one of {list(shape)}")
    if block:
        return lambda parameter: parameter.take(np.arange(shape[axis]) // block, axis)
    return lambda parameter: parameter.reshape(-1, *(1,) * (len(shape) - 1 - axis))


def _unpacked_weights(node: ir.Node) -> ir.TensorProtocol | None:
    """Of a MatMulNBits, whose columns come in blocks, each with a scale and a zero point."""
    inputs = read_inputs(node, "x weights scales", "zeros groups bias")
    bits, block = node.attributes.get_int("bits", 4), node.attributes.get_int("block_size", 0)
    depth, columns = (node.attributes.get_int(name, 0) for name in "KN")
    packed, scales, zeros = (constant_tensor(inputs.get(name)) for name in ("weights", "scales", "zeros"))
    if "groups" in inputs or node.attributes.get_int("weight_prepacked") or bits not in (2, 4, 8):
        return None
    if packed is None or scales is None or ("zeros" in inputs and zeros is None):
        return None
    if min(block, depth, columns) < 1:
        raise ModelError("its K, N and block_size are not all positive")
    blocks, are_packed = ceil_div(depth, block), zeros is not None and zeros.dtype == ir.DataType.UINT8
    sizes = {
        packed: blocks * block * bits / 8,
        scales: blocks,
        zeros: ceil_div(blocks * bits, 8) if are_packed else blocks,
    }
    if packed.dtype != ir.DataType.UINT8 or any(it and it.size != columns * n for it, n in sizes.items()):
        raise ModelError("its weights, scales or zero points do not fit its K, N and block_size")

    def unpacked(tensor: ir.TensorProtocol) -> Array:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        return np.reshape(tensor.numpy().reshape(-1, 1) >> shifts & (2**bits - 1), (columns, -1))

    def compute() -> Array:
        levels = unpacked(packed).reshape(columns, blocks, block).astype(np.float32)
        if zeros is None:
            levels -= 2 ** (bits - 1)
        else:
            levels -= (unpacked(zeros) if are_packed else zeros.numpy().reshape(columns, -1))[
                :, :blocks, None
            ]
        levels *= scales.numpy().reshape(columns, blocks, 1)
        return levels.reshape(columns, -1)[:, :depth].T

    return _deferred(compute, scales.dtype, (depth, columns))


def _deferred(compute: Callable[[], Array], dtype: ir.DataType, shape: Sequence[int]) -> ir.TensorProtocol:
    def tensor() -> ir.TensorProtocol:
        with np.errstate(all="ignore"):
            return ir.Tensor(compute().astype(dtype.numpy(), order="C", copy=False), dtype)

    return ir.LazyTensor(tensor, dtype, ir.Shape(shape), cache=True)
