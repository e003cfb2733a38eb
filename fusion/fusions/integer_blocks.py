"""Blocks of layers of integers. Each layer has its longest tail, and rounds as it would by itself."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import onnx_ir as ir

from fusion.algebra.blocks import (
    CONV_BLOCK,
    ExtendedProblem,
    IntegerExtendedProblem,
    IntegerSeparableProblem,
    SeparableProblem,
    Shortcut,
    named,
    operands_of,
)
from fusion.algebra.integers import LEVELS, IntegerConvProblem, Integers
from fusion.algebra.problems import POINTWISE, ConvProblem
from fusion.errors import FusionError
from fusion.fusions import blocks, chains, extended
from fusion.fusions.blocks import Layer
from fusion.fusions.integer_layers import IntegerConv, emit_layer, write_integers
from fusion.fusions.protocol import Fusion, Match, Operation, Scope
from fusion.fusions.separable import Separable
from fusion.graph.editing import constant_tensor, escapee, is_op
from fusion.graph.emitter import Emitter
from fusion.graph.reading import checking_attributes
from fusion.kernels import conv
from fusion.kernels.builder import Builder
from fusion.kernels.conv import ConvSchedule, Schedules
from fusion.kernels.tensor import Tensor, Tensors
from fusion.targets import Target

_Layer: TypeAlias = Operation[IntegerConvProblem]
_Block: TypeAlias = Operation[IntegerExtendedProblem]
_RESULTS = (*LEVELS, "float32")

_SCALES = "float s = {0.02}, float w = {0.004}, float t = {0.03}, uint8 z = {121}, uint8 o = {7}"


class IntegerSeparable(Separable):
    kind = IntegerSeparableProblem.kind
    anchors = ("ConvInteger",)
    takes_fused_nodes = False
    examples = (
        f"""(uint8[1, 8, 7, 6] x, uint8[48, 8, 1, 1] E, int32[48] B, uint8[48, 1, 3, 3] D,
            uint8[8, 48, 1, 1] P) => (y) <{_SCALES}> {{
            e = QLinearConv(x, s, z, E, w, z, t, o, B)
            d = QLinearConv<group = 48, pads = [1, 1, 1, 1]>(e, t, o, D, w, z, t, z, B)
            p = QLinearConv(d, t, z, P, w, z, t, z)
            f = DequantizeLinear(p, t, z)  g = DequantizeLinear(x, s, z)  y = Add(f, g) }}""",
    )

    def is_anchor(self, node: ir.Node) -> bool:
        return is_op(node, "ConvInteger") and getattr(node.attributes.data.get("group"), "value", 1) != 1

    def protected(self, node: ir.Node, scope: Scope) -> Sequence[ir.Node]:
        return ()

    def layer_at(self, node: ir.Node | None, scope: Scope) -> Layer | None:
        return _if_static(next(iter(_layers_at(node, scope)), None))

    def layer_giving(self, value: ir.Value, scope: Scope) -> Layer | None:
        return _if_static(_layer_giving(value, scope))

    def problem_of(self, layers: Mapping[str, ConvProblem], finds_means: bool) -> SeparableProblem:
        own = [each for each in layers.values() if isinstance(each, IntegerConvProblem)]
        alike = dict(zip(layers, _alike(own), strict=True))
        return IntegerSeparableProblem("int8", **alike, finds_means=finds_means)

    def write_layer(self, emitter: Emitter, layer: ConvProblem, operands: Mapping[str, ir.Value]) -> ir.Value:
        assert isinstance(layer, IntegerConvProblem)
        return _write(emitter, layer, layer.integers, operands)[0]


class IntegerExtended(Fusion[IntegerExtendedProblem, ConvSchedule]):
    kind = IntegerExtendedProblem.kind
    reported_as = CONV_BLOCK
    anchors = ("ConvInteger",)
    examples = (
        f"""(uint8[n, 16, 4, 3] x, uint8[n, 32, 7, 6] u, uint8[24, 16, 1, 1] W, int32[24] B,
            uint8[24, 32, 1, 1] V) => (y) <{_SCALES}> {{
            c = QLinearConv(x, s, z, W, w, z, t, z, B)
            p = QLinearConv<strides = [2, 2]>(u, s, z, V, w, z, t, z)
            f = DequantizeLinear(c, t, z)  g = DequantizeLinear(p, t, z)  y = Add(f, g) }}""",
        f"""(float[1, 3, 19, 16] x, uint8[16, 3, 3, 3] W, int32[16] B) => (y) <{_SCALES}> {{
            q = QuantizeLinear(x, s, z)
            c = QLinearConv<strides = [2, 2], pads = [1, 1, 1, 1]>(q, s, z, W, w, z, t, o, B)
            y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(c) }}""",
    )

    def match(self, node: ir.Node, scope: Scope) -> Match[IntegerExtendedProblem] | None:
        if not (layers := _layers_at(node, scope)):
            return None
        pooled = blocks.with_pool(_as_block(layers[0]), scope) if _stays_inside(layers[0]) else None
        candidates = [pooled] if pooled else sorted(_with_shortcuts(layers, scope), key=_has_window)
        return Match("the block ends there", candidates) if candidates else None

    def protected(self, node: ir.Node, scope: Scope) -> Sequence[ir.Node]:
        return ()

    def reference(self, emitter: Emitter, operation: _Block) -> list[ir.Value]:
        problem, operands = operation.problem, dict(operation.operands)
        if (shortcut := problem.shortcut) and shortcut.integers:
            layer = replace(problem.layer, window=replace(POINTWISE, strides=shortcut.strides))
            own = dict(operands_of("shortcut", operands))
            [operands[shortcut.role]] = _write(emitter, layer, shortcut.integers, own)
        y, *others = _write(emitter, problem, problem.integers, operands)
        return [blocks.write_pool(emitter, y, problem.pool) if problem.pool else y, *others]

    def schedules(self, problem: IntegerExtendedProblem, target: Target, among: Schedules = ()) -> Schedules:
        return conv.schedules(problem, target, among)

    def samples(self, problem: IntegerExtendedProblem) -> Iterable[IntegerExtendedProblem]:
        return conv.samples(problem)

    def why_apart(self, problem: IntegerExtendedProblem, target: Target) -> str | None:
        return extended.why_apart(problem, target)

    def emit(
        self, builder: Builder, problem: IntegerExtendedProblem, schedule: ConvSchedule, tensors: Tensors
    ) -> list[Tensor]:
        return emit_layer(builder, problem, schedule, tensors)


def _layers_at(node: ir.Node | None, scope: Scope) -> list[_Layer]:
    """If it is a free 2-D layer with constant weights: with each of its tails, longest first."""
    if not scope.is_free(node, "ConvInteger"):
        return []
    try:
        with checking_attributes():
            found = IntegerConv().match(node, scope).candidates
        for each in found[:1]:
            conv.check(each.problem)
    except FusionError:
        return []
    return [it for it in found if it.problem.window.rank == 2 and it.problem.integers.weights_are_known]


def _layer_giving(value: ir.Value, scope: Scope) -> _Layer | None:
    layers = (layer for node in _anchors_before(value) for layer in _layers_at(node, scope))
    return next((each for each in layers if blocks.result_of(each) is value), None)


def _anchors_before(value: ir.Value) -> Iterator[ir.Node]:
    """Those whose tails may reach it, nearest first."""
    nodes = [*filter(None, [value.producer()])]
    for node in nodes:
        if is_op(node, "ConvInteger"):
            yield node
        elif chains.is_link(node) and len(nodes) <= 2 * chains.MAX_NODES:
            nodes += [each for each in node.predecessors() if each not in nodes]


def _if_static(layer: _Layer | None) -> Layer | None:
    """A range takes all of a tensor, which no block has."""
    if layer is None or layer.problem.integers.quantizes_input or layer.problem.integers.finds_range:
        return None
    zero = layer.operands.get("x_zero")
    if (zero and constant_tensor(zero) is None) or layer.problem.result_type not in _RESULTS:
        return None
    return Operation(layer.problem, layer.operands, layer.anchor, layer.nodes)


def _stays_inside(layer: _Layer) -> bool:
    """Whether its results can, on their way to a pool or another layer's tail."""
    problem = layer.problem
    return problem.result_type in _RESULTS and not problem.addends and not problem.integers.finds_range


def _alike(layers: Sequence[IntegerConvProblem]) -> list[IntegerConvProblem]:
    """One kernel takes off the weights' zero points for all its layers, or for none."""
    has_zeros = any(each.integers.has_weight_zeros for each in layers)
    return [replace(each, integers=replace(each.integers, has_weight_zeros=has_zeros)) for each in layers]


@functools.lru_cache(maxsize=1024)
def _extended(problem: IntegerConvProblem) -> IntegerExtendedProblem:
    whole = ExtendedProblem.of(problem)
    assert isinstance(whole, IntegerExtendedProblem)
    return whole


def _as_block(layer: _Layer) -> _Block:
    return Operation(_extended(layer.problem), layer.operands, layer.anchor, layer.nodes, layer.other_results)


def _with_shortcuts(layers: Sequence[_Layer], scope: Scope) -> Iterator[_Block]:
    """Where its tail meets another layer's, either may be the shortcut."""
    own = layers[0]
    for role in own.problem.integers.per_element:
        if (other := _layer_giving(own.operands[role], scope)) is None:
            continue
        yield from _joined(own, role, other, own.anchor)
        longest = _layers_at(other.anchor, scope)[0]
        for its_role in longest.problem.integers.per_element:
            shorter = (each for each in layers if blocks.result_of(each) is longest.operands[its_role])
            yield from (block for each in shorter for block in _joined(longest, its_role, each, own.anchor))


def _joined(main: _Layer, role: str, short: _Layer, anchor: ir.Node) -> Iterator[_Block]:
    nodes, others = (*short.nodes, *main.nodes), {**main.operands}
    value = others.pop(role)
    if escapee(nodes, [blocks.result_of(main), *main.other_results]) or value in others.values():
        return
    traits = {(it.integers.levels, it.input_type, it.filters) for it in (main.problem, short.problem)}
    if len(traits) == 1 and _stays_inside(short) and blocks.is_pointwise(short.problem, may_stride=True):
        first, second = _alike([main.problem, short.problem])
        shortcut = Shortcut(second.channels, second.window.strides, second.integers, role)
        problem, operands = replace(_extended(first), shortcut=shortcut), named("shortcut", short.operands)
        yield Operation(problem, others | operands, anchor, nodes, main.other_results)


def _has_window(block: _Block) -> bool:
    """The main layer is quicker without."""
    return not blocks.is_pointwise(block.problem)


def _write(
    emitter: Emitter, layer: ConvProblem, integers: Integers, operands: Mapping[str, ir.Value]
) -> list[ir.Value]:
    return write_integers(emitter, "ConvInteger", blocks.layer_attributes(layer), integers, operands)
