"""Writing a fused node, in one of the two spellings that `fusion.graph.ops` reads."""

import struct
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from fusion.algebra.epilogue import Epilogue
from fusion.algebra.problems import ConvProblem
from fusion.errors import ModelError
from fusion.graph.emitter import Emitter
from fusion.graph.ops import FUSED_CONV_ACTIVATIONS, MICROSOFT_DOMAIN, OWN_DOMAIN, OWN_VERSION
from fusion.graph.wiring import set_inputs

CONV_ATTRIBUTES = {
    "auto_pad": ir.AttributeType.STRING,
    "dilations": ir.AttributeType.INTS,
    "group": ir.AttributeType.INT,
    "kernel_shape": ir.AttributeType.INTS,
    "pads": ir.AttributeType.INTS,
    "strides": ir.AttributeType.INTS,
}
_DESCRIPTIVE_ATTRIBUTES = {
    "activation": ir.AttributeType.STRING,
    "activation_params": ir.AttributeType.FLOATS,
    "operands": ir.AttributeType.STRINGS,
}
_FIRST_IR_WITH_FUNCTIONS = 8


def fits_fused_conv(epilogue: Epilogue) -> bool:
    """Whether the schema of `com.microsoft::FusedConv` can say it."""
    return epilogue.activation in (None, *FUSED_CONV_ACTIVATIONS) and set(epilogue.operands) <= {"bias", "z"}


def make_fused_node(
    model: ir.Model, conv: ir.Node, problem: ConvProblem, inputs: Mapping[str, ir.Value]
) -> ir.Node:
    """A fused node that is not yet in a graph."""
    node = ir.Node("", "", [])
    turn_into_fused(node, model, conv, problem, inputs)
    return node


def turn_into_fused(
    node: ir.Node, model: ir.Model, conv: ir.Node, problem: ConvProblem, inputs: Mapping[str, ir.Value]
) -> None:
    """`node` keeps its place and its output, and takes the name and the window of `conv`.

    `inputs` holds `x`, `weights` and each of the epilogue's operands. The model gains what defines the node.
    """
    epilogue = problem.epilogue
    attributes = [each for name, each in conv.attributes.data.items() if name in CONV_ATTRIBUTES]
    if epilogue.activation is not None:
        attributes.append(ir.AttrString("activation", epilogue.activation))
    if epilogue.parameters:
        attributes.append(ir.AttrFloat32s("activation_params", epilogue.parameters))
    if fits_fused_conv(epilogue):
        model.opset_imports.setdefault(MICROSOFT_DOMAIN, 1)
        domain, op_type = MICROSOFT_DOMAIN, "FusedConv"
        roles = ("bias", "z") if epilogue.z else epilogue.operands
    else:
        domain, op_type = OWN_DOMAIN, _define(model, problem)
        roles = epilogue.operands
        if roles:
            attributes.append(ir.AttrStrings("operands", roles))
    node.domain, node.op_type = domain, op_type
    node.name, node.doc_string = conv.name, conv.doc_string
    node.metadata_props.update(conv.metadata_props)
    node.attributes.data = {each.name: each for each in attributes}
    set_inputs(node, map(inputs.get, ("x", "weights", *roles)))


def _define(model: ir.Model, problem: ConvProblem) -> str:
    """Make sure that the model has the function for `problem`, and return its name."""
    version = model.opset_imports.setdefault(OWN_DOMAIN, OWN_VERSION)
    if version != OWN_VERSION:
        raise ModelError(f"the model uses version {version} of the domain {OWN_DOMAIN!r}, not {OWN_VERSION}")
    name = function_name(problem)
    if (OWN_DOMAIN, name, "") not in model.functions:
        declared = {**CONV_ATTRIBUTES, **_DESCRIPTIVE_ATTRIBUTES}
        function = ir.Function(
            OWN_DOMAIN,
            name,
            graph=_body(problem, model.opset_imports[""]),
            attributes=[ir.Attr(attribute, kind, None) for attribute, kind in declared.items()],
        )
        model.functions[function.identifier()] = function
        model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)
    return name


def function_name(problem: ConvProblem) -> str:
    """Such as `Conv2d_bias_SiLU_float16`. It holds all that the body depends on."""
    _, *steps = str(replace(problem.epilogue, parameters=())).split("+")
    parameters = (struct.pack(">f", each).hex() for each in problem.epilogue.parameters)
    return "_".join([f"Conv{problem.window.rank}d", *steps, problem.dtype, *parameters])


def _body(problem: ConvProblem, opset: int) -> ir.Graph:
    """A Conv and its epilogue's formula as standard operators, at the model's own opset."""
    inputs = {name: ir.Value(name=name) for name in ("x", "weights", *problem.epilogue.operands)}
    window = [ir.RefAttr(name, name, kind) for name, kind in CONV_ATTRIBUTES.items()]
    emitter = Emitter(opset)
    result = emitter.convolution(problem, inputs, window)
    return ir.Graph(
        list(inputs.values()),
        [result],
        nodes=emitter.nodes,
        opset_imports={"": opset},
        doc_string=f"{problem.epilogue}, fused.",
    )
