"""Squeeze-and-excite: the two convolutions after a mean, and the Mul that applies their result."""

import functools
import math
import threading
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.algebra.blocks import ExtendedProblem
from fusion.algebra.problems import ExciteProblem
from fusion.algebra.types import FLOATS
from fusion.errors import UsageError
from fusion.fusions import blocks, extended
from fusion.fusions.conv import Conv
from fusion.fusions.protocol import Fusion, Match, Operation, Scope
from fusion.graph.domains import MICROSOFT_DOMAIN, OWN_DOMAIN, is_conv
from fusion.graph.editing import constant_tensor, is_op, sole_reader, why_shared
from fusion.graph.emitter import Emitter
from fusion.graph.reading import check_types, dtype_of
from fusion.graph.sizes import dims_of
from fusion.kernels import conv, costs
from fusion.kernels.builder import Builder
from fusion.kernels.excite import ExciteKernel
from fusion.kernels.tensor import Tensor, Tensors
from fusion.kernels.work import StreamWork
from fusion.targets import Target

_CONV = Conv()
_matching = threading.Lock()
"""A pattern keeps the state of the match that is under way."""


@functools.cache
def _patterns() -> list[Any]:
    """Where conversion to float16 leaves x in float32, there are Casts around the layers."""
    from onnxscript.rewriter import pattern  # Slow to import.

    def layer(op: Any, x: Any, name: str) -> Any:
        own, theirs = map(pattern.OpsetPatternBuilder, (OWN_DOMAIN, MICROSOFT_DOMAIN))
        spellings = (op.Conv, theirs.FusedConv, own.submodule("Conv"))
        return pattern.OrValue([each(x, _allow_other_inputs=True) for each in spellings], name=name)

    def gate(op: Any, x: Any) -> Any:
        means = [op.GlobalAveragePool(x), op.ReduceMean(x, _allow_other_inputs=True)]
        entry = pattern.OrValue(means, name="means")
        y = layer(op, layer(op, pattern.OrValue([entry, op.Cast(entry)]), "hidden"), "gate")
        return pattern.OrValue([y, op.Cast(y)], name="factor")

    orders = (lambda op, x: op.Mul(gate(op, x), x), lambda op, x: op.Mul(x, gate(op, x)))
    return list(map(pattern.Pattern, orders))


class Excite(Fusion[ExciteProblem, ExciteKernel]):
    kind = ExciteProblem.kind
    anchors = ("Mul",)
    takes_fused_nodes = True
    examples = (
        """(float[n, 24, h, w] x, float[6, 24, 1, 1] W, float[6] B, float[24, 6, 1, 1] V) => (y) {
            m = GlobalAveragePool(x)  c = Conv(m, W, B)  s = Sigmoid(c)  a = Mul(c, s)
            e = Conv(a, V)  g = HardSigmoid(e)  y = Mul(x, g) }""",
    )

    def match(self, node: ir.Node, scope: Scope) -> Match[ExciteProblem] | None:
        if not any(_is_gate(each) for each in node.inputs):
            return None
        place = scope.model, node.graph, node
        with _matching:
            tries = [each.match(*place, check_nodes_are_removable=False) for each in _patterns()]
        if (found := next((each.bindings for each in tries if each), None)) is None:
            return None
        hidden, gate = (_CONV.read(found[name].producer()) for name in ("hidden", "gate"))
        x, means = found["x"], found["means"]
        inner = dict.fromkeys([hidden.operands["x"], found["hidden"], found["gate"], found["factor"]])
        inner.pop(means, None)
        if reason := next(filter(None, map(why_shared, inner)), None):
            return Match(f"one of its layers ends there: {reason}")
        operands = {f"hidden_{role}": value for role, value in hidden.operands.items() if role != "x"}
        operands |= {f"gate_{role}": value for role, value in gate.operands.items() if role != "x"}
        if not all(map(constant_tensor, operands.values())):
            return Match("its layers have operands that are not constant")
        # The kernel is handed the means, so their shape is all that matters of how they were taken.
        if len(dims := dims_of(x) or ()) != 4 or dims_of(means) != (*dims[:2], 1, 1):
            return Match("its mean is not known to be of each plane")
        check_types(node, FLOATS)
        problem = ExciteProblem(dtype_of(x).name, hidden.problem, gate.problem)
        nodes = (*filter(None, (value.producer() for value in inner)), node)
        block = Operation(problem, {"x": x, "means": means, **operands}, node, nodes)
        if (reader := _gated_reader(node, scope)) is None:
            return Match("the block ends there", [block])
        given = {"means": means, **operands}
        gates = Operation(replace(problem, reader=reader), given, gate.anchor, nodes[:-1])
        return Match("the layer after it applies the gates", [gates, block])

    def reference(self, emitter: Emitter, operation: Operation[ExciteProblem]) -> list[ir.Value]:
        problem, operands = operation.problem, operation.operands
        outer, inner = np.dtype(problem.dtype), np.dtype(problem.gate.dtype)
        y = emitter.cast(operands["means"], outer, inner)
        for name, layer in (("hidden", problem.hidden), ("gate", problem.gate)):
            own = {role: operands[f"{name}_{role}"] for role in ("weights", *layer.epilogue.operands)}
            [y] = _CONV.reference(emitter, Operation(layer, {"x": y, **own}, operation.anchor, ()))
        gates = emitter.cast(y, inner, outer)
        return [gates if problem.reader else emitter.op("Mul", [operands["x"], gates])]

    def schedules(self, problem: ExciteProblem, target: Target, among: object = ()) -> list[ExciteKernel]:
        return [_kernel_for(replace(problem, reader=None), target)]

    def why_apart(self, problem: ExciteProblem, target: Target) -> str | None:
        """With a reader: whether gating costs that layer less than the pass over x would cost this launch."""

        def costs_at(layer: ExtendedProblem) -> tuple[float, float]:
            whole, none = (
                costs.cycles(StreamWork("elementwise", layer.dtype, count), target)
                for count in (2 * math.prod(layer.input_shape), 0)
            )
            return blocks.least_cost(layer, target) + none, blocks.least_cost(
                replace(layer, has_gates=False), target
            ) + whole

        if problem.reader is None:
            return None
        reader = ExtendedProblem.of(problem.reader)
        return blocks.why_no_gain(reader, map(costs_at, conv.samples(reader)))

    def emit(
        self, builder: Builder, problem: ExciteProblem, schedule: ExciteKernel, tensors: Tensors
    ) -> list[Tensor]:
        operands, channels = dict(tensors), problem.hidden.channels
        x = operands.pop("x", None) or Tensor.constant(np.ones(operands["means"].shape, problem.dtype))
        if x.rank != 4 or x.shape[1] != channels or operands["means"].shape != (*x.shape[:2], 1, 1):
            raise UsageError(f"an input of shape {x.shape} does not fit gates for {channels} channels")
        y = builder.result(x.shape, x.dtype)
        if y.size:
            operands["gate_weights"] = operands["gate_weights"].permute((1, 0, 2, 3))
            operands = {name: builder.dense(each) for name, each in operands.items()}
            rows = builder.pixels(x, schedule.vector)
            builder.launch(schedule.launch(builder.target, rows, builder.pixels(y), operands))
        return [y]


_kernel_for = functools.lru_cache(maxsize=256)(ExciteKernel)


def _gated_reader(product: ir.Node, scope: Scope) -> ExtendedProblem | None:
    """If the Mul can join the layer after it, and that has no other neighbour to take in."""
    node = sole_reader(product.outputs[0])
    layer = extended.block_at(node, scope) if node and node.graph is product.graph else None
    if (
        layer is None
        or extended.with_shortcut(layer, scope)
        or blocks.mean_of(blocks.result_of(layer), scope)
    ):
        return None
    gated = extended.with_gates(layer, scope)
    return gated.problem if gated and product in gated.nodes else None


def _is_gate(value: ir.Value | None) -> bool:
    """A quick look: whether a convolution gives it, as one number for each plane."""
    if value is None or (dims_of(value) or ())[2:] != (1, 1) or (node := value.producer()) is None:
        return False
    return any(map(is_conv, node.predecessors())) if is_op(node, "Cast") else is_conv(node)
