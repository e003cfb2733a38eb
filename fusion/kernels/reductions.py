"""The ways to reduce many values to one. Pools and reductions share them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion.kernels.kernel import DEVICE_TYPES
from fusion.kernels.walk import computed_type

_WIDE_KEY = np.dtype([("order", np.int64), ("tie_break", np.int64)])
"""As sort_keys.h declares it."""


@dataclass(frozen=True)
class Reduction:
    """C++ expressions. `lowest` and `highest` in `neutral` stand for the ends of the element's range."""

    name: str
    lift: str = "x"
    """The partial result of the one element `x` at `index`."""
    combine: str = "a + b"
    neutral: str = "0"
    finish: str = "total"
    """The result, from the `total` of `count` elements, and the launch's parameters `p`."""
    finds_index: bool = False
    sums_floats: bool = False

    def partial_type(self, element: np.dtype[Any]) -> np.dtype[Any]:
        if self.finds_index:
            return _WIDE_KEY if element == np.int64 else np.dtype(np.int64)
        return np.dtype(np.float32) if element == np.float16 or self.sums_floats else element

    def definitions(self, element: np.dtype[Any], partial: np.dtype[Any]) -> str:
        neutral = self.neutral.format(**_ends(element))
        value, total = computed_type(element), partial_name(partial)
        return (
            f"DEVICE {total} neutral() {{ return {neutral}; }}\n"
            f"DEVICE {total} lift({value} x, int index) {{ return {self.lift}; }}\n"
            f"DEVICE {total} combine({total} a, {total} b) {{ return {self.combine}; }}\n"
            f"DEVICE auto finish({total} total, int count, const float* p = nullptr) "
            f"{{ return {self.finish}; }}"
        )


def partial_name(partial: np.dtype[Any]) -> str:
    return "WideKey" if partial == _WIDE_KEY else computed_type(partial)


def _ends(dtype: np.dtype[Any]) -> dict[str, str]:
    if dtype.kind == "f":
        return {"lowest": "-infinity()", "highest": "infinity()"}
    if dtype.kind == "b":
        return {"lowest": "false", "highest": "true"}
    highest = np.iinfo(dtype).max
    return {"lowest": f"-{highest}LL - 1" if dtype.kind == "i" else "0", "highest": f"{highest}ULL"}


SUM = Reduction("sum")
MEAN = Reduction("mean", finish="total / count")
MEAN_SQUARE = Reduction("mean square", lift="x * x", finish="total / count")
MAX = Reduction("max", combine="maximum(a, b)", neutral="{lowest}")
MIN = Reduction("min", combine="minimum(a, b)", neutral="{highest}")
PRODUCT = Reduction("product", combine="a * b", neutral="1")
SUM_SQUARE = Reduction("sum of squares", lift="x * x")
L1 = Reduction("L1", lift="magnitude(x)")
L2 = Reduction("L2", lift="x * x", finish="sqrtf(total)")
LOG_SUM = Reduction("log sum", finish="logf(total)")
LOG_SUM_EXP = Reduction("log sum exp", combine="log_add_exp(a, b)", neutral="{lowest}")


def norm(power: int) -> Reduction:
    general = Reduction(f"L{power}", f"powf(fabsf(x), {power}.0f)", finish=f"powf(total, 1.0f / {power})")
    return {1: L1, 2: L2}.get(power, general)


def mean_of_levels(result: np.dtype[Any]) -> Reduction:
    """As ONNX Runtime rounds it. The parameters are the scale and the zero point of x, and then of y."""
    steps = "rounded_product(total - rounded_product(p[1], count), p[0] / (p[2] * count))"
    finish = f"round_to<{DEVICE_TYPES[result.name]}>({steps}, p[3])"
    return Reduction(
        f"Dequantize+mean+Quantize to {result.name}", "float_of(x)", finish=finish, sums_floats=True
    )


def index_of(*, largest: bool, last: bool) -> Reduction:
    """The position rides in the low part of a key, inverted if the first of equals is to win."""
    flip = "" if last else "~"
    return Reduction(
        f"{'last' if last else 'first'} {'argmax' if largest else 'argmin'}",
        lift=f"sort_key({'x' if largest else 'opposite(x)'}, {flip}index)",
        combine="maximum(a, b)",
        neutral="lowest_key<Partial>()",
        finish=f"{flip}tie_break_of(total)",
        finds_index=True,
    )
