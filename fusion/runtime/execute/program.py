"""A stretch of a model that runs on the device, with a plan for each recent input shape."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy.typing as npt

from fusion.errors import ModelError, UsageError
from fusion.graph.sizes import dims_of, static
from fusion.kernels import copy
from fusion.kernels.kernel import DEVICE_TYPES, Kernel
from fusion.kernels.steps import Trace
from fusion.kernels.tensor import Tensor
from fusion.runtime.devices.protocol import Memory
from fusion.runtime.execute.dlpack import Borrowed
from fusion.runtime.execute.engine import Engine
from fusion.runtime.execute.plan import Plan
from fusion.runtime.execute.self_check import SelfCheck
from fusion.runtime.execute.tuning import Tuner
from fusion.runtime.load.lowering import Lowering

if TYPE_CHECKING:
    from fusion.runtime.miopen.choice import MiopenConvolutions

MAX_PLANS = 32
"""The least recently used one makes room for the next."""
MAX_TRACED_PLANS = 4
"""Further plans shed their steps once recorded.

Steps are thousands of objects. Kept for each of a stream of sizes, they would make Python's collector
stop for a full pass, which takes longer than planning does, every few dozen sizes.
"""


class Program:
    def __init__(
        self,
        lowering: Lowering,
        engine: Engine,
        tuner: Tuner,
        check: SelfCheck,
        *,
        tune: bool,
        miopen: "MiopenConvolutions | None" = None,
    ) -> None:
        self.lowering, self._check = lowering, check
        self._engine, self._tuner, self._tune, self._miopen = engine, tuner, tune, miopen
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._shapes_the_trace = [value in lowering.host_inputs for value in lowering.inputs]

    def kernels(self) -> list[Kernel]:
        """What to compile at load. A plan made ahead brings the rest, and no run needs more."""
        kernels = self.lowering.kernels() if self._static_inputs() is None else []
        if self._engine.device.location[0] != Memory.HOST:
            # For a caller's strided tensors.
            fed = {
                value.dtype.numpy()
                for value in self.lowering.inputs
                if value.is_graph_input() and value.dtype
            }
            kernels += [
                each for dtype in fed if dtype.name in DEVICE_TYPES for each in copy.kernels(dtype, dtype)
            ]
        return kernels

    def plan_ahead(self) -> None:
        """If the sizes are fixed. Then a node that they do not fit is the model's fault, not a caller's."""
        if (inputs := self._static_inputs()) is not None:
            try:
                self._plan(inputs)
            except UsageError as error:
                raise ModelError(str(error)) from error

    def load_inputs(self, arrays: Sequence[npt.NDArray[Any] | Borrowed], *, with_steps: bool = False) -> Plan:
        """The plan for these inputs, ready to replay on them."""
        if host_inputs := self.lowering.host_inputs:
            given = zip(self.lowering.inputs, arrays, strict=True)
            arrays = [self._on_host(each) if value in host_inputs else each for value, each in given]
        plan = self._plan(arrays, with_steps)
        plan.upload(arrays)
        if plan.has_steps and not with_steps and len(self._plans) > MAX_TRACED_PLANS:
            plan.shed_steps()
        return plan

    def close(self) -> None:
        while self._plans:
            self._plans.popitem()[1].close()

    def _on_host(self, array: npt.NDArray[Any] | Borrowed) -> npt.NDArray[Any]:
        return array.download(self._engine.device) if isinstance(array, Borrowed) else array

    def _static_inputs(self) -> list[Tensor] | None:
        if self.lowering.host_inputs:
            return None
        inputs = []
        for value in self.lowering.inputs:
            if value.dtype is None or (shape := static(dims_of(value))) is None:
                return None
            inputs.append(Tensor.empty(shape, value.dtype.numpy()))
        return inputs

    def _plan(self, arrays: Sequence[Any], with_steps: bool = False) -> Plan:
        """Of `arrays` it reads the shapes and types, and the values of those that shape the trace."""
        given = [*zip(arrays, self._shapes_the_trace, strict=True)]
        key = tuple([(each.shape, each.dtype, shapes and each.tobytes()) for each, shapes in given])
        known = self._plans.get(key)
        # A plan that has shed its steps cannot be recorded again, once the arena has moved.
        if known is None or not (known.has_steps or (known.is_recorded and not with_steps)):
            inputs = [
                Tensor.constant(each.copy()) if shapes else Tensor.empty(each.shape, each.dtype)
                for each, shapes in given
            ]
            self._keep(key, known := Plan(self._check.trusted(self._trace(inputs)), self._engine))
        self._plans.move_to_end(key)
        return known

    def _keep(self, key: Hashable, plan: Plan) -> None:
        if key in self._plans or len(self._plans) >= MAX_PLANS:
            self._plans.pop(key if key in self._plans else next(iter(self._plans))).close()
            self._engine.trim()
        self._plans[key] = plan

    def _trace(self, inputs: Sequence[Tensor]) -> Trace:
        """Again if it met problems on which tuning or MIOpen then had something to say."""
        solve = (self._miopen or self._tuner).solve
        trace, tasks = self.lowering.trace(inputs, solve)
        is_outdated = self._tune and self._tuner.tune(tasks)
        is_outdated |= self._miopen is not None and self._miopen.consider(tasks)
        return self.lowering.trace(inputs, solve)[0] if is_outdated else trace
