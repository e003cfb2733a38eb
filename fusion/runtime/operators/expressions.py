"""Each elementwise operator as a C++ expression, in which `#0`, `#1`... stand for its operands."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fusion.algebra.epilogue import ACTIVATIONS
from fusion.algebra.formula import PRIMITIVES, Term, Variable, call, device_code, float_literal
from fusion.errors import ModelError, UnsupportedError
from fusion.graph.editing import constant, input_at, scalar
from fusion.kernels.walk import computed_type
from fusion.runtime.operators.base import dims_at_load, dtype_of, synthetic

_X = Variable("#0")


@dataclass(frozen=True)
class Operand:
    value: ir.Value
    trailing_axes: int = 0
    """Of length 1, added to line it up with the channels."""


@dataclass(frozen=True)
class Expression:
    text: str
    operands: tuple[Operand, ...]


Reader = Callable[[ir.Node], Expression]


def _over(text: str, values: Sequence[ir.Value | None]) -> Expression:
    operands = tuple(Operand(value) for value in values if value is not None)
    if f"#{len(operands)}" in text:
        raise ModelError("it lacks an input")
    return Expression(text, operands)


def _plain(text: str, **defaults: float) -> Reader:
    """`text` may name the node's float attributes in braces."""

    def read(node: ir.Node) -> Expression:
        numbers = {
            name: float_literal(node.attributes.get_float(name, each)) for name, each in defaults.items()
        }
        return _over(text.format(**numbers), node.inputs)

    return read


def _inline(term: Term) -> str:
    return f"[&] {{ {device_code(term)} }}()"


def _primitive(node: ir.Node) -> Expression:
    attributes = PRIMITIVES[node.op_type].attributes
    numbers = (node.attributes.get_float(name, default) for name, default in attributes.items())
    return _over(_inline(call(node.op_type, _X, *numbers)), node.inputs)


def _activation(node: ir.Node) -> Expression:
    name = "GeluTanh" if node.attributes.get_string("approximate") == "tanh" else node.op_type
    return _over(_inline(ACTIVATIONS[name].formula(_X)), node.inputs)


def _variadic(join: str, finish: str = "{}") -> Reader:
    def read(node: ir.Node) -> Expression:
        names = [f"#{index}" for index in range(max(len(node.inputs), 1))]
        return _over(finish.format(functools.reduce(join.format, names), len(names)), node.inputs)

    return read


def _cast(node: ir.Node) -> Expression:
    dtype = dtype_of(node.outputs[0])
    text = "widen(convert<f16>(#0))" if dtype == np.float16 else f"convert<{computed_type(dtype)}>(#0)"
    return _over(text, node.inputs[:1])


def _clip(node: ir.Node) -> Expression:
    """Its bounds are attributes up to opset 10 and inputs from 11, and either may be absent."""
    text, values = "#0", [node.inputs[0]]
    for index, name, function in ((1, "min", "maximum"), (2, "max", "minimum")):
        if (value := input_at(node, index)) is not None:
            text = f"{function}({text}, #{len(values)})"
            values.append(value)
        elif (bound := node.attributes.get_float(name)) is not None:
            text = f"{function}({text}, {float_literal(bound)})"
    return _over(text, values)


def _power(node: ir.Node) -> Expression:
    if (exponent := scalar(input_at(node, 1))) in (2, 3):
        return _over(" * ".join(["#0"] * int(exponent)), node.inputs)
    return _over("powf(#0, static_cast<float>(#1))", node.inputs)


def _modulo(node: ir.Node) -> Expression:
    like = "dividend" if node.attributes.get_int("fmod") else "divisor"
    return _over(f"remainder_like_{like}(#0, #1)", node.inputs)


def _is_infinite(node: ir.Node) -> Expression:
    signs = [
        sign
        for sign, name in (("", "positive"), ("-", "negative"))
        if node.attributes.get_int(f"detect_{name}", 1)
    ]
    return _over(" || ".join(f"#0 == {sign}infinity()" for sign in signs) or "false", node.inputs)


def _batch_normalization(node: ir.Node) -> Expression:
    if node.attributes.get_int("training_mode") or len(node.outputs) > 1:
        raise UnsupportedError("it is in training mode")
    if not node.attributes.get_int("spatial", 1):
        raise UnsupportedError("its statistics are not per channel")
    x, *statistics = (each.value for each in _over("#0 #1 #2 #3 #4", node.inputs).operands)
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    text = f"(#0 - #3) / sqrtf(#4 + {float_literal(epsilon)}) * #1 + #2"
    known = [array.astype(np.float64) for value in statistics if (array := constant(value)) is not None]
    if len(known) == len(statistics) and len({each.shape for each in known}) == 1:
        gamma, beta, mean, variance = known
        with np.errstate(all="ignore"):
            folded = (mean, gamma / np.sqrt(variance + epsilon), beta)
            text, statistics = "(#0 - #1) * #2 + #3", [synthetic(each.astype(np.float32)) for each in folded]
    trailing = max(len(dims_at_load(x)) - 2, 0)
    return Expression(text, (Operand(x), *(Operand(each, trailing) for each in statistics)))


_LIBRARY_FUNCTIONS = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Floor Log Sin Sinh Sqrt Tan"

ON_FLOATS: dict[str, Reader] = {
    **{name: _plain(f"{name.lower()}f(#0)") for name in _LIBRARY_FUNCTIONS.split()},
    **dict.fromkeys(("Elu", "Erf", "HardSigmoid", "LeakyRelu", "Sigmoid", "Softplus", "Tanh"), _primitive),
    **dict.fromkeys(("Gelu", "HardSwish", "Mish"), _activation),
    "BatchNormalization": _batch_normalization,
    "Celu": _plain("#0 < 0.0f ? {alpha} * expm1f(#0 / {alpha}) : #0", alpha=1.0),
    "IsInf": _is_infinite,
    "IsNaN": _plain("#0 != #0"),
    "Mean": _variadic("{} + {}", "({}) / {}.0f"),
    "Pow": _power,
    "PRelu": _plain("leaky_relu(#0, #1)"),
    "Reciprocal": _plain("1.0f / #0"),
    "Round": _plain("rintf(#0)"),
    "Selu": _plain(
        "{gamma} * elu(#0, {alpha})", alpha=1.67326319217681884765625, gamma=1.05070102214813232421875
    ),
    "Softsign": _plain("#0 / (1.0f + fabsf(#0))"),
    "Sum": _variadic("{} + {}"),
    "Swish": _plain("#0 * sigmoid({alpha} * #0)", alpha=1.0),
    "ThresholdedRelu": _plain("#0 > {alpha} ? #0 : 0.0f", alpha=1.0),
}
ON_NUMBERS: dict[str, Reader] = {
    "Abs": _plain("magnitude(#0)"),
    "Add": _plain("#0 + #1"),
    "Clip": _clip,
    "Div": _plain("quotient(#0, #1)"),
    "Greater": _plain("#0 > #1"),
    "GreaterOrEqual": _plain("#0 >= #1"),
    "Less": _plain("#0 < #1"),
    "LessOrEqual": _plain("#0 <= #1"),
    "Max": _variadic("maximum({}, {})"),
    "Min": _variadic("minimum({}, {})"),
    "Mod": _modulo,
    "Mul": _plain("#0 * #1"),
    "Neg": _plain("-#0"),
    "Relu": _plain("#0 < 0 ? 0 : #0"),
    "Sign": _plain("sign_of(#0)"),
    "Sub": _plain("#0 - #1"),
}
ON_BOOLEANS: dict[str, Reader] = {
    "And": _plain("#0 && #1"),
    "Not": _plain("!#0"),
    "Or": _plain("#0 || #1"),
    "Xor": _plain("#0 != #1"),
}
ON_ANY_TYPE: dict[str, Reader] = {
    "Cast": _cast,
    "CastLike": _cast,
    "Equal": _plain("#0 == #1"),
    "Where": _plain("#0 ? #1 : #2"),
}
READERS = ON_FLOATS | ON_NUMBERS | ON_BOOLEANS | ON_ANY_TYPE
