"""Two 1x1 layers in a row. Others may read what lies between them, as the next residual does."""

import functools
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from fusion.algebra.blocks import CONV_BLOCK, ExtendedProblem, PairProblem, named, operands_of
from fusion.fusions import blocks, chains, extended
from fusion.fusions.protocol import Fusion, Match, Operation, Scope
from fusion.graph.domains import is_conv
from fusion.graph.editing import constant_tensor, escapee
from fusion.graph.emitter import Emitter
from fusion.kernels import conv, pair
from fusion.kernels.builder import Builder
from fusion.kernels.pair import PairSchedule
from fusion.kernels.tensor import Tensor, Tensors
from fusion.targets import Target

_Layer = Operation[ExtendedProblem]
_Schedules = Iterable[PairSchedule]
_MOST_STEPS = 12
"""From one layer to the next."""


class Pair(Fusion[PairProblem, PairSchedule]):
    kind = PairProblem.kind
    reported_as = CONV_BLOCK
    anchors = ("Conv",)
    takes_fused_nodes = True
    examples = (
        """(float[n, 40, 5, 4] x, float[40, 40, 1, 1] W, float[40] B,
            float[12, 40, 1, 1] V, float[12] C) => (y, r) {
            c = Conv(x, W, B)  s = Add(c, x)  r = Relu(s)  d = Conv(r, V, C)  y = Relu(d) }""",
        """(float[2, 8, 4, 3] x, float[2, 16, 7, 6] u, float[8, 8, 1, 1] W, float[8, 16, 1, 1] P, float[8] G,
            float[8] B, float[8] M, float[16, 8, 1, 1] V) => (y) <float[8] v = {1, 2, 3, 4, 1, 2, 3, 4}> {
            c = Conv(x, W)  p = Conv<strides = [2, 2]>(u, P)  s = Add(c, p)
            b = BatchNormalization(s, G, B, M, v)  r = Relu(b)  y = Conv(r, V) }""",
    )

    def is_anchor(self, node: ir.Node) -> bool:
        return is_conv(node)

    def match(self, node: ir.Node, scope: Scope) -> Match[PairProblem] | None:
        """It displaces no other block: it takes a shortcut in, and leaves the layer that has a prologue."""
        if (first := extended.block_at(node, scope)) is None:
            return None
        first = extended.with_shortcut(first, scope) or first
        is_prepared = extended.with_prologue(first, scope) or extended.with_gates(first, scope)
        if is_prepared or not _is_product(first):
            return None
        candidates = [_operation(first, each, scope) for each in _seconds(blocks.result_of(first), scope)]
        return Match("the block ends there", candidates) if candidates else None

    def reference(self, emitter: Emitter, operation: Operation[PairProblem]) -> list[ir.Value]:
        results, operands = [operation.operands["x"]], operation.operands
        for name, layer in operation.problem.layers.items():
            own = {"x": results[0], **dict(operands_of(name, operands))}
            results.insert(0, extended.write_extended(emitter, layer, own))
        return results[: 1 + operation.problem.keeps_first]

    def schedules(self, problem: PairProblem, target: Target, among: _Schedules = ()) -> _Schedules:
        for each in problem.layers.values():
            conv.check(each)
        if problem.is_static:
            return pair.schedules(problem, target, among)
        best = (_best(each, target) for each in self.samples(problem))
        return list({each.kernel: each for each in best}.values())

    def samples(self, problem: PairProblem) -> Iterable[PairProblem]:
        return (problem.at(each.batch, each.size) for each in conv.samples(problem.first))

    def why_apart(self, problem: PairProblem, target: Target) -> str | None:
        pairs = (
            (_best(each, target).cost, sum(blocks.least_cost(it, target) for it in each.layers.values()))
            for each in self.samples(problem)
        )
        return blocks.why_no_gain(problem.first, pairs)

    def emit(
        self, builder: Builder, problem: PairProblem, schedule: PairSchedule, tensors: Tensors
    ) -> list[Tensor]:
        dtype = tensors["x"].dtype
        y, kept = builder.result(problem.result_shape, dtype), {}
        if problem.keeps_first:
            kept["first_y"] = builder.result(problem.first.output_shape, dtype, output=1)
        schedule.emit(builder, {**tensors, **kept}, y)
        return [y, *kept.values()]


def _is_product(layer: _Layer) -> bool:
    return blocks.is_pointwise(layer.problem) and constant_tensor(layer.operands["weights"]) is not None


def _seconds(y: ir.Value, scope: Scope) -> Iterator[_Layer]:
    """The 1x1 layers that read it, or what a prologue makes of it. No node gives their other operands."""
    for reader in y.consumers():
        node: ir.Node | None = reader
        for _ in range(_MOST_STEPS):
            if node and chains.is_link(node):
                node = next(iter(node.outputs[0].consumers()), None)
        layer = extended.block_at(node, scope) if node and node.graph is y.graph else None
        if layer and node is not reader:
            layer = extended.with_prologue(layer, scope)
        if layer is None or layer.operands["x"] is not y or not _is_product(layer):
            continue
        is_fed = any(it.producer() for role, it in layer.operands.items() if role != "x")
        if not is_fed and not layer.problem.addends and not blocks.mean_of(blocks.result_of(layer), scope):
            yield layer


def _operation(first: _Layer, second: _Layer, scope: Scope) -> Operation[PairProblem]:
    nodes = (*scope.in_order(first.nodes), *scope.in_order(second.nodes))
    kept = (blocks.result_of(first),) if escapee(nodes, nodes[-1].outputs) else ()
    problem = PairProblem(first.problem.dtype, first.problem, second.problem, bool(kept))
    operands = {**named("first", first.operands), **named("second", second.operands)}
    del operands["first_x"], operands["second_x"]
    problem = problem.at(first.problem.batch, first.problem.size)
    return Operation(problem, {"x": first.operands["x"], **operands}, first.anchor, nodes, kept)


@functools.lru_cache(maxsize=1024)
def _best(problem: PairProblem, target: Target) -> PairSchedule:
    return min(pair.schedules(problem, target), key=lambda each: each.cost)
