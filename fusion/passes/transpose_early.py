"""Transpose an input before its elementwise nodes, and not between them. They are then one launch."""

import numpy as np
import onnx_ir as ir

from fusion.algebra.elementwise import ELEMENTWISE
from fusion.graph.editing import (
    Names,
    add_initializer,
    constant,
    constant_tensor,
    is_op,
    remove,
    sole_reader,
    take_over,
)
from fusion.graph.sizes import dims_of

_MOVABLE = tuple(ELEMENTWISE.keys() - {"BatchNormalization"})


def split_chains(model: ir.Model) -> dict[ir.Node, tuple[ir.Value, list[ir.Node]]]:
    """Each Transpose that lies in an input's chain, with that input and the nodes before it."""
    found = {}
    for x in model.graph.inputs:
        value, nodes, rank = x, list[ir.Node](), len(dims_of(x) or ())
        while (node := sole_reader(value)) and node.graph is model.graph and _may_move(node, value, rank):
            nodes.append(node)
            value = node.outputs[0]
        if not (nodes and node and is_op(node, "Transpose") and node.graph is model.graph):
            continue
        is_followed = is_op(sole_reader(node.outputs[0]), *ELEMENTWISE)
        if is_followed and sorted(node.attributes.get_ints("perm", ())) == [*range(rank)] and rank:
            found[node] = x, nodes
    return found


def transpose_early(model: ir.Model) -> bool:
    names, found = Names(model), split_chains(model)
    for transpose, (x, nodes) in found.items():
        order = tuple(transpose.attributes.get_ints("perm", ()))
        early = ir.node("Transpose", [x], {"perm": order})
        early.outputs[0].name, early.outputs[0].type = names.fresh(f"{x.name}_transposed"), x.type
        nodes[0].prepend(early)
        for node in nodes:
            node.outputs[0].shape = None
            for index, value in enumerate(node.inputs):
                if value is x:
                    node.replace_input_with(index, early.outputs[0])
                elif value and (numbers := constant(value)) is not None and numbers.size > 1:
                    turned = np.array(numbers, ndmin=len(order)).transpose(order).copy()
                    name = names.fresh(f"{value.name}_transposed")
                    node.replace_input_with(index, add_initializer(model.graph, name, ir.Tensor(turned)))
        take_over(nodes[-1].outputs[0], transpose.outputs[0])
        remove(transpose)
    return bool(found)


def _may_move(node: ir.Node, value: ir.Value, rank: int) -> bool:
    others = [constant_tensor(each) for each in node.inputs if each and each is not value]
    return is_op(node, *_MOVABLE) and all(each is not None and len(each.shape) <= rank for each in others)
