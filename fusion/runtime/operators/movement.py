"""Operators that move elements about: Concat, Slice, Pad, Tile and the pixel shuffles."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from fusion.errors import UnsupportedError, UsageError
from fusion.graph.editing import Array, constant, input_at
from fusion.graph.evaluation import as_python_slice
from fusion.graph.reading import dtype_of
from fusion.kernels import lookups
from fusion.kernels.builder import Builder, long_axes, order_like
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor
from fusion.runtime.operators import base
from fusion.runtime.operators.base import Operator, axis_of, integers, optional, required
from fusion.targets import Target


class _Remapping(Operator):
    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [lookups.remap_kernel(dtype_of(self.inputs[0]))]


class Concat(Operator):
    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        parts = required(inputs, len(inputs))
        axis = axis_of(self.node, parts[0].rank, 0)
        if len({(each.rank, each.shape[:axis], each.shape[axis + 1 :]) for each in parts}) > 1:
            shapes = " and ".join(str(each.shape) for each in parts)
            raise UsageError(f"the shapes {shapes} cannot be joined along axis {axis}")
        shape, dtype = list(parts[0].shape), parts[0].dtype
        shape[axis] = sum(each.shape[axis] for each in parts)
        y = builder.in_slot(shape, dtype, allocate=False) or builder.result(
            shape, dtype, order_like(parts, len(shape))
        )
        start = 0
        for part in parts:
            place = y.narrow(axis, start, part.shape[axis])
            if not _coincide(part, place):
                builder.copy(part, place)
            start += part.shape[axis]
        return [y]


def _coincide(a: Tensor, b: Tensor) -> bool:
    starts_alike = a.storage is b.storage and a.offset == b.offset
    return starts_alike and all(a.strides[axis] == b.strides[axis] for axis in long_axes(a))


class Slice(_Remapping):
    """A view, unless it runs backwards."""

    def kernels(self, target: Target) -> Iterable[Kernel]:
        steps = input_at(self.node, 4)
        runs_forwards = steps is None or ((known := constant(steps)) is not None and (known > 0).all())
        return () if runs_forwards else super().kernels(target)

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x] = required(inputs, 1)
        starts, ends, axes, steps = (
            integers(self.node, name, optional(inputs, index)) or []
            for index, name in enumerate(("starts", "ends", "axes", "steps"), 1)
        )
        axes, steps = base.resolve_axes(axes or range(len(starts)), x.rank), steps or [1] * len(starts)
        if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
            raise UsageError(f"its starts {starts}, ends {ends}, axes {axes} and steps {steps} make no slice")
        tables = {}
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            taken = range(x.shape[axis])[as_python_slice(slice(start, end, step), x.shape[axis])]
            if step < 0 and len(taken) > 1:
                tables[axis] = np.array(taken)
            else:
                x = x.narrow(axis, taken.start if taken else 0, len(taken), step if len(taken) > 1 else 1)
        return [builder.remapped(x, tables)]


class Pad(_Remapping):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        self._mode = node.attributes.get_string("mode", "constant")
        if self._mode not in ("constant", "edge", "reflect", "wrap"):
            raise UnsupportedError(f"its mode is {self._mode!r}")
        number = node.attributes.get_float("value")
        self._fill = Tensor.constant(np.array(number, dtype_of(node.inputs[0]))) if number else None

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x], fill = required(inputs, 1), optional(inputs, 2) or self._fill
        pads = integers(self.node, "pads", optional(inputs, 1)) or []
        axes = base.resolve_axes(integers(self.node, "axes", optional(inputs, 3)) or range(x.rank), x.rank)
        if len(pads) != 2 * len(axes) or (fill is not None and fill.size > 1):
            raise UsageError(f"its pads {pads} or its constant do not fit an input of shape {x.shape}")
        tables = {}
        for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
            if before or after:
                tables[axis] = self._positions(x.shape[axis], before, after)
        return [builder.remapped(x, tables, fill if fill and fill.size else None)]

    def _positions(self, length: int, before: int, after: int) -> Array:
        """Negative pads crop first."""
        first, end = max(-before, 0), length - max(-after, 0)
        base.check_length(before + length + after)
        if self._mode == "constant":
            positions = np.arange(-before, length + after)
            return np.where(positions < length, positions, -1)
        if end <= first:
            raise UsageError(f"its pads leave nothing to repeat along an axis of length {length}")
        return np.pad(np.arange(first, end), (max(before, 0), max(after, 0)), self._mode)  # type: ignore[call-overload, no-any-return]


class Tile(_Remapping):
    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        x, repeats = required(inputs, 2)
        if repeats.shape != (x.rank,):
            raise UsageError(f"its repeats do not fit an input of shape {x.shape}")
        tables = {
            axis: np.arange(base.check_length(count * length)) % max(length, 1)
            for axis, (count, length) in enumerate(zip(repeats.numpy().tolist(), x.shape, strict=True))
            if count != 1
        }
        return [builder.remapped(x, tables)]


class PixelShuffle(Operator):
    """DepthToSpace and SpaceToDepth."""

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x], side = required(inputs, 1), self.node.attributes.get_int("blocksize", 0)
        if x.rank != 4 or side < 1:
            raise UsageError(f"an input of shape {x.shape} does not fit a block size of {side}")
        batch, channels, height, width = x.shape
        by_channel = self.node.attributes.get_string("mode") == "CRD"
        if self.node.op_type == "SpaceToDepth":
            height, width = height // side, width // side
            split, shape = (
                (batch, channels, height, side, width, side),
                (batch, channels * side**2, height, width),
            )
            axes = (0, 1, 3, 5, 2, 4) if by_channel else (0, 3, 5, 1, 2, 4)
        else:
            channels //= side**2
            depth = (channels, side, side) if by_channel else (side, side, channels)
            split, shape = (batch, *depth, height, width), (batch, channels, height * side, width * side)
            axes = (0, 1, 4, 2, 5, 3) if by_channel else (0, 3, 4, 1, 5, 2)
        if math.prod(split) != x.size:
            raise UsageError(f"an input of shape {x.shape} does not fit a block size of {side}")
        source, y = x.view(split).permute(axes), builder.result(shape, x.dtype, order_like([x], 4))
        builder.copy(source, y.view(source.shape))
        return [y]
