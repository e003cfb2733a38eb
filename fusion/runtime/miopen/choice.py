"""Which of a session's convolutions MIOpen runs."""

import functools
import logging
from collections.abc import Iterable, Sequence

import numpy as np

from fusion.algebra.problems import ConvProblem, is_float_conv
from fusion.errors import DeviceError
from fusion.kernels.builder import Builder
from fusion.kernels.tensor import Tensor, channels_last
from fusion.miopen.portable.binding import CallError
from fusion.miopen.portable.finder import find_rocm, identity
from fusion.miopen.portable.question import Question
from fusion.miopen.probe import Probe
from fusion.miopen.verdicts import MiopenVerdicts
from fusion.runtime.disk_cache import DiskCache
from fusion.runtime.execute.engine import Engine
from fusion.runtime.execute.tuning import FOLDER, Tuner, time_steps
from fusion.runtime.miopen import HasStream
from fusion.runtime.miopen.calls import MiopenCalls
from fusion.runtime.operators.fused import Task
from fusion.runtime_rules import RUNTIMES

_logger = logging.getLogger(__name__)


class MiopenConvolutions:
    """Runs every convolution that MIOpen can, or with `only_if_faster` those that tuning gave to it."""

    def __init__(
        self, engine: Engine, device: HasStream, tuner: Tuner, *, only_if_faster: bool, tune: bool
    ) -> None:
        self._engine, self._tuner, self._device = engine, tuner, device
        self._only_if_faster, self._tune = only_if_faster, tune
        self._timings = DiskCache(FOLDER)
        self._chosen: dict[ConvProblem, Question | None] = {}
        self._is_broken = self._has_warned = False

    def solve(self, builder: Builder, task: Task) -> Sequence[Tensor]:
        if isinstance(task.problem, ConvProblem) and (question := self._chosen.get(task.problem)):
            return [self._calls.emit(builder, task.problem, question, task.tensors)]
        return self._tuner.solve(builder, task)

    def close(self) -> None:
        """The handle goes with the last plan that uses it."""
        vars(self).pop("_calls", None)

    def consider(self, tasks: Iterable[Task]) -> bool:
        """Probes in one batch. Returns whether MIOpen takes a problem that it had not met."""
        problems = (each.problem for each in tasks if is_float_conv(each.problem))
        new = [each for each in dict.fromkeys(problems) if each not in self._chosen]
        wanted = [each for each in new if self._is_worth_asking(each)]
        try:
            if wanted:
                self._verdicts.prepare(wanted)
            for problem in wanted:
                self._chosen[problem] = self._choose(problem)
        except DeviceError as error:
            if not self._only_if_faster:
                raise
            self._is_broken = True
            _logger.warning("going on without MIOpen: %s", error)
        return any(map(self._chosen.get, wanted))

    def _is_worth_asking(self, problem: ConvProblem) -> bool:
        if not self._only_if_faster:
            return True
        winner = self._timings.get(self._key(problem))
        return not self._is_broken and (winner == b"miopen" or (winner is None and self._tune))

    def _choose(self, problem: ConvProblem) -> Question | None:
        verdict = self._verdicts.ask(problem)
        if verdict.question is None:
            if not self._only_if_faster:
                self._fall_back(problem, str(verdict.reason))
            return None
        try:
            self._calls.build(verdict.question)
        except CallError as error:
            self._fall_back(problem, f"its plan failed at load ({error})")
            return None
        if self._only_if_faster and not self._is_faster(problem, verdict.question):
            return None
        return verdict.question

    def _fall_back(self, problem: ConvProblem, reason: str) -> None:
        level = logging.INFO if self._has_warned else logging.WARNING
        _logger.log(level, "our kernels run what MIOpen cannot, such as %s: %s", problem, reason)
        self._has_warned = True

    def _is_faster(self, problem: ConvProblem, question: Question) -> bool:
        """Both start and end channels last, as they would between two kernels of ours."""
        if (winner := self._timings.get(self._key(problem))) is None:
            tensors = {name: _sample(name, problem) for name in problem.operand_shapes}
            ours, theirs = (Builder(self._engine.device.target) for _ in range(2))
            self._tuner.solve(ours, Task(problem, tensors))
            y = self._calls.emit(theirs, problem, question, tensors)
            theirs.dense(y, channels_last(y.rank))
            is_faster = time_steps(self._engine, theirs.steps) < time_steps(self._engine, ours.steps)
            winner = b"miopen" if is_faster else b"hip"
            self._timings.put(self._key(problem), winner)
        return winner == b"miopen"

    def _key(self, problem: ConvProblem) -> str:
        return f"{self._tuner.key(problem)} against MIOpen {self._identity}"

    @functools.cached_property
    def _identity(self) -> str:
        rocm = find_rocm()
        return identity(rocm) if rocm.miopen else ""

    @functools.cached_property
    def _probe(self) -> Probe:
        return Probe(self._engine.device.target, progress=self._engine.progress)

    @functools.cached_property
    def _verdicts(self) -> MiopenVerdicts:
        return MiopenVerdicts(self._probe, RUNTIMES["fusion"], bias_apart=True)

    @functools.cached_property
    def _calls(self) -> MiopenCalls:
        """The library enters this process only once it has survived the probe."""
        return MiopenCalls(self._probe.rocm, self._device)


def _sample(name: str, problem: ConvProblem) -> Tensor:
    """An operand to time with. Weights are constants, so that packing them is not timed."""
    shape = problem.operand_shapes[name]
    if name in ("x", "z"):
        return Tensor.empty(shape, problem.dtype, channels_last(len(shape)))
    return Tensor.constant(np.zeros(shape, problem.dtype))
