"""What each fused operator computes, as standard operators. A new one is a function and a line here."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from fusion.algebra.epilogue import ACTIVATIONS
from fusion.algebra.formula import Term, Variable, call
from fusion.errors import FusionError, ModelError, UnsupportedError
from fusion.fusions.nodes import read_fused
from fusion.fusions.registry import FUSIONS
from fusion.graph.domains import MICROSOFT_DOMAIN, fused_kind
from fusion.graph.editing import opset, walk
from fusion.graph.emitter import Emitter, at_least_single
from fusion.graph.reading import checking_attributes, float_dtype_of, known_dims, read_inputs
from fusion.passes.unfuse import attention, einsum, embeddings, normalization

Rule: TypeAlias = Callable[[ir.Node, Emitter], Sequence[ir.Value | None]]
"""Gives a value for each of the node's outputs that it can compute."""

DEFAULT_OPSET = 13
"""For a model of fused nodes alone, which need not import the standard operators."""

_X = Variable("x")
_FIRST_OPSET_WITH_BROADCASTING = 7
_FIRST_OPSET_WITH_OPTIONAL_C = 11
_GEMM_ACTIVATIONS = {
    "Celu": ("alpha",),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "ParametricSoftplus": ("alpha", "beta"),
    "Relu": (),
    "ScaledTanh": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": ("alpha",),
}
# Operators that ONNX has dropped. Each is alpha * f(beta * x).
_SCALED_ACTIVATIONS = {"ParametricSoftplus": "Softplus", "ScaledTanh": "Tanh"}


class Expansion(NamedTuple):
    nodes: Sequence[ir.Node]
    """In order, and in no graph yet."""
    results: dict[ir.Value, ir.Value]
    """By the output of the fused node that each replaces."""


def _fused_gemm(node: ir.Node, emit: Emitter) -> list[ir.Value]:
    inputs = list(read_inputs(node, "A B", "C").values())
    if len(inputs) == 2 and emit.opset < _FIRST_OPSET_WITH_OPTIONAL_C:
        inputs.append(emit.constant([0], float_dtype_of(*inputs)))
    attributes = [
        *(ir.AttrFloat32(name, node.attributes.get_float(name, 1.0)) for name in ("alpha", "beta")),
        *(ir.AttrInt64(name, node.attributes.get_int(name, 0)) for name in ("transA", "transB")),
    ]
    return [_named_activation(node, emit, emit.op("Gemm", inputs, attributes))]


def _named_activation(node: ir.Node, emit: Emitter, x: ir.Value) -> ir.Value:
    activation = node.attributes.get_string("activation", "")
    if activation not in _GEMM_ACTIVATIONS:
        raise ModelError(f"its activation {activation!r} is unknown")
    parameters = {}
    for name in _GEMM_ACTIVATIONS[activation]:
        if (number := node.attributes.get_float(f"activation_{name}")) is None:
            raise ModelError(f"{activation} needs activation_{name}")
        parameters[name] = number
    if activation in _SCALED_ACTIVATIONS:
        formula = call(_SCALED_ACTIVATIONS[activation], _X * parameters["beta"]) * parameters["alpha"]
        return _with_attribute(emit, formula, x, float_dtype_of(*node.inputs))
    return emit.op(activation, [x], [ir.AttrFloat32(name, number) for name, number in parameters.items()])


def _fused_matmul(node: ir.Node, emit: Emitter) -> list[ir.Value]:
    factors = [_transposed(node, emit, name, value) for name, value in read_inputs(node, "A B").items()]
    alpha = node.attributes.get_float("alpha", 1.0)
    if alpha == 1:
        return [emit.op("MatMul", factors)]
    # The product may overflow float16 where alpha times it does not.
    dtype = float_dtype_of(*node.inputs)
    precise = at_least_single(dtype)
    product = emit.op("MatMul", [emit.cast(each, dtype, precise) for each in factors])
    return [emit.cast(emit.formula(_X * alpha, {"x": product}, precise), precise, dtype)]


def _transposed(node: ir.Node, emit: Emitter, name: str, factor: ir.Value) -> ir.Value:
    """transBatch moves the first axis behind the batch axes; then trans swaps the last two."""
    swap, rotate = node.attributes.get_int(f"trans{name}"), node.attributes.get_int(f"transBatch{name}")
    if not (swap or rotate):
        return factor
    order = list(range(len(known_dims(factor))))
    if rotate:
        if len(order) < 3:
            raise ModelError(f"transBatch{name} needs an input of rank 3 or more")
        order.insert(-1, order.pop(0))
    if swap:
        order[-2:] = reversed(order[-2:])
    return (
        factor if order == sorted(order) else emit.op("Transpose", [factor], [ir.AttrInt64s("perm", order)])
    )


def _quick_gelu(node: ir.Node, emit: Emitter, default_alpha: float = 1.702) -> list[ir.Value]:
    inputs, dtype = read_inputs(node, "x"), float_dtype_of(*node.inputs, *node.outputs)
    alpha = node.attributes.get_float("alpha", default_alpha)
    if alpha == 1:
        return [emit.formula(ACTIVATIONS["SiLU"].formula(_X), inputs, dtype)]
    formula = ACTIVATIONS["QuickGelu"].formula(_X, alpha)
    if dtype == np.float16 and abs(alpha) < 1e4 and math.isclose(np.float16(alpha), alpha, rel_tol=1e-4):
        return [emit.formula(formula, inputs, dtype)]  # As the usual 1.702 is, which an epilogue then takes.
    return [_with_attribute(emit, formula, inputs["x"], dtype)]


def _with_attribute(emit: Emitter, formula: Term, x: ir.Value, dtype: np.dtype[Any]) -> ir.Value:
    """A formula whose numbers were float32 attributes, which a narrower constant would round."""
    precise = at_least_single(dtype)
    return emit.cast(emit.formula(formula, {"x": emit.cast(x, dtype, precise)}, precise), precise, dtype)


def _activation(
    activation: str, required: str, optional: str, node: ir.Node, emit: Emitter
) -> list[ir.Value]:
    """Of x * W + bias, where the operator has W or bias."""
    inputs = read_inputs(node, required, optional)
    if "W" in inputs:
        inputs["x"] = emit.op("MatMul", [inputs["x"], inputs["W"]])
    x: Term = _X + Variable("bias") if "bias" in inputs else _X
    dtype = float_dtype_of(*node.inputs, *node.outputs)
    return [emit.formula(ACTIVATIONS[activation].formula(x), inputs, dtype)]


_RULES: dict[tuple[str, str], Rule] = {
    (MICROSOFT_DOMAIN, "FusedGemm"): _fused_gemm,
    (MICROSOFT_DOMAIN, "FusedMatMul"): _fused_matmul,
    (MICROSOFT_DOMAIN, "TransposeMatMul"): _fused_matmul,
    (MICROSOFT_DOMAIN, "QuickGelu"): _quick_gelu,
    (MICROSOFT_DOMAIN, "Gelu"): partial(_activation, "Gelu", "x", ""),
    (MICROSOFT_DOMAIN, "BiasGelu"): partial(_activation, "Gelu", "x bias", ""),
    (MICROSOFT_DOMAIN, "FastGelu"): partial(_activation, "GeluTanh", "x", "bias"),
    (MICROSOFT_DOMAIN, "GemmFastGelu"): partial(_activation, "GeluTanh", "x W", "bias"),
    (MICROSOFT_DOMAIN, "SkipLayerNormalization"): normalization.skip_layer_norm,
    (MICROSOFT_DOMAIN, "SkipSimplifiedLayerNormalization"): normalization.skip_rms_norm,
    (MICROSOFT_DOMAIN, "EmbedLayerNormalization"): embeddings.embed_layer_norm,
    (MICROSOFT_DOMAIN, "Attention"): attention.packed_attention,
    (MICROSOFT_DOMAIN, "MultiHeadAttention"): attention.multi_head_attention,
    # Standard ones that some runtime lacks.
    ("", "Attention"): attention.attention,
    ("", "Einsum"): einsum.einsum,
    ("", "RotaryEmbedding"): embeddings.rotary_embedding,
    ("", "RMSNormalization"): normalization.rms_norm,
    ("", "Mish"): partial(_activation, "Mish", "x", ""),
    ("", "Swish"): partial(_quick_gelu, default_alpha=1.0),
    # ONNX Runtime writes these two into the default domain, whatever the opset.
    ("", "LayerNormalization"): normalization.layer_norm,
    ("", "SimplifiedLayerNormalization"): normalization.rms_norm,
}


def has_rule(node: ir.Node) -> bool:
    return bool(fused_kind(node)) or (node.domain, node.op_type) in _RULES


def expand(node: ir.Node, model: ir.Model) -> Expansion:
    """Raises `ModelError` if the node is malformed, and `UnsupportedError` if it has no standard form."""
    if not has_rule(node):
        raise UnsupportedError("fuse knows no standard operators for it")
    emit = Emitter(opset(model) or DEFAULT_OPSET)
    try:
        with checking_attributes():
            values = dict(enumerate(_apply_rule(node, model, emit)))
        _check_opset(emit)
        return Expansion(emit.nodes, _match_outputs(node, values))
    except FusionError:
        discard(emit.nodes)
        raise


def _apply_rule(node: ir.Node, model: ir.Model, emit: Emitter) -> Sequence[ir.Value | None]:
    if not fused_kind(node):
        return _RULES[node.domain, node.op_type](node, emit)
    operation = read_fused(node, model)
    return FUSIONS[operation.problem.kind].reference(emit, operation)


def discard(nodes: Sequence[ir.Node]) -> None:
    """Nodes that never enter a graph would still count as readers of their inputs."""
    for node in walk(nodes):
        node.resize_inputs(0)


def _check_opset(emit: Emitter) -> None:
    if emit.opset < _FIRST_OPSET_WITH_BROADCASTING:
        raise UnsupportedError(f"its standard form needs opset {_FIRST_OPSET_WITH_BROADCASTING} or later")
    for node in emit.nodes:
        if not onnx.defs.has(node.op_type, emit.opset):
            raise UnsupportedError(f"its standard form needs {node.op_type}, which opset {emit.opset} lacks")


def _match_outputs(node: ir.Node, values: dict[int, ir.Value | None]) -> dict[ir.Value, ir.Value]:
    if not 0 < len(node.outputs) <= len(values):
        raise ModelError(f"it has {len(node.outputs)} outputs")
    results = {}
    for index, output in enumerate(node.outputs):
        if (value := values[index]) is not None:
            results[output] = value
        elif output.uses() or output.is_graph_output():
            raise UnsupportedError("the statistics that it gives for training are used")
    return results
