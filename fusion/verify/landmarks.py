"""The inner values at which two models are compared, since outputs alone can mislead both ways.

A saturated Sigmoid hides any fault before it, and magnifies the rounding in its own tiny results. An
ArgMax turns the least rounding into another answer. Such a node is a *cliff*, and is judged by its input.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import onnx_ir as ir

from fusion.graph.domains import MICROSOFT_DOMAIN
from fusion.passes.precision.operators import is_layer
from fusion.verify.execution import values_by_name
from fusion.verify.rounding import widen

T = TypeVar("T")

MOST_WATCHED = 128
"""Inner values held in memory at once."""

_SATURATING = ("Clip", "HardSigmoid", "Relu", "Sigmoid", "Softmax", "Tanh")
_STEPPING = (
    *("ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "TopK"),
    *("Ceil", "Floor", "Round", "Sign", "QuantizeLinear", "DynamicQuantizeLinear"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
)


@dataclass(frozen=True)
class Landmark:
    """One value, by its name in each model."""

    original: str
    optimized: str


@dataclass(frozen=True)
class Cliff:
    """A node that both models have."""

    op_type: str
    saturates: bool
    inputs: tuple[Landmark, ...]
    outputs: tuple[Landmark, ...]
    """Empty unless agreeing inputs prove that the two nodes do the same."""


def spread(items: Sequence[T], count: int = MOST_WATCHED) -> list[T]:
    """At most `count` items, evenly spaced, with the last among them."""
    return list(items[::-1][:: -(-len(items) // count) or 1])[::-1]


def shared_values(original: ir.Graph, optimized: ir.Graph, *, layers_only: bool = False) -> list[Landmark]:
    """The computed tensors that kept their names, in the order of the optimized graph."""
    before = values_by_name(original)
    return [
        Landmark(value.name, value.name)
        for node in optimized
        if is_layer(node) or not layers_only
        for value in node.outputs
        if value.name is not None and value.name in before and _can_be_fetched(value)
    ]


def find_cliffs(original: ir.Graph, optimized: ir.Graph) -> list[Cliff]:
    """Adds to `optimized` a node for each input of a cliff that fusion has hidden."""
    after = values_by_name(optimized)
    inexact, feeds_a_layer = _after_layers(original), _before_layers(original)
    cliffs = []
    for node in original:
        saturates = node.op_type in _SATURATING and node not in feeds_a_layer
        if node.domain == "" and node in inexact and (saturates or _steps(node)):
            twin = _counterpart(node, after)
            if twin is not None and (cliff := _pair(node, twin, saturates)):
                cliffs.append(cliff)
    return cliffs


def _can_be_fetched(value: ir.Value) -> bool:
    """ONNX Runtime gives only NumPy's own types as arrays."""
    return isinstance(value.type, ir.TensorType) and value.type.dtype.numpy().isbuiltin == 1


def _steps(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        source = node.inputs[0].dtype if node.inputs[0] else None
        truncates = not ir.DataType(node.attributes.get_int("to", 1)).is_floating_point()
        return truncates and (source is None or source.is_floating_point())
    return node.op_type in _STEPPING


def _after_layers(graph: ir.Graph) -> set[ir.Node]:
    """The nodes whose inputs carry a layer's rounding. Sizes do not: they must be exact."""
    found: set[ir.Node] = set()
    for node in graph:
        if node.op_type not in ("Shape", "Size") and (
            is_layer(node) or any(each in found for each in node.predecessors())
        ):
            found.add(node)
    return found


def _before_layers(graph: ir.Graph) -> set[ir.Node]:
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if is_layer(node) or node in found:
            found.update(node.predecessors())
    return found


def _counterpart(node: ir.Node, after: dict[str, ir.Value]) -> ir.Node | None:
    """Its result may have taken the name of an Identity after it, and --fp16 may have put a Cast between."""
    value = node.outputs[0]
    while value.name not in after:
        aliases = [each for each in value.consumers() if each.op_type == "Identity"]
        if not aliases:
            return None
        value = aliases[0].outputs[0]
    twin = after[value.name].producer()
    while twin is not None and twin.op_type in ("Cast", "Identity") and twin.op_type != node.op_type:
        twin = next(iter(twin.predecessors()), None)
    return twin


def _pair(node: ir.Node, twin: ir.Node, saturates: bool) -> Cliff | None:
    is_fused = (twin.domain, twin.op_type) == (MICROSOFT_DOMAIN, "FusedConv")
    if is_fused and twin.attributes.get_string("activation") == node.op_type:
        inputs = _landmarks(node.inputs[:1], [_without_activation(twin)])
        same = "activation_params" not in twin.attributes
    elif twin.op_identifier() == node.op_identifier() and len(twin.inputs) == len(node.inputs):
        inputs = _landmarks(node.inputs, twin.inputs)
        same = _settings(twin) == _settings(node) and len(inputs) == sum(map(bool, node.inputs))
    else:
        return None
    replaceable = same and all(value.type is None or _can_be_fetched(value) for value in twin.outputs)
    return Cliff(
        node.op_type, saturates, inputs, _landmarks(node.outputs, twin.outputs) if replaceable else ()
    )


def _settings(node: ir.Node) -> dict[str, object]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _landmarks(before: Sequence[ir.Value | None], after: Sequence[ir.Value | None]) -> tuple[Landmark, ...]:
    return tuple(
        Landmark(old.name, new.name)
        for old, new in zip(before, after, strict=False)
        if old is not None and old.name and new is not None and new.name
    )


def _without_activation(fused: ir.Node) -> ir.Value:
    attributes = [each for each in fused.attributes.values() if not each.name.startswith("activation")]
    bare = ir.Node(fused.domain, fused.op_type, fused.inputs, attributes)
    [result] = bare.outputs
    result.name, result.type = f"{fused.outputs[0].name}/before_activation", fused.outputs[0].type
    fused.prepend(bare)
    if result.dtype == ir.DataType.FLOAT16:
        # The fused node never rounds this value.
        widen(bare)
    return result
