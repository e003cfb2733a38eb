"""Elementwise operators in a row, as one thread computes them."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

MAX_TENSORS, MAX_NUMBERS = 8, 32
"""A kernel has room for as many numbers again, which follow from these."""


class Scale(enum.Enum):
    """What is known of a QuantizeLinear's, and spares it a division."""

    ANY = enum.auto()
    ORDINARY = enum.auto()
    """Positive, and far from the ends of float32's range."""
    ONE = enum.auto()
    OF_SUM = enum.auto()
    """Ordinary, and near those of two DequantizeLinears whose sum it quantizes."""


class Step(NamedTuple):
    op_type: str
    inputs: tuple[Any, ...]
    """In a chain, their names. None for one that is absent."""
    settings: tuple[tuple[str, Any], ...]
    dtype: np.dtype[Any]
    scale: Scale = Scale.ANY


@dataclass(frozen=True)
class Chain:
    tensors: tuple[tuple[np.dtype[Any], int], ...]
    """The type and trailing axes of `x0`, `x1`... The other operands are the numbers `p[0]`, `p[1]`..."""
    steps: tuple[Step, ...]
    """They give `v0`, `v1`... The last is the result."""

    @property
    def result(self) -> np.dtype[Any]:
        return self.steps[-1].dtype
