"""A normal form for formulas, in which the order and grouping of sums and products do not matter.

`x * (erf(x / 1.414) + 1) * 0.5` and `(0.5 * x) * (1 + erf(0.7072 * x))` both become
`0.5 x + 0.5 x Erf(0.7072 x)`: a polynomial whose factors are variables and other operators.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeAlias

from fusion.algebra.formula import Call, Term, Variable

Factor: TypeAlias = tuple[str, tuple["Polynomial", ...]]
"""A variable, or an operator and its arguments."""
Product: TypeAlias = tuple[tuple[Factor, ...], float]
"""Sorted factors and their coefficient."""
Polynomial: TypeAlias = tuple[Product, ...]

_MAX_DEGREE = 4
"""Higher products are not multiplied out, so that repeated squaring stays small."""


def normal_form(term: Term) -> Polynomial:
    if isinstance(term, Variable):
        return _factor(term.name)
    if not isinstance(term, Call):
        return _number(term)
    arguments = [normal_form(each) for each in term.arguments]
    match term.op, arguments:
        case (("Add" | "Sum"), [left, right]):
            return _sum(left + right)
        case "Sub", [left, right]:
            return _sum(left + _multiply(right, _number(-1.0)))
        case "Neg", [only]:
            return _multiply(only, _number(-1.0))
        case "Mul", [left, right]:
            return _multiply(left, right)
        case "Div", [left, [((), divisor)]]:
            return _multiply(left, _number(1 / divisor))
        case "Div", [left, [(factors, divisor)]]:
            return _multiply(_multiply(left, _number(1 / divisor)), _factor("Reciprocal", ((factors, 1.0),)))
        case "Reciprocal", [[(factors, divisor)]] if factors:
            return _multiply(_number(1 / divisor), _factor("Reciprocal", ((factors, 1.0),)))
        case "Div", [left, right]:
            return _multiply(left, _factor("Reciprocal", right))
        case "Pow", [base, [((), 2.0)]]:
            return _multiply(base, base)
        case "Pow", [base, [((), 3.0)]]:
            return _multiply(base, _multiply(base, base))
        case (("Max" | "Min"), _):
            return _factor(term.op, *sorted(arguments))
    return _factor(term.op, *arguments)


def agree(left: Any, right: Any, tolerance: float) -> bool:
    """Whether two normal forms are the same, but for this relative error in their numbers."""
    if isinstance(left, tuple):
        pairs = zip(left, right, strict=True)
        return len(left) == len(right) and all(agree(*pair, tolerance) for pair in pairs)
    return bool(left == right) if isinstance(left, str) else math.isclose(left, right, rel_tol=tolerance)


def _number(number: float) -> Polynomial:
    return _sum([((), number)])


def _factor(name: str, *arguments: Polynomial) -> Polynomial:
    return ((((name, arguments),), 1.0),)


def _sum(products: Iterable[Product]) -> Polynomial:
    totals: defaultdict[tuple[Factor, ...], float] = defaultdict(float)
    for factors, coefficient in products:
        totals[factors] += coefficient
    return tuple(sorted(product for product in totals.items() if product[1] != 0))


def _multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    if _degree(left) + _degree(right) > _MAX_DEGREE:
        return _factor("Mul", left, right)
    return _sum((tuple(sorted(these + those)), a * b) for these, a in left for those, b in right)


def _degree(polynomial: Polynomial) -> int:
    return max((len(factors) for factors, _ in polynomial), default=0)
