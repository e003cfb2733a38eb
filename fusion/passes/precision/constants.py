"""What float16 loses of a constant."""

import math

import numpy as np
import onnx_ir as ir

from fusion.graph.editing import Array, is_op, is_sparse
from fusion.passes.precision.extent import SMALLEST, Extent, number

_VARIANCE_ERROR = 2.0**-8
"""Passes any variance under the usual epsilon of 1e-5."""


def stored(value: ir.Value) -> Array | None:
    """The numbers of an initializer, even if a caller may override them, or of a Constant node."""
    tensor, node = value.const_value if value.is_initializer() else None, value.producer()
    if node is not None and is_op(node, "Constant") and not has_references(node):
        # The helper renames the tensor that it returns, which must not be the model's own.
        tensor = node.attributes.get_tensor("value") or ir.convenience.get_const_tensor(value)
    if tensor is None or is_sparse(tensor) or tensor.dtype.numpy().kind not in "fiub":
        return None
    return tensor.numpy()


def has_references(node: ir.Node) -> bool:
    """Whether it is in a function, and takes an attribute from the call."""
    return any(each.is_ref() for each in node.attributes.data.values())


def measure(numbers: Array) -> Extent:
    if numbers.size == 0:
        return number(0)
    low, high = float(numbers.min()), float(numbers.max())
    largest = max(-low, high)
    if not math.isfinite(largest):
        largest = float(np.abs(numbers).max(initial=0, where=np.isfinite(numbers)))
    if math.isnan(low):
        low, high = -math.inf, math.inf
    # Trained numbers have both signs, and some lie near zero by chance. An epsilon has one sign.
    is_faint = 0 <= low < SMALLEST and has_tiny(numbers)
    return Extent(low=low, high=high, gain=largest, power=0, is_faint=is_faint)


def has_tiny(numbers: Array) -> bool:
    """Whether any is too small for float16 to hold at full precision."""
    return bool(((numbers < SMALLEST) & (numbers > -SMALLEST) & (numbers != 0)).any())


def peaks_of_filters(layer: ir.Node, index: int, weights: Array) -> Array:
    """For each channel of a layer's result, the largest of the weights in its input `index`."""
    if weights.ndim < 2:
        return np.asarray(np.abs(weights).max(initial=0))
    if layer.op_type in ("Gemm", "MatMul"):
        is_transposed = bool(layer.attributes.get_int("transB" if index else "transA", 0))
        return np.asarray(np.abs(weights).max(-2 if bool(index) != is_transposed else -1, initial=0))
    peaks = np.abs(weights).max(tuple(range(2, weights.ndim)), initial=0)
    if layer.op_type == "ConvTranspose":
        groups = math.gcd(layer.attributes.get_int("group", 1), len(peaks))
        peaks = peaks.reshape(groups, len(peaks) // groups, peaks.shape[1])
    return np.asarray(peaks.max(1, initial=0))


def loses_variance(norm: ir.Node, variance: Array) -> bool:
    """Of a BatchNormalization, whose epsilon stays in float32."""
    divisor = variance + norm.attributes.get_float("epsilon", 1e-5)
    return bool((np.abs(variance.astype(np.float16) - variance) > _VARIANCE_ERROR * divisor).any())
