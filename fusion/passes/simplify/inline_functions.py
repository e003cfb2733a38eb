"""Inline the model's own functions that hold a convolution, or the activation after one. The others stay.

Each call has its own weights and sizes, and so its own folds and its own answer from the table.
onnx-ir's inliner takes quadratic time to name the values of a function that is called often.
"""

import functools
from collections.abc import Callable, Mapping

import onnx_ir as ir

from fusion.files.tensors import alias
from fusion.fusions.activations import is_arithmetic, is_nonlinear
from fusion.graph.domains import fused_kind, is_conv
from fusion.graph.editing import Names, add_initializer, graphs, is_op, remove, take_over, walk
from fusion.passes.inference.onnx_inference import find_schema


def inline_layers(model: ir.Model) -> bool:
    return inline_functions(model, is_conv) | _inline_activations(model)


def inline_functions(model: ir.Model, holding: Callable[[ir.Node], bool]) -> bool:
    @functools.cache
    def is_wanted(identifier: ir.OperatorIdentifier) -> bool:
        function = model.functions.get(identifier)
        if function is None or not _fits_opsets(function, model):
            return False
        return any(holding(n) or is_wanted(n.op_identifier()) for n in walk(function))

    return _inline_calls(model, lambda node: is_wanted(node.op_identifier()))


def _inline_activations(model: ir.Model) -> bool:
    """The calls of an activation or a BatchNormalization that a convolution's chain may reach."""
    reached: set[ir.Node] = set()

    @functools.cache
    def is_activation(identifier: ir.OperatorIdentifier) -> bool:
        function = model.functions.get(identifier)
        if function is None or not _fits_opsets(function, model):
            return False
        return all(map(_may_be_absorbed, function)) and any(map(_is_layer_of_its_own, function))

    def is_wanted(node: ir.Node) -> bool:
        follows = not reached.isdisjoint(node.predecessors())
        if is_conv(node) or (follows and _may_be_absorbed(node)):
            reached.add(node)
        return follows and is_activation(node.op_identifier())

    return _inline_calls(model, is_wanted)


def _is_layer_of_its_own(node: ir.Node) -> bool:
    return is_nonlinear(node) or is_op(node, "BatchNormalization")


def _may_be_absorbed(node: ir.Node) -> bool:
    vanishes = is_op(node, "Cast", "CastLike", "Constant", "Dropout", "Identity")
    return vanishes or is_arithmetic(node) or _is_layer_of_its_own(node)


def _inline_calls(model: ir.Model, is_wanted: Callable[[ir.Node], bool]) -> bool:
    """`is_wanted` sees every node, each after those that it reads."""
    if not model.functions:
        return False
    names = Names(model)
    inlined: set[ir.OperatorIdentifier] = set()
    for graph in graphs(model.graph):
        # The copies go after the call, so this loop comes to the calls among them too.
        for node in graph:
            if is_wanted(node) and not fused_kind(node):
                inlined.add(node.op_identifier())
                _inline(node, model, names)
    remove_uncalled(model, inlined)
    return bool(inlined)


def remove_uncalled(model: ir.Model, candidates: set[ir.OperatorIdentifier]) -> None:
    """Remove those of some functions that neither the graph nor any function that stays calls."""
    uncalled = set(candidates)
    callers = [model.graph, *(each.graph for key, each in model.functions.items() if key not in candidates)]
    while callers and uncalled:
        called = uncalled.intersection(node.op_identifier() for node in walk(callers.pop()))
        uncalled -= called
        callers += [model.functions[key].graph for key in called]
    for key in uncalled:
        del model.functions[key]


def _fits_opsets(function: ir.Function, model: ir.Model) -> bool:
    """Whether its operators mean the same at the model's opsets as at its own."""

    def revision(node: ir.Node, version: int) -> int:
        schema = find_schema(node.op_type, version, node.domain)
        return version if schema is None else schema.since_version

    return all(
        revision(node, version) == revision(node, model.opset_imports.get(node.domain, version))
        for node in walk(function)
        if (version := function.opset_imports.get(node.domain)) is not None
    )


def _inline(call: ir.Node, model: ir.Model, names: Names) -> None:
    function = model.functions[call.op_identifier()]
    for domain, version in function.opset_imports.items():
        model.opset_imports.setdefault(domain, version)
    nodes, results = copy_body(call, function, names)
    for result, output in zip(results, call.outputs, strict=False):
        if output.name:
            # The result may be one of the inputs, or stand twice. The Identity goes with the other no-ops.
            nodes.append(ir.Node("", "Identity", [result]))
            take_over(nodes[-1].outputs[0], output)
    call.append(nodes)
    remove(call)


def copy_body(
    call: ir.Node, function: ir.Function, names: Names
) -> tuple[list[ir.Node], list[ir.Value | None]]:
    """The nodes that a call stands for, in no graph yet, and their results."""
    defaults = {name: each for name, each in function.attributes.items() if each.value is not None}
    copier = _Copier(call.name or function.name, {**defaults, **call.attributes}, names)
    copier.values.update(zip(function.inputs, call.inputs, strict=False))
    nodes = [copier.node(node) for node in function]
    return nodes, [copier.values.get(result) for result in function.outputs]


class _Copier:
    """Copies the body of a function for one call."""

    def __init__(self, prefix: str, arguments: Mapping[str, ir.Attr], names: Names) -> None:
        self.values: dict[ir.Value | None, ir.Value | None] = {}
        self._prefix = prefix
        self._arguments = arguments
        self._names = names

    def node(self, node: ir.Node) -> ir.Node:
        return ir.Node(
            node.domain,
            node.op_type,
            [self.values.get(value) for value in node.inputs],
            [copy for each in node.attributes.values() if (copy := self._attribute(each)) is not None],
            overload=node.overload,
            outputs=[self._value(output) for output in node.outputs],
            name=self._names.fresh(f"{self._prefix}/{node.name or node.op_type}"),
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
        )

    def _value(self, value: ir.Value) -> ir.Value:
        copy = ir.Value(name=value.name and self._names.fresh(f"{self._prefix}/{value.name}"))
        if value.is_graph_input() or value.is_graph_output():
            copy.type, copy.shape = value.type, value.shape
        self.values[value] = copy
        return copy

    def _attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        source = self._arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is None:
            return None
        value = source.value
        if source.type == ir.AttributeType.TENSOR:
            value = alias(value)
        elif source.type == ir.AttributeType.GRAPH:
            value = self._graph(value)
        elif source.type == ir.AttributeType.GRAPHS:
            value = [self._graph(each) for each in value]
        return ir.Attr(attribute.name, source.type, value)

    def _graph(self, graph: ir.Graph) -> ir.Graph:
        copy = ir.Graph([self._value(value) for value in graph.inputs], [], nodes=[], name=graph.name)
        for name, value in graph.initializers.items():
            assert value.const_value is not None
            fresh = self._names.fresh(f"{self._prefix}/{name}")
            self.values[value] = add_initializer(copy, fresh, alias(value.const_value))
        copy.extend([self.node(node) for node in graph])
        copy.outputs.extend(self.values[value] or value for value in graph.outputs)
        return copy
