"""Attention as a problem: softmax(steps(q k * scale)) v."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from fusion.algebra.problems import Problem, spell_shape
from fusion.errors import UsageError

SCORES = "x"
MAX_HEAD_SIZE, HEAD_MULTIPLE = 128, 8
MAX_MASKS, MAX_NUMBERS = 4, 8


class Step(NamedTuple):
    """An elementwise operator on the scores, a Cast to float16, or a Reshape that keeps their last axis."""

    op_type: str
    inputs: tuple[str | float, ...]
    """`SCORES`, numbers, and the roles of operands."""
    allows_zero: bool = False


@dataclass(frozen=True)
class AttentionProblem(Problem):
    kind = "attention"
    dtype: str
    depth: int
    width: int
    """The size of a head: in q and k, and in v."""
    batch: int | None
    """With the heads."""
    queries: int | None
    keys: int | None
    scale: float = 1.0
    steps: tuple[Step, ...] = ()
    masks: tuple[str, ...] = ()
    """The types of the operands `mask0`, `mask1`..."""
    is_transposed: bool = False
    """Whether the second product is of v and the transposed weights, so that v and y lie on their sides."""
    is_guarded: bool = False
    """Whether a row that has no softmax gives zeros, and not NaN."""

    @property
    def chain(self) -> str:
        steps = (each.op_type for each in self.steps if each.op_type not in ("Cast", "Reshape"))
        return "+".join(["MatMul", *["scale"] * (self.scale != 1), *steps, "Softmax", "MatMul"])

    @property
    def is_static(self) -> bool:
        return None not in (self.batch, self.queries, self.keys)

    @functools.cached_property
    def arithmetic(self) -> tuple[Step, ...]:
        return tuple(each for each in self.steps if each.op_type != "Reshape")

    def sized(self, shapes: Mapping[str, tuple[int, ...]]) -> Self:
        q, k, v = shapes["q"], shapes["k"], shapes["v"]
        if (q[-1], k[-2], v[-1 - self.is_transposed]) != (self.depth, self.depth, self.width):
            raise UsageError(f"queries, keys and values of shapes {q}, {k} and {v} do not fit together")
        batch = max(math.prod(each[:-2]) for each in (q, k, v))
        return replace(self, batch=batch, queries=q[-2], keys=k[-1])

    def __str__(self) -> str:
        heads = spell_shape((self.batch, self.queries, self.keys))
        size = str(self.depth) if self.depth == self.width else f"{self.depth} and {self.width}"
        return f"{self.dtype} {heads}, heads of {size}, {self.chain}"
