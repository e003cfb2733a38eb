"""A node that a kind of fusion runs: a fused one, or a standard one as the fusion of itself alone."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from fusion.algebra.problems import Problem
from fusion.errors import UnsupportedError, UsageError
from fusion.fusions.nodes import read_fused
from fusion.fusions.protocol import Schedule
from fusion.fusions.registry import FUSIONS
from fusion.graph.sizes import dims_of, static
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor, Tensors
from fusion.targets import Target


@dataclass(frozen=True)
class Task:
    """A problem at one size, with its operands. Who runs it, and how, is still open."""

    problem: Problem
    tensors: Tensors
    built: Sequence[Schedule] = ()
    """If the size was not known at load: the schedules that were picked for it then."""
    shared: Sequence[Schedule] = ()
    """If some of its own kernels were not compiled, since other layers' do as well: those that were."""

    def schedules(self, target: Target, among: Sequence[Schedule] = ()) -> Sequence[Schedule]:
        """The likely fastest first."""
        try:
            return _ranked(self.problem, target, among) if among else ranked(self.problem, target)
        except UnsupportedError as error:  # The node was accepted, so it is this size.
            raise UsageError(str(error)) from error

    def emit(self, builder: Builder, schedule: Schedule) -> Sequence[Tensor]:
        return FUSIONS[self.problem.kind].emit(builder, self.problem, schedule, self.tensors)


class Fused:
    """As an `Operator`, but it gives a task in the place of launches."""

    def __init__(self, kind: str, node: ir.Node) -> None:
        self._operation = read_fused(node) if node.domain else FUSIONS[kind].read(node)
        self._fusion = FUSIONS[kind]
        self.node, self.inputs, self.outputs = node, list(self._operation.operands.values()), node.outputs

    def schedules(self, target: Target) -> Sequence[Schedule]:
        """One for each kernel that it would build for itself. Raises `UnsupportedError` if there is none."""
        problem = self._operation.problem
        return ranked(problem, target)[: 1 if problem.is_static else None]

    def kernels(self, target: Target, shared: Sequence[Schedule] = ()) -> Iterable[Kernel]:
        schedules = shared or self.schedules(target)
        return [*(each.kernel for each in schedules), *self._fusion.helpers(self._operation)]

    def at_batch(self, batch: int) -> Problem | None:
        """None if another size is open, or a matrix's count of rows, which need not be a batch."""
        problem: Problem = self._operation.problem
        if problem.is_static:
            return problem
        shapes = {}
        for role, value in self._operation.operands.items():
            dims = dims_of(value)
            if dims is not None and len(dims) > 2 and not isinstance(dims[0], int):
                dims = (batch, *dims[1:])
            if (shape := static(dims)) is None:
                return None
            shapes[role] = shape
        return problem.sized(shapes)

    def at_typical_sizes(self) -> Iterable[Problem]:
        return self._fusion.samples(self._operation.problem)

    def task(self, target: Target, inputs: Sequence[Tensor | None], shared: Sequence[Schedule] = ()) -> Task:
        problem = self._operation.problem
        tensors = dict(zip(self._operation.operands, filter(None, inputs), strict=True))
        sized = problem.sized({role: each.shape for role, each in tensors.items()})
        return Task(sized, tensors, () if problem.is_static else ranked(problem, target), shared)


def _ranked(problem: Problem, target: Target, among: Sequence[Schedule] = ()) -> Sequence[Schedule]:
    return sorted(FUSIONS[problem.kind].schedules(problem, target, among), key=lambda each: each.cost)


ranked = functools.lru_cache(maxsize=1024)(_ranked)  # A large model repeats a few layers.
