"""Which nodes are not standard, and where they hide.

`lacking` names standard operators that are to count as if they were not.
"""

from collections.abc import Collection, Iterable

import onnx_ir as ir

from fusion.graph.domains import fused_kind
from fusion.graph.editing import opset, walk
from fusion.passes.inference.onnx_inference import find_schema
from fusion.passes.simplify.inline_functions import inline_functions

OTHER_OPSET = "its function is written for another opset than the model"


def is_standard(node: ir.Node, model: ir.Model, lacking: Collection[str] = ()) -> bool:
    """Whether ONNX defines it, at the opset that the model imports."""
    if node.domain == "" and node.op_type in lacking:
        return False
    version = opset(model) if node.domain == "" else model.opset_imports.get(node.domain, 0)
    return find_schema(node.op_type, version, node.domain) is not None


def is_call(node: ir.Node, model: ir.Model) -> bool:
    """Whether it calls a model-local function, other than one that defines a fused node."""
    return node.op_identifier() in model.functions and not fused_kind(node)


def nonstandard_nodes(
    graph: Iterable[ir.Node], model: ir.Model, lacking: Collection[str] = ()
) -> list[ir.Node]:
    """Also those in subgraphs. Calls are not among them: what counts is in their functions."""
    return [
        node for node in walk(graph) if not is_standard(node, model, lacking) and not is_call(node, model)
    ]


def expose(model: ir.Model, lacking: Collection[str] = (), *, inline_all: bool = False) -> bool:
    """Inline the functions that hold a non-standard node.

    In a function a node has no shapes and may borrow its attributes, so each call is a case of its own.
    """
    return inline_functions(model, lambda node: inline_all or bool(nonstandard_nodes([node], model, lacking)))


def still_hidden(model: ir.Model, lacking: Collection[str] = ()) -> list[ir.Node]:
    """The non-standard nodes of the functions that are called, and that `expose` could not inline."""
    called: dict[ir.Function, None] = {}
    callers = [model.graph] if model.functions else []
    while callers:
        for node in walk(callers.pop()):
            if is_call(node, model) and (function := model.functions[node.op_identifier()]) not in called:
                called[function] = None
                callers.append(function.graph)
    return [node for function in called for node in nonstandard_nodes(function, model, lacking)]
