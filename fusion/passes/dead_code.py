"""Remove the nodes and initializers that no output depends on."""

import onnx_ir as ir

from fusion.passes.editing import constant_tensor, remove, subgraphs


def remove_dead_code(model: ir.Model) -> bool:
    # onnx-ir's pass leaves the bodies of a dead If counted as readers, and edits live nodes.
    return _sweep(model.graph) > 0


def is_read(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def _sweep(graph: ir.Graph) -> int:
    """Returns the number of nodes removed."""
    removed = 0
    for node in reversed(graph):
        if any(map(is_read, node.outputs)):
            removed += sum(map(_sweep, subgraphs(node)))
        else:
            remove(node)
            removed += 1
    for name, value in list(graph.initializers.items()):
        if constant_tensor(value) is not None and not is_read(value):
            del graph.initializers[name]
    return removed
