"""Chooses each task's schedule: the one timed fastest on this GPU, else the likely fastest."""

import contextlib
import functools
import hashlib
import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from fusion.algebra.problems import Problem
from fusion.fusions.protocol import Schedule
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Kernel, Launch
from fusion.kernels.sources import SOURCE_FOLDER
from fusion.kernels.steps import Step, Trace
from fusion.kernels.tensor import Tensor
from fusion.runtime.compilers.code_cache import is_cached
from fusion.runtime.disk_cache import DiskCache
from fusion.runtime.execute.engine import Engine
from fusion.runtime.execute.plan import Plan
from fusion.runtime.operators.fused import Task

FOLDER = "tuning-v1"
CANDIDATES = 10
"""How many of a problem's likeliest schedules are timed."""
_REPEATS, _SAMPLES = 16, 5
_SLOW_MS = 0.5
"""Beyond this, the cost of starting a graph no longer blurs a single timing."""


class Tuner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._nominal = engine.device.target.nominal
        self._cache = DiskCache(FOLDER)
        self._is_untuned = self._cache.is_empty()  # which spares each new shape a look at the disk
        self._measured: dict[Problem, Schedule] = {}

    def solve(self, builder: Builder, task: Task) -> Sequence[Tensor]:
        return task.emit(builder, self._measured.get(task.problem) or self._choose(task))

    def tune(self, tasks: Iterable[Task]) -> bool:
        """Time the candidates of each problem that has no stored result. Returns whether any was new."""
        engine, known, pending = self._engine, len(self._measured), []
        for problem, task in {
            each.problem: each for each in tasks if each.problem not in self._measured
        }.items():
            ranked = task.schedules(engine.device.target)
            if stored := self._stored(task):
                self._measured[problem] = stored
            elif len(ranked) > 1 and all(each.size for each in task.tensors.values()):
                pending.append((task, ranked[:CANDIDATES]))
        engine.load(each.kernel for _, candidates in pending for each in candidates)
        for done, (task, candidates) in enumerate(pending, 1):
            fastest = min(candidates, key=functools.partial(time_schedule, engine, task))
            self._measured[task.problem] = fastest
            self._cache.put(self.key(task.problem), str(fastest).encode())
            engine.progress("Tuning", done, len(pending))
        return len(self._measured) > known

    def key(self, problem: Problem) -> str:
        device = self._engine.device
        gpu = (device.name, device.target.compute_units, device.compiler.identity)
        return repr((*gpu, _source_digest(), problem))

    def _choose(self, task: Task) -> Schedule:
        """One whose kernel is built, since a new size must not compile."""
        stored = self._stored(task)
        if stored is not None and (not task.built or self._is_at_hand(stored.kernel, task)):
            return stored
        schedule = task.schedules(self._nominal, task.shared or task.built)[0]
        target = self._engine.device.target
        # What is an argument of the launch, as a split is, can follow the device's own size.
        return schedule if target == self._nominal else task.schedules(target, [schedule])[0]

    def _is_at_hand(self, kernel: Kernel, task: Task) -> bool:
        """One that sharing left out at load still serves, as tuning has compiled it."""
        if all(each.kernel != kernel for each in (*task.built, *task.shared)):
            return False
        return kernel in self._engine.functions or is_cached(self._engine.device.compiler, kernel)

    def _stored(self, task: Task) -> Schedule | None:
        if self._is_untuned or (name := self._cache.get(self.key(task.problem))) is None:
            return None
        schedules = task.schedules(self._engine.device.target)
        return next((each for each in schedules if str(each).encode() == name), None)


def time_schedule(engine: Engine, task: Task, schedule: Schedule) -> float:
    """Milliseconds for its launch and the changes of layout before it, which another may not need."""
    task.emit(builder := Builder(engine.device.target), schedule)
    return time_steps(engine, builder.steps)


def time_steps(engine: Engine, steps: Sequence[Step]) -> float:
    """Milliseconds for the steps, on whatever the arena holds. Quick ones are repeated within one graph."""
    once = _time_graph(engine, steps, samples=1)
    return once if once > _SLOW_MS else _time_graph(engine, list(steps) * _REPEATS, _SAMPLES) / _REPEATS


def _time_graph(engine: Engine, steps: Sequence[Step], samples: int) -> float:
    with contextlib.closing(Plan(Trace(list(steps), [], []), engine)) as plan:
        plan.prepare()
        slowed = (step for step in steps if isinstance(step.work, Launch) and step.work.kernel.minds_nans)
        for tensor in {each for step in slowed for each in step.reads if not each.is_constant}:
            engine.device.upload(plan.address_of(tensor), np.zeros(tensor.span, tensor.dtype))
        plan.replay()
        return statistics.median(engine.device.time(plan.replay) for _ in range(samples))


@functools.cache
def _source_digest() -> str:
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(SOURCE_FOLDER.glob("*.h*")))
    ).hexdigest()
