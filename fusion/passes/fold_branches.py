"""Replace an If whose condition is constant by the branch that it takes."""

import onnx_ir as ir

from fusion.passes.editing import Names, input_at, is_op, remove, scalar, take_over, walk


def fold_branches(model: ir.Model) -> bool:
    names = Names(model)
    changed = False
    for node in walk(model.graph):
        if is_op(node, "If") and (condition := scalar(input_at(node, 0))) is not None:
            branch = node.attributes.get_graph("then_branch" if condition else "else_branch")
            if branch is not None and not branch.inputs and len(branch.outputs) == len(node.outputs):
                _splice(node, branch, names)
                changed = True
    return changed


def _splice(node: ir.Node, branch: ir.Graph, names: Names) -> None:
    assert node.graph is not None
    # A name need only be unique in its own branch, so each that moves out gets a new one.
    for value in (*branch.initializers.values(), *(output for each in branch for output in each.outputs)):
        value.name = value.name and names.fresh(value.name)
    nodes, initializers = list(branch), list(branch.initializers.values())
    for result, output in zip(branch.outputs, node.outputs, strict=True):
        # It may be an outer value, or stand twice. The Identity goes with the other no-ops.
        nodes.append(ir.Node("", "Identity", [result]))
        take_over(nodes[-1].outputs[0], output)
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(list(branch))
    for value in initializers:
        node.graph.register_initializer(value)
    for each in nodes:
        each.name = names.fresh(each.name or each.op_type)
    node.prepend(nodes)
    remove(node)
