"""Squeeze-and-excite: the two convolutions after a mean, and the Mul that applies their result."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from fusion.algebra.problems import ExciteProblem
from fusion.errors import UsageError
from fusion.fusions.conv import Conv
from fusion.fusions.protocol import Fusion, Match, Operation, Scope
from fusion.graph.domains import MICROSOFT_DOMAIN, OWN_DOMAIN, is_conv
from fusion.graph.editing import constant_tensor, is_op, why_shared
from fusion.graph.emitter import Emitter
from fusion.graph.sizes import dims_of
from fusion.kernels.builder import Builder
from fusion.kernels.excite import ExciteKernel
from fusion.kernels.tensor import Tensor, Tensors
from fusion.targets import Target

_CONV = Conv()
_matching = threading.Lock()
"""A pattern keeps the state of the match that is under way."""


@functools.cache
def _patterns() -> list[Any]:
    """Conversion to float16 leaves a Cast on both ways from a float32 x."""
    from onnxscript.rewriter import pattern  # Slow to import.

    def layer(op: Any, x: Any, name: str) -> Any:
        own, theirs = map(pattern.OpsetPatternBuilder, (OWN_DOMAIN, MICROSOFT_DOMAIN))
        spellings = (op.Conv, theirs.FusedConv, own.submodule("Conv"))
        return pattern.OrValue([each(x, _allow_other_inputs=True) for each in spellings], name=name)

    def gate(op: Any, x: Any) -> Any:
        means = pattern.OrValue([op.GlobalAveragePool(x), op.ReduceMean(x, _allow_other_inputs=True)])
        return layer(op, layer(op, pattern.OrValue([means, op.Cast(means)]), "hidden"), "gate")

    return [
        pattern.Pattern(lambda op, x, scaled: op.Mul(gate(op, x), scaled)),
        pattern.Pattern(lambda op, x, scaled: op.Mul(scaled, gate(op, x))),
    ]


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
        if not any(is_conv(each) and any(map(_is_per_plane, each.outputs)) for each in node.predecessors()):
            return None
        place = scope.model, node.graph, node
        with _matching:
            tries = [each.match(*place, check_nodes_are_removable=False) for each in _patterns()]
        found = next((each.bindings for each in tries if each), None)
        if found is None or found["x"] not in (x := found["scaled"], _before_cast(x)):
            return None
        if reason := why_shared(found["hidden"]) or why_shared(found["gate"]):
            return Match(f"one of its layers ends there: {reason}")
        hidden, gate = (_CONV.read(found[name].producer()) for name in ("hidden", "gate"))
        operands = {f"hidden_{role}": value for role, value in hidden.operands.items() if role != "x"}
        operands |= {f"gate_{role}": value for role, value in gate.operands.items() if role != "x"}
        if not all(map(constant_tensor, operands.values())):
            return Match("its layers have operands that are not constant")
        # The kernel is handed the means, so their shape is all that matters of how they were taken.
        operands |= {"x": x, "means": hidden.operands["x"]}
        if len(dims := dims_of(x) or ()) != 4 or dims_of(operands["means"]) != (*dims[:2], 1, 1):
            return Match("its mean is not known to be of each plane")
        problem = ExciteProblem(gate.problem.dtype, hidden.problem, gate.problem)
        block = Operation(problem, operands, node, (hidden.anchor, gate.anchor, node))
        return Match("the block ends there", [block])

    def protected(self, node: ir.Node, scope: Scope) -> Sequence[ir.Node]:
        """The Mul, if its gate comes from two convolutions. They are not fused with their epilogues yet."""
        return [node] if 2 in map(_layers_since_mean, filter(_is_per_plane, node.inputs)) else []

    def reference(self, emitter: Emitter, operation: Operation[ExciteProblem]) -> list[ir.Value]:
        problem, operands = operation.problem, operation.operands
        y = operands["means"]
        for name, layer in (("hidden", problem.hidden), ("gate", problem.gate)):
            own = {role: operands[f"{name}_{role}"] for role in ("weights", *layer.epilogue.operands)}
            [y] = _CONV.reference(emitter, Operation(layer, {"x": y, **own}, operation.anchor, ()))
        return [emitter.op("Mul", [operands["x"], y])]

    def schedules(self, problem: ExciteProblem, target: Target, among: object = ()) -> list[ExciteKernel]:
        return [_kernel_for(problem)]

    def emit(
        self, builder: Builder, problem: ExciteProblem, schedule: ExciteKernel, tensors: Tensors
    ) -> list[Tensor]:
        operands = dict(tensors)
        x, channels = operands.pop("x"), problem.hidden.channels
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


def _before_cast(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    return node.inputs[0] if node and is_op(node, "Cast") else None


def _is_per_plane(value: ir.Value | None) -> bool:
    return (dims_of(value) or ())[2:] == (1, 1)


def _layers_since_mean(value: ir.Value | None) -> int | None:
    """Along the first inputs that are computed, and no further than two layers with their epilogues reach."""
    layers = 0
    for _ in range(24):
        if value is None or (node := value.producer()) is None:
            return None
        if is_op(node, "GlobalAveragePool", "ReduceMean"):
            return layers
        layers += is_conv(node)
        value = next((each for each in node.inputs if each and each.producer()), None)
    return None
