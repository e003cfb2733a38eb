"""Which nodes of a graph we take from ONNX Runtime.

Nearly always all of them: which have a kernel is known only after our passes, and our own CPU fallback runs
the others. A node is left only if it could not run there either, or if it is better left.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import onnx
from onnx import TensorProto

from fusion.errors import UnsupportedError
from fusion.graph.domains import MICROSOFT_DOMAIN
from fusion.ort import reader
from fusion.ort.c_api import api

FOREIGN = "its operator is neither ONNX's nor Microsoft's"
"""A custom one, or a call of a function. ONNX Runtime inlines a call that nobody takes, and asks again."""

_DOMAINS = ("", MICROSOFT_DOMAIN)
_NUMPY_TYPES = {
    TensorProto.BOOL,
    TensorProto.FLOAT16,
    TensorProto.FLOAT,
    TensorProto.DOUBLE,
    *(TensorProto.DataType.Value(f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)),
}
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Attention", "Integer", "IntegerToFloat", "NBits")
"""The endings of the operators that repay a trip to the GPU."""


@dataclass(frozen=True)
class Claims:
    groups: list[list[int]]
    """Each becomes one node of ONNX Runtime's."""
    left: list[tuple[onnx.NodeProto, str]]
    """With the reason for each."""


def claim(graph: int) -> Claims:
    nodes = {node: reader.read_heading(node) for node in api.items("Graph_GetNodes", graph)}
    reasons = {node: reason for node in nodes if (reason := _why_left(node, nodes[node]))}
    groups = _convex_groups([*nodes], reasons)
    if reasons or api.get("Graph_GetParentNode", graph):
        idle = [each for each in groups if not any(nodes[node].op_type.endswith(_LAYERS) for node in each)]
        groups = [each for each in groups if each not in idle]
        reasons |= {node: "no layer is near it" for each in idle for node in each}
    return Claims(groups, [(nodes[node], reason) for node, reason in reasons.items()])


def _why_left(node: int, heading: onnx.NodeProto) -> str | None:
    if heading.domain not in _DOMAINS:
        return FOREIGN
    if provider := api.text("Node_GetEpName", node):
        return f"{provider} took it first"
    for value in reader.values_read(node) + reader.values("Node_GetOutputs", node):
        if not (kind := value.element_type):
            return "it takes or gives what is not a tensor"
        if kind not in _NUMPY_TYPES and (kind == TensorProto.STRING or not value.is_constant):
            return f"no kernel for {TensorProto.DataType.Name(kind).lower()}"
    try:
        inner = [*_in_bodies(reader.read_node(node))]
    except UnsupportedError as refusal:
        return str(refusal)
    # That is also what a part of a body looks like once it is ours.
    return "its body is divided" if any(each.domain not in _DOMAINS for each in inner) else None


def _in_bodies(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield inner
            yield from _in_bodies(inner)


def _convex_groups(nodes: list[int], left: dict[int, str]) -> list[list[int]]:
    """By how many nodes that are left lie on the way to each. So no path leaves a group and returns to it."""
    depths: dict[str, int] = {}
    groups = defaultdict(list)
    for node in nodes:
        depth = max((depths.get(each.name, 0) for each in reader.values_read(node)), default=0)
        if node not in left:
            groups[depth].append(node)
        for each in reader.values("Node_GetOutputs", node):
            depths[each.name] = depth + (node in left)
    return [*groups.values()]
