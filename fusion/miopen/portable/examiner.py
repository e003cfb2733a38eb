"""Putting questions to the library, in a process that may die of them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from dataclasses import replace
from pathlib import Path

from fusion.miopen.portable import binding
from fusion.miopen.portable.binding import CallError, Library
from fusion.miopen.portable.comparison import Comparison
from fusion.miopen.portable.executor import Handle
from fusion.miopen.portable.plans import Buffers, FusionPlan, byte_sizes
from fusion.miopen.portable.question import MISSING_SOURCE, Outcome, Question, Row

# The API names neither the solver nor the cause of a failure. The log does.
_SOLVER_PATTERNS = (
    r"Solver (\S+) registered as find",
    r"Invoker registered for .* and solver (\S+)",
    r"(?m)\[FindSolutionImpl\] (\S+)(?: \(.*\))?$",
)
# The compiler's own words come first. A missing source comes last, so that it hides no other failure.
_COMPLAINT_PATTERNS = (
    r"\berror: (.*)",
    rf"MIOpen Error: (?!.*{MISSING_SOURCE})(?:\S*:\d+: )?(.*)",
    rf"({MISSING_SOURCE}.*)",
)


class Log:
    """Everything that this process prints, from now on."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def capture(self) -> None:
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        os.close(descriptor)

    def solver(self) -> str:
        return self._last(_SOLVER_PATTERNS)

    def complaint(self) -> str:
        """Without our temporary folder's name, so that two probes write the same table."""
        return self._last(_COMPLAINT_PATTERNS).replace(str(self._path.parent), "...")[:200].strip()

    def _last(self, patterns: tuple[str, ...]) -> str:
        text = self._path.read_text(errors="replace") if self._path.exists() else ""
        return next((str(found[-1]) for each in patterns if (found := re.findall(each, text))), "")


class StandIn:
    """The library built from `standin.c`. Loaded before MIOpen, its HIP functions hide the real ones."""

    def __init__(self, path: str, arch: str, wave_size: int, units: int) -> None:
        self.library = ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
        self.library.standin_describe(arch.encode(), wave_size, units)

    def take_over_compiling(self, library: Library) -> None:
        if real := library.address_of("hiprtcCompileProgram"):
            ctypes.c_void_p.in_dll(self.library, "standin_real_compile").value = real

    @property
    def launches(self) -> int:
        return ctypes.c_int.in_dll(self.library, "standin_launches").value


def isolate(folder: Path) -> None:
    """Keep MIOpen, its compiler and HIP out of the user's databases and caches, and have it talk."""
    folder.mkdir(exist_ok=True)
    for name in ("MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR", "AMD_COMGR_CACHE_DIR", "TMPDIR"):
        os.environ[name] = str(folder)
    os.environ["MIOPEN_LOG_LEVEL"] = "6"
    os.environ.pop("MIOPEN_LOG_FILE", None)


class Examiner:
    """Answers on the stand-in by compiling, and on a GPU by also running and comparing."""

    def __init__(self, library: Library, stand_in: StandIn | None, log: Log) -> None:
        self._library, self._stand_in, self._log = library, stand_in, log

    def answer(self, question: Question) -> Row:
        self._log.capture()
        handle = Handle(self._library)  # A used one would answer from memory, and name no solver.
        try:
            plan = handle.prepare(question)
        except CallError as error:
            if error.status in (binding.NOT_IMPLEMENTED, binding.UNSUPPORTED_OP):
                return Row(Outcome.NO_SOLVER, message=self._log.complaint())
            return self._failure(Outcome.NOT_BUILT, error)
        row = Row(Outcome.SUPPORTED, solver=self._log.solver())
        try:
            if self._stand_in is None:
                return self._run(handle, question, plan.workspace_bytes, row)
            return self._rehearse(handle, question, self._stand_in, row) if question.is_fused else row
        except CallError as error:
            if (
                error.status == binding.BAD_PARAMETER
                and isinstance(plan, FusionPlan)
                and plan.claims_workspace()
            ):
                return replace(row, outcome=Outcome.SEVERAL_KERNELS, message="it passes through a workspace")
            return self._failure(Outcome.FAILED, error)

    def _failure(self, outcome: Outcome, error: CallError) -> Row:
        if error.function == "hipMalloc":  # Another program may hold the memory today.
            return Row(Outcome.INTERRUPTED, message="the GPU is out of memory")
        return Row(outcome, solver=self._log.solver(), message=self._log.complaint() or str(error))

    def _buffers(self, sizes: dict[str, int], owner: contextlib.ExitStack) -> dict[str, int]:
        return {name: owner.enter_context(self._library.hip.scratch(size)) for name, size in sizes.items()}

    def _rehearse(self, handle: Handle, question: Question, stand_in: StandIn, row: Row) -> Row:
        with contextlib.ExitStack() as owner:
            before = stand_in.launches
            handle.bind(question, Buffers(**self._buffers(byte_sizes(question), owner)))()
            launches = stand_in.launches - before
        if launches != 1:
            outcome = Outcome.SEVERAL_KERNELS if launches else Outcome.FAILED
            return replace(row, outcome=outcome, message=f"it makes {launches} launches")
        if question.activation == "CLAMP" and self._builds(handle, replace(question, activation="NONSENSE")):
            # The direct solver takes any mode without looking, and its kernel predates this one.
            message = f"{row.solver or 'the solver'} builds for any activation code, known to it or not"
            return Row(Outcome.NO_SOLVER, message=message)
        return row

    def _builds(self, handle: Handle, question: Question) -> bool:
        try:
            handle.prepare(question)
        except CallError:
            return False
        return True

    def _run(self, handle: Handle, question: Question, workspace_bytes: int, row: Row) -> Row:
        hip, comparison, sizes = self._library.hip, Comparison(question), byte_sizes(question)
        with contextlib.ExitStack() as owner:
            addresses = self._buffers({**sizes, "workspace": workspace_bytes}, owner)
            for name, size in sizes.items():
                hip.upload(addresses[name], comparison.content(name, size))
            handle.bind(question, Buffers(**addresses))()
            fault = comparison.fault(hip.download(addresses["y"], sizes["y"]))
        return Row(Outcome.WRONG_RESULT if fault else Outcome.SUPPORTED, "run", row.solver, fault or "")
