"""A chain of elementwise operators, as C++."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusion.algebra.chain import Chain, Scale, Step
from fusion.algebra.elementwise import device_code, formula
from fusion.algebra.formula import Variable
from fusion.kernels.kernel import DEVICE_TYPES
from fusion.kernels.walk import computed_type

Expressions: TypeAlias = tuple[tuple[np.dtype[Any], str], ...]
"""Each with its type, over the operands `x0`..., the floats `p[0]`... and the earlier ones, `v0`..."""


def function(
    operands: Sequence[np.dtype[Any]], expressions: Expressions, *, ends_rounding: bool = False
) -> str:
    """`compute<N>`, which gives N of the last expression. Those of float16 are not rounded on the way."""
    lines = [
        "template <int N, class Operands>",
        "static DEVICE auto compute(const Operands& operands, const float* p) {",
        *(
            f"    const auto stored{index} = operands.template get<{DEVICE_TYPES[dtype.name]}, {index}>();"
            for index, dtype in enumerate(operands)
        ),
        f"    Pack<{'Rounded' if ends_rounding else 'Computed'}<Result>, N> y;",
        "    UNROLL for (int i = 0; i < N; ++i) {",
        *(
            f"        const auto x{index} = convert<{computed_type(dtype)}>(stored{index}[i]);"
            for index, dtype in enumerate(operands)
        ),
        *(
            f"        const auto raw_v{index} = {code}; const {computed_type(dtype)} v{index} = raw_v{index};"
            for index, (dtype, code) in enumerate(expressions)
        ),
        f"        y[i] = {'raw_' * ends_rounding}v{len(expressions) - 1};",
        "    }",
        "    return y;",
        "}",
    ]
    return "\n".join(lines)


class Code:
    """A chain's `expressions`. What follows from its numbers alone the host gives as further numbers."""

    def __init__(self, chain: Chain, is_quantized: bool) -> None:
        self._steps = {f"v{index}": step for index, step in enumerate(chain.steps)}
        self._is_quantized = is_quantized or any(step.op_type == "QuantizeLinear" for step in chain.steps)
        self._given = len({name for step in chain.steps for name in step.inputs if name and _is_number(name)})
        self._derived: list[tuple[Callable[..., Any], Sequence[str | None]]] = []
        self.expressions: Expressions = tuple((step.dtype, self._spell(step)) for step in chain.steps)

    def numbers(self, given: Sequence[float]) -> list[float]:
        """All of `p`."""
        named = {None: np.float32(0)} | {f"p[{index}]": np.float32(it) for index, it in enumerate(given)}
        return [*given, *(float(derive(*map(named.get, names))) for derive, names in self._derived)]

    def _derive(self, function: Callable[..., Any], *names: str | None) -> str:
        self._derived.append((function, names))
        return f"p[{self._given + len(self._derived) - 1}]"

    def _spell(self, step: Step) -> str:
        if step.op_type == "QuantizeLinear":
            return self._quantized_sum(step) or self._quantizing(step)
        if step.op_type == "DequantizeLinear":
            level, scale, zero = step.inputs
            return f"dequantize({self._level(level)}, {scale}, {zero or '0.0f'})"
        # Where the result is to be quantized no product joins an FMA, since that could tip a rounding.
        if step.op_type == "Mul" and self._is_quantized and step.dtype == np.float32:
            return f"rounded_product({', '.join(step.inputs)})"
        inputs = [name and Variable(name) for name in step.inputs]
        code = device_code(formula(step.op_type, inputs, dict(step.settings)))
        return f"widen(convert<f16>({code}))" if step.op_type == "Cast" and step.dtype == np.float16 else code

    def _quantizing(self, step: Step) -> str:
        (x, scale, zero), level = step.inputs, DEVICE_TYPES[step.dtype.name]
        zero = zero or "-0.0f"
        if step.scale is Scale.ANY:
            return f"round_to<{level}>({x} / {scale}, {zero})"
        if step.scale is Scale.ONE:
            return f"round_to<{level}>({x}, {zero})"
        return f"quantize<{level}>({x}, {scale}, {self._derive(np.reciprocal, scale)}, {zero})"

    def _quantized_sum(self, step: Step) -> str | None:
        x, scale, zero = step.inputs
        addition = self._made_by(x, "Add") if step.scale is Scale.OF_SUM else None
        sources = (self._made_by(each, "DequantizeLinear") for each in (addition.inputs if addition else ()))
        addends = [each.inputs for each in sources if each]
        if len(addends) < 2 or not all(map(_is_number, filter(None, (zero, *(it[2] for it in addends))))):
            return None
        parts = [f"{self._level(level)}, {self._derive(np.divide, own, scale)}" for level, own, _ in addends]
        offset = self._derive(_offset_of_sum, *addends[0][1:], *addends[1][1:], scale, zero)
        return f"quantized_sum<{DEVICE_TYPES[step.dtype.name]}>({', '.join(parts)}, {offset})"

    def _level(self, name: str) -> str:
        """One that the chain has just rounded need not become an integer first."""
        return f"raw_{name}" if self._made_by(name, "QuantizeLinear") else name

    def _made_by(self, name: str, op_type: str) -> Step | None:
        return step if (step := self._steps.get(name)) and step.op_type == op_type else None


@functools.cache
def code_of(chain: Chain, *, is_quantized: bool = False) -> Code:
    return Code(chain, is_quantized)


def _is_number(name: str) -> bool:
    return name.startswith("p[")


def _offset_of_sum(*numbers: np.float32) -> np.float32:
    """With the one FMA that ONNX Runtime has here."""
    a_scale, a_zero, b_scale, b_zero, scale, zero = numbers
    return zero - np.float32(float(a_scale / scale) * float(a_zero) + float(b_scale / scale * b_zero))
