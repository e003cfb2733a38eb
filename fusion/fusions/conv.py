"""Conv and its epilogue.

It is saved as `com.microsoft::FusedConv(X, W, B?, Z?)` wherever that schema can say the epilogue, and
otherwise in our own domain.
"""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fusion.algebra.epilogue import ACTIVATIONS
from fusion.algebra.problems import ConvProblem
from fusion.fusions import conv_nodes
from fusion.fusions.epilogues import match_epilogue, write_epilogue
from fusion.fusions.protocol import Fusion, Match, Operation, Scope
from fusion.graph.affine import Channels
from fusion.graph.domains import MICROSOFT_DOMAIN, OWN_DOMAIN
from fusion.graph.editing import loose_constant
from fusion.graph.eligibility import why_left_alone
from fusion.graph.emitter import Emitter
from fusion.kernels import conv
from fusion.kernels.builder import Builder
from fusion.kernels.conv import ConvSchedule, Schedules
from fusion.kernels.tensor import Tensor, Tensors
from fusion.results.report import QUANTIZED
from fusion.targets import Target

_T = ir.AttributeType
_EPILOGUE = {"activation": _T.STRING, "activation_params": _T.FLOATS, "operands": _T.STRINGS}


class Conv(Fusion[ConvProblem, ConvSchedule]):
    kind = ConvProblem.kind
    anchors = ("Conv", "ConvInteger", "QLinearConv")
    version = 1
    attribute_types = conv_nodes.WINDOW | _EPILOGUE
    examples = (
        """(float[n, 8, 9, 7] x, float[8, 8, 3, 3] W, float[8] B) => (y) {
            c = Conv<pads = [1, 1, 1, 1]>(x, W, B)  s = Add(c, x)  y = Relu(s) }""",
        """(float[2, 8, 11] x, float[8, 1, 3] W, float[8, 1] S) => (y) {
            c = Conv<group = 8>(x, W)  s = Sigmoid(c)  a = Mul(c, s)  y = Mul(a, S) }""",
    )

    def match(self, node: ir.Node, scope: Scope) -> Match[ConvProblem]:
        if node.op_type != "Conv":
            return Match(QUANTIZED)
        layer = self.read(node)
        if reason := why_left_alone(node):
            return Match(reason, alone=layer)
        match = match_epilogue(layer, Channels(layer.problem.filters, len(layer.problem.size) + 2))
        if scope.runtime.z_needs_bias and "bias" not in layer.operands:
            return match._replace(candidates=[*map(_with_bias_for_z, match.candidates)])
        return match

    def read(self, node: ir.Node) -> Operation[ConvProblem]:
        return conv_nodes.read_conv(node)

    def check(self, operation: Operation[ConvProblem]) -> None:
        conv_nodes.check_addends(operation)

    def version_for(self, operation: Operation[ConvProblem]) -> int:
        activation = operation.problem.epilogue.activation
        return ACTIVATIONS[activation].version if activation else 1

    def attributes(self, operation: Operation[ConvProblem]) -> list[ir.Attr]:
        epilogue, attributes = operation.problem.epilogue, conv_nodes.window_attributes(operation.anchor)
        if epilogue.activation is not None:
            attributes.append(ir.AttrString("activation", epilogue.activation))
        if epilogue.parameters:
            attributes.append(ir.AttrFloat32s("activation_params", epilogue.parameters))
        if epilogue.operands and not _is_fused_conv(operation):
            attributes.append(ir.AttrStrings("operands", epilogue.operands))
        return attributes

    def inputs(self, operation: Operation[ConvProblem]) -> Mapping[str, ir.Value | None]:
        epilogue = operation.problem.epilogue
        roles = ("bias", "z") if epilogue.z and _is_fused_conv(operation) else epilogue.operands
        return {role: operation.operands.get(role) for role in ("x", "weights", *roles)}

    def operator(self, operation: Operation[ConvProblem]) -> tuple[str, str]:
        """Ours are named like `Conv2d_bias_SiLU_float16`."""
        if _is_fused_conv(operation):
            return MICROSOFT_DOMAIN, "FusedConv"
        problem = operation.problem
        parameters = (struct.pack(">f", each).hex() for each in problem.epilogue.parameters)
        parts = [f"Conv{problem.window.rank}d", *problem.epilogue.steps, problem.dtype, *parameters]
        return OWN_DOMAIN, "_".join(parts)

    def reference(self, emitter: Emitter, operation: Operation[ConvProblem]) -> list[ir.Value]:
        problem, operands = operation.problem, operation.operands
        inputs = [operands[role] for role in ("x", "weights", "bias") if role in operands]
        y, rest = (
            emitter.op("Conv", inputs, conv_nodes.window_attributes(operation.anchor)),
            replace(problem.epilogue, bias=False),
        )
        return [write_epilogue(emitter, y, rest, operands, problem.dtype, problem.window.rank)]

    def schedules(self, problem: ConvProblem, target: Target, among: Schedules = ()) -> Schedules:
        return conv.schedules(problem, target, among)

    def samples(self, problem: ConvProblem) -> Iterable[ConvProblem]:
        return conv.samples(problem)

    def emit(
        self, builder: Builder, problem: ConvProblem, schedule: ConvSchedule, tensors: Tensors
    ) -> list[Tensor]:
        return [schedule.emit(builder, tensors, builder.result(problem.output_shape, tensors["x"].dtype))]


def _is_fused_conv(operation: Operation[ConvProblem]) -> bool:
    """Whether FusedConv's schema can say it. A node of our domain stays in it."""
    epilogue = operation.problem.epilogue
    fits = epilogue.activation in (None, *conv_nodes.FUSED_CONV_ACTIVATIONS)
    return fits and set(epilogue.operands) <= {"bias", "z"} and operation.anchor.domain != OWN_DOMAIN


def _with_bias_for_z(operation: Operation[ConvProblem]) -> Operation[ConvProblem]:
    problem = operation.problem
    if not problem.epilogue.z:
        return operation
    operands = {**operation.operands, "bias": loose_constant(np.zeros(problem.filters, problem.dtype))}
    problem = replace(problem, epilogue=replace(problem.epilogue, bias=True))
    return replace(operation, problem=problem, operands=operands)
