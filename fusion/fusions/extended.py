"""A convolution with a prologue, gates, a shortcut, a late activation, a pool or a mean."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np
import onnx_ir as ir

from fusion.algebra.blocks import CONV_BLOCK, ExtendedProblem, Shortcut, operands_of
from fusion.algebra.epilogue import Epilogue
from fusion.algebra.problems import POINTWISE
from fusion.fusions import blocks
from fusion.fusions.activations import match_activation
from fusion.fusions.blocks import Layer
from fusion.fusions.epilogues import write_epilogue
from fusion.fusions.prologues import match_prologue
from fusion.fusions.protocol import Fusion, Match, Operation, Scope
from fusion.graph.affine import Channels, narrowed
from fusion.graph.domains import is_conv
from fusion.graph.editing import constant, constant_tensor, loose_constant, sole_reader
from fusion.graph.emitter import Emitter
from fusion.graph.sizes import dims_of, same_shape
from fusion.kernels import conv, costs
from fusion.kernels.builder import Builder
from fusion.kernels.conv import ConvSchedule, Schedules
from fusion.kernels.tensor import Tensor, Tensors
from fusion.kernels.work import StreamWork
from fusion.targets import Target

_Block: TypeAlias = Operation[ExtendedProblem]


class Extended(Fusion[ExtendedProblem, ConvSchedule]):
    kind = ExtendedProblem.kind
    reported_as = CONV_BLOCK
    anchors = ("Conv",)
    takes_fused_nodes = True
    examples = (
        """(float[2, 8, 5, 4] x, float[8, 8, 1, 1] E, float[8] G, float[8] B, float[8] M, float[8, 8, 3, 3] W)
            => (y, e) <float[8] v = {1, 2, 3, 4, 1, 2, 3, 4}> {
            e = Conv(x, E)  b = BatchNormalization(e, G, B, M, v)  r = Relu(b)
            y = Conv<pads = [1, 1, 1, 1]>(r, W) }""",
        """(float[n, 8, 4, 3] x, float[n, 16, 7, 6] u, float[24, 8, 1, 1] W, float[24] B,
            float[24, 16, 1, 1] V, float[24] C) => (y) {
            c = Conv(x, W, B)  p = Conv<strides = [2, 2]>(u, V, C)  s = Add(c, p)  y = Relu(s) }""",
        """(float[3, 3, 5, 3] x, float[3, 3, 1, 1] g, float[16, 3, 1, 1] G,
            float[16, 3, 1, 1] E, float[12, 16, 1, 1] W) => (y) {
            s = Conv(g, G)  e = Conv(x, E)  m = Mul(s, e)  y = Conv(m, W) }""",
        """(float[1, 3, 19, 16] x, float[16, 3, 3, 3] W, float[16] B) => (y) {
            c = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, W, B)  r = Relu(c)
            y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(r) }""",
    )

    def is_anchor(self, node: ir.Node) -> bool:
        return is_conv(node)

    def match(self, node: ir.Node, scope: Scope) -> Match[ExtendedProblem] | None:
        """Every choice among its extensions."""
        if (least := block_at(node, scope)) is None:
            return None
        found = [least]
        for extend in (with_shortcut, with_prologue, with_gates, blocks.with_pool, _with_means):
            found = [each for block in found for each in (extend(block, scope), block) if each]
        candidates = [
            replace(each, nodes=scope.in_order(each.nodes)) for each in found if len(each.nodes) > 1
        ]
        candidates.sort(key=lambda each: -len(each.nodes))
        return Match("the block ends there", candidates) if candidates else None

    def reference(self, emitter: Emitter, operation: _Block) -> list[ir.Value]:
        y = write_extended(emitter, operation.problem, operation.operands)
        return blocks.with_means(emitter, y, operation.problem.finds_means)

    def schedules(self, problem: ExtendedProblem, target: Target, among: Schedules = ()) -> Schedules:
        return conv.schedules(problem, target, among)

    def samples(self, problem: ExtendedProblem) -> Iterable[ExtendedProblem]:
        return conv.samples(problem)

    def why_apart(self, problem: ExtendedProblem, target: Target) -> str | None:
        return why_apart(problem, target)

    def emit(
        self, builder: Builder, problem: ExtendedProblem, schedule: ConvSchedule, tensors: Tensors
    ) -> list[Tensor]:
        *means, y = results = blocks.results_of(
            builder, problem.result_shape, problem.dtype, problem.finds_means
        )
        schedule.emit(builder, {**tensors, **dict(zip(["means"], means, strict=False))}, y)
        return results


def write_extended(emitter: Emitter, problem: ExtendedProblem, given: Mapping[str, ir.Value]) -> ir.Value:
    """But for its means."""
    operands = dict(given)
    layer, own, single = problem.layer, np.dtype(problem.dtype), np.dtype(np.float32)
    if problem.prologue:
        factors = dict(operands_of("input", operands))
        steps = replace(problem.prologue, scale=True, shift=True, activates_last=True)
        x = write_epilogue(emitter, emitter.cast(operands["x"], own, single), steps, factors, single.name, 2)
        operands["x"] = emitter.cast(x, single, own)
    if problem.has_gates:
        operands["x"] = emitter.op("Mul", [operands["x"], operands["input_gates"]])
    if problem.shortcut:
        window = blocks.window_attributes(replace(POINTWISE, strides=problem.shortcut.strides))
        operands["z"] = emitter.op("Conv", [operands["shortcut_x"], operands["shortcut_weights"]], window)
        layer = replace(layer, epilogue=replace(layer.epilogue, z=True))
    y = blocks.write_layer(emitter, layer, operands)
    if problem.pool:
        y = blocks.write_pool(emitter, y, problem.pool)
    return y


def block_at(node: ir.Node | None, scope: Scope) -> _Block | None:
    """The layer with no addition, but for a late activation: that costs nothing."""
    if (layer := blocks.layer_at(node, scope)) is None:
        return None
    alone = _Block(_extended(layer.problem), layer.operands, layer.anchor, (layer.anchor,))
    return _with_late_activation(alone, scope) or alone


_extended = functools.lru_cache(maxsize=1024)(ExtendedProblem.of)


def _grown(block: _Block, nodes: Sequence[ir.Node], operands: dict[str, ir.Value], **changes: Any) -> _Block:
    """The nodes come before its own."""
    return _Block(replace(block.problem, **changes), operands, block.anchor, (*nodes, *block.nodes))


def _with_late_activation(block: _Block, scope: Scope) -> _Block | None:
    problem, own = block.problem, block.problem.epilogue
    if own.activation or own.residual or not (own.scale or own.shift):
        return None
    dtype = ir.DataType.from_numpy(np.dtype(problem.dtype))
    found = match_activation(blocks.result_of(block), Channels(problem.filters, 4), dtype)
    if found is None or found.slope is not None:
        return None
    epilogue = replace(own, activation=found.name, parameters=found.parameters, activates_last=True)
    return replace(block, problem=replace(problem, epilogue=epilogue), nodes=(*block.nodes, *found.nodes))


def with_shortcut(block: _Block, scope: Scope) -> _Block | None:
    """Where Z is a bare convolution's result, and either of the two is 1x1."""
    z = block.operands.get("z")
    other = blocks.layer_at(z.producer(), scope) if z and sole_reader(z) is block.anchor else None
    if other is None or replace(other.problem.epilogue, bias=False) != Epilogue():
        return None
    own: Layer = Operation(block.problem.layer, block.operands, block.anchor, ())
    main, short = (own, other) if blocks.is_pointwise(other.problem, may_stride=True) else (other, own)
    given = [it.operands[role] for it in (main, short) for role in ("weights", "bias") if role in it.operands]
    if not blocks.is_pointwise(short.problem, may_stride=True) or not all(map(constant_tensor, given)):
        return None
    operands = {role: value for role, value in block.operands.items() if role != "z"}
    for role in ("x", "weights"):
        operands |= {role: main.operands[role], f"shortcut_{role}": short.operands[role]}
    if biases := [it for each in (main, short) if (it := constant(each.operands.get("bias"))) is not None]:
        dtype = ir.DataType.from_numpy(biases[0].dtype)
        if (bias := narrowed(np.array(biases, np.float64).sum(0), dtype)) is None:
            return None
        operands["bias"] = loose_constant(bias)
    epilogue = replace(block.problem.epilogue, bias=bool(biases), z=False)
    shortcut = Shortcut(short.problem.channels, short.problem.window.strides)
    problem = replace(_extended(main.problem), epilogue=epilogue, shortcut=shortcut)
    return _Block(problem, operands, block.anchor, (other.anchor, *block.nodes))


def with_prologue(block: _Block, scope: Scope) -> _Block | None:
    problem, x = block.problem, block.operands["x"]
    if problem.shortcut or sole_reader(x) is not block.anchor:
        return None
    if (found := match_prologue(x, Channels(problem.channels, 4))) is None:
        return None
    operands = {
        "x": found.x,
        "input_scale": loose_constant(found.scale),
        "input_shift": loose_constant(found.shift),
    }
    return _grown(block, found.nodes, {**block.operands, **operands}, prologue=found.activation)


def with_gates(block: _Block, scope: Scope) -> _Block | None:
    """Where a 1x1 layer's input is a product with one number for each plane, as after squeeze-and-excite."""
    problem, product = block.problem, block.operands["x"]
    node, dims = product.producer(), dims_of(product)
    if problem.has_additions or problem.window != POINTWISE or not dims or not scope.is_free(node, "Mul"):
        return None
    for x, gates in itertools.permutations(filter(None, node.inputs), 2):
        is_per_plane = dims_of(gates) == (*dims[:2], 1, 1)
        if is_per_plane and same_shape(x, product) and sole_reader(product) is block.anchor:
            return _grown(block, [node], {**block.operands, "x": x, "input_gates": gates}, has_gates=True)
    return None


def _with_means(block: _Block, scope: Scope) -> _Block | None:
    problem, y = block.problem, blocks.result_of(block)
    if problem.shortcut or problem.pool or problem.has_gates or (node := blocks.mean_of(y, scope)) is None:
        return None
    return _Block(
        replace(problem, finds_means=True), block.operands, block.anchor, (*block.nodes, node), (y,)
    )


def why_apart(problem: ExtendedProblem, target: Target) -> str | None:
    pairs = (
        (blocks.least_cost(each, target), min(_costs_apart(each, target), default=math.inf))
        for each in conv.samples(problem)
    )
    return blocks.why_no_gain(problem, pairs)


def _costs_apart(problem: ExtendedProblem, target: Target) -> Iterator[float]:
    """With each extension in turn as a launch of its own."""

    def streaming(kernel: Literal["elementwise", "pool"], *shapes: tuple[int, ...]) -> float:
        return costs.cycles(StreamWork(kernel, problem.result_type, sum(map(math.prod, shapes))), target)

    def without(**changes: Any) -> float:
        return blocks.least_cost(replace(problem, **changes), target)

    if problem.prologue:
        yield without(prologue=None) + streaming("elementwise", problem.input_shape, problem.input_shape)
    if problem.has_gates:
        yield without(has_gates=False) + streaming("elementwise", problem.input_shape, problem.input_shape)
    if problem.shortcut:
        shortcut = blocks.least_cost(problem.shortcut_layer, target)
        yield without(shortcut=None, epilogue=replace(problem.epilogue, z=True)) + shortcut
    if problem.pool:
        yield without(pool=None) + streaming("pool", problem.output_shape, problem.result_shape)
    if problem.finds_means:
        yield without(finds_means=False) + blocks.mean_cost(problem.dtype, problem.output_shape, target)
