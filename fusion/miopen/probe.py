"""Asking the installed MIOpen, in a child process, whatever the cache does not know."""

import dataclasses
import logging
from collections.abc import Collection, Iterable
from typing import Any

from fusion.errors import DeviceError, UsageError
from fusion.miopen.cache import RowCache
from fusion.miopen.portable.finder import Rocm, find_rocm
from fusion.miopen.portable.question import Outcome, Question, Row
from fusion.miopen.remote import call_worker
from fusion.miopen.standin import build_stand_in, describe_chip
from fusion.miopen.table_file import TableFile, same_chip
from fusion.miopen.verdicts import explain
from fusion.support.progress import Progress, silent
from fusion.targets import Target, target_id

TIME_LIMIT = 120.0
"""Seconds for one row."""

_logger = logging.getLogger(__name__)


class Probe:
    """Raises `DeviceError` if there is no MIOpen, and from `learn` if it cannot start or compile."""

    def __init__(
        self,
        target: Target,
        *,
        via: str | None = None,
        progress: Progress = silent,
        time_limit: float = TIME_LIMIT,
        refresh: bool = False,
    ) -> None:
        if not target.is_amd:
            raise UsageError(f"MIOpen runs on AMD GPUs only, and the target is {target.name}")
        if target.is_generic:
            raise DeviceError(f"MIOpen answers for one chip, and {target.name} stands for several")
        self._target, self._via, self._progress, self._time_limit = target, via, progress, time_limit
        found = self._identify()
        self.rocm = Rocm(**found["rocm"])
        self.library = self.rocm.miopen
        gpus = found["gpus"]
        fitting = [index for index, gpu in enumerate(gpus) if _is_target(gpu["arch"], target)]
        self._gpu = min(fitting, key=lambda index: gpus[index]["integrated"], default=None)
        device = "stand-in" if self._gpu is None else f"gpu{gpus[self._gpu]['units']}"
        self._cache = RowCache(found["identity"], target, device)
        cached = None if refresh else self._cache.load()
        self._known = cached or TableFile(target_id(target), {"identity": found["identity"]})
        self.rows = self._known.rows
        self._asked: set[str] = set()
        self.probed = 0
        """The rows that did not come from the cache."""

    @property
    def has_gpu(self) -> bool:
        return self._gpu is not None

    def describe(self) -> str:
        name = f"MIOpen {self._known.miopen.get('version', '')}".rstrip()
        return f"{name}, {'run on the GPU' if self.has_gpu else 'compiled on a stand-in device'}"

    def learn(self, questions: Iterable[Question]) -> None:
        asked = {question.key: question for question in questions}
        self._asked.update(asked)
        missing = {key: question for key, question in asked.items() if key not in self.rows}
        if not missing:
            return
        before = self.probed
        task = f"Asking MIOpen about {self._target.name}"
        self._progress(task, 0, len(missing))
        try:
            for message in self._call("ask", **self._request(missing.values())):
                if "compiler" in message:
                    self._forget(missing)
                    raise DeviceError(f"MIOpen at {self.library} compiles nothing: {message['compiler']}")
                self._take(message)
                self._progress(task, self.probed - before, len(missing))
        finally:
            if self.probed > before:  # Even after Ctrl-C.
                self._cache.add(self._known)
        self._warn_of_faults(missing)

    def answers(self) -> TableFile:
        """The rows that were asked for, without whatever else the cache holds."""
        return dataclasses.replace(self._known, rows={key: self.rows[key] for key in self._asked})

    def _call(self, task: str, **request: Any) -> Iterable[dict[str, Any]]:
        return call_worker({"task": task, "seconds": self._time_limit, **request}, self._via)

    def _identify(self) -> dict[str, Any]:
        # Only this process knows which ROCm it has loaded.
        rocm = find_rocm() if self._via is None else None
        if rocm is None or rocm.miopen:
            (found,) = self._call("identify", rocm=rocm and dataclasses.asdict(rocm))
            if (rocm := Rocm(**found["rocm"])).miopen:
                return found
        where = "" if self._via is None else f", under `{self._via}`"
        raise DeviceError(
            f"{rocm.lacks('MIOpen')}{where}; install ROCm's miopen-hip package, "
            "probe an image that has it with --via, or give a --table"
        )

    def _forget(self, keys: Iterable[str]) -> None:
        """With a broken compiler even a refusal is in doubt: solvers step back if they find no assembler."""
        for key in keys:
            self.probed -= self.rows.pop(key, None) is not None

    def _request(self, questions: Iterable[Question]) -> dict[str, Any]:
        stand_in = None if self.has_gpu else {"binary": build_stand_in(), "chip": describe_chip(self._target)}
        return {
            "rocm": dataclasses.asdict(self.rocm),
            "gpu": self._gpu or 0,
            "stand_in": stand_in,
            "questions": [dataclasses.asdict(question) for question in questions],
        }

    def _take(self, message: dict[str, Any]) -> None:
        if "error" in message:
            raise DeviceError(f"MIOpen at {self.library} does not start: {message['error']}")
        if "version" in message:
            self._known.miopen["version"] = message["version"]
            return
        self.rows[message["key"]] = Row.from_json(message["row"])
        self.probed += 1

    def _warn_of_faults(self, keys: Collection[str]) -> None:
        for fault in (Outcome.CRASHED, Outcome.INTERRUPTED, Outcome.WRONG_RESULT):
            if hit := [key for key in keys if self.rows[key].outcome is fault]:
                others = f" and {len(hit) - 1} more" if len(hit) > 1 else ""
                _logger.warning("%s (on %s%s)", explain(self.rows[hit[0]]), hit[0], others)


def library_version(rocm: Rocm) -> str:
    """Raises `DeviceError` with the cause if the library does not load."""
    (message,) = call_worker({"task": "load", "seconds": TIME_LIMIT, "rocm": dataclasses.asdict(rocm)}, None)
    if "error" in message:
        raise DeviceError(message["error"])
    return str(message["version"])


def _is_target(arch: str, target: Target) -> bool:
    name, *features = arch.split(":")
    return same_chip(dataclasses.replace(target, name=name, features=tuple(features)), target)
