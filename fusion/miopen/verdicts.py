"""From MIOpen's rows, probed or read from a file, to one answer per problem."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from fusion.algebra.problems import ConvProblem
from fusion.errors import UnsupportedError
from fusion.miopen.phrasing import check_expressible, phrase, synonym
from fusion.miopen.portable.question import Outcome, Question, Row
from fusion.runtime_rules import Runtime

# The most telling cause comes first, since a problem has a row per layout but one reason.
_CAUSES = {
    Outcome.INTERRUPTED: "MIOpen gave no answer",
    Outcome.WRONG_RESULT: "MIOpen's {solver} computes it wrongly",
    Outcome.CRASHED: "MIOpen crashed",
    Outcome.FAILED: "MIOpen's {solver} builds, but fails to execute",
    Outcome.NOT_BUILT: "MIOpen's {solver} applies, but its kernel did not build",
    Outcome.SEVERAL_KERNELS: "MIOpen's {solver} is more than one kernel",
    Outcome.NO_SOLVER: "MIOpen has no solver for it",
}
# The solver passes the group count to a kernel that never reads it: see docs/capability-table.md.
_IGNORES_GROUPS = (
    "MIOpen's direct fused kernel builds, but in 3.4 and 3.5 it ignores groups and gives wrong numbers; "
    "only a probe on the GPU can clear it"
)


class RowSource(Protocol):
    rows: dict[str, Row]

    def learn(self, questions: Iterable[Question]) -> None:
        """Add to `rows` whichever of these answers can be had."""

    def describe(self) -> str: ...


@dataclass(frozen=True)
class MiopenVerdict:
    """Whether MIOpen itself executes a problem, whoever's kernel is then chosen."""

    question: Question | None = None
    """The form in which it does."""
    solver: str | None = None
    evidence: str | None = None
    """`compiled` or `run`."""
    reason: str | None = None
    certain: bool = True

    @property
    def supported(self) -> bool:
        return self.question is not None

    @property
    def layout(self) -> str | None:
        return self.question.layout if self.question else None


class MiopenVerdicts:
    def __init__(self, source: RowSource, runtime: Runtime, *, bias_apart: bool = False) -> None:
        self.source = source
        self._runtime, self._bias_apart = runtime, bias_apart

    def prepare(self, problems: Iterable[ConvProblem]) -> None:
        """Learn the rows of all problems in one batch, then synonyms for those refused in another."""
        phrasings = [self._phrasings(problem) for problem in problems if self._unaskable(problem) is None]
        self.source.learn(question for questions in phrasings for question in questions)
        refused = [questions for questions in phrasings if not self._supported(questions)]
        self.source.learn(question for questions in refused for question in self._synonyms(questions))

    def ask(self, problem: ConvProblem) -> MiopenVerdict:
        """From the rows learned so far."""
        if refusal := self._unaskable(problem):
            return refusal
        questions = self._phrasings(problem)
        if question := self._supported(questions + self._synonyms(questions)):
            row = self.source.rows[question.key]
            return MiopenVerdict(question, row.solver or "an unnamed solver", row.evidence)
        if any(self._is_suspect(each) for each in questions + self._synonyms(questions)):
            return MiopenVerdict(reason=_IGNORES_GROUPS)
        if any(question.key not in self.source.rows for question in questions):
            reason = "unknown: the table has no row for it; run `fuse probe` on this model"
            return MiopenVerdict(reason=reason, certain=False)
        rows = [self.source.rows[question.key] for question in questions]
        row = min(rows, key=lambda row: (list(_CAUSES).index(row.outcome), not row.message))
        return MiopenVerdict(reason=explain(row), certain=row.outcome is not Outcome.INTERRUPTED)

    def _unaskable(self, problem: ConvProblem) -> MiopenVerdict | None:
        try:
            check_expressible(problem)
            if not problem.is_static:
                reason = (
                    "unknown: MIOpen's answers hold for one size, and this is symbolic; give --input-shape"
                )
                return MiopenVerdict(reason=reason, certain=False)
            self._phrasings(problem)
        except UnsupportedError as refusal:
            return MiopenVerdict(reason=str(refusal))
        return None

    def _phrasings(self, problem: ConvProblem) -> list[Question]:
        return [phrase(problem, layout, bias_apart=self._bias_apart) for layout in self._runtime.layouts]

    def _synonyms(self, questions: list[Question]) -> list[Question]:
        """Only our own runtime can be told to use other words."""
        others = map(synonym, questions) if self._runtime.runs_own_nodes else ()
        return [other for other in others if other is not None]

    def _supported(self, questions: list[Question]) -> Question | None:
        rows = self.source.rows
        built = (each for each in questions if each.key in rows and rows[each.key].supported)
        trusted = (each for each in built if not self._is_suspect(each))
        # A change of layout costs less than the reference kernel that MIOpen falls back on.
        return min(trusted, key=lambda each: "Naive" in rows[each.key].solver, default=None)

    def _is_suspect(self, question: Question) -> bool:
        """Whether it built a kernel that is known to be wrong. A run on a GPU overrules this."""
        row = self.source.rows.get(question.key)
        if row is None or not row.supported or row.evidence == "run":
            return False
        return question.groups > 1 and row.solver.endswith("DirectFwdFused")


def explain(row: Row) -> str:
    """Why a row is not supported."""
    cause = _CAUSES[row.outcome].format(solver=row.solver or "solver")
    return f"{cause}: {row.message}" if row.message else cause
