"""What `optimize` did, as plain values. docs/cli.md describes their JSON form."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from fusion.results.fallback import Fallback

FORMAT = "fuse-report"
QUANTIZED = "it is quantized"
"""Why such a convolution is not fused in the file."""
VERSION = 1
"""Raised when a key goes or changes its meaning. New keys may appear at any time."""


@dataclass(frozen=True, kw_only=True)
class MiopenAnswer:
    """Whether MIOpen itself fuses a chain, whoever's kernel runs it."""

    fuses: bool | None
    """None if the table cannot tell."""
    solver: str | None
    layout: str | None
    evidence: str | None
    """`compiled` or `run`."""
    reason: str | None


@dataclass(frozen=True, kw_only=True)
class ConvReport:
    """What became of one convolution."""

    node: str
    fused: bool
    chain: str | None
    """What the node now computes, such as `Conv+bias+Z+Relu`."""
    problem: str | None
    """The same with its type and sizes."""
    absorbed: tuple[str, ...]
    provider: str | None
    """Whose kernel runs the fused node: `hip` or `miopen`."""
    kernel: str | None
    refused: str | None
    """A longer chain that the graph allows, and that has no kernel."""
    reason: str
    """Why it was not fused, or why its chain goes no further."""
    miopen: MiopenAnswer | None


@dataclass(frozen=True, kw_only=True)
class FusionReport(ConvReport):
    """A candidate of any kind. One that is `fused` is one launch, which has the same `node`."""

    kind: str


@dataclass(frozen=True, kw_only=True)
class RuntimeReport:
    """Whether a runtime can execute the optimized model."""

    name: str
    loads: bool | None
    """None if we cannot tell."""
    note: str | None
    """Why it does not, or what to know if it does."""


@dataclass(frozen=True, kw_only=True)
class Float32Node:
    """A layer that `fp16` left in float32, or any node that it left so for overflowing."""

    node: str
    op_type: str
    overflows: bool
    """Whether it was seen to, on the given inputs."""
    reason: str


@dataclass(frozen=True, kw_only=True)
class Verification:
    """How closely the optimized model agrees with the original."""

    error: float
    """The largest relative error among the outputs and the values that stand in for them."""
    tolerance: float
    values_compared: int
    input_shapes: Mapping[str, tuple[int, ...]]
    judged_before: tuple[str, ...]
    """Operators that magnified rounding past the tolerance, and were judged by their inputs."""
    output_error: float
    """Of the outputs, with no such allowance. Infinite if a shape or an integer differs."""


@dataclass(frozen=True, kw_only=True)
class Report:
    target: str | None
    """None if the runtime needs none, none was given and no GPU is present."""
    runtime: str
    providers: tuple[str, ...]
    """Whose kernels counted."""
    miopen_source: str | None
    """Where MIOpen's answers came from. None if it was not consulted."""
    nodes_before: int
    """Constant nodes are not counted; those of subgraphs are."""
    nodes_after: int
    convolutions: tuple[ConvReport, ...]
    runtimes: tuple[RuntimeReport, ...]
    kept_in_float32: tuple[Float32Node, ...] = ()
    verification: Verification | None = None
    fusions: tuple[FusionReport, ...] = ()
    fallback: Fallback | None = None
    """What our runtime leaves to the CPU. None if it does not load the model."""

    @property
    def fused(self) -> tuple[ConvReport, ...]:
        return tuple(each for each in self.convolutions if each.fused)

    def to_json(self) -> str:
        """What `--report` writes."""
        content: dict[str, Any] = {"format": FORMAT, "version": VERSION, **asdict(self)}
        if self.verification is not None and math.isinf(self.verification.output_error):
            content["verification"]["output_error"] = None
        return json.dumps(content, indent=2, allow_nan=False) + "\n"


def made_at_load(report: Report) -> list[FusionReport]:
    """What no file holds: the other kinds, and what a session makes of quantized convolutions."""
    in_file = {each.problem for each in report.convolutions if each.reason != QUANTIZED}
    has_quantized = any(each.reason == QUANTIZED for each in report.convolutions)
    return [
        it
        for it in report.fusions
        if it.kind != "conv" or (has_quantized and it.problem not in in_file and it.reason != QUANTIZED)
    ]


def saved_as_floats(report: Report) -> list[ConvReport]:
    """The convolutions that `made_at_load` does not speak for."""
    are_spoken_for = any(each.kind == "conv" for each in made_at_load(report))
    return [each for each in report.convolutions if not (are_spoken_for and each.reason == QUANTIZED)]


def candidates(report: Report) -> list[ConvReport]:
    """Each once."""
    return [*saved_as_floats(report), *made_at_load(report)]
