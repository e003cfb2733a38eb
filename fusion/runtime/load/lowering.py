"""From operators to steps. It decides no fusion: each node is one operator."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from fusion.errors import UsageError
from fusion.fusions.protocol import Schedule
from fusion.graph.editing import label
from fusion.kernels import copy
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import DEVICE_TYPES, Kernel
from fusion.kernels.steps import Trace
from fusion.kernels.tensor import Tensor
from fusion.runtime.load.slots import assign_slots
from fusion.runtime.load.variants import share_variants
from fusion.runtime.operators import is_view
from fusion.runtime.operators.base import Operator
from fusion.runtime.operators.fused import Fused, Task
from fusion.runtime.operators.host import OnHost
from fusion.targets import Target

Solver: TypeAlias = Callable[[Builder, Task], Sequence[Tensor]]
"""Emits a task's steps, and returns its results."""


class Lowering:
    """Operators in order, with the values that enter and leave them. Their other inputs are constants."""

    def __init__(
        self,
        operators: Sequence[Operator | Fused],
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        target: Target,
        host_inputs: Collection[ir.Value] = (),
    ) -> None:
        self.operators, self.inputs, self.outputs, self.target = operators, inputs, outputs, target
        self.host_inputs = frozenset(host_inputs)
        """Inputs whose values shape the trace. `trace` takes them as constants; a plan holds for those."""
        self._slots = assign_slots([operator.node for operator in operators])
        read = {value for operator in operators for value in operator.inputs if value is not None}
        self._constants = {
            value: Tensor.constant(value.const_value.numpy())
            for value in (read | set(outputs)) - set(inputs)
            if value.const_value is not None and value.producer() is None
        }

    def kernels(self) -> list[Kernel]:
        """All that a trace may launch, at any input size."""
        computing = [
            each for each in self.operators if not isinstance(each, OnHost) and not is_view(each.node)
        ]
        values = [value for value in self.inputs if value not in self.host_inputs]
        values += [value for operator in computing for value in operator.outputs]
        dtypes = dict.fromkeys(value.dtype.numpy() for value in values if value.dtype is not None)
        kernels = [
            each for dtype in dtypes if dtype.name in DEVICE_TYPES for each in copy.kernels(dtype, dtype)
        ]
        kernels += [kernel for operator in self.operators for kernel in self._kernels_of(operator)]
        return list(dict.fromkeys(kernels))

    def trace(self, inputs: Sequence[Tensor], solve: Solver) -> tuple[Trace, list[Task]]:
        """The steps at one size, and the tasks that `solve` was given."""
        builder, tasks = Builder(self.target), []
        tensors = self._constants | dict(zip(self.inputs, inputs, strict=True))
        for operator in self.operators:
            builder.node, builder.slots = label(operator.node), [*map(self._slots.get, operator.outputs)]
            given = [None if value is None else tensors[value] for value in operator.inputs]
            try:
                if isinstance(operator, Fused):
                    tasks.append(operator.task(self.target, given, self._shared.get(operator, ())))
                    results = solve(builder, tasks[-1])
                else:
                    results = operator.emit(builder, given)
            except UsageError as error:
                raise UsageError(f"node {builder.node!r}: {error}") from error
            tensors.update(zip(operator.outputs, results, strict=False))
        builder.node = "outputs"
        outputs = [builder.dense(tensors[value]) for value in self.outputs]
        return Trace(builder.elision.applied(builder.steps, outputs), list(inputs), outputs), tasks

    @functools.cached_property
    def _shared(self) -> dict[Fused, Sequence[Schedule]]:
        return share_variants((each for each in self.operators if isinstance(each, Fused)), self.target)

    def _kernels_of(self, operator: Operator | Fused) -> Iterable[Kernel]:
        if isinstance(operator, Fused):
            return operator.kernels(self.target, self._shared.get(operator, ()))
        return operator.kernels(self.target)
