"""Replace an If whose condition is constant by the branch that it takes."""

import onnx_ir as ir

from fusion.graph.contents import numbers_of
from fusion.graph.editing import Names, NodeRewrite, input_at, is_op, remove, take_over


def branch_folder(model: ir.Model) -> NodeRewrite:
    names = Names(model)
    return lambda node: node.op_type == "If" and _fold(names, node)


def taken_branch(node: ir.Node) -> ir.Graph | None:
    """Of an If whose condition is known."""
    condition = numbers_of(input_at(node, 0)) if is_op(node, "If") else None
    if condition is None or condition.size != 1:
        return None
    return node.attributes.get_graph("then_branch" if condition.item() else "else_branch")


def _fold(names: Names, node: ir.Node) -> bool:
    branch = taken_branch(node)
    if branch is None or branch.inputs or len(branch.outputs) != len(node.outputs):
        return False
    _splice(node, branch, names)
    return True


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
    node.append(nodes)
    remove(node)
