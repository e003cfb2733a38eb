"""The capability table: does one real kernel execute this problem, on this chip, in this runtime?"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from fusion.algebra.problems import ConvProblem, Problem, is_float_conv
from fusion.errors import DeviceError, UnsupportedError, UsageError
from fusion.fusions.registry import FUSIONS
from fusion.miopen.portable.finder import find_rocm
from fusion.runtime_rules import Runtime, check_kernels, find_runtime
from fusion.support.progress import Progress, silent
from fusion.targets import TARGETS, Target

if TYPE_CHECKING:
    from fusion.miopen.portable.question import Question, Row
    from fusion.miopen.verdicts import MiopenVerdict, MiopenVerdicts, RowSource

_ANY_CHIP = TARGETS["gfx1102"]

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    """A kernel, or the reason that there is none."""

    provider: str | None = None
    """Whose kernel will run: `hip` or `miopen`."""
    kernel: str | None = None
    """The name of MIOpen's solver, or of our kernel if the target is known."""
    reason: str | None = None
    certain: bool = True
    """False if the table cannot tell. What is unknown is never fused."""
    miopen: MiopenVerdict | None = None
    """MIOpen's own answer, whoever's kernel will run. None if it was not consulted."""

    @property
    def supported(self) -> bool:
        return self.provider is not None


class CapabilityTable:
    """Our kernels' rows and MIOpen's, narrowed to what `runtime` accepts.

    MIOpen's rows come from the file `table`, or else from probing the library: under the command
    prefix `via`, or on this machine. `kernels="all"` does without them if MIOpen is not installed.

    With `on_demand`, MIOpen is opened by the first problem whose verdict depends on it, and is not asked
    about the others. Only such a problem needs a target.
    """

    def __init__(
        self,
        target: Target | None,
        *,
        runtime: str = "fusion",
        kernels: str = "all",
        table: str | os.PathLike[str] | None = None,
        via: str | None = None,
        progress: Progress = silent,
        on_demand: bool = False,
    ) -> None:
        self.known_target = target
        self.runtime = find_runtime(runtime)
        self.providers = _providers(self.runtime, kernels)
        """Whose kernels count."""
        if table is not None and via is not None:
            raise UsageError("--table and --via are two sources for MIOpen's answers; give one")
        self._on_demand = on_demand
        self._miopen_is_given = table is not None or via is not None
        self._miopen_is_optional = "hip" in self.providers and not self._miopen_is_given
        self._miopen: MiopenVerdicts | None = None
        if "miopen" in self.providers and (not self._miopen_is_optional or self._miopen_is_installed()):
            with self._consulting_miopen():
                self._miopen = self._open_miopen(table, via, progress)
        self._verdict = functools.cache(self._decide)

    @property
    def target(self) -> Target:
        """Raises `DeviceError` if none was given and no GPU is present."""
        if self.known_target is None:
            raise DeviceError("no GPU found; name a target, such as --target gfx1102")
        return self.known_target

    @property
    def is_complete(self) -> bool:
        """Whether it has all that it needs for any question, as `fuse` requires."""
        needs_miopen = self.providers == ("miopen",) and not self._miopen_is_given
        return self.known_target is not None and (not needs_miopen or self._miopen_is_installed())

    @property
    def miopen_source(self) -> str | None:
        """Where MIOpen's answers come from, in words. None if it is not consulted."""
        return self._miopen.source.describe() if self._miopen else None

    def prepare(self, problems: Iterable[Problem]) -> None:
        """Announce the problems that will be asked, so that they are probed in one batch."""
        if self._miopen:
            with self._consulting_miopen():
                self._miopen.prepare(each for each in problems if self._concerns_miopen(each))

    def ask(self, problem: Problem) -> Verdict:
        """Where both have a kernel, ours is the one that runs."""
        return self._verdict(problem)

    def _decide(self, problem: Problem) -> Verdict:
        if refusal := self.runtime.refusal(problem):
            return Verdict(reason=refusal)
        self.prepare([problem])
        miopen = self._miopen.ask(problem) if self._miopen and self._concerns_miopen(problem) else None
        if "hip" in self.providers:
            ours = self._ours(problem)
            if ours.supported or miopen is None or not miopen.supported:
                return replace(ours, miopen=miopen)
        if miopen is None:
            return Verdict(reason="only MIOpen's kernels count, and it fuses nothing but convolutions")
        if miopen.supported:
            return Verdict("miopen", miopen.solver, miopen=miopen)
        return Verdict(reason=miopen.reason, certain=miopen.certain, miopen=miopen)

    def _ours(self, problem: Problem) -> Verdict:
        """Every target has our kernels; only their names differ."""
        fusion, target = FUSIONS[problem.kind], self.known_target or _ANY_CHIP
        try:
            kernel = next(iter(fusion.schedules(problem, target))).kernel
            if why := fusion.why_apart(problem, target.nominal):
                return Verdict(reason=why)
        except UnsupportedError as reason:
            return Verdict(reason=str(reason))
        return Verdict("hip", (kernel.title or kernel.name) if self.known_target else None)

    def _concerns_miopen(self, problem: Problem) -> TypeGuard[ConvProblem]:
        if not is_float_conv(problem) or self.runtime.refusal(problem):
            return False
        return not (self._on_demand and "hip" in self.providers and self._ours(problem).supported)

    def _miopen_is_installed(self) -> bool:
        return (self.known_target is None or self.known_target.is_amd) and bool(find_rocm().miopen)

    def _open_miopen(
        self, table: str | os.PathLike[str] | None, via: str | None, progress: Progress
    ) -> MiopenVerdicts:
        from fusion.miopen.probe import Probe
        from fusion.miopen.table_file import load_table
        from fusion.miopen.verdicts import MiopenVerdicts

        def open_source() -> RowSource:
            if table is not None:
                return load_table(Path(table), self.target)
            return Probe(self.target, via=via, progress=progress)

        # A wrong table is a wrong option, and is quickly found.
        can_wait = self._on_demand and (table is None or self.known_target is None)
        return MiopenVerdicts(_OnDemand(open_source) if can_wait else open_source(), self.runtime)

    @contextlib.contextmanager
    def _consulting_miopen(self) -> Iterator[None]:
        """A broken MIOpen that nobody asked for need not stop our own kernels."""
        try:
            yield
        except DeviceError as error:
            if not self._miopen_is_optional:
                raise
            _logger.warning("going on without MIOpen: %s", error)
            self._miopen = None


class _OnDemand:
    """A source of rows that is opened by the first question."""

    def __init__(self, open_source: Callable[[], RowSource]) -> None:
        self._source = functools.cache(open_source)
        self.rows: dict[str, Row] = {}

    def learn(self, questions: Iterable[Question]) -> None:
        if asked := list(questions):
            self._source().learn(asked)
            self.rows = self._source().rows

    def describe(self) -> str:
        return self._source().describe()


def _providers(runtime: Runtime, kernels: str) -> tuple[str, ...]:
    check_kernels(kernels)
    chosen = tuple(each for each in runtime.providers if kernels in ("all", each))
    if runtime.providers and not chosen:
        raise UsageError(f"{runtime.title} cannot call our kernels; leave out --kernels {kernels}")
    return chosen
