"""ConvInteger or MatMulInteger, with the quantizing before it and the elementwise nodes after it.

A session first brings every way to spell a quantized layer into this form: see `passes/quantized`.
"""

import abc
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
import onnx_ir as ir

from fusion.algebra.epilogue import Epilogue
from fusion.algebra.integers import LEVELS, IntegerConvProblem, Integers
from fusion.algebra.problems import ConvProblem, spell_shape
from fusion.errors import ModelError, UnsupportedError
from fusion.fusions import blocks, chains
from fusion.fusions.conv_nodes import read_layer, window_attributes
from fusion.fusions.matmul import emit_product, product_schedules, typical_layers
from fusion.fusions.matmul_nodes import MatMulProblem, plain_product
from fusion.fusions.protocol import Fusion, Match, Operation, Scope
from fusion.fusions.tails import match_tails
from fusion.graph.affine import Channels
from fusion.graph.editing import constant, constant_tensor, input_at, is_op, scalar, sole_reader, why_shared
from fusion.graph.emitter import Emitter
from fusion.graph.quantizers import is_range
from fusion.graph.reading import check_types, dtype_of, known_dims, read_inputs
from fusion.kernels import conv, costs, halo, ranges
from fusion.kernels.builder import Builder
from fusion.kernels.conv import ConvSchedule, Schedules
from fusion.kernels.integers import spread
from fusion.kernels.tensor import Tensor, Tensors
from fusion.kernels.work import StreamWork
from fusion.targets import Target


@dataclass(frozen=True)
class IntegerMatMulProblem(MatMulProblem):
    kind = "integer-matmul"
    integers: Integers = field(default_factory=Integers)

    @property
    def chain(self) -> str:
        return self.integers.after("MatMulInteger")

    def as_convolution(self, unknown: int = 1) -> IntegerConvProblem:
        layer = super().as_convolution(unknown)
        padding = layer.channels // layer.groups - (self.right[-2] or unknown)
        return IntegerConvProblem.like(layer, self.integers, padding)

    def __str__(self) -> str:
        return f"{self.integers}, {spell_shape(self.left)} by {spell_shape(self.right)}, {self.chain}"


P = TypeVar("P", bound=IntegerConvProblem | IntegerMatMulProblem)


class _IntegerLayer(Fusion[P, ConvSchedule]):
    may_quantize_apart: ClassVar[bool] = False

    @abc.abstractmethod
    def _problem(self, node: ir.Node, integers: Integers) -> tuple[P, Channels]: ...

    def read(self, node: ir.Node) -> Operation[P]:
        return self._read(node)[0]

    def match(self, node: ir.Node, scope: Scope) -> Match[P]:
        alone, channels = self._read(node)
        candidates: list[Operation[P]] = []
        for each in (*_longer(alone, channels, scope), alone):
            if quantizing := _with_quantizing(each, scope):
                candidates.append(quantizing)
            if each is not alone and (self.may_quantize_apart or not quantizing):
                candidates.append(each)
        result = [*candidates, alone][0].nodes[-1].outputs[0]
        reason = why_shared(result) or f"the {result.consumers()[0].op_type} after it does not fit the chain"
        return Match(reason, candidates, alone)

    def protected(self, node: ir.Node, scope: Scope) -> Sequence[ir.Node]:
        return ()

    def reference(self, emitter: Emitter, operation: Operation[P]) -> list[ir.Value]:
        [op_type], attributes = self.anchors, window_attributes(operation.anchor)
        return write_integers(emitter, op_type, attributes, operation.problem.integers, operation.operands)

    def _read(self, node: ir.Node) -> tuple[Operation[P], Channels]:
        check_types(node, LEVELS)
        operands = read_inputs(node, "x weights", "x_zero weight_zeros")
        levels, weights = (dtype_of(operands[role]).name for role in ("x", "weights"))
        zero, zeros = operands.get("x_zero"), operands.get("weight_zeros")
        pairs = (zero, levels), (zeros, weights)
        if weights not in LEVELS or any(each and dtype_of(each).name != own for each, own in pairs):
            raise ModelError("its factors are not 8-bit integers, or their zero points are of other types")
        problem, channels = self._problem(node, Integers(levels, weights))
        if zero and set(known_dims(zero)) - {1}:
            raise UnsupportedError("its input has more than one zero point")
        if zeros and known_dims(zeros) not in ((), (1,), (channels.count,)):
            raise UnsupportedError("its weights have neither one zero point nor one for each channel")
        is_batched = isinstance(problem, MatMulProblem) and problem.is_batched
        are_known = not is_batched and all(map(constant_tensor, filter(None, (operands["weights"], zeros))))
        signed_zero = 128 * (weights == "uint8")
        has_zeros = bool(np.any((constant(zeros) if zeros else 0) != signed_zero) if are_known else zeros)
        integers = Integers(levels, weights, are_known, has_zeros)
        return Operation(replace(problem, integers=integers), operands, node, (node,)), channels


class IntegerConv(_IntegerLayer[IntegerConvProblem]):
    kind, reported_as = IntegerConvProblem.kind, "conv"
    anchors = ("ConvInteger",)
    examples = (
        """(uint8[n, 8, 9, 7] x, int8[8, 8, 3, 3] W, int32[8] B) => (y) <float s = {0.02}, uint8 z = {121},
            float[8] ws = {1e-3, 2e-3, 3e-3, 4e-3, 1e-3, 2e-3, 3e-3, 4e-3}, float t = {0.03}> {
            f = DequantizeLinear(x, s, z)  w = DequantizeLinear<axis = 0>(W, ws)  b = DequantizeLinear(B, s)
            c = Conv<pads = [1, 1, 1, 1]>(f, w, b)  q = QuantizeLinear(c, t, z)  d = DequantizeLinear(q, t, z)
            a = Add(d, f)  r = Relu(a)  o = QuantizeLinear(r, s)  y = DequantizeLinear(o, s) }""",
        """(float[2, 8, 11] x, uint8[8, 1, 3] W, float[8, 1] B) => (y, scale)
            <float s = {0.01}, uint8 z = {99}> {
            q, t, zero = DynamicQuantizeLinear(x)  c = ConvInteger<group = 8, pads = [1, 1]>(q, W, zero, z)
            f = Cast<to = 1>(c)  m = Mul(t, s)  p = Mul(f, m)  y = Add(p, B)
            unused, scale, unread = DynamicQuantizeLinear(y) }""",
    )

    def _problem(self, node: ir.Node, integers: Integers) -> tuple[IntegerConvProblem, Channels]:
        layer = read_layer(node, ir.DataType.INT8, Epilogue())
        return IntegerConvProblem.like(layer, integers), Channels(layer.filters, len(layer.size) + 2)

    def schedules(self, problem: IntegerConvProblem, target: Target, among: Schedules = ()) -> Schedules:
        return conv.schedules(problem, target, among)

    def samples(self, problem: IntegerConvProblem) -> Iterable[IntegerConvProblem]:
        return conv.samples(problem)

    def emit(
        self, builder: Builder, problem: IntegerConvProblem, schedule: ConvSchedule, tensors: Tensors
    ) -> list[Tensor]:
        return emit_layer(builder, problem, schedule, tensors)


class IntegerMatMul(_IntegerLayer[IntegerMatMulProblem]):
    kind, reported_as = IntegerMatMulProblem.kind, "matmul"
    anchors = ("MatMulInteger",)
    may_quantize_apart = True
    examples = (
        """(float[n, 5, 24] x, int8[24, 24] W, float[24] B, float[24] S) => (y) {
            q, t, zero = DynamicQuantizeLinear(x)  c = MatMulInteger(q, W, zero)  f = Cast<to = 1>(c)
            m = Mul(t, S)  p = Mul(f, m)  b = Add(p, B)  a = Relu(b)  y = Add(a, x) }""",
        """(uint8[2, 3, 5, 7] a, uint8[2, 3, 7, 9] b) => (y) <float s = {0.02}, uint8 z = {7},
            uint8 w = {200}, float t = {0.4}> {
            q = QLinearMatMul(a, s, z, b, s, w, t, w)  y = DequantizeLinear(q, t, w) }""",
    )

    def _problem(self, node: ir.Node, integers: Integers) -> tuple[IntegerMatMulProblem, Channels]:
        product = plain_product(node, "int8")
        shapes = {each.name: getattr(product, each.name) for each in fields(product)}
        ranks = [len(known_dims(each)) for each in node.inputs[:2]]
        channels = Channels(product.right[-1] or 1, max(ranks) * (min(ranks) > 1), axis=-1)
        return IntegerMatMulProblem(**shapes, integers=integers), channels

    def schedules(self, problem: IntegerMatMulProblem, target: Target, among: Schedules = ()) -> Schedules:
        return product_schedules(problem, target, among)

    def why_apart(self, problem: IntegerMatMulProblem, target: Target) -> str | None:
        """It quantizes x again for each tile of filters."""
        if not problem.integers.quantizes_input:
            return None
        plain = replace(problem, integers=replace(problem.integers, quantizes_input=False))
        layers = [*zip(typical_layers(problem), typical_layers(plain), strict=True)]
        pairs = (
            (blocks.least_cost(own, target), blocks.least_cost(other, target) + _quantizing_cost(own, target))
            for own, other in layers
        )
        return blocks.why_no_gain(layers[0][0], pairs)

    def emit(
        self, builder: Builder, problem: IntegerMatMulProblem, schedule: ConvSchedule, tensors: Tensors
    ) -> list[Tensor]:
        integers, is_empty = problem.integers, 0 in (*problem.left, *problem.right)
        found = ranges.new_range(is_empty=is_empty) if integers.finds_range else {}
        results = emit_product(builder, problem, schedule, {**tensors, **found}, integers.tail.result)
        return [*results, *found.values()]


def write_integers(
    emitter: Emitter,
    op_type: str,
    attributes: Iterable[ir.Attr],
    integers: Integers,
    operands: Mapping[str, ir.Value],
) -> list[ir.Value]:
    x, zero = operands["x"], operands.get("x_zero")
    if integers.quantizes_input:
        x = emitter.op("QuantizeLinear", [x, operands["x_scale"], zero])
    sums = emitter.op(op_type, [x, operands["weights"], zero, operands.get("weight_zeros")], attributes)
    if integers.has_bias:
        sums = emitter.op("Add", [sums, operands["bias"]])
    y = chains.write(emitter, integers.tail, {**operands, "x0": sums})
    return [y, *(emitter.several("DynamicQuantizeLinear", [y], 3)[1:] if integers.finds_range else ())]


def emit_layer(
    builder: Builder, problem: IntegerConvProblem, schedule: ConvSchedule, tensors: Tensors
) -> list[Tensor]:
    y = builder.result(problem.result_shape, problem.integers.tail.result)
    found = ranges.new_range(is_empty=not y.size) if problem.integers.finds_range else {}
    return [schedule.emit(builder, {**spread(problem, tensors), **found}, y), *found.values()]


def _longer(layer: Operation[Any], channels: Channels, scope: Scope) -> list[Operation[Any]]:
    """With its bias and each of its tails, longest first."""
    biased = _with_bias(layer, channels, scope)
    return [*filter(None, [biased]), *_with_tails(biased or layer, channels, scope)][::-1]


def _quantizing_cost(layer: ConvProblem, target: Target) -> float:
    """As a launch of its own, which reads floats and writes bytes."""
    return costs.cycles(StreamWork("elementwise", "int8", 5 * math.prod(layer.input_shape)), target)


def _with_quantizing(layer: Operation[Any], scope: Scope) -> Operation[Any] | None:
    levels = layer.operands["x"]
    node = levels.producer()
    if not (
        scope.is_free(node, "QuantizeLinear")
        and sole_reader(levels)
        and layer.problem.integers.weights_are_known
    ):
        return None
    if not _is_dynamic(node, layer) and not _is_of_a_picture(node, layer):
        return None
    inputs = read_inputs(node, "x x_scale x_zero")
    return _changed(
        replace(layer, operands={**layer.operands, **inputs}, nodes=(node, *layer.nodes)),
        quantizes_input=True,
    )


def _is_dynamic(node: ir.Node, layer: Operation[Any]) -> bool:
    """Whether it quantizes by the range that x has in this run, so that x has to be there as floats."""
    zero = layer.operands.get("x_zero")
    finder = zero.producer() if zero else None
    if finder is None or not is_op(finder, "DynamicQuantizeLinear"):
        return False
    return (*node.inputs,) == (finder.inputs[0], *finder.outputs[1:])


def _is_of_a_picture(node: ir.Node, layer: Operation[Any]) -> bool:
    """Whether a halo would quantize each pixel once, and no chain before it could have."""
    problem, (x, scale, zero) = layer.problem, (input_at(node, index) for index in range(3))
    if not isinstance(problem, IntegerConvProblem) or not halo.suits_picture(problem):
        return False
    if not (x and scale and zero and x.dtype == scale.dtype == ir.DataType.FLOAT) or (
        (source := x.producer()) and chains.is_link(source)
    ):
        return False
    low, high = chains.ORDINARY_SCALES
    is_plain = not node.attributes.get_int("block_size") and not node.attributes.get_int("precision")
    has_its_zero = scalar(zero) is not None and scalar(zero) == scalar(layer.operands.get("x_zero"))
    return is_plain and has_its_zero and low < (scalar(scale) or 0) < high


def _with_bias(layer: Operation[Any], channels: Channels, scope: Scope) -> Operation[Any] | None:
    sums = layer.anchor.outputs[0]
    if not scope.is_free(node := sole_reader(sums), "Add") or not channels.rank:
        return None
    bias = node.inputs[node.inputs[0] is sums]
    if bias is None or bias.dtype != ir.DataType.INT32 or channels.read(bias) is None:
        return None
    longer = replace(layer, operands={**layer.operands, "bias": bias}, nodes=(*layer.nodes, node))
    return _changed(longer, has_bias=True)


def _with_tails(layer: Operation[Any], channels: Channels, scope: Scope) -> Iterator[Operation[Any]]:
    """Shortest first."""
    for tail in match_tails(layer.nodes[-1].outputs[0], channels, scope) if channels.rank else ():
        longer = replace(
            layer, operands={**layer.operands, **tail.operands}, nodes=(*layer.nodes, *tail.nodes)
        )
        longer = _changed(longer, tail=tail.chain, per_channel=tail.per_channel, per_element=tail.per_element)
        yield longer
        *earlier, last = longer.nodes
        for node in last.outputs[0].consumers():
            if scope.is_free(node, "DynamicQuantizeLinear") and node.graph is last.graph and is_range(node):
                ranged = replace(longer, nodes=(*earlier, node, last), other_results=(*node.outputs[1:],))
                yield _changed(ranged, finds_range=True)


def _changed(operation: Operation[Any], **changes: Any) -> Operation[Any]:
    integers = replace(operation.problem.integers, **changes)
    return replace(operation, problem=replace(operation.problem, integers=integers))
