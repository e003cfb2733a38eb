"""The capability table: does one real kernel execute this problem, on this chip, in this runtime?"""

from collections.abc import Iterable
from dataclasses import dataclass

from fusion.errors import UnsupportedError
from fusion.kernels import conv
from fusion.problem import ConvProblem
from fusion.targets import Target


@dataclass(frozen=True)
class Verdict:
    """A kernel, or the reason that there is none."""

    provider: str | None = None
    """Whose kernel will run: `hip` or `miopen`."""
    kernel: str | None = None
    reason: str | None = None
    certain: bool = True
    """False if the table cannot tell. What is unknown is never fused."""

    @property
    def supported(self) -> bool:
        return self.provider is not None


class CapabilityTable:
    def __init__(self, target: Target) -> None:
        self.target = target

    def prepare(self, problems: Iterable[ConvProblem]) -> None:
        """Announce the problems that will be asked, so that they are probed in one batch."""

    def ask(self, problem: ConvProblem) -> Verdict:
        try:
            return Verdict("hip", conv.kernel_name(problem, self.target))
        except UnsupportedError as refusal:
            return Verdict(reason=str(refusal))
