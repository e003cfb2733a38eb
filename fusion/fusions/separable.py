"""A depthwise convolution with the 1x1 layer before it, the one after it, or both; or with its mean."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import onnx_ir as ir

from fusion.algebra.blocks import CONV_BLOCK, SeparableProblem, operands_of
from fusion.algebra.problems import ConvProblem
from fusion.algebra.types import FLOATS
from fusion.errors import UnsupportedError
from fusion.fusions import blocks
from fusion.fusions.blocks import Layer
from fusion.fusions.protocol import Fusion, Match, Operation, Scope
from fusion.graph.domains import is_conv
from fusion.graph.editing import sole_reader
from fusion.graph.emitter import Emitter
from fusion.kernels import conv, separable
from fusion.kernels.builder import Builder
from fusion.kernels.depthwise import is_depthwise
from fusion.kernels.separable import SeparableSchedule
from fusion.kernels.tensor import Tensor, Tensors
from fusion.targets import Target

_Schedules = Iterable[SeparableSchedule]


class Separable(Fusion[SeparableProblem, SeparableSchedule]):
    kind = SeparableProblem.kind
    reported_as = CONV_BLOCK
    anchors = ("Conv",)
    takes_fused_nodes = True
    examples: ClassVar[Sequence[str]] = (
        """(float[1, 8, 7, 6] x, float[24, 8, 1, 1] E, float[24] B, float[24, 1, 3, 3] D,
            float[8, 24, 1, 1] P) => (y) {
            e = Conv(x, E, B)  a = Relu(e)  d = Conv<group = 24, pads = [1, 1, 1, 1]>(a, D)  r = Relu(d)
            p = Conv(r, P)  y = Add(p, x) }""",
        """(float[2, 8, 9, 9] x, float[16, 8, 1, 1] E, float[16, 1, 5, 5] D, float[16] B) => (y, m) {
            e = Conv(x, E)  d = Conv<group = 16, strides = [2, 2], auto_pad = "SAME_UPPER">(e, D, B)
            s = Sigmoid(d)  y = Mul(d, s)  m = GlobalAveragePool(y) }""",
    )

    def is_anchor(self, node: ir.Node) -> bool:
        return is_conv(node) and getattr(node.attributes.data.get("group"), "value", 1) != 1

    def match(self, node: ir.Node, scope: Scope) -> Match[SeparableProblem] | None:
        depthwise = self.layer_at(node, scope)
        if depthwise is None or not is_depthwise(depthwise.problem) or depthwise.problem.addends:
            return None
        x, result = depthwise.operands["x"], blocks.result_of(depthwise)
        before = self.layer_giving(x, scope) if sole_reader(x) is node else None
        reader = sole_reader(result)
        after = self.layer_at(reader, scope) if reader and reader.graph is node.graph else None
        if before and (not _joins(before.problem, depthwise.problem) or before.problem.addends):
            before = None
        if after and (not _joins(after.problem, depthwise.problem) or after.operands["x"] is not result):
            after = None
        ending = after or (blocks.mean_of(result, scope) if depthwise.problem.dtype in FLOATS else None)
        pairs = dict.fromkeys([(before, ending), (before, None), (None, ending)])
        candidates = [_operation(depthwise, *each, self.problem_of) for each in pairs if any(each)]
        return Match("the block ends there", candidates) if candidates else None

    def layer_at(self, node: ir.Node | None, scope: Scope) -> Layer | None:
        return blocks.layer_at(node, scope)

    def layer_giving(self, value: ir.Value, scope: Scope) -> Layer | None:
        return blocks.layer_at(value.producer(), scope)

    def problem_of(self, layers: Mapping[str, ConvProblem], finds_means: bool) -> SeparableProblem:
        return SeparableProblem(layers["depthwise"].dtype, **layers, finds_means=finds_means)

    def write_layer(self, emitter: Emitter, layer: ConvProblem, operands: Mapping[str, ir.Value]) -> ir.Value:
        return blocks.write_layer(emitter, layer, operands)

    def reference(self, emitter: Emitter, operation: Operation[SeparableProblem]) -> list[ir.Value]:
        y = operation.operands["x"]
        for name, layer in operation.problem.layers.items():
            y = self.write_layer(emitter, layer, {"x": y, **dict(operands_of(name, operation.operands))})
        return blocks.with_means(emitter, y, operation.problem.finds_means)

    def schedules(self, problem: SeparableProblem, target: Target, among: _Schedules = ()) -> _Schedules:
        if problem.is_static:
            return separable.schedules(problem, target, among)
        best = (_best(each, target) for each in self.samples(problem))
        return list({each.kernel: each for each in best}.values())

    def samples(self, problem: SeparableProblem) -> Iterable[SeparableProblem]:
        return (problem.at(it.input_shape[0], it.input_shape[2:]) for it in conv.samples(problem.depthwise))

    def why_apart(self, problem: SeparableProblem, target: Target) -> str | None:
        pairs = ((_best(each, target).cost, _cost_apart(each, target)) for each in self.samples(problem))
        return blocks.why_no_gain(problem.depthwise, pairs)

    def emit(
        self, builder: Builder, problem: SeparableProblem, schedule: SeparableSchedule, tensors: Tensors
    ) -> list[Tensor]:
        *means, y = results = blocks.results_of(
            builder, problem.result_shape, problem.last.result_type, problem.finds_means
        )
        schedule.emit(builder, {**tensors, **dict(zip(["means"], means, strict=False))}, y)
        return results


def _joins(neighbour: ConvProblem, depthwise: ConvProblem) -> bool:
    return blocks.is_pointwise(neighbour) and neighbour.input_type == depthwise.input_type


def _operation(
    depthwise: Layer,
    before: Layer | None,
    ending: Layer | ir.Node | None,
    problem_of: Callable[[Mapping[str, ConvProblem], bool], SeparableProblem],
) -> Operation[SeparableProblem]:
    after, mean = (None, ending) if isinstance(ending, ir.Node) else (ending, None)
    named = {"expansion": before, "depthwise": depthwise, "projection": after}
    layers = {name: layer for name, layer in named.items() if layer}
    operands = {"x": (before or depthwise).operands["x"]}
    for name, layer in layers.items():
        operands |= {f"{name}_{role}": value for role, value in layer.operands.items() if role != "x"}
    problem = problem_of({name: layer.problem for name, layer in layers.items()}, bool(mean))
    if problem.depthwise.is_static:
        problem = problem.at(problem.depthwise.input_shape[0], problem.depthwise.input_shape[2:])
    nodes = (*(node for layer in layers.values() for node in layer.nodes), *filter(None, [mean]))
    return Operation(problem, operands, depthwise.anchor, nodes, (depthwise.anchor.outputs[0],) * bool(mean))


@functools.lru_cache(maxsize=1024)
def _best(problem: SeparableProblem, target: Target) -> SeparableSchedule:
    return min(separable.schedules(problem, target), key=lambda each: each.cost)


def _cost_apart(problem: SeparableProblem, target: Target) -> float:
    """The least of all ways to take more than one launch."""
    first, last = problem.expansion, problem.projection
    mean = blocks.mean_cost(problem.dtype, problem.result_shape, target)
    starts = [(problem, 0.0)] + (
        [(replace(problem, expansion=None), blocks.least_cost(first, target))] if first else []
    )
    ends = [0.0]
    if last or problem.finds_means:
        ends.append(blocks.least_cost(last, target) if last else mean)
    return min(
        before
        + after
        + _least_cost(replace(rest, projection=None, finds_means=False) if after else rest, target)
        for (rest, before), after in itertools.product(starts, ends)
        if before or after
    )


def _least_cost(problem: SeparableProblem, target: Target) -> float:
    if len(problem.layers) == 1 and not problem.finds_means:
        return blocks.least_cost(problem.depthwise, target)
    try:
        return _best(problem, target).cost
    except UnsupportedError:
        return math.inf
