"""Convert a float32 model to float16. Its inputs and outputs keep their types.

Half precision starts at the convolutions and matrix products, and spreads to the nodes that read only
its results and constants. So preprocessing and arithmetic on sizes stay in float32, and so does
whatever follows a node that the policy keeps, up to the next layer.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from fusion.fusions.conv_nodes import read_conv
from fusion.fusions.nodes import write_fused
from fusion.graph.domains import OWN_DOMAIN, is_fused_conv
from fusion.graph.editing import (
    Names,
    constant,
    constant_tensor,
    is_op,
    label,
    opset,
    remove,
    take_over,
    walk,
)
from fusion.passes.inference.onnx_inference import find_schema
from fusion.passes.inference.shapes import infer_shapes
from fusion.passes.precision.operators import is_layer
from fusion.passes.precision.policy import OVERFLOWS, Policy
from fusion.passes.simplify.inline_functions import remove_uncalled
from fusion.results.report import Float32Node

_FULL, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_MOST_VIEWS = 4
_TAKES_SETTINGS = ("Dropout", "Resize", "Upsample")
"""Their inputs after the first have types of their own, and say how to compute."""


@dataclass(frozen=True)
class _Step:
    """A node, and those of its values that become float16."""

    node: ir.Node
    inputs: dict[int, ir.Value]
    outputs: list[ir.Value]


def convert_to_half(model: ir.Model, overflowing: Collection[str]) -> tuple[bool, list[Float32Node]]:
    """Returns whether the model changed, and the layers and overflowing nodes that stay in float32.

    `overflowing` names the values that were seen to overflow. Needs inferred types.
    """
    if _type_layers(model):
        infer_shapes(model)
    steps, kept = _plan(model, Policy(model, overflowing))
    rewriter = _Rewriter(model)
    for step in steps:
        rewriter.convert(step)
    remove_uncalled(model, {key for key in model.functions if key[0] == OWN_DOMAIN})
    return bool(steps), kept


def _type_layers(model: ir.Model) -> bool:
    """After an operator of another domain types are unknown, but a layer's data has that of its weights."""
    changed = False
    for node in filter(is_layer, walk(model.graph)):
        values = [value for value in (*node.inputs, *node.outputs) if value is not None]
        if any(map(_is_full, values)):
            for value in values:
                if value.type is None:
                    value.type, changed = ir.TensorType(_FULL), True
    return changed


def _plan(model: ir.Model, policy: Policy) -> tuple[list[_Step], list[Float32Node]]:
    steps, kept = [], []
    results: set[ir.Value] = set()
    copied: set[tuple[ir.Graph | None, ir.Value]] = set()
    for node in walk(model.graph):
        if (step := _step_for(node, opset(model))) is None:
            continue
        computed = [value for value in step.inputs.values() if constant_tensor(value) is None]
        is_at_hand = all(value in results or (node.graph, value) in copied for value in computed)
        starts = is_layer(node) or is_op(node, "Attention") or _is_view_for_products(node, model, policy)
        if not starts and not (is_at_hand and not results.isdisjoint(computed)):
            continue
        if (reason := policy.why_full(node, step.inputs, step.outputs)) is None:
            steps.append(step)
            results.update(step.outputs)
            copied.update((node.graph, value) for value in computed)
        elif is_layer(node) or reason == OVERFLOWS:
            overflows = reason == OVERFLOWS
            kept.append(
                Float32Node(node=label(node), op_type=node.op_type, overflows=overflows, reason=reason)
            )
    return steps, kept


def _is_view_for_products(node: ir.Node, model: ir.Model, policy: Policy, depth: int = _MOST_VIEWS) -> bool:
    """Whether only products in float16 read it. Before it, their Cast can join the norm that it shows."""

    def wants_half(reader: ir.Node) -> bool:
        step = _step_for(reader, opset(model)) if is_op(reader, "Gemm", "MatMul") else None
        if step is None:
            return _is_view_for_products(reader, model, policy, depth - 1)
        return policy.why_full(reader, step.inputs, step.outputs) is None

    if not depth or not is_op(node, "Reshape", "Transpose") or node.outputs[0].is_graph_output():
        return False
    readers = [each for each in node.outputs[0].consumers() if not is_op(each, "Shape")]
    return bool(readers) and all(map(wants_half, readers))


def _step_for(node: ir.Node, version: int) -> _Step | None:
    """All the float32 data of a node changes together: kernels want one type where ONNX allows several."""
    if any(value and value.name and value.type is None for value in (*node.inputs, *node.outputs)):
        return None
    inputs = {index: value for index, value in enumerate(node.inputs) if value and _is_full(value)}
    outputs = [value for value in node.outputs if _is_full(value)]
    if not is_fused_conv(node):
        schema = find_schema(node.op_type, version) if node.domain == "" else None
        if schema is None:
            return None
        if node.op_type in _TAKES_SETTINGS:
            inputs = {index: value for index, value in inputs.items() if index == 0}
        if not all(_takes_half(schema.inputs, index) for index in inputs):
            return None
        outputs = [value for value in outputs if _takes_half(schema.outputs, value.index() or 0)]
    return _Step(node, inputs, outputs) if inputs else None


def _takes_half(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> bool:
    # The last parameter stands for all that are variadic.
    return bool(parameters) and "tensor(float16)" in parameters[min(index, len(parameters) - 1)].types


def _is_full(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype == _FULL


class _Rewriter:
    def __init__(self, model: ir.Model) -> None:
        self._results: dict[ir.Value, ir.Value] = {}
        """The float16 result behind each float32 value that is now a Cast of it."""
        self._copies: dict[tuple[ir.Graph | None, ir.Value], ir.Value] = {}
        self._model = model
        self._names = Names(model)

    def convert(self, step: _Step) -> None:
        node = step.node
        halves = [
            self._half(node, value) if value and index in step.inputs else value
            for index, value in enumerate(node.inputs)
        ]
        twin, outputs = self._twin(node, halves), set(step.outputs)
        casts = []
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            if old in outputs:
                casts.append(self._cast_back(old, new))
            else:
                take_over(new, old)
        node.prepend([twin, *casts])
        remove(node)

    def _twin(self, node: ir.Node, inputs: list[ir.Value | None]) -> ir.Node:
        if node.domain == OWN_DOMAIN:
            # Its function is written for one type.
            conv, twin = read_conv(node), ir.Node("", "", [])
            operands = dict(zip(conv.operands, filter(None, inputs), strict=True))
            half = replace(conv.problem, dtype="float16")
            write_fused(twin, replace(conv, problem=half, operands=operands), self._model)
            return twin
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
        self._results[full] = half
        return cast

    def _half(self, reader: ir.Node, value: ir.Value) -> ir.Value:
        if value in self._results:
            return self._results[value]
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
