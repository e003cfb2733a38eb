"""The elementwise operators. Epilogues, pointwise kernels and constant folding all read this one table."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusion.algebra.epilogue import ACTIVATIONS
from fusion.algebra.formula import Call, Term, Variable, call
from fusion.algebra.types import ANY, FLOATS, NUMBERS
from fusion.errors import ModelError


class Elementwise(NamedTuple):
    device: str
    """A C++ expression, with `{0}`, `{1}`... for the inputs and then the attributes."""
    numpy: Callable[..., Any] | None = None
    types: tuple[str, ...] = FLOATS
    """Of the first input, on the device."""
    attributes: Mapping[str, float] = {}
    """With their defaults."""


def _divide(a: Any, b: Any) -> Any:
    if np.asarray(a).dtype.kind == "f":
        return a / b
    with np.errstate(divide="raise"):
        return (a - np.fmod(a, b)) // b  # Towards zero.


@np.errstate(divide="raise")
def _modulo(a: Any, b: Any, is_fmod: float) -> Any:
    return np.fmod(a, b) if is_fmod else np.mod(a, b)


def _leaky(x: Any, slope: Any) -> Any:
    return np.where(x < 0, x * slope, x)


_LIBRARY = ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan")
_LIBRARY_AND_NUMPY = ("Ceil", "Cos", "Exp", "Floor", "Log", "Sin", "Sqrt", "Tanh")
_SELU = {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875}

# Each passes a NaN on, as ONNX Runtime does.
ELEMENTWISE = {
    **{name: Elementwise(name.lower() + "f({0})") for name in _LIBRARY},
    **{name: Elementwise(name.lower() + "f({0})", getattr(np, name.lower())) for name in _LIBRARY_AND_NUMPY},
    "BatchNormalization": Elementwise(
        "({0} - {3}) / sqrtf({4} + {5}) * {1} + {2}", attributes={"epsilon": 1e-5}
    ),
    "Celu": Elementwise("{0} < 0.0f ? {1} * expm1f({0} / {1}) : {0}", attributes={"alpha": 1.0}),
    "Elu": Elementwise(
        "elu({0}, {1})", lambda x, a: np.where(x < 0, a * np.expm1(-abs(x)), x), FLOATS, {"alpha": 1}
    ),
    "Erf": Elementwise("erff({0})", np.vectorize(math.erf, otypes=[np.float64])),
    "HardSigmoid": Elementwise(
        "clip({0} * {1} + {2}, 0.0f, 1.0f)",
        lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
        attributes={"alpha": 0.2, "beta": 0.5},
    ),
    "IsInf": Elementwise(
        "{1} && {0} == -infinity() || {2} && {0} == infinity()",
        attributes={"detect_negative": 1, "detect_positive": 1},
    ),
    "IsNaN": Elementwise("{0} != {0}"),
    "LeakyRelu": Elementwise("leaky_relu({0}, {1})", _leaky, attributes={"alpha": 0.01}),
    "Pow": Elementwise("powf({0}, static_cast<float>({1}))", np.power),
    "PRelu": Elementwise("leaky_relu({0}, {1})", _leaky),
    "Reciprocal": Elementwise("1.0f / {0}", np.reciprocal),
    "Round": Elementwise("rintf({0})", np.rint),
    "Selu": Elementwise("{2} * elu({0}, {1})", attributes=_SELU),
    "Sigmoid": Elementwise("sigmoid({0})", lambda x: np.exp(-np.logaddexp(0, -x))),
    "Softplus": Elementwise("softplus({0})", lambda x: np.logaddexp(0, x)),
    "Softsign": Elementwise("{0} / (1.0f + fabsf({0}))"),
    "Sum": Elementwise("{0} + {1}", np.add),
    "Mean": Elementwise(""),  # A Sum and a Div.
    "Swish": Elementwise("{0} * sigmoid({1} * {0})", attributes={"alpha": 1.0}),
    "ThresholdedRelu": Elementwise("{0} > {1} ? {0} : 0.0f", attributes={"alpha": 1.0}),
    "Abs": Elementwise("magnitude({0})", np.abs, NUMBERS),
    "Add": Elementwise("{0} + {1}", np.add, NUMBERS),
    "Clip": Elementwise("clip({0}, {1}, {2})", np.clip, NUMBERS),
    "Div": Elementwise("quotient({0}, {1})", _divide, NUMBERS),
    "Greater": Elementwise("{0} > {1}", np.greater, NUMBERS),
    "GreaterOrEqual": Elementwise("{0} >= {1}", np.greater_equal, NUMBERS),
    "Less": Elementwise("{0} < {1}", np.less, NUMBERS),
    "LessOrEqual": Elementwise("{0} <= {1}", np.less_equal, NUMBERS),
    "Max": Elementwise("maximum({0}, {1})", np.maximum, NUMBERS),
    "Min": Elementwise("minimum({0}, {1})", np.minimum, NUMBERS),
    "Mod": Elementwise("modulo({0}, {1}, {2})", _modulo, NUMBERS, {"fmod": 0}),
    "Mul": Elementwise("{0} * {1}", np.multiply, NUMBERS),
    "Neg": Elementwise("-{0}", np.negative, NUMBERS),
    "Relu": Elementwise("relu({0})", lambda x: np.maximum(x, 0), NUMBERS),
    "Sign": Elementwise("sign_of({0})", np.sign, NUMBERS),
    "Sub": Elementwise("{0} - {1}", np.subtract, NUMBERS),
    "And": Elementwise("{0} && {1}", np.logical_and, ("bool",)),
    "Not": Elementwise("!{0}", np.logical_not, ("bool",)),
    "Or": Elementwise("{0} || {1}", np.logical_or, ("bool",)),
    "Xor": Elementwise("{0} != {1}", np.logical_xor, ("bool",)),
    **dict.fromkeys(("Cast", "CastLike"), Elementwise("{0}", types=ANY)),  # The result's type converts it.
    "Equal": Elementwise("{0} == {1}", np.equal, ANY),
    "Where": Elementwise("{0} ? {1} : {2}", np.where, ANY),
}
VARIADIC = ("Max", "Mean", "Min", "Sum")


def formula(op: str, inputs: Sequence[Term | None], attributes: Mapping[str, Any]) -> Term:
    """What a node of the table computes. Raises `ModelError` if it is malformed."""
    row, given = ELEMENTWISE[op], [each for each in inputs if each is not None]
    if op == "Clip" and inputs and inputs[0] is not None:
        return _clip(inputs[0], inputs[1:], attributes)
    if op in VARIADIC and given:
        return call("Div", call("Sum", *given), float(len(given))) if op == "Mean" else call(op, *given)
    arguments = [*given, *(_number(attributes, *each) for each in row.attributes.items())]
    if f"{{{len(arguments)}}}" in row.device or f"{{{len(arguments) - 1}}}" not in row.device:
        raise ModelError(f"it has {len(given)} inputs, which does not fit its operator")
    return call("GeluTanh" if op == "Gelu" and attributes.get("approximate") == "tanh" else op, *arguments)


def _clip(x: Term, inputs: Sequence[Term | None], attributes: Mapping[str, Any]) -> Term:
    """Its bounds are attributes up to opset 10 and inputs from 11, and either may be absent."""
    low, high = (*inputs, None, None)[:2]
    if inputs and not any(isinstance(each, float) for each in inputs):
        x = x if low is None else call("Max", x, low)
        return x if high is None else call("Min", x, high)
    low = _number(attributes, "min", -math.inf) if low is None else low
    high = _number(attributes, "max", math.inf) if high is None else high
    return call("Clip", x, low, high) if inputs or attributes else x


def _number(attributes: Mapping[str, Any], name: str, default: float) -> float:
    if not isinstance(number := attributes.get(name, default), int | float):
        raise ModelError(f"its {name} is not a number")
    return float(number)


def evaluate(term: Term, variables: Mapping[str, Any]) -> Any:
    """The formula's value, in the precision of the arrays given."""
    if not isinstance(term, Call):
        return variables[term.name] if isinstance(term, Variable) else term
    function = ELEMENTWISE[term.op].numpy
    assert function is not None, term.op
    values = (evaluate(each, variables) for each in term.arguments)
    return functools.reduce(function, values) if term.op in VARIADIC else function(*values)


def device_code(term: Term) -> str:
    """The formula as a C++ expression over its variables."""
    if isinstance(term, Variable):
        return term.name
    if isinstance(term, Call):
        spell, parts = ELEMENTWISE[term.op].device.format, map(device_code, term.arguments)
        return f"({functools.reduce(spell, parts) if term.op in VARIADIC else spell(*parts)})"
    with np.errstate(over="ignore"):
        single = np.float32(term)
    if np.isfinite(single):
        return f"({float(single)!r}f)"
    return f"bit_cast<float>({int(single.view(np.uint32)):#x}u)"


# GeluTanh is no operator of ONNX, but Gelu under `approximate="tanh"`.
ELEMENTWISE |= {
    name: Elementwise(device_code(ACTIVATIONS[name].formula(Variable("{0}"))))
    for name in ("Gelu", "GeluTanh", "HardSwish", "Mish")
}
