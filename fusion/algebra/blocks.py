"""Convolutions that take in their neighbours, so that what lies between them never reaches memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from fusion.algebra.epilogue import Epilogue
from fusion.algebra.integers import IntegerConvProblem, Integers
from fusion.algebra.problems import POINTWISE, ConvProblem, Problem, Window, spell_shape
from fusion.errors import UsageError

CONV_BLOCK = "conv-block"


class Shortcut(NamedTuple):
    """A 1x1 layer on another input, whose sums join the main layer's. In integers its results do."""

    channels: int
    strides: tuple[int, ...]
    integers: Integers | None = None
    role: str = ""
    """Of those results, in the main layer's tail."""


class MaxPool(NamedTuple):
    window: Window
    rounds_up: bool


@dataclass(frozen=True)
class ExtendedProblem(ConvProblem):
    """pool(epilogue(conv(prologue(x)) + shortcut)), in 2-D. Its result's means come first, if it has any."""

    kind = "extended-conv"
    prologue: Epilogue | None = None
    """The activation of `x * input_scale + input_shift`, which are float32. Padding comes after it."""
    shortcut: Shortcut | None = None
    pool: MaxPool | None = None
    finds_means: bool = False
    has_gates: bool = False
    """Whether x is multiplied by `input_gates`, one for each plane. It then has no prologue."""

    @staticmethod
    def of(problem: ConvProblem) -> ExtendedProblem:
        if isinstance(problem, ExtendedProblem):
            return problem
        if isinstance(problem, IntegerConvProblem):
            return IntegerExtendedProblem(**_fields(problem, IntegerConvProblem))
        return ExtendedProblem(**_fields(problem, ConvProblem))

    @property
    def layer(self) -> ConvProblem:
        """By itself."""
        return ConvProblem(**_fields(self, ConvProblem))

    @property
    def has_additions(self) -> bool:
        return any((self.prologue, self.shortcut, self.pool, self.finds_means, self.has_gates))

    @property
    def chain(self) -> str:
        before = [self.prologue.after("scale+shift")] if self.prologue else ["Mul"] * self.has_gates
        after = ["MaxPool"] * bool(self.pool) + ["mean"] * self.finds_means
        return "+".join([*before, self.epilogue.after("Conv+shortcut" if self.shortcut else "Conv"), *after])

    @property
    def result_shape(self) -> tuple[int, ...]:
        batch, filters, *size = self.output_shape
        return (
            batch,
            filters,
            *(self.pool.window.pooled_size(size, self.pool.rounds_up) if self.pool else size),
        )

    @property
    def shortcut_layer(self) -> ConvProblem:
        """Of a static problem, on the least input that gives its size."""
        assert self.shortcut
        channels, strides, integers, _ = self.shortcut
        size = tuple(
            (length - 1) * step + 1 for length, step in zip(self.output_shape[2:], strides, strict=True)
        )
        window = replace(POINTWISE, strides=strides)
        layer = ConvProblem(self.dtype, self.batch, channels, size, self.filters, window)
        return IntegerConvProblem.like(layer, integers) if integers else layer

    def sized(self, shapes: Mapping[str, tuple[int, ...]]) -> Self:
        sized = super().sized(shapes)
        if self.pool and min(sized.result_shape[2:]) < 1:
            raise UsageError(f"a result of shape {sized.output_shape} is smaller than its pool's window")
        if self.has_gates and (shape := shapes["input_gates"]) != (*sized.input_shape[:2], 1, 1):
            raise UsageError(f"gates of shape {shape} do not fit an input of shape {sized.input_shape}")
        if self.shortcut:
            own = {role: shapes[f"shortcut_{role}"] for role in ("x", "weights")}
            if (shape := sized.shortcut_layer.sized(own).output_shape) != sized.output_shape:
                raise UsageError(f"its shortcut has shape {shape}, not {sized.output_shape}")
        return sized


@dataclass(frozen=True)
class IntegerExtendedProblem(IntegerConvProblem, ExtendedProblem):
    """With a shortcut or a pool."""

    kind = "extended-integer-conv"

    @property
    def layer(self) -> IntegerConvProblem:
        return IntegerConvProblem(**_fields(self, IntegerConvProblem))

    @property
    def chain(self) -> str:
        return self.integers.after("ConvInteger" + "+shortcut" * bool(self.shortcut)) + "+MaxPool" * bool(
            self.pool
        )

    @property
    def tensor_operands(self) -> tuple[str, ...]:
        return tuple(
            each for each in self.integers.per_element if not self.shortcut or each != self.shortcut.role
        )


@dataclass(frozen=True)
class SeparableProblem(Problem):
    """projection(depthwise(expansion(x))), in 2-D. Its result's means come first, if it has any.

    The operands of each layer have its name before their roles.
    """

    kind = "separable"
    dtype: str
    depthwise: ConvProblem
    expansion: ConvProblem | None = None
    projection: ConvProblem | None = None
    finds_means: bool = False

    @property
    def layers(self) -> dict[str, ConvProblem]:
        """In order."""
        layers = {"expansion": self.expansion, "depthwise": self.depthwise, "projection": self.projection}
        return {name: layer for name, layer in layers.items() if layer}

    @property
    def chain(self) -> str:
        return "+".join([*(each.chain for each in self.layers.values()), *["mean"] * self.finds_means])

    @property
    def is_static(self) -> bool:
        return self.depthwise.is_static

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.expansion or self.depthwise).input_shape

    @property
    def last(self) -> ConvProblem:
        return self.projection or self.depthwise

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.last.output_shape

    def at(self, batch: int, size: tuple[int, ...]) -> Self:
        """The static problem for an input of this size."""
        sizes = {"projection": self.depthwise.window.output_size(size)}
        layers: dict[str, Any] = {
            name: replace(layer, batch=batch, size=sizes.get(name, size))
            for name, layer in self.layers.items()
        }
        return replace(self, **layers)

    def sized(self, shapes: Mapping[str, tuple[int, ...]]) -> Self:
        shape, layers = shapes["x"], dict[str, Any]()
        for name, layer in self.layers.items():
            layers[name] = layer.sized({"x": shape, **dict(operands_of(name, shapes))})
            shape = layers[name].output_shape
        return replace(self, **layers)

    def __str__(self) -> str:
        """Such as `float16 1x16x112x112 -> 96 -> 96, 3x3 stride 2x2, Conv+bias+Relu+Conv+bias+Relu`."""
        first, window = self.expansion or self.depthwise, self.depthwise.window
        widths = " -> ".join(str(each.filters) for each in self.layers.values())
        stride = f" stride {spell_shape(window.strides)}" * (set(window.strides) != {1})
        shape = spell_shape((first.batch, first.channels, *first.size))
        return f"{self.dtype} {shape} -> {widths}, {spell_shape(window.kernel)}{stride}, {self.chain}"


@dataclass(frozen=True)
class IntegerSeparableProblem(SeparableProblem):
    """Its layers are of integers with the same type of levels, and constant weights and zero points."""

    kind = "integer-separable"


@dataclass(frozen=True)
class PairProblem(Problem):
    """second(first(x)), both 1x1 in 2-D. The first may have a shortcut, and the second a prologue.

    The operands of each have its name before their roles. If it `keeps_first`, that result comes last.
    """

    kind = "pair"
    dtype: str
    first: ExtendedProblem
    second: ExtendedProblem
    keeps_first: bool = True

    @property
    def layers(self) -> dict[str, ExtendedProblem]:
        return {"first": self.first, "second": self.second}

    @property
    def chain(self) -> str:
        return f"{self.first.chain}+{self.second.chain}"

    @property
    def is_static(self) -> bool:
        return self.first.is_static

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.first.input_shape

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.second.output_shape

    def at(self, batch: int | None, size: tuple[int | None, ...]) -> Self:
        first, second = (replace(each, batch=batch, size=size) for each in (self.first, self.second))
        return replace(self, first=first, second=second)

    def sized(self, shapes: Mapping[str, tuple[int, ...]]) -> Self:
        first = self.first.sized({"x": shapes["x"], **dict(operands_of("first", shapes))})
        second = self.second.sized({"x": first.output_shape, **dict(operands_of("second", shapes))})
        return replace(self, first=first, second=second)

    def __str__(self) -> str:
        """Such as `float16 1x64x56x56 -> 256 -> 64, 1x1, Conv+bias+Z+Relu+Conv+bias+Relu`."""
        first = self.first
        shape = spell_shape((first.batch, first.channels, *first.size))
        return f"{self.dtype} {shape} -> {first.filters} -> {self.second.filters}, 1x1, {self.chain}"


def named(layer: str, operands: Mapping[str, Any]) -> dict[str, Any]:
    """As a block has them."""
    return {f"{layer}_{role}": each for role, each in operands.items()}


def operands_of(layer: str, operands: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Those of one of a block's layers, by their own roles."""
    prefix = f"{layer}_"
    return ((role.removeprefix(prefix), each) for role, each in operands.items() if role.startswith(prefix))


def _fields(problem: ConvProblem, kind: type[ConvProblem]) -> dict[str, Any]:
    return {field.name: getattr(problem, field.name) for field in dataclasses.fields(kind)}
