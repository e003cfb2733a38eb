"""Which nodes a session will leave to the CPU. The report and `check` both give it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CpuCause:
    """The nodes of one operator that stay on the CPU for one reason."""

    domain: str
    operator: str
    cause: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Fallback:
    target: str | None
    """None if none was given and no GPU is present."""
    pieces: int
    """Into which the graph is cut, on either side. One if it is not cut."""
    cpu_nodes: tuple[str, ...]
    """As the session's `stats.cpu_nodes`."""
    causes: tuple[CpuCause, ...]
    """The commonest first."""
    confirmed: bool = True
    """False if nodes need ONNX Runtime, and it is not installed to say whether it loads them."""
