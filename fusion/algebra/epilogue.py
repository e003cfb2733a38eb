"""What a fused layer does to each result before it stores it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from fusion.algebra.formula import Term, Variable, call


@dataclass(frozen=True)
class Activation:
    formula: Callable[..., Term]
    """Of x, then the slope if there is one, then the parameters."""
    parameters: tuple[str, ...] = ()
    has_slope: bool = False
    """Whether it reads a value per channel."""
    spellings: tuple[Callable[..., Term | None], ...] = ()
    """Other formulas by which exporters write it; None for parameters at which one does not hold.

    The order and grouping of sums and products, and Div for Mul, need no spelling of their own.
    """
    version: int = 1
    """Of the domain `fusion`, from which a saved node may name it."""


def _gelu_tanh(x: Variable) -> Term:
    return x * (call("Tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1.0) * 0.5


def _logistic(x: Variable) -> Term:
    return call("Div", 1.0, call("Exp", x * -1.0) + 1.0)


_LEAKY_SPELLINGS = (
    lambda x, slope: call("PRelu", x, slope),
    lambda x, slope: call("Where", call("Greater", x, 0.0), x, x * slope),
    lambda x, slope: call("Relu", x) + call("Min", x, 0.0) * slope,
    lambda x, slope: call("Max", x, 0.0) + call("Min", x, 0.0) * slope,
    lambda x, slope: call("Relu", x) + call("Relu", x * -1.0) * slope * -1.0,
    lambda x, slope: call("Relu", x) + call("Sub", x, call("Abs", x)) * slope * 0.5,
)

ACTIVATIONS = {
    "Relu": Activation(
        lambda x: call("Relu", x),
        spellings=(lambda x: call("Max", x, 0.0), lambda x: call("Clip", x, 0.0, math.inf)),
    ),
    "Sigmoid": Activation(lambda x: call("Sigmoid", x), spellings=(_logistic,)),
    "Tanh": Activation(lambda x: call("Tanh", x)),
    "LeakyRelu": Activation(
        lambda x, alpha: call("LeakyRelu", x, alpha),
        ("alpha",),
        spellings=(*_LEAKY_SPELLINGS, lambda x, alpha: call("Max", x, x * alpha) if 0 < alpha < 1 else None),
    ),
    "Clip": Activation(
        lambda x, low, high: call("Clip", x, low, high),
        ("low", "high"),
        spellings=(
            lambda x, low, high: call("Min", call("Max", x, low), high),
            lambda x, low, high: call("Max", call("Min", x, high), low) if low <= high else None,
            lambda x, low, high: call("Min", call("Relu", x), high) if low == 0 else None,
            lambda x, low, high: call("Clip", call("Relu", x), low, high) if low >= 0 else None,
        ),
    ),
    "HardSigmoid": Activation(lambda x, alpha, beta: call("HardSigmoid", x, alpha, beta), ("alpha", "beta")),
    "Elu": Activation(lambda x, alpha: call("Elu", x, alpha), ("alpha",)),
    "PRelu": Activation(lambda x, slope: call("PRelu", x, slope), has_slope=True, spellings=_LEAKY_SPELLINGS),
    "SiLU": Activation(
        lambda x: x * call("Sigmoid", x),
        spellings=(lambda x: x * _logistic(x), lambda x: call("Swish", x, 1.0)),
    ),
    "QuickGelu": Activation(
        lambda x, alpha: x * call("Sigmoid", x * alpha),
        ("alpha",),
        spellings=(lambda x, alpha: call("Swish", x, alpha),),
        version=2,
    ),
    "HardSwish": Activation(
        lambda x: x * call("HardSigmoid", x, 1 / 6, 0.5),
        spellings=(
            lambda x: call("HardSwish", x),
            lambda x: x * call("Clip", x + 3.0, 0.0, 6.0) / 6.0,
            lambda x: x * call("Clip", x / 6.0 + 0.5, 0.0, 1.0),
            lambda x: x * call("Min", call("Relu", x + 3.0), 6.0) / 6.0,
            lambda x: x * call("Min", call("Max", x + 3.0, 0.0), 6.0) / 6.0,
        ),
    ),
    "Gelu": Activation(
        lambda x: x * (call("Erf", x * math.sqrt(0.5)) + 1.0) * 0.5, spellings=(lambda x: call("Gelu", x),)
    ),
    "GeluTanh": Activation(_gelu_tanh, spellings=(lambda x: call("GeluTanh", x),)),
    "Mish": Activation(
        lambda x: x * call("Tanh", call("Softplus", x)),
        spellings=(lambda x: call("Mish", x), lambda x: x * call("Tanh", call("Log", call("Exp", x) + 1.0))),
    ),
}

CHANNEL_OPERANDS = ("bias", "slope", "scale", "shift")
"""Operands with one value per output channel."""
TENSOR_OPERANDS = ("z", "residual")
"""Operands with exactly the output's shape."""


@dataclass(frozen=True)
class Epilogue:
    """y = activation(x + bias + z) * scale + shift + residual, where each step is optional."""

    bias: bool = False
    z: bool = False
    activation: str | None = None
    """A key of `ACTIVATIONS`."""
    parameters: tuple[float, ...] = ()
    scale: bool = False
    shift: bool = False
    residual: bool = False
    is_weighted: bool = False
    """Gemm's form, with no activation: the two parameters multiply x, and the shift or the residual."""
    is_gated: bool = False
    """Whether the channels come in pairs, of which the first is activated and multiplied by the second."""
    activates_last: bool = False
    """Whether the activation follows the scale and the shift. No file holds that."""

    @property
    def slope(self) -> bool:
        return self.activation is not None and ACTIVATIONS[self.activation].has_slope

    @functools.cached_property
    def operands(self) -> tuple[str, ...]:
        """The tensors that it reads, in the order of use."""
        names = ("bias", "z", "slope", "scale", "shift", "residual")
        return tuple(name for name in names if getattr(self, name))

    def formula(
        self, parameters: tuple[Term, ...] | None = None, activate: Callable[..., Term] | None = None
    ) -> Term:
        """Over the variable `x` and one per operand, before any gate. The arguments replace its own."""
        y: Term = Variable("x")
        if self.is_weighted:
            alpha, beta = parameters or self.parameters
            return sum((Variable(name) * beta for name in self.operands), call("Mul", y, alpha))
        for name in ("bias", "z"):
            if getattr(self, name):
                y = call("Add", y, Variable(name))
        if not self.activates_last:
            y = self._activated(y, parameters, activate)
        for op, name in (("Mul", "scale"), ("Add", "shift"), ("Add", "residual")):
            if getattr(self, name):
                y = call(op, y, Variable(name))
        return self._activated(y, parameters, activate) if self.activates_last else y

    def _activated(
        self, y: Term, parameters: tuple[Term, ...] | None, activate: Callable[..., Term] | None
    ) -> Term:
        if self.activation is not None:
            slope = (Variable("slope"),) if self.slope else ()
            activate = activate or ACTIVATIONS[self.activation].formula
            y = activate(y, *slope, *(parameters or self.parameters))
        return y

    @property
    def steps(self) -> list[str]:
        """Such as `bias`, `Z`, `Relu`."""
        activation = "weights" if self.is_weighted else self.activation
        names = ("bias", "Z", activation, "scale", "shift", "residual", "gate")
        flags = (self.bias, self.z, activation, self.scale, self.shift, self.residual, self.is_gated)
        steps = [name for name, is_present in zip(names, flags, strict=True) if name and is_present]
        return sorted(steps, key=lambda each: self.activates_last and each == activation)

    def after(self, operator: str) -> str:
        """Such as `Conv+bias+Clip(0, 6)`."""
        numbers = f"({', '.join(f'{each:g}' for each in self.parameters)})" if self.parameters else ""
        steps = (each + numbers * (each in (self.activation, "weights")) for each in self.steps)
        return "+".join([operator, *steps])
