"""Rename the values of a body that share their name with one of an enclosing graph.

A file refers to values by name. Once a pass has made a body read an outer value, or has moved an outer
name ahead of the body, the two namesakes would be taken for each other.
"""

import onnx_ir as ir

from fusion.graph.editing import Names, subgraphs


def rename_shadowing_values(model: ir.Model) -> None:
    names = Names(model)

    def visit(graph: ir.Graph, outer: list[set[str | None]]) -> None:
        bodies = [body for node in graph for body in subgraphs(node)]
        scopes = [*outer, {value.name for value in _defined_in(graph)}] if bodies else []
        for body in bodies:
            for value in _defined_in(body):
                if value.name and any(value.name in scope for scope in scopes):
                    value.name = names.fresh(value.name)
            visit(body, scopes)

    visit(model.graph, [])


def _defined_in(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
