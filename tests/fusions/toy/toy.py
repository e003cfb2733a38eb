"""A whole kind of fusion: an Add and the square of its result, with the sum as a second output."""

from dataclasses import dataclass

import numpy as np

from fusion.algebra.problems import Problem
from fusion.algebra.types import FLOATS
from fusion.errors import UnsupportedError
from fusion.fusions.protocol import Fusion, Match, Operation
from fusion.graph.editing import is_op
from fusion.graph.reading import read_inputs, shared_dtype
from fusion.graph.sizes import identical_shape
from fusion.kernels.kernel import Kernel, Launch, define
from fusion.kernels.tensor import Tensor


@dataclass(frozen=True)
class ToyProblem(Problem):
    kind = "toy"
    dtype: str


@dataclass(frozen=True)
class ToySchedule:
    kernel: Kernel
    cost: float = 0.0


class Toy(Fusion):
    kind, anchors, version = ToyProblem.kind, ("Add",), 3
    examples = (
        """(float[n, 7] x, float[7, 7] W) => (y, early) {
            a = MatMul(x, W)  b = Softmax(a)  s = Add(a, b)  early = Softmax(s)  y = Mul(s, s) }""",
    )

    def match(self, node, scope):
        [total] = node.outputs
        squares = [each for each in total.consumers() if is_op(each, "Mul") and set(each.inputs) == {total}]
        if not squares or squares[0].graph is not node.graph:
            return None
        if not identical_shape(*node.inputs):
            return Match("it broadcasts")
        alone = self.read(node)
        return Match(
            "it ends", [Operation(alone.problem, alone.operands, node, (node, squares[0]), (total,))]
        )

    def read(self, node):
        return Operation(ToyProblem(shared_dtype(node).name), read_inputs(node, "a b"), node, (node,))

    def reference(self, emitter, operation):
        total = emitter.op("Add", list(operation.operands.values()))
        return [emitter.op("Mul", [total, total]), total]

    def schedules(self, problem, target, among=()):
        if problem.dtype not in FLOATS:
            raise UnsupportedError(f"it computes in {problem.dtype}")
        return [ToySchedule(Kernel("toy", define(Element=np.dtype(problem.dtype)), problem.dtype))]

    def emit(self, builder, problem, schedule, tensors):
        a, b = (builder.dense(each) for each in tensors.values())
        y, total = (Tensor.empty(a.shape, a.dtype) for _ in range(2))
        arguments = {"a": a, "b": b, "y": y, "sum": total, "items": a.size}
        builder.launch(Launch.per_item(schedule.kernel, a.size, arguments))
        return [y, total]
