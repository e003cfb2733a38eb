"""Fused nodes of any kind, written and read. docs/passes.md has the format."""

from typing import Any

import onnx_ir as ir

from fusion.algebra.epilogue import ACTIVATIONS
from fusion.errors import ModelError, UnsupportedError
from fusion.fusions.protocol import AnyFusion, Operation
from fusion.fusions.registry import FUSIONS, SAVED
from fusion.graph.domains import OWN_DOMAIN, fused_kind
from fusion.graph.emitter import Emitter
from fusion.graph.host import HOST_INPUTS
from fusion.graph.reading import checking_attributes
from fusion.graph.wiring import set_inputs

_UNSAVED = "fusion.unsaved"
_FIRST_IR_WITH_FUNCTIONS = 8
_NEWEST_VERSION = max(*(each.version or 0 for each in SAVED), *(it.version for it in ACTIVATIONS.values()))


def read_fused(node: ir.Node, model: ir.Model | None = None) -> Operation[Any]:
    """Raises as `Fusion.read` does. With `model`, also if the node is in a later format than ours."""
    if unsaved := node.meta.get(_UNSAVED):
        problem, roles = unsaved
        operands = {role: value for role, value in zip(roles, node.inputs, strict=True) if value}
        return Operation(problem, operands, node, (node,))
    fusion = FUSIONS.get(fused_kind(node) or "")
    version = model.opset_imports.get(OWN_DOMAIN, 1) if model else 1
    if node.domain == OWN_DOMAIN and not 1 <= version <= _NEWEST_VERSION:
        raise UnsupportedError(f"it is in format {version}, which needs a newer release of fuse")
    if fusion is None or fusion.version is None:
        raise UnsupportedError(f"its kind is {fused_kind(node)!r}, which needs a newer release of fuse")
    with checking_attributes():
        operation = fusion.read(node)
    # Other runtimes execute the function, and ours the attributes. The function's name ties the two.
    if node.domain == OWN_DOMAIN and node.op_type != (name := fusion.operator(operation)[1]):
        raise ModelError(f"its attributes describe {name}, which is another function")
    return operation


def write_fused(node: ir.Node, operation: Operation[Any], model: ir.Model) -> None:
    """Turn `node` into the fused one. It keeps its place and outputs; the model gains what defines it."""
    fusion, anchor = FUSIONS[operation.problem.kind], operation.anchor
    inputs, attributes = fusion.inputs(operation), fusion.attributes(operation)
    domain, op_type = fusion.operator(operation) if fusion.version else (OWN_DOMAIN, fusion.kind)
    if fusion.version != 1:
        attributes.append(ir.AttrString("kind", fusion.kind))
    if fusion.version is None:
        node.meta[_UNSAVED] = operation.problem, tuple(inputs)
        node.meta[HOST_INPUTS] = [index for index, role in enumerate(inputs) if role.startswith("shape")]
    elif domain != OWN_DOMAIN:
        model.opset_imports.setdefault(domain, 1)
    else:
        version = model.opset_imports.get(OWN_DOMAIN, 1)
        if not 1 <= version <= _NEWEST_VERSION:
            raise ModelError(f"the model uses the unknown version {version} of the domain {OWN_DOMAIN!r}")
        model.opset_imports[OWN_DOMAIN] = max(version, fusion.version_for(operation))
        if (OWN_DOMAIN, op_type, "") not in model.functions:
            _define(model, op_type, fusion, operation, attributes)

    node.domain, node.op_type = domain, op_type
    node.name, node.doc_string = anchor.name, anchor.doc_string
    node.metadata_props.update(anchor.metadata_props)
    node.attributes.data = {each.name: each for each in attributes}
    set_inputs(node, inputs.values())


def _define(
    model: ir.Model, name: str, fusion: AnyFusion, operation: Operation[Any], attributes: list[ir.Attr]
) -> None:
    """The function is the kind's reference, at the model's own opset."""
    types = {**fusion.attribute_types, **{each.name: each.type for each in attributes}}
    call = ir.Node(OWN_DOMAIN, name, [], [ir.RefAttr(each, each, kind) for each, kind in types.items()])
    inputs = {role: ir.Value(name=role) for role in fusion.inputs(operation)}
    emitter = Emitter(model.opset_imports[""])
    results = fusion.reference(emitter, Operation(operation.problem, inputs, call, (call,)))
    body = ir.Graph([*inputs.values()], results, nodes=emitter.nodes, opset_imports={"": emitter.opset})
    body.doc_string = f"{operation.problem.chain}, fused."
    declared = [ir.Attr(each, kind, None) for each, kind in types.items()]
    model.functions[OWN_DOMAIN, name, ""] = ir.Function(OWN_DOMAIN, name, graph=body, attributes=declared)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)
