"""A stretch of a model that runs on the device, with a plan for each recent input shape."""

import functools
from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy.typing as npt

from fusion.kernels.conv import Schedule
from fusion.kernels.tensor import Tensor
from fusion.problem import ConvProblem
from fusion.runtime.engine import Engine
from fusion.runtime.lowering import Lowering
from fusion.runtime.plan import Plan
from fusion.runtime.tuning import Tuner

if TYPE_CHECKING:
    from fusion.runtime.miopen.choice import MiopenConvolutions

MAX_PLANS = 32
"""The least recently used one makes room for the next."""


class Program:
    def __init__(
        self,
        lowering: Lowering,
        engine: Engine,
        tuner: Tuner,
        *,
        tune: bool,
        miopen: "MiopenConvolutions | None" = None,
    ) -> None:
        self.lowering = lowering
        self._engine, self._tuner, self._tune, self._miopen = engine, tuner, tune, miopen
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()

    def build(self) -> None:
        """Compile now all that any run will need."""
        inputs = self.lowering.inputs
        if all(
            value.dtype is not None and value.shape is not None and value.shape.is_static()
            for value in inputs
        ):
            self._plan([Tensor.empty(value.shape.numpy(), value.dtype.numpy()) for value in inputs])  # type: ignore[union-attr]
        else:
            self._engine.load(self.lowering.kernels())

    def plan_for(self, arrays: Sequence[npt.NDArray[Any]]) -> Plan:
        return self._plan([Tensor.empty(array.shape, array.dtype) for array in arrays])

    def close(self) -> None:
        while self._plans:
            self._plans.popitem()[1].close()

    def _plan(self, inputs: Sequence[Tensor]) -> Plan:
        key = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        if key not in self._plans:
            if len(self._plans) >= MAX_PLANS:
                self._plans.popitem(last=False)[1].close()
                self._engine.free_unused_constants()
            if self._tune:
                self._tuner.tune(self._problems(inputs))
            trace = functools.partial(self.lowering.trace, inputs, self._tuner.choose)
            self._plans[key] = Plan(self._miopen.take_part(trace) if self._miopen else trace(), self._engine)
        self._plans.move_to_end(key)
        return self._plans[key]

    def _problems(self, inputs: Sequence[Tensor]) -> list[ConvProblem]:
        problems = []

        def note(problem: ConvProblem, built: Collection[Schedule] | None) -> Schedule:
            problems.append(problem)
            return self._tuner.choose(problem, built)

        self.lowering.trace(inputs, note)
        return problems
