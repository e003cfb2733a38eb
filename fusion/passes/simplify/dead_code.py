"""Remove the nodes and initializers that no output depends on."""

import onnx_ir as ir

from fusion.graph.editing import constant_tensor, remove, subgraphs
from fusion.graph.wiring import readings


def remove_dead_code(model: ir.Model) -> bool:
    # onnx-ir's pass leaves the bodies of a dead If counted as readers, and edits live nodes.
    return _sweep(model.graph) > 0


def is_read(value: ir.Value) -> bool:
    return bool(readings(value)) or value.is_graph_output()


def _sweep(graph: ir.Graph) -> int:
    """Returns the number of nodes removed."""
    removed = 0
    for node in reversed(graph):
        if any(map(is_read, node.outputs)):
            for body in subgraphs(node):
                removed += _sweep(body)
        else:
            remove(node)
            removed += 1
    for name, value in list(graph.initializers.data.items()):
        if not is_read(value) and constant_tensor(value) is not None:
            del graph.initializers[name]
    return removed
