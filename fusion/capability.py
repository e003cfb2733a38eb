"""The capability table: does one real kernel execute this problem, on this chip, in this runtime?"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fusion.errors import DeviceError, UnsupportedError, UsageError
from fusion.kernels import conv
from fusion.miopen.portable.finder import find_library
from fusion.problem import ConvProblem
from fusion.runtime_rules import Runtime, find_runtime
from fusion.support.progress import Progress, silent
from fusion.targets import Target

if TYPE_CHECKING:
    from fusion.miopen.verdicts import MiopenVerdict, MiopenVerdicts

KERNELS = ("all", "miopen", "hip")

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    """A kernel, or the reason that there is none."""

    provider: str | None = None
    """Whose kernel will run: `hip` or `miopen`."""
    kernel: str | None = None
    """The name of our kernel, or of MIOpen's solver."""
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
    """

    def __init__(
        self,
        target: Target,
        *,
        runtime: str = "fusion",
        kernels: str = "all",
        table: str | os.PathLike[str] | None = None,
        via: str | None = None,
        progress: Progress = silent,
    ) -> None:
        self.target = target
        self.runtime = find_runtime(runtime)
        self.providers = _providers(self.runtime, kernels)
        """Whose kernels count."""
        if table is not None and via is not None:
            raise UsageError("--table and --via are two sources for MIOpen's answers; give one")
        self._miopen_is_optional = "hip" in self.providers and table is None and via is None
        self._miopen: MiopenVerdicts | None = None
        if "miopen" in self.providers:
            with self._consulting_miopen():
                self._miopen = self._open_miopen(table, via, progress)
        self._verdict = functools.cache(self._decide)

    @property
    def miopen_source(self) -> str | None:
        """Where MIOpen's answers come from, in words. None if it is not consulted."""
        return self._miopen.source.describe() if self._miopen else None

    def prepare(self, problems: Iterable[ConvProblem]) -> None:
        """Announce the problems that will be asked, so that they are probed in one batch."""
        if self._miopen:
            with self._consulting_miopen():
                self._miopen.prepare(each for each in problems if self.runtime.refusal(each) is None)

    def ask(self, problem: ConvProblem) -> Verdict:
        """Where both have a kernel, ours is the one that runs."""
        return self._verdict(problem)

    def _decide(self, problem: ConvProblem) -> Verdict:
        if refusal := self.runtime.refusal(problem):
            return Verdict(reason=refusal)
        self.prepare([problem])
        miopen = self._miopen.ask(problem) if self._miopen else None
        if "hip" in self.providers:
            try:
                return Verdict("hip", conv.kernel_name(problem, self.target), miopen=miopen)
            except UnsupportedError as ours:
                if miopen is None or not miopen.supported:
                    return Verdict(reason=str(ours), miopen=miopen)
        assert miopen is not None
        if miopen.supported:
            return Verdict("miopen", miopen.solver, miopen=miopen)
        return Verdict(reason=miopen.reason, certain=miopen.certain, miopen=miopen)

    def _open_miopen(
        self, table: str | os.PathLike[str] | None, via: str | None, progress: Progress
    ) -> MiopenVerdicts | None:
        if self._miopen_is_optional and not (self.target.is_amd and find_library("libMIOpen")):
            return None
        from fusion.miopen.probe import Probe
        from fusion.miopen.table_file import load_table
        from fusion.miopen.verdicts import MiopenVerdicts

        if table is not None:
            return MiopenVerdicts(load_table(Path(table), self.target), self.runtime)
        return MiopenVerdicts(Probe(self.target, via=via, progress=progress), self.runtime)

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


def check_kernels(kernels: str) -> None:
    if kernels not in KERNELS:
        raise UsageError(f"unknown kernels {kernels!r}; expected one of {', '.join(KERNELS)}")


def _providers(runtime: Runtime, kernels: str) -> tuple[str, ...]:
    check_kernels(kernels)
    chosen = tuple(each for each in runtime.providers if kernels in ("all", each))
    if runtime.providers and not chosen:
        raise UsageError(f"{runtime.title} cannot call our kernels; leave out --kernels {kernels}")
    return chosen
