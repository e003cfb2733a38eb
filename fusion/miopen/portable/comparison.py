"""Checking a kernel's numbers without NumPy: all outputs must be written, and a sample must be right."""

from __future__ import annotations

import itertools
import math
import random
import struct
from collections.abc import Callable

from fusion.miopen.portable.binding import ITEM_SIZES
from fusion.miopen.portable.question import Question

TOLERANCES = {"float32": 1e-5, "float16": 2e-3}
UNWRITTEN = b"\xff"
"""Bytes of this make a NaN in either type."""

_CODES = {"float32": "f", "float16": "e"}
_PERIODS = {"x": 4099, "w": 4111, "bias": 4127, "z": 4129}
"""Each input repeats a run of random numbers. The lengths are prime, so that no stride hides in them."""
_MULTIPLICATIONS = 400_000
_ACTIVATIONS: dict[str | None, Callable[[float, float, float], float]] = {
    None: lambda x, alpha, beta: x,
    "RELU": lambda x, alpha, beta: max(x, 0),
    "LOGISTIC": lambda x, alpha, beta: 0.5 + 0.5 * math.tanh(x / 2),
    "TANH": lambda x, alpha, beta: beta * math.tanh(alpha * x),
    "CLIPPEDRELU": lambda x, alpha, beta: min(max(x, 0), alpha),
    "LEAKYRELU": lambda x, alpha, beta: x if x > 0 else alpha * x,
    "ELU": lambda x, alpha, beta: x if x > 0 else alpha * math.expm1(x),
    "CLAMP": lambda x, alpha, beta: min(max(x, alpha), beta),
}


class Comparison:
    def __init__(self, question: Question) -> None:
        self._question = question
        self._code, self._item_size = _CODES[question.dtype], ITEM_SIZES[question.dtype]
        self._random = random.Random(0)
        self._taps = math.prod(question.w_shape[1:])
        # Sums of about 4 reach both bends of a Relu6.
        spreads = {"x": 1.0, "w": 4 / math.sqrt(self._taps), "bias": 1.0, "z": 1.0}
        self._runs = {name: self._draw(period, spreads[name]) for name, period in _PERIODS.items()}

    def content(self, name: str, size: int) -> bytes:
        """What the buffer `name` holds before the kernel runs."""
        if name not in self._runs:
            return UNWRITTEN * size
        run = struct.pack(f"{len(self._runs[name])}{self._code}", *self._runs[name])
        return (run * (size // len(run) + 1))[:size]

    def fault(self, y: bytes) -> str | None:
        """What is wrong with this output, if anything."""
        if any(math.isnan(value) for (value,) in struct.iter_unpack(self._code, y)):
            return "some outputs are NaN or were never written"
        shape, error, norm = self._question.y_shape, 0.0, 0.0
        for index in self._sample():
            (actual,) = struct.unpack_from(self._code, y, self._offset(shape, index) * self._item_size)
            expected = self._expected(index)
            error, norm = math.hypot(error, actual - expected), math.hypot(norm, expected)
        tolerance = TOLERANCES[self._question.dtype]
        if error <= tolerance * norm:
            return None
        return f"its relative error is {error / max(norm, 1e-30):.1e}, and {tolerance:g} is allowed"

    def _draw(self, count: int, spread: float) -> tuple[float, ...]:
        """Rounded to the question's type."""
        numbers = struct.Struct(f"{count}{self._code}")
        return numbers.unpack(numbers.pack(*(self._random.gauss(0, spread) for _ in range(count))))

    def _sample(self) -> list[tuple[int, ...]]:
        """The corners, where pads and tails go wrong, and random places."""
        shape = self._question.y_shape
        count = min(max(_MULTIPLICATIONS // self._taps, 64), 4096)
        anywhere = [tuple(map(self._random.randrange, shape)) for _ in range(count)]
        return sorted({*itertools.product(*((0, length - 1) for length in shape)), *anywhere})

    def _offset(self, shape: tuple[int, ...], index: tuple[int, ...]) -> int:
        (_, channels, height, width), (n, c, h, w) = shape, index
        if self._question.layout == "NHWC":
            return ((n * height + h) * width + w) * channels + c
        return ((n * channels + c) * height + h) * width + w

    def _read(self, name: str, shape: tuple[int, ...], index: tuple[int, ...]) -> float:
        return self._runs[name][self._offset(shape, index) % _PERIODS[name]]

    def _expected(self, index: tuple[int, ...]) -> float:
        question = self._question
        n, k, out_row, out_column = index
        filters, depth, *_ = question.w_shape
        first_channel = k // (filters // question.groups) * depth
        total = 0.0
        for c, r, s in itertools.product(*map(range, question.w_shape[1:])):
            row = out_row * question.strides[0] + r * question.dilations[0] - question.pads[0]
            column = out_column * question.strides[1] + s * question.dilations[1] - question.pads[1]
            if 0 <= row < question.x_shape[2] and 0 <= column < question.x_shape[3]:
                x = self._read("x", question.x_shape, (n, first_channel + c, row, column))
                total += x * self._read("w", question.w_shape, (k, c, r, s))
        if question.bias:
            total += self._runs["bias"][k % _PERIODS["bias"]]
        if question.z:
            total += self._read("z", question.y_shape, index)
        return _ACTIVATIONS[question.activation](total, question.alpha, question.beta)
