"""A chain of elementwise nodes, as one generated kernel."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from fusion.algebra.chain import Chain
from fusion.algebra.problems import Problem
from fusion.errors import FusionError
from fusion.fusions import chains
from fusion.fusions.protocol import Fusion, Match, Operation, Scope
from fusion.graph.editing import why_shared
from fusion.graph.emitter import Emitter
from fusion.graph.wiring import readings
from fusion.kernels.builder import Builder, collapsed, order_like
from fusion.kernels.chains import code_of
from fusion.kernels.elementwise import ElementwiseKernel
from fusion.kernels.tensor import Tensor, Tensors, broadcast_shape
from fusion.targets import Target


@dataclass(frozen=True)
class PointwiseProblem(Problem):
    kind = "pointwise"
    dtype: str
    operators: tuple[str, ...]
    links: Chain

    @property
    def chain(self) -> str:
        return "+".join(self.operators)

    @functools.cached_property
    def compiled(self) -> ElementwiseKernel:
        operands = tuple(dtype for dtype, _ in self.links.tensors)
        return ElementwiseKernel(self.chain, operands, code_of(self.links).expressions)


class Pointwise(Fusion[PointwiseProblem, ElementwiseKernel]):
    kind = PointwiseProblem.kind
    anchors = frozenset(chains.TYPES)
    examples = (
        """(float[n, 6, 5] x, float[6, 1] y0, float LOW) => (y) <float two = {2}> {
            s = Sub(x, y0)  p = Pow(s, two)  c = Clip(p, LOW)  m = Less(x, y0)  y = Where(m, c, s) }""",
        """(float[2, 4, 3, 3] x, float[4] G, float[4] B, float[4] M) => (y) <float[4] v = {1, 2, 3, 4}> {
            b = BatchNormalization(x, G, B, M, v)  y = Relu(b) }""",
    )

    def match(self, node: ir.Node, scope: Scope) -> Match[PointwiseProblem] | None:
        """The node, and those before it whose results nothing else reads."""
        nodes, steps = [node], chains.read(node)
        pending = chains.leaves(steps)
        while pending and len(nodes) < chains.MAX_NODES:
            value = pending.pop().value
            earlier = value.producer()
            if earlier is None or earlier in nodes or earlier in scope.taken or value.is_graph_output():
                continue
            is_private = all(reader in nodes for reader, _ in readings(value))
            if is_private and chains.is_link(earlier):
                try:
                    steps = chains.checked(chains.read(earlier) | steps)
                except FusionError:
                    continue
                nodes.insert(0, earlier)
                pending = chains.leaves(steps)  # All again, since there may be room for more now.
        if len(nodes) == 1:
            return None
        result = node.outputs[0]
        reason = why_shared(result) or f"the {result.consumers()[0].op_type} after it does not fit the chain"
        return Match(reason, [_operation(nodes, steps)])

    def read(self, node: ir.Node) -> Operation[PointwiseProblem]:
        return _operation([node], chains.read(node))

    def protected(self, node: ir.Node, scope: Scope) -> Sequence[ir.Node]:
        """None: a Cast joins the chain."""
        return ()

    def reference(self, emitter: Emitter, operation: Operation[PointwiseProblem]) -> list[ir.Value]:
        return [chains.write(emitter, operation.problem.links, operation.operands)]

    def schedules(
        self, problem: PointwiseProblem, target: Target, among: object = ()
    ) -> list[ElementwiseKernel]:
        return [problem.compiled]

    def emit(
        self, builder: Builder, problem: PointwiseProblem, schedule: ElementwiseKernel, tensors: Tensors
    ) -> list[Tensor]:
        given = list(tensors.values())
        pairs = zip(given, problem.links.tensors, strict=False)
        operands = [each.view(each.shape + (1,) * axes) if axes else each for each, (_, axes) in pairs]
        numbers = given[len(operands) :]
        shape = broadcast_shape(*{each.shape: None for each in (*operands, *numbers)})
        # What repeats in all operands is computed once, so that a mask of keys stays a row.
        operands = [*map(collapsed, operands)]
        distinct = broadcast_shape((1,) * len(shape), *(each.shape for each in operands))
        allocate = builder.result if distinct == shape else Tensor.empty
        y = allocate(distinct, schedule.result, order_like(operands, len(shape)))
        parameters = code_of(problem.links).numbers([each.numpy().item() for each in numbers])
        builder.launch(schedule.launch(operands, y, parameters))
        return [y.broadcast_to(shape)]


def _operation(nodes: Sequence[ir.Node], steps: chains.Steps) -> Operation[PointwiseProblem]:
    chain, inputs = chains.as_chain(steps)
    problem = PointwiseProblem(chain.result.name, tuple(node.op_type for node in nodes), chain)
    return Operation(problem, {name: each.value for name, each in inputs.items()}, nodes[-1], tuple(nodes))
