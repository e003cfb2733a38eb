"""Problems: frozen values that say what one launch computes. They key the table, the tuner and the report."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self, TypeGuard

from fusion.algebra.epilogue import CHANNEL_OPERANDS, TENSOR_OPERANDS, Epilogue
from fusion.errors import UsageError


class Problem:
    """The base of each kind's frozen dataclass. As it stands, it serves any size."""

    kind: ClassVar[str]
    dtype: str
    """Of its result, as NumPy spells it."""

    @property
    def chain(self) -> str:
        """What it computes, such as `Conv+bias+Relu`."""
        return self.kind

    @property
    def is_static(self) -> bool:
        """Whether it has all the sizes that its schedules depend on."""
        return True

    def sized(self, shapes: Mapping[str, tuple[int, ...]]) -> Self:
        """The static problem for operands of these shapes. Raises `UsageError` if they do not fit."""
        return self

    def __str__(self) -> str:
        return f"{self.dtype} {self.chain}"


@dataclass(frozen=True)
class Window:
    """How a filter or a pool slides over the spatial axes, in ONNX's terms."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    """Before each axis, then after each. Zero under `auto_pad`."""
    auto_pad: str = "NOTSET"
    """NOTSET, SAME_UPPER or SAME_LOWER. VALID is NOTSET with no pads."""

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @functools.cached_property
    def extents(self) -> tuple[int, ...]:
        """The input positions that the window spans along each axis."""
        return tuple((taps - 1) * step + 1 for taps, step in zip(self.kernel, self.dilations, strict=True))

    def at(self, size: tuple[int, ...]) -> Window:
        """The same window with `auto_pad` worked out for an input of this size."""
        if self.auto_pad == "NOTSET":
            return self
        totals = [max(0, total) for total in self._same_pads(size)]
        fewer = [total // 2 for total in totals]
        more = [total - total // 2 for total in totals]
        pads = fewer + more if self.auto_pad == "SAME_UPPER" else more + fewer
        return replace(self, pads=tuple(pads), auto_pad="NOTSET")

    def may_skip_start(self, size: tuple[int | None, ...]) -> bool:
        """Whether `auto_pad` may leave two positions over, by which ONNX Runtime alone shifts the window."""
        worst = tuple(length or stride for length, stride in zip(size, self.strides, strict=True))
        return self.auto_pad != "NOTSET" and min(self._same_pads(worst)) < -1

    def _same_pads(self, size: tuple[int, ...]) -> list[int]:
        """Along each axis in all; negative where the last window ends before the input does."""
        return [
            (length - 1) // stride * stride + extent - length
            for length, stride, extent in zip(size, self.strides, self.extents, strict=True)
        ]

    def output_size(self, size: tuple[int, ...]) -> tuple[int, ...]:
        pads = self.at(size).pads
        return tuple(
            (length + pads[axis] + pads[axis + self.rank] - self.extents[axis]) // self.strides[axis] + 1
            for axis, length in enumerate(size)
        )

    def pooled_size(self, size: Sequence[int], rounds_up: bool) -> Iterator[int]:
        """Of a pool's result."""
        window = self.at(tuple(size))
        for axis, length in enumerate(size):
            (before, after), stride = window.pads[axis :: window.rank], window.strides[axis]
            room = length + before + after - window.extents[axis]
            # ONNX Runtime divides towards zero, so a window that overhangs by less than a stride counts.
            count = (-(-room // stride) if rounds_up or room < 0 else room // stride) + 1
            # One that ceil_mode would start in the padding after the input does not.
            yield count - (rounds_up and (count - 1) * stride >= length + before)

    @property
    def spelled(self) -> str:
        return f"{spell_shape(self.kernel)} stride {spell_shape(self.strides)}"

    def as_2d(self) -> Window:
        """A 1-D window as one over a single row."""
        if self.rank == 2:
            return self
        before, after = self.pads
        return Window(
            (1, *self.kernel), (1, *self.strides), (1, *self.dilations), (0, before, 0, after), self.auto_pad
        )


POINTWISE = Window((1, 1), (1, 1), (1, 1), (0, 0, 0, 0))


@dataclass(frozen=True)
class LayerProblem(Problem):
    """A window that slides over channels. The shapes are a convolution's."""

    operator: ClassVar[str] = "Conv"
    dtype: str
    batch: int | None
    """None when symbolic, as in `size`."""
    channels: int
    size: tuple[int | None, ...]
    filters: int
    window: Window
    groups: int = 1
    epilogue: Epilogue = field(default_factory=Epilogue)

    @property
    def chain(self) -> str:
        return self.epilogue.after(self.operator)

    @property
    def is_static(self) -> bool:
        return self.batch is not None and None not in self.size

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Of a static problem, channels first."""
        assert self.batch is not None and self.is_static
        return (self.batch, self.channels, *(length for length in self.size if length is not None))

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.filters, self.channels // self.groups, *self.window.kernel)

    @functools.cached_property
    def output_shape(self) -> tuple[int, ...]:
        """Of a static problem, channels first."""
        batch, _, *size = self.input_shape
        return (batch, self.filters, *self.window.output_size(tuple(size)))

    @property
    def result_shape(self) -> tuple[int, ...]:
        """Of what is stored."""
        return self.output_shape

    @property
    def input_type(self) -> str:
        return self.dtype

    @property
    def result_type(self) -> str:
        return self.dtype

    @property
    def addends(self) -> int:
        """The operands that have the output's shape."""
        return self.epilogue.z + self.epilogue.residual

    @property
    def tensor_operands(self) -> tuple[str, ...]:
        """The roles of those that have the output's shape."""
        return TENSOR_OPERANDS

    @property
    def channel_operands(self) -> tuple[str, ...]:
        return CHANNEL_OPERANDS

    @property
    def operand_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of a static problem: `x`, `weights`, and then the epilogue's operands."""
        return {"x": self.input_shape, "weights": self.weight_shape} | {
            name: self.output_shape if name in TENSOR_OPERANDS else (self.filters,)
            for name in self.epilogue.operands
        }

    def sized(self, shapes: Mapping[str, tuple[int, ...]]) -> Self:
        x, weights = shapes["x"], shapes["weights"]
        if weights != self.weight_shape or len(x) != len(weights) or x[1] != self.channels:
            raise UsageError(f"an input of shape {x} does not fit weights of shape {weights}")
        sized = replace(self, batch=x[0], size=x[2:])
        if min(sized.output_shape[2:]) < 1 or 0 in sized.size:
            raise UsageError(f"an input of shape {x} is smaller than the window {self.window.extents}")
        for name, expected in sized.operand_shapes.items():
            if shapes[name] != expected:
                raise UsageError(f"its {name} has shape {shapes[name]}, not {expected}")
        return sized

    def __str__(self) -> str:
        """Such as `float16 1x64x56x56 -> 64, 3x3 stride 2x2, Conv+bias+Relu`."""
        window = self.window
        details = [spell_shape(window.kernel)]
        if set(window.strides) != {1}:
            details.append(f"stride {spell_shape(window.strides)}")
        if set(window.dilations) != {1}:
            details.append(f"dilation {spell_shape(window.dilations)}")
        if self.groups > 1:
            details.append(f"in {self.groups} groups")
        shape = spell_shape((self.batch, self.channels, *self.size))
        return f"{self.dtype} {shape} -> {self.filters}, {' '.join(details)}, {self.chain}"


class ConvProblem(LayerProblem):
    kind = "conv"

    def as_2d(self) -> Self:
        """A static 1-D or 2-D problem in 2-D, with explicit pads."""
        window = self.window.at(self.input_shape[2:]).as_2d()
        return replace(self, size=(1, *self.size)[-2:], window=window)


@dataclass(frozen=True)
class PhasedProblem(ConvProblem):
    """The convolution behind a ConvTranspose. A group's filters are [phase down, phase across, filter]."""

    phases: tuple[int, ...] = (1, 1)
    crops: tuple[tuple[int, int], ...] = ()
    """Down and across, if the size is known: the first interleaved position kept, and how many are."""


@dataclass(frozen=True)
class ExciteProblem(Problem):
    """x * gate(hidden(means)), or only the gates"""

    kind = "excite"
    dtype: str
    hidden: ConvProblem
    gate: ConvProblem
    reader: ConvProblem | None = None
    """The layer that is to multiply x by the gates as it reads it, if any."""

    @property
    def chain(self) -> str:
        return f"{self.hidden.chain}+{self.gate.chain}" + "+Mul" * (self.reader is None)


def is_float_conv(problem: Problem) -> TypeGuard[ConvProblem]:
    """Only those are ever MIOpen's."""
    return problem.kind == ConvProblem.kind


def spell_shape(sizes: tuple[int | None, ...]) -> str:
    return "x".join("?" if size is None else str(size) for size in sizes)
