"""Chooses each convolution's schedule: the one timed fastest on this GPU, else the likely fastest."""

import contextlib
import functools
import hashlib
import statistics
from collections.abc import Collection, Iterable, Sequence

from fusion.algebra.problems import ConvProblem
from fusion.kernels import conv
from fusion.kernels.builder import Builder
from fusion.kernels.conv import Schedule
from fusion.kernels.sources import SOURCE_FOLDER
from fusion.kernels.steps import Step, Trace
from fusion.kernels.tensor import Tensor, channels_last
from fusion.runtime.disk_cache import DiskCache
from fusion.runtime.execute.engine import Engine
from fusion.runtime.execute.plan import Plan
from fusion.runtime.operators.convolution import ConvLayer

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
        self._measured: dict[ConvProblem, Schedule] = {}

    def choose(self, problem: ConvProblem, built: Collection[Schedule] | None) -> Schedule:
        """A `Chooser`. What `tune` timed in this session is built, whatever `built` says."""
        if problem in self._measured:
            return self._measured[problem]
        stored = self._stored(problem)
        if stored is not None and (built is None or stored.variant in built):
            return stored
        schedule, target = conv.best(problem, self._nominal, built), self._engine.device.target
        # The split is an argument of the launch, so it can follow the device's own size.
        return schedule if target == self._nominal else conv.best(problem, target, [schedule.variant])

    def tune(self, problems: Iterable[ConvProblem]) -> None:
        """Time the candidates of each static problem that has no stored result."""
        engine, target = self._engine, self._engine.device.target
        pending = {}
        for problem in problems:
            if stored := self._measured.get(problem) or self._stored(problem):
                self._measured[problem] = stored
            else:
                pending[problem] = conv.ranked(problem, target)[:CANDIDATES]
        engine.load(
            each.kernel(problem, target) for problem, candidates in pending.items() for each in candidates
        )
        for done, (problem, candidates) in enumerate(pending.items(), 1):
            fastest = min(candidates, key=functools.partial(time_schedule, engine, problem))
            self._measured[problem] = fastest
            self._cache.put(self.key(problem), str(fastest).encode())
            engine.progress("Tuning", done, len(pending))

    def key(self, problem: ConvProblem) -> str:
        device = self._engine.device
        gpu = (device.name, device.target.compute_units, device.compiler.identity)
        return repr((*gpu, _source_digest(), problem))

    def _stored(self, problem: ConvProblem) -> Schedule | None:
        if self._is_untuned or (name := self._cache.get(self.key(problem))) is None:
            return None
        ranked = conv.ranked(problem, self._engine.device.target)
        return next((each for each in ranked if str(each).encode() == name), None)


def time_schedule(engine: Engine, problem: ConvProblem, schedule: Schedule) -> float:
    """Milliseconds for one launch."""
    shapes = problem.operand_shapes
    tensors = {
        name: Tensor.empty(shape, problem.dtype, channels_last(len(shape))) for name, shape in shapes.items()
    }
    builder = Builder(engine.device.target, lambda *_: schedule)
    ConvLayer(problem).emit(builder, tensors.pop("x"), tensors.pop("weights"), tensors)
    return time_steps(engine, builder.steps[-1:])


def time_steps(engine: Engine, steps: Sequence[Step]) -> float:
    """Milliseconds for the steps, on whatever the arena holds. Quick ones are repeated within one graph."""
    once = _time_graph(engine, steps, samples=1)
    return once if once > _SLOW_MS else _time_graph(engine, list(steps) * _REPEATS, _SAMPLES) / _REPEATS


def _time_graph(engine: Engine, steps: Sequence[Step], samples: int) -> float:
    with contextlib.closing(Plan(Trace(list(steps), [], []), engine)) as plan:
        plan.prepare()
        plan.replay()
        return statistics.median(engine.device.time(plan.replay) for _ in range(samples))


@functools.cache
def _source_digest() -> str:
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(SOURCE_FOLDER.glob("*.h*")))
    ).hexdigest()
