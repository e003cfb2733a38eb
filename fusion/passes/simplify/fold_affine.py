"""Fold BatchNormalization and per-channel Add, Sub, Mul and Div into the layer before them.

(W x + b) * scale + shift = (W * scale) x + (b * scale + shift)
"""

import numpy as np
import onnx_ir as ir

from fusion.graph import editing
from fusion.graph.affine import Affine, Channels, affine_run, may_start_run, narrowed, vanishes
from fusion.graph.editing import Array, Names, constant, constant_tensor, input_at, is_op
from fusion.graph.eligibility import FLOAT_TYPES, is_rewritable
from fusion.graph.sizes import dims_of, static
from fusion.passes.simplify.budget import MAX_WEIGHT_GROWTH, Budget

_LAYERS = ("Conv", "ConvTranspose", "Gemm")


def fold_affine(model: ir.Model) -> bool:
    names, budget = Names(model), Budget(model)
    changed = False
    for node in editing.walk(model.graph):
        while _may_fold(node) and _fold_into(node, names, budget):
            changed = True
        # One that is still here follows no layer, and takes in what follows it instead.
        while is_op(node, "BatchNormalization") and _fold_into_norm(node, names):
            changed = True
    return changed


def _may_fold(node: ir.Node) -> bool:
    return is_op(node, *_LAYERS) and any(map(may_start_run, node.outputs)) and is_rewritable(node, *_LAYERS)


def _fold_into(layer: ir.Node, names: Names, budget: Budget) -> bool:
    weights = layer.inputs[1]
    assert weights is not None and weights.dtype is not None
    channels = _output_channels(layer, weights)
    run = affine_run(layer.outputs[0], channels) if channels else []
    if constant_tensor(weights) is None:
        run = [(node, affine) for node, affine in run[:1] if not affine.scales]
    if not run or channels is None or (bias := _read_bias(layer, channels)) is None:
        return False

    _, affine = run[-1]
    new_bias = narrowed(bias * affine.scale + affine.shift, weights.dtype)
    if new_bias is None or (affine.scales and not _scale_weights(layer, weights, affine, names, budget)):
        return False
    if new_bias.any() or input_at(layer, 2) is not None:
        layer.resize_inputs(3)
        layer.replace_input_with(2, names.add_constant(layer, f"{weights.name}_bias", new_bias))
        layer.attributes.pop("beta", None)
    _absorb(layer, run)
    return True


def _fold_into_norm(norm: ir.Node, names: Names) -> bool:
    gamma, beta, dims = constant(input_at(norm, 1)), constant(input_at(norm, 2)), dims_of(norm.inputs[0])
    if gamma is None or beta is None or dims is None or len(dims) < 2 or len(norm.outputs) != 1:
        return False
    dtype = ir.DataType.from_numpy(gamma.dtype)
    if dtype not in FLOAT_TYPES or not gamma.shape == beta.shape == dims[1:2]:
        return False
    run = affine_run(norm.outputs[0], Channels(len(gamma), len(dims)))
    if not run:
        return False
    whole = Affine(gamma.astype(np.float64), beta.astype(np.float64)).then(run[-1][1])
    scale, shift = narrowed(whole.scale, dtype), narrowed(whole.shift, dtype)
    if scale is None or shift is None or vanishes(whole.scale, dtype):
        return False
    norm.replace_input_with(1, names.add_constant(norm, f"{norm.outputs[0].name}_scale", scale))
    norm.replace_input_with(2, names.add_constant(norm, f"{norm.outputs[0].name}_shift", shift))
    _absorb(norm, run)
    return True


def _absorb(layer: ir.Node, run: list[tuple[ir.Node, Affine]]) -> None:
    editing.take_over(layer.outputs[0], run[-1][0].outputs[0])
    for node, _ in run:
        editing.remove(node)


def _output_channels(layer: ir.Node, weights: ir.Value) -> Channels | None:
    shape = static(dims_of(weights))
    assert shape is not None
    if layer.op_type == "Gemm":
        axis = 0 if layer.attributes.get_int("transB", 0) else 1
        return Channels(shape[axis], 2) if len(shape) == 2 else None
    groups = layer.attributes.get_int("group", 1)
    if len(shape) < 3 or 0 in shape or groups < 1 or shape[0] % groups:
        return None
    return Channels(shape[0] if layer.op_type == "Conv" else shape[1] * groups, len(shape))


def _read_bias(layer: ir.Node, channels: Channels) -> Array | None:
    """What the layer adds to each channel, if that is constant."""
    value = input_at(layer, 2)
    if value is None:
        return np.zeros(channels.count)
    bias = Channels(channels.count, 2).read(value)
    return None if bias is None else bias * layer.attributes.get_float("beta", 1.0)


def _scale_weights(layer: ir.Node, weights: ir.Value, affine: Affine, names: Names, budget: Budget) -> bool:
    old = constant(weights)
    assert old is not None
    if not budget.allows(old.nbytes, [weights], MAX_WEIGHT_GROWTH):
        return False
    # NumPy multiplies in float64 a buffer at a time, so no wide copy of the weights is made.
    new = np.multiply(old, _per_weight(layer, old, affine.scale), out=np.empty_like(old), casting="same_kind")
    if not np.isfinite(new).all() or _underflowed(new, old, affine):
        return False
    if budget.is_private(weights):
        weights.const_value = ir.Tensor(new, name=weights.name)
    else:
        layer.replace_input_with(1, names.add_constant(layer, f"{weights.name}_scaled", new))
    return True


def _underflowed(new: Array, old: Array, affine: Affine) -> bool:
    if new.any():
        return vanishes(new, ir.DataType.from_numpy(new.dtype))
    return bool(old.any() and affine.scale.any())


def _per_weight(layer: ir.Node, weights: Array, scale: Array) -> Array:
    """The scale of each output channel, shaped to broadcast over the weights."""
    if layer.op_type == "Gemm":
        return scale[:, None] if layer.attributes.get_int("transB", 0) else scale
    taps = (1,) * (weights.ndim - 2)
    if layer.op_type == "Conv":
        return scale.reshape(-1, 1, *taps)
    # ConvTranspose's weights are [input channels, output channels of one group, ...].
    groups = layer.attributes.get_int("group", 1)
    return scale.reshape(groups, -1, *taps).repeat(len(weights) // groups, axis=0)
