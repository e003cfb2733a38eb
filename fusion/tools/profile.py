"""Where a run's time goes: each launch beside the least that it could take."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fusion.kernels import copy, peak
from fusion.kernels.kernel import Launch
from fusion.kernels.steps import Step, Trace
from fusion.kernels.tensor import Tensor
from fusion.runtime.devices.protocol import Memory
from fusion.runtime.execute.engine import Engine
from fusion.runtime.execute.tuning import time_steps
from fusion.targets import Family

_COPY_ELEMENTS = 2**26
"""256 MiB each way, which is beyond any chip's cache."""
_PEAK_ROUNDS = 1024


@dataclass(frozen=True)
class StepTime:
    node: str
    kernel: str
    ms: float
    floor_ms: float
    limit: str
    """What sets the floor: `launch`, `memory` or `arithmetic`."""
    operations: int
    bytes: int


class Ceilings:
    """What the device can do at best, measured when first asked for."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # The emulator's figures say nothing of a GPU, so it is spared the full job.
        self._is_token = engine.device.location[0] == Memory.HOST
        self.operations_per_ms: Callable[[str], float] = functools.cache(self._operations_per_ms)

    @functools.cached_property
    def launch_ms(self) -> float:
        return self._copy_ms(1)

    @functools.cached_property
    def bytes_per_ms(self) -> float:
        elements = 2**14 if self._is_token else _COPY_ELEMENTS
        return 2 * 4 * elements / self._copy_ms(elements)

    def _copy_ms(self, elements: int) -> float:
        source, destination = (Tensor.empty((elements,), np.float32) for _ in range(2))
        return time_steps(self._engine, [Step.of(copy.launch(source, destination))])

    def _operations_per_ms(self, dtype: str) -> float:
        target = self._engine.device.target
        blocks, rounds = (1, 4) if self._is_token else (8 * target.compute_units, _PEAK_ROUNDS)
        launch = peak.launch(dtype, target, blocks, rounds)
        return launch.operations / time_steps(self._engine, [Step.of(launch)])


def profile(engine: Engine, trace: Trace, ceilings: Ceilings) -> list[StepTime]:
    """Each step is timed alone, so its operands are in the cache if they fit there."""
    return [_time(engine, step, ceilings) for step in trace.steps]


def _time(engine: Engine, step: Step, ceilings: Ceilings) -> StepTime:
    work, tensors = step.work, step.reads + step.writes[:1]
    moved = sum(min(tensor.size, tensor.span) * tensor.dtype.itemsize for tensor in tensors)
    floors = {"launch": ceilings.launch_ms, "memory": moved / ceilings.bytes_per_ms}
    if not isinstance(work, Launch):
        kernel, operations = work.label, 0
    else:
        kernel, operations = str(work.kernel), work.operations
        if operations:
            floors["arithmetic"] = operations / ceilings.operations_per_ms(
                _type_at_peak(work, step.writes[0])
            )
    limit = max(floors, key=floors.__getitem__)
    return StepTime(step.node, kernel, time_steps(engine, [step]), floors[limit], limit, operations, moved)


def _type_at_peak(launch: Launch, result: Tensor) -> str:
    """Whatever is not on the matrix units is held to the rate of FMAs."""
    if launch.kernel.family is Family.FMA:
        return "float32"
    if launch.kernel.name.startswith("integer_"):
        return "int8"
    return "float16" if result.dtype == np.float16 else "float32"
