"""A stretch of a model that runs on the device, with a plan for each recent input shape."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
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
from fusion.runtime.execute.slicing import count_slices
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
        # Of the class, or a wrapper that hands on what it does not know would have its `upload` passed by.
        self._can_slice = hasattr(type(engine.device), "upload_in_slices")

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

    def start(self, arrays: Sequence[npt.NDArray[Any] | Borrowed]) -> Plan:
        """Queues a run on these inputs."""
        arrays = self._with_shapes_on_host(arrays)
        plan = self._plan(arrays, self._to_slice(arrays))
        plan.start(arrays)
        if len(self._plans) > MAX_TRACED_PLANS and plan.has_steps:
            plan.shed_steps()
        return plan

    def load_inputs(self, arrays: Sequence[npt.NDArray[Any] | Borrowed]) -> Plan:
        """The plan for these inputs with its steps, ready to replay on them."""
        arrays = self._with_shapes_on_host(arrays)
        plan = self._plan(arrays, with_steps=True)
        plan.upload(arrays)
        return plan

    def close(self) -> None:
        while self._plans:
            self._plans.popitem()[1].close()

    def _with_shapes_on_host(
        self, arrays: Sequence[npt.NDArray[Any] | Borrowed]
    ) -> Sequence[npt.NDArray[Any] | Borrowed]:
        if not self.lowering.host_inputs:
            return arrays
        return [
            each.download(self._engine.device) if shapes and isinstance(each, Borrowed) else each
            for each, shapes in zip(arrays, self._shapes_the_trace, strict=True)
        ]

    def _to_slice(self, arrays: Sequence[npt.NDArray[Any] | Borrowed]) -> int | None:
        """The place of the first array that is worth uploading in slices."""
        if self._can_slice:
            for place, each in enumerate(arrays):
                is_large = isinstance(each, np.ndarray) and count_slices(each.shape, each.nbytes) > 1
                if is_large and not self._shapes_the_trace[place]:
                    return place
        return None

    def _static_inputs(self) -> list[Tensor] | None:
        if self.lowering.host_inputs:
            return None
        inputs = []
        for value in self.lowering.inputs:
            if value.dtype is None or (shape := static(dims_of(value))) is None:
                return None
            inputs.append(Tensor.empty(shape, value.dtype.numpy()))
        return inputs

    def _plan(self, arrays: Sequence[Any], to_slice: int | None = None, *, with_steps: bool = False) -> Plan:
        """Of `arrays` it reads the shapes and types, and the values of those that shape the trace."""
        given = [*zip(arrays, self._shapes_the_trace, strict=True)]
        key = to_slice, *[(each.shape, each.dtype, shapes and each.tobytes()) for each, shapes in given]
        known = self._plans.get(key)
        # A plan that has shed its steps cannot be recorded again, once the arena has moved.
        if known is None or not (known.has_steps or (known.is_recorded and not with_steps)):
            inputs = [
                Tensor.constant(each.copy()) if shapes else Tensor.empty(each.shape, each.dtype)
                for each, shapes in given
            ]
            trace = self._check.trusted(self._trace(inputs))
            self._keep(key, known := Plan(trace, self._engine, to_slice))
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
