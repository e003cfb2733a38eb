"""Elementwise arithmetic as a tree of ONNX operators.

A formula is written once. Its NumPy value, its device code and its ONNX nodes all derive from it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias


class Arithmetic:
    """Lets formulas be written with Python's operators."""

    def __add__(self: Any, other: Term) -> Call:
        return call("Add", self, other)

    def __mul__(self: Any, other: Term) -> Call:
        return call("Mul", self, other)

    def __truediv__(self: Any, other: Term) -> Call:
        return call("Div", self, other)


@dataclass(frozen=True)
class Variable(Arithmetic):
    name: str
    """One of our own identifiers, never a name from a model: it ends up in device source."""


@dataclass(frozen=True)
class Call(Arithmetic):
    op: str
    arguments: tuple[Term, ...]


Term: TypeAlias = Variable | Call | float


def call(op: str, *arguments: Term) -> Call:
    return Call(op, arguments)


def calls_in(term: Term) -> list[Call]:
    """The distinct calls of a formula, each after those that it reads."""
    found: dict[Call, None] = {}

    def visit(current: Term) -> None:
        if isinstance(current, Call) and current not in found:
            for argument in current.arguments:
                visit(argument)
            found[current] = None

    visit(term)
    return list(found)
