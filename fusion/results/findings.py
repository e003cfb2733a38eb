"""What `fusion.check` returns. docs/check.md describes its JSON."""

from dataclasses import asdict, dataclass
from typing import Any

from fusion.results.fallback import Fallback

JSON_VERSION = 1
"""Raised when a key changes its meaning or goes away, not when one is added."""
ON_CPU = "on-cpu"
"""The verdict on a node that leaves the GPU, where that is forbidden."""


@dataclass(frozen=True)
class NodeName:
    name: str
    """The node's name, or that of its output if it has none."""
    within: str | None = None
    """The subgraph or function that holds it, in words; None in the main graph."""


@dataclass(frozen=True)
class Finding:
    """The nodes of one operator that share a verdict and its cause."""

    verdict: str
    """`fine`, `will-not-load`, `not-one-kernel`, `cannot-tell` or `on-cpu`."""
    targets: tuple[str, ...]
    """Empty if none was given and no GPU is present: the verdict then holds for every target."""
    domain: str
    operator: str
    cause: str
    nodes: tuple[NodeName, ...]
    """Empty, as `operator` is, if it is about the whole model."""
    command: str | None = None
    """A shell command that mends the file in place, if one does."""
    advice: str | None = None
    """What to do when no command mends it."""


@dataclass(frozen=True)
class CheckResult:
    """Every fused or non-standard node of a model is in `findings` or in `fine`, for each target."""

    findings: tuple[Finding, ...]
    """What is wrong, gravest first."""
    fine: tuple[Finding, ...]
    fallbacks: tuple[Fallback, ...] = ()
    """What our runtime leaves to the CPU, for each target on which it loads the model."""

    @property
    def ok(self) -> bool:
        return not self.findings

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}
