"""A convolution in MIOpen's own terms, and what MIOpen made of it."""

from __future__ import annotations

import enum
from ctypes import c_float
from dataclasses import dataclass

MARK = "fuse-probe:"
"""Begins each line that the worker writes."""
MISSING_SOURCE = "Failed to load kernel source"
"""How MIOpen says that its build leaves a kernel out."""


@dataclass(frozen=True)
class Question:
    """y = activation(conv(x, w) + bias + z): 2-D, of a fixed size, padded equally on both sides."""

    dtype: str
    layout: str
    x_shape: tuple[int, ...]
    """Shapes are channels first in either layout."""
    w_shape: tuple[int, ...]
    pads: tuple[int, ...] = (0, 0)
    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    bias: bool = False
    z: bool = False
    activation: str | None = None
    """A `miopenActivationMode_t` without its prefix, such as `RELU`."""
    alpha: float = 0.0
    beta: float = 0.0
    bias_apart: bool = False
    """A plain convolution, and a second kernel that adds its bias."""

    @property
    def groups(self) -> int:
        return self.x_shape[1] // self.w_shape[1]

    @property
    def y_shape(self) -> tuple[int, ...]:
        def length(axis: int) -> int:
            extent = (self.w_shape[2 + axis] - 1) * self.dilations[axis] + 1
            return (self.x_shape[2 + axis] + 2 * self.pads[axis] - extent) // self.strides[axis] + 1

        return (self.x_shape[0], self.w_shape[0], length(0), length(1))

    @property
    def is_fused(self) -> bool:
        return (self.bias and not self.bias_apart) or self.z or self.activation is not None

    @property
    def key(self) -> str:
        """Names the row in table files and caches. It holds every field, and is part of their format."""
        geometry = {
            "x": self.x_shape,
            "w": self.w_shape,
            "pad": self.pads,
            "stride": self.strides,
            "dilation": self.dilations,
        }
        words = [f"{name}={'x'.join(map(str, sizes))}" for name, sizes in geometry.items()]
        activation = self.activation
        if self.alpha or self.beta:
            activation = f"{activation}({_shortest(self.alpha)},{_shortest(self.beta)})"
        steps = ("conv", self.bias and "bias", self.z and "z", activation)
        chain = ("," if self.bias_apart else "+").join(step for step in steps if step)
        return " ".join([self.dtype, *words, chain, self.layout])


def _shortest(number: float) -> str:
    """The fewest digits, from six up, that read back as the same float32."""
    spellings = [f"{number:.{digits}g}" for digits in range(6, 10)]
    return next((text for text in spellings if c_float(float(text)).value == number), spellings[-1])


class Outcome(enum.Enum):
    SUPPORTED = "supported"
    NO_SOLVER = "no-solver"
    NOT_BUILT = "not-built"
    FAILED = "failed"
    SEVERAL_KERNELS = "several-kernels"
    WRONG_RESULT = "wrong-result"
    CRASHED = "crashed"
    INTERRUPTED = "interrupted"
    """Out of time or memory, or killed. That may be the machine's doing, so it settles nothing."""


@dataclass(frozen=True)
class Row:
    outcome: Outcome
    evidence: str = "compiled"
    """`run` if the kernel was executed on a GPU and its numbers were compared; otherwise `compiled`."""
    solver: str = ""
    message: str = ""

    @property
    def supported(self) -> bool:
        return self.outcome is Outcome.SUPPORTED

    @property
    def may_be_the_compilers_fault(self) -> bool:
        is_failure = self.outcome in (Outcome.NOT_BUILT, Outcome.FAILED, Outcome.CRASHED)
        return is_failure and not self.message.startswith(MISSING_SOURCE)

    @property
    def is_lasting(self) -> bool:
        """Whether it holds for as long as the library does. A compiler may be mended before then."""
        if self.outcome is Outcome.NOT_BUILT:
            return not self.may_be_the_compilers_fault
        return self.outcome is not Outcome.INTERRUPTED

    def to_json(self) -> dict[str, str]:
        fields = {**vars(self), "outcome": self.outcome.value}
        return {name: value for name, value in fields.items() if value}

    @classmethod
    def from_json(cls, fields: object) -> Row:
        """Raises `ValueError` unless `fields` is a well-formed row."""
        if not isinstance(fields, dict) or not all(isinstance(value, str) for value in fields.values()):
            raise ValueError("it is not an object of strings")
        if fields.get("evidence") not in ("compiled", "run"):
            raise ValueError("its evidence is neither 'compiled' nor 'run'")
        outcome = Outcome(fields.get("outcome"))
        return cls(outcome, fields["evidence"], fields.get("solver", ""), fields.get("message", ""))
