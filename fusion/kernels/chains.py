"""A chain of elementwise operators, as C++."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fusion.algebra.chain import Chain, Scale, Step
from fusion.algebra.elementwise import device_code, formula
from fusion.algebra.formula import Variable
from fusion.kernels.kernel import DEVICE_TYPES
from fusion.kernels.walk import computed_type

Expressions: TypeAlias = tuple[tuple[np.dtype[Any], str], ...]
"""Each with its type, over the operands `x0`..., the floats `p[0]`... and the earlier ones, `v0`..."""


def function(operands: Sequence[np.dtype[Any]], expressions: Expressions) -> str:
    """`compute<N>`, which gives N of the last expression. Those of float16 are not rounded on the way."""
    lines = [
        "template <int N, class Operands> DEVICE auto compute(const Operands& operands, const float* p) {",
        *(
            f"    const auto stored{index} = operands.template get<{DEVICE_TYPES[dtype.name]}, {index}>();"
            for index, dtype in enumerate(operands)
        ),
        "    Pack<Computed<Result>, N> y;",
        "    UNROLL for (int i = 0; i < N; ++i) {",
        *(
            f"        const auto x{index} = convert<{computed_type(dtype)}>(stored{index}[i]);"
            for index, dtype in enumerate(operands)
        ),
        *(
            f"        const auto raw_v{index} = {code}; const {computed_type(dtype)} v{index} = raw_v{index};"
            for index, (dtype, code) in enumerate(expressions)
        ),
        f"        y[i] = v{len(expressions) - 1};",
        "    }",
        "    return y;",
        "}",
    ]
    return "\n".join(lines)


def expressions(chain: Chain, *, is_quantized: bool = False) -> Expressions:
    """Where a result is to be quantized no product joins an FMA, since it could tip a rounding."""
    steps = {f"v{index}": step for index, step in enumerate(chain.steps)}
    is_quantized |= any(step.op_type == "QuantizeLinear" for step in chain.steps)

    def made_by(name: str, op_type: str) -> Step | None:
        return step if (step := steps.get(name)) and step.op_type == op_type else None

    def dequantizing(step: Step) -> str:
        level, scale, zero = step.inputs
        return f"{'raw_' * bool(made_by(level, 'QuantizeLinear'))}{level}, {scale}, {zero or '0.0f'}"

    def quantizing(step: Step) -> str:
        (x, scale, zero), level = step.inputs, DEVICE_TYPES[step.dtype.name]
        zero = zero or "0.0f"
        if step.scale is Scale.ANY:
            return f"round_to<{level}>({x} / {scale}, {zero})"
        addition = made_by(x, "Add") if step.scale is Scale.OF_SUM else None
        addends = [made_by(each, "DequantizeLinear") for each in addition.inputs] if addition else [None]
        if all(addends):
            both = ", ".join(map(dequantizing, filter(None, addends)))
            return f"quantized_sum<{level}>({both}, {scale}, {zero})"
        if step.scale is Scale.ONE:
            return f"round_to<{level}>({x}, {zero})"
        return f"quantize<{level}>({x}, {scale}, {zero})"

    def spell(step: Step) -> str:
        if step.op_type == "QuantizeLinear":
            return quantizing(step)
        if step.op_type == "DequantizeLinear":
            return f"dequantize({dequantizing(step)})"
        if step.op_type == "Mul" and is_quantized and step.dtype == np.float32:
            return f"rounded_product({', '.join(step.inputs)})"
        inputs = [name and Variable(name) for name in step.inputs]
        code = device_code(formula(step.op_type, inputs, dict(step.settings)))
        return f"widen(convert<f16>({code}))" if (step.op_type, step.dtype) == ("Cast", np.float16) else code

    return tuple((step.dtype, spell(step)) for step in chain.steps)
