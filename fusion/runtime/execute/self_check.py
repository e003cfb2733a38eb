"""A GPU must get a variant right once, against NumPy, before it is trusted with it."""

import contextlib
import functools
import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fusion.errors import DeviceError
from fusion.kernels.kernel import Kernel, Launch, Trial
from fusion.kernels.reference import TOLERANCES, relative_error
from fusion.kernels.steps import Step, Trace
from fusion.runtime.disk_cache import DiskCache
from fusion.runtime.execute.engine import Buffer, Engine
from fusion.runtime.execute.plan import Plan

FOLDER = "verdicts-v1"

_RIGHT, _REPLACED = b"right", b"replaced"
_REPORT = "please report this, with the output of `fuse doctor --self-test`"
_log = logging.getLogger(__name__)


class SelfCheck:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._cache = engine, DiskCache(FOLDER)
        self._seen: set[Kernel] = set()
        self._wrong: set[Kernel] = set()

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Loads and judges them. Raises `DeviceError` if one is wrong, and so is what would replace it."""
        new = [each for each in dict.fromkeys(kernels) if each not in self._seen]
        self._engine.load(new)
        wrong = [each for each in new if self._verdict(each) == _REPLACED]
        if wrong and not self._wrong:
            others = f" and {len(wrong) - 1} more" if len(wrong) > 1 else ""
            message = "%s miscomputes the kernel %s%s, so a slower, plain one stands in; %s"
            _log.warning(message, self._engine.device.name, wrong[0], others, _REPORT)
        self._seen.update(new)
        self._wrong.update(wrong)

    def trusted(self, trace: Trace) -> Trace:
        """With the plain path in the place of each wrong variant."""
        self.load(step.work.kernel for step in trace.steps if isinstance(step.work, Launch))
        return replace(trace, steps=[*map(self._trusted, trace.steps)]) if self._wrong else trace

    def _trusted(self, step: Step) -> Step:
        if not isinstance(step.work, Launch) or step.work.kernel not in self._wrong:
            return step
        return Step.of(_plain(step.work), step.node)

    def _verdict(self, kernel: Kernel) -> bytes | None:
        device = self._engine.device
        if kernel.trial is None:
            return None
        key = "\n".join((device.name, device.compiler.identity, device.compiler.source(kernel)))
        if (verdict := self._cache.get(key)) is None and self._is_computing:
            verdict = self._judge(kernel.trial())
            self._cache.put(key, verdict)
        elif verdict == _REPLACED:  # Now, since a new size must not compile.
            self._engine.load([_plain(kernel.trial().launch).kernel])
        return verdict

    def _judge(self, trial: Trial) -> bytes:
        if self._passes(trial):
            return _RIGHT
        if self._passes(trial._replace(launch=_plain(trial.launch))):
            return _REPLACED
        name = self._engine.device.name
        raise DeviceError(
            f"{name} miscomputes the kernel {trial.launch.kernel}, and the plain one too; {_REPORT}"
        )

    def _passes(self, trial: Trial) -> bool:
        self._engine.load([trial.launch.kernel])
        # With memory of its own, so that the session's recorded plans keep their addresses.
        with contextlib.closing(Engine(self._engine.device)) as engine:
            engine.functions = self._engine.functions
            trace = Trace([Step.of(trial.launch)], [trial.result], [trial.result])
            with contextlib.closing(Plan(trace, engine)) as plan:
                poison = np.nan if trial.result.dtype.kind == "f" else 85
                (actual,) = plan.run([np.full(trial.result.shape, poison, trial.result.dtype)])
        with np.errstate(all="ignore"):
            return relative_error(actual, trial.expected) <= TOLERANCES[actual.dtype.name]

    @functools.cached_property
    def _is_computing(self) -> bool:
        """A device that only collects kernels or counts launches keeps no data, and has nothing to check."""
        device, word = self._engine.device, np.ones(1, np.uint32)
        if not hasattr(device, "launch"):
            return False
        with contextlib.closing(Buffer(device)) as buffer:
            buffer.reserve(word.nbytes)
            device.upload(buffer.address, word)
            device.download(back := np.zeros_like(word), buffer.address)
        return bool(back == word)


def _plain(launch: Launch) -> Launch:
    assert launch.plain is not None, f"{launch.kernel} has a trial, and no plain path"
    return launch.plain()
