"""Turn Constant nodes into initializers, the one form of constant that the other passes read."""

import onnx_ir as ir

from fusion.graph.editing import add_initializer, is_op, is_sparse, remove, walk
from fusion.graph.wiring import redirect


def lift_constants(model: ir.Model) -> bool:
    changed = False
    for node in walk(model.graph):
        if not is_op(node, "Constant") or len(node.outputs) != 1 or node.outputs[0].is_graph_output():
            continue
        output = node.outputs[0]
        tensor = ir.convenience.get_const_tensor(output)
        if tensor is not None and not is_sparse(tensor) and output.name:
            assert node.graph is not None
            redirect(output, add_initializer(node.graph, output.name, tensor))
            remove(node)
            changed = True
    return changed
