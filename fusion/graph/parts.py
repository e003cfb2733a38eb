"""Some nodes of a graph, with the values that enter and leave them."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from fusion.graph.contents import numbers_of
from fusion.graph.editing import walk
from fusion.graph.sizes import dims_of, lengths

_HOLDERS = (ir.AttributeType.TENSOR, ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


@dataclass(frozen=True)
class Part:
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    """What it reads of the model's inputs and of other nodes."""
    outputs: list[ir.Value]
    weights: list[ir.Value]


def part_of(nodes: list[ir.Node], wanted: Container[ir.Value]) -> Part:
    """`nodes` are in order. Its outputs are those of their results that are `wanted`."""
    made = dict.fromkeys(value for node in nodes for value in node.outputs)
    needed = dict.fromkeys(value for node in nodes for value in reads(node) if value not in made)
    return Part(
        nodes,
        inputs=[value for value in needed if not is_weight(value)],
        outputs=[value for value in made if value in wanted],
        weights=[value for value in needed if is_weight(value)],
    )


def is_weight(value: ir.Value) -> bool:
    """Whether it is an initializer that no caller can override, dense or sparse."""
    return value.is_initializer() and not value.is_graph_input()


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """Its inputs, and what its bodies read of the graph around them."""
    for each in walk([node]):
        yield from (value for value in each.inputs if value is not None and value.graph is node.graph)


def with_sources(nodes: Iterable[ir.Node], follows: Callable[[ir.Value], bool]) -> list[ir.Node]:
    """In their graph's order: `nodes`, and the producers of each value on the way back that it `follows`."""
    found, pending = set[ir.Node](), list(nodes)
    graph = pending[0].graph if pending else None
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [source for value in reads(node) if follows(value) and (source := value.producer())]
    return [node for node in graph or () if node in found]


def alike(nodes: Iterable[ir.Node]) -> list[list[ir.Node]]:
    """Groups with one operator, settings, types and sizes. A large model repeats a few layers."""
    groups: dict[Hashable, list[ir.Node]] = {}
    for node in nodes:
        settings = [
            (name, id(each.value) if each.type in _HOLDERS else repr(each.value))
            for name, each in node.attributes.data.items()
        ]
        key = (node.op_identifier(), *settings, *map(_sort_of, (*node.inputs, None, *node.outputs)))
        groups.setdefault(key, []).append(node)
    return list(groups.values())


def _sort_of(value: ir.Value | None) -> Hashable:
    if value is None:
        return None
    indices = numbers_of(value) if (dtype := value.dtype) == ir.DataType.INT64 else None
    is_tensor = isinstance(value.type, ir.TensorType)
    return is_tensor, dtype, lengths(dims_of(value)), None if indices is None else indices.tobytes()
