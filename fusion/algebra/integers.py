"""Layers of 8-bit integers: exact sums in int32, and then a chain of elementwise operators."""

from dataclasses import dataclass, field, replace

import numpy as np

from fusion.algebra.chain import Chain, Step
from fusion.algebra.problems import ConvProblem

LEVELS = ("int8", "uint8")
_INT32 = np.dtype(np.int32)
NO_TAIL = Chain(((_INT32, 0),), (Step("Cast", ("x0",), (("to", 6),), _INT32),))


@dataclass(frozen=True)
class Integers:
    """All of such a layer but its shapes."""

    levels: str = "int8"
    """The type of x, once it is quantized."""
    weights: str = "int8"
    weights_are_known: bool = True
    """With their zero points, at load. The host then makes them signed, and sums them."""
    has_weight_zeros: bool = False
    """Whether any zero point is not 0, after that."""
    quantizes_input: bool = False
    """Whether x is float32, and is quantized by `x_scale` as it is read."""
    has_bias: bool = False
    """A constant in int32, with which the sums begin."""
    tail: Chain = NO_TAIL
    """Its `x0` is the sums."""
    per_channel: tuple[str, ...] = ()
    per_element: tuple[str, ...] = ()
    """The tail's other tensors have one element."""
    finds_range: bool = False
    """Whether it also gives the scale and zero point that DynamicQuantizeLinear finds for the result."""

    @property
    def stored(self) -> str:
        """The type of x in memory."""
        return "float32" if self.quantizes_input else self.levels

    @property
    def packed(self) -> "Integers":
        """As the kernel finds the weights."""
        return replace(self, weights="int8") if self.weights_are_known else self

    def after(self, operator: str) -> str:
        """Such as `ConvInteger+bias+Cast+Mul+Quantize`."""
        steps = [step.op_type.removesuffix("Linear") for step in self.tail.steps if self.tail != NO_TAIL]
        return "+".join(
            [
                *["Quantize"] * self.quantizes_input,
                operator,
                *["bias"] * self.has_bias,
                *steps,
                *["range"] * self.finds_range,
            ]
        )

    def __str__(self) -> str:
        return f"{self.levels} by {self.weights} to {self.tail.result.name}"


@dataclass(frozen=True)
class IntegerConvProblem(ConvProblem):
    """As the kernels see it. Its `dtype` is int8 whatever the signs, and its `epilogue` is empty."""

    kind = "integer-conv"
    integers: Integers = field(default_factory=Integers)
    padding: int = 0
    """The terms at the end of the depth that are 0 in both x and the weights, and are not to count."""
    skips_tail: bool = False
    """Whether the kernel is told to pass over its tail, as when it is checked."""

    @staticmethod
    def like(layer: ConvProblem, integers: Integers, padding: int = 0) -> "IntegerConvProblem":
        shapes = layer.batch, layer.channels, layer.size, layer.filters, layer.window, layer.groups
        return IntegerConvProblem("int8", *shapes, integers=integers, padding=padding)

    @property
    def chain(self) -> str:
        return self.integers.after("ConvInteger")

    @property
    def input_type(self) -> str:
        return self.integers.stored

    @property
    def result_type(self) -> str:
        return self.integers.tail.result.name

    @property
    def addends(self) -> int:
        return len(self.tensor_operands)

    @property
    def tensor_operands(self) -> tuple[str, ...]:
        return self.integers.per_element

    @property
    def channel_operands(self) -> tuple[str, ...]:
        return (*self.integers.per_channel, "weight_zeros", "bias")

    def __str__(self) -> str:
        return f"{self.integers},{super().__str__().removeprefix(self.dtype)}"
