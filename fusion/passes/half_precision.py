"""Convert a float32 model to float16. Its inputs and outputs keep their types.

Half precision starts at the convolutions and matrix products, and spreads to the nodes that read only
its results and constants. So preprocessing and arithmetic on sizes stay in float32, as do the
operators whose results easily leave float16's range, and whatever follows them up to the next layer.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.errors import ModelError
from fusion.ops import OWN_DOMAIN, is_fused_conv, read_conv
from fusion.passes.affine import vanishes
from fusion.passes.chains import follow
from fusion.passes.editing import (
    Names,
    constant,
    constant_tensor,
    is_op,
    opset,
    remove,
    subgraphs,
    take_over,
    walk,
)
from fusion.passes.eligibility import is_layer, is_quantized
from fusion.passes.fused_nodes import make_fused_node
from fusion.passes.inline_functions import remove_uncalled
from fusion.passes.onnx_inference import find_schema

_FULL, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_NEEDS_RANGE = frozenset(
    {"Exp", "Pow", "Reciprocal", "Log", "Sinh", "Cosh", "Tan", "CumSum", "Det", "Einsum", "Range"}
    | {"ReduceSum", "ReduceSumSquare", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceLogSumExp"}
    | {"MeanVarianceNormalization"}
)
_KEEPS_ITS_TYPE = frozenset(
    {"Cast", "CastLike", "BitCast", "EyeLike", "Bernoulli", "RandomNormalLike", "RandomUniformLike"}
    | {"QuantizeLinear", "DequantizeLinear", "Optional", "SequenceConstruct", "SplitToSequence"}
)
"""An attribute, a container or a quantization fixes their type."""
_FOLLOW_THE_DATA = {"BatchNormalization": ("T1", "T2"), "RMSNormalization": ("V",)}
"""Type parameters that ONNX leaves free, and that kernels want equal to the data's."""


def convert_to_half(model: ir.Model) -> bool:
    converter = _Converter(model)
    converter.convert(model.graph)
    remove_uncalled(model, {key for key in model.functions if key[0] == OWN_DOMAIN})
    return bool(converter.results)


class _Converter:
    def __init__(self, model: ir.Model) -> None:
        self.results: dict[ir.Value, ir.Value] = {}
        """The float16 result behind each float32 value that is now a Cast of it."""
        self._copies: dict[tuple[ir.Graph | None, ir.Value], ir.Value] = {}
        self._model = model
        self._names = Names(model)
        self._in_activations = _activation_nodes(model)

    def convert(self, graph: ir.Graph) -> None:
        for node in list(graph):
            if bodies := subgraphs(node):
                for body in bodies:
                    self.convert(body)
            elif (slots := self._convertible(node)) and self._is_reached(node, slots[0]):
                self._convert_node(node, *slots)

    def _convertible(self, node: ir.Node) -> tuple[list[int], list[int]] | None:
        """The positions of the float32 inputs and outputs that the operator also takes in float16."""
        if is_fused_conv(node):
            return [index for index, value in enumerate(node.inputs) if _is_full(value)], [0]
        schema = find_schema(node.op_type, opset(self._model)) if node.domain == "" else None
        if schema is None or node.op_type in _KEEPS_ITS_TYPE or any(not each.type for each in node.outputs):
            return None
        if _needs_range(node) and node not in self._in_activations:
            return None
        if not schema.inputs or "tensor(float16)" not in schema.inputs[node.op_type == "Where"].types:
            return None
        data = schema.inputs[node.op_type == "Where"].type_str

        def positions(values: Sequence[ir.Value | None], formals: Sequence[Any]) -> list[int]:
            # The last formal parameter stands for all that are variadic.
            types = [formals[min(index, len(formals) - 1)].type_str for index in range(len(values))]
            bound = (data, *_FOLLOW_THE_DATA.get(node.op_type, ()))
            return [index for index, value in enumerate(values) if _is_full(value) and types[index] in bound]

        return positions(node.inputs, schema.inputs), positions(node.outputs, schema.outputs)

    def _is_reached(self, node: ir.Node, positions: list[int]) -> bool:
        values = [value for index in positions if (value := node.inputs[index]) is not None]
        if _starts_half_precision(node):
            return bool(values) and not is_quantized(node)
        computed = [value for value in values if constant_tensor(value) is None]
        return any(value in self.results for value in computed) and all(
            value in self.results or (node.graph, value) in self._copies for value in computed
        )

    def _convert_node(self, node: ir.Node, inputs: list[int], outputs: list[int]) -> None:
        values = {index: value for index in inputs if (value := node.inputs[index]) is not None}
        # A bias too small to hold is lost in the sum anyway. Any other constant may be a factor or a bound.
        has_bias = is_op(node, "Conv", "ConvTranspose", "Gemm")
        if not all(_fits(value, may_vanish=has_bias and index == 2) for index, value in values.items()):
            return
        halves = [
            self._half(node, value) if index in values and value else value
            for index, value in enumerate(node.inputs)
        ]
        twin = self._twin(node, halves)
        casts = []
        for index, (old, new) in enumerate(zip(node.outputs, twin.outputs, strict=True)):
            if index in outputs:
                casts.append(self._cast_back(old, new))
            else:
                take_over(new, old)
        node.prepend([twin, *casts])
        remove(node)

    def _twin(self, node: ir.Node, inputs: list[ir.Value | None]) -> ir.Node:
        if node.domain == OWN_DOMAIN:
            # Its function is written for one type.
            problem = replace(read_conv(node).problem, dtype="float16")
            roles = zip(("x", "weights", *problem.epilogue.operands), inputs, strict=True)
            return make_fused_node(self._model, node, problem, {role: each for role, each in roles if each})
        return ir.Node(
            node.domain,
            node.op_type,
            inputs,
            node.attributes,
            num_outputs=len(node.outputs),
            name=node.name,
            doc_string=node.doc_string,
            metadata_props=node.metadata_props,
        )

    def _cast_back(self, old: ir.Value, half: ir.Value) -> ir.Node:
        """The readers of `old` get a Cast of `half`, which is dead once they are all converted."""
        cast = self._cast(half, _FULL, f"{old.name}_float32")
        full, name = cast.outputs[0], cast.outputs[0].name
        half.type = ir.TensorType(_HALF)
        take_over(full, old)
        if full.is_graph_output():
            half.name = self._names.fresh(f"{old.name}_float16")
        else:
            half.name, full.name = old.name, name
        self.results[full] = half
        return cast

    def _half(self, reader: ir.Node, value: ir.Value) -> ir.Value:
        if value in self.results:
            return self.results[value]
        if (reader.graph, value) not in self._copies:
            stem = f"{value.name}_float16"
            if (full := constant(value)) is not None:
                copy = self._names.add_constant(reader, stem, full.astype(np.float16))
            else:
                cast = self._cast(value, _HALF, stem)
                reader.prepend(cast)
                copy = cast.outputs[0]
            self._copies[reader.graph, value] = copy
        return self._copies[reader.graph, value]

    def _cast(self, value: ir.Value, dtype: ir.DataType, stem: str) -> ir.Node:
        output = ir.Value(name=self._names.fresh(stem), type=ir.TensorType(dtype))
        return ir.Node(
            "", "Cast", [value], [ir.AttrInt64("to", dtype.value)], outputs=[output], name=output.name
        )


def _starts_half_precision(node: ir.Node) -> bool:
    return is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul") or is_fused_conv(node)


def _fits(value: ir.Value, *, may_vanish: bool) -> bool:
    """Whether float16 can hold a constant. What is computed is taken to fit."""
    full = constant(value)
    if full is None:
        return True
    largest = np.abs(full).max(initial=0, where=np.isfinite(full))
    return bool(largest <= np.finfo(np.float16).max) and (may_vanish or not vanishes(full, _HALF))


def _is_full(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == _FULL


def _needs_range(node: ir.Node) -> bool:
    is_square = node.op_type == "Mul" and len(set(node.inputs)) == 1
    return is_square or node.op_type in _NEEDS_RANGE


def _activation_nodes(model: ir.Model) -> set[ir.Node]:
    """The nodes in the Convs' chains. A Pow or an Exp among them must not part the chain with Casts."""
    nodes: set[ir.Node] = set()
    for node in walk(model.graph):
        if is_layer(node, "Conv"):
            with contextlib.suppress(ModelError):
                nodes.update(follow(node, read_conv(node)).absorbed)
    return nodes
