"""Elementwise arithmetic as a tree of ONNX operators.

A formula is written once. Its NumPy value, its device code and its ONNX nodes all derive from it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np


@dataclass(frozen=True)
class Primitive:
    """An elementwise ONNX operator."""

    reference: Callable[..., Any]
    device: str
    """A C++ expression over floats, with `{0}`, `{1}`... for the arguments."""
    attributes: Mapping[str, float] = field(default_factory=dict)
    """The last arguments, which ONNX spells as attributes, with their defaults."""


_erf = np.vectorize(math.erf, otypes=[np.float64])

# Each passes a NaN on, as ONNX Runtime does.
PRIMITIVES = {
    "Add": Primitive(np.add, "({0} + {1})"),
    "Sub": Primitive(np.subtract, "({0} - {1})"),
    "Mul": Primitive(np.multiply, "({0} * {1})"),
    "Div": Primitive(np.divide, "({0} / {1})"),
    "Erf": Primitive(_erf, "erff({0})"),
    "Tanh": Primitive(np.tanh, "tanhf({0})"),
    "Relu": Primitive(lambda x: np.maximum(x, 0), "relu({0})"),
    "Sigmoid": Primitive(lambda x: np.exp(-np.logaddexp(0, -x)), "sigmoid({0})"),
    "Softplus": Primitive(lambda x: np.logaddexp(0, x), "softplus({0})"),
    "PRelu": Primitive(lambda x, slope: np.where(x < 0, x * slope, x), "leaky_relu({0}, {1})"),
    "Clip": Primitive(lambda x, low, high: np.minimum(np.maximum(x, low), high), "clip({0}, {1}, {2})"),
    "LeakyRelu": Primitive(
        lambda x, alpha: np.where(x < 0, x * alpha, x), "leaky_relu({0}, {1})", {"alpha": 0.01}
    ),
    "Elu": Primitive(
        lambda x, alpha: np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x),
        "elu({0}, {1})",
        {"alpha": 1.0},
    ),
    "HardSigmoid": Primitive(
        lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
        "clip({0} * {1} + {2}, 0.0f, 1.0f)",
        {"alpha": 0.2, "beta": 0.5},
    ),
}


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


def evaluate(term: Term, variables: Mapping[str, Any]) -> Any:
    """The formula's value, in the precision of the arrays given."""
    if isinstance(term, Variable):
        return variables[term.name]
    if isinstance(term, Call):
        return PRIMITIVES[term.op].reference(*(evaluate(each, variables) for each in term.arguments))
    return term


def device_code(term: Term) -> str:
    """The body of a C++ function that returns the formula's value; its variables are floats in scope."""
    names = {each: f"t{index}" for index, each in enumerate(calls_in(term))}

    def spell(current: Term) -> str:
        if isinstance(current, Call):
            return names[current]
        return current.name if isinstance(current, Variable) else float_literal(current)

    steps = [
        f"const float {name} = {PRIMITIVES[each.op].device.format(*map(spell, each.arguments))};"
        for each, name in names.items()
    ]
    return " ".join([*steps, f"return {spell(term)};"])


def float_literal(number: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(number)
    if np.isfinite(single):
        return f"({float(single)!r}f)"
    return f"bit_cast<float>({int(single.view(np.uint32)):#x}u)"
