"""The edits whose methods in onnx-ir take time in the size of something else.

Its `Graph.remove` and `replace_all_uses_with` go through all outputs of the graph, `uses` copies all
readers, and `replace_input_with` goes through all inputs. In a loop, each is quadratic. So this one file
touches private fields, and onnx-ir's version is capped. Its tests hold each edit to the public method.
"""

from collections.abc import Collection, Iterable

import onnx_ir as ir

_POSITIONS = "fusion.output_positions"


def readings(value: ir.Value) -> Collection[tuple[ir.Node, int]]:
    """`value.uses()` as a view, which edits change."""
    return value._uses


def set_inputs(node: ir.Node, values: Iterable[ir.Value | None]) -> None:
    for index, value in enumerate(node.inputs):
        if value is not None:
            value._remove_usage(node, index)
    node._inputs = tuple(values)
    for index, value in enumerate(node.inputs):
        if value is not None:
            value._add_usage(node, index)
    _forget_sharding(node)


def redirect(old: ir.Value, new: ir.Value) -> None:
    """Make the nodes that read `old` read `new`."""
    inputs = {node: list(node.inputs) for node in old.consumers()}
    for node, index in old.uses():
        old._remove_usage(node, index)
        new._add_usage(node, index)
        inputs[node][index] = new
    for node, values in inputs.items():
        node._inputs = tuple(values)
        _forget_sharding(node)


def replace_output(old: ir.Value, new: ir.Value) -> None:
    """Put `new` wherever `old` stands among the outputs of its graph."""
    graph = old.graph
    while graph is not None and old.is_graph_output() and old is not new:
        positions: dict[ir.Value, int] = graph.meta.get(_POSITIONS, {})
        index = positions.get(old, len(graph.outputs))
        if index < len(graph.outputs) and graph.outputs[index] is old:
            graph.outputs[index], positions[new] = new, index
        else:
            graph.meta[_POSITIONS] = {value: index for index, value in enumerate(graph.outputs)}


def unlink(node: ir.Node) -> None:
    """Take a node out of its graph."""
    assert isinstance(node.graph, ir.Graph)
    node.graph._nodes.remove(node)
    node.graph = None


def _forget_sharding(node: ir.Node) -> None:
    """Of the values that it no longer reads."""
    for configuration in getattr(node, "device_configurations", ()):
        for spec in configuration.sharding_specs:
            node._drop_sharding_for_value(spec.value)
