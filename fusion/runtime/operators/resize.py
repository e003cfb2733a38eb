"""Resize and Upsample. The host works out where each output position comes from, one axis at a time."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.errors import UnsupportedError, UsageError
from fusion.graph.editing import Array, constant, input_at
from fusion.graph.reading import dtype_of
from fusion.kernels import lookups
from fusion.kernels.builder import Builder, order_like
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor
from fusion.runtime.operators.base import Operator, check_length, optional, required, resolve_axes
from fusion.targets import Target

_TIE = np.float32(1e-6)
"""How near the middle of two pixels ONNX Runtime takes a position to be on it."""


@dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    scale: np.float32
    """All of this is in float32, as in ONNX Runtime: rounding decides which neighbour is nearest."""


def _half_pixel(x: Array, axis: _Axis) -> Array:
    return (x + 0.5) / axis.scale - 0.5


def _symmetric(x: Array, axis: _Axis) -> Array:
    """The one mode whose last steps ONNX Runtime takes in float64."""
    offset = axis.old / 2 * (1 - axis.new / (axis.scale * axis.old))
    return (float(offset) + (x.astype(np.float64) + 0.5) / float(axis.scale) - 0.5).astype(np.float32)


def _round(x: Array, *, ties_up: bool) -> Array:
    below = np.floor(x)
    past_middle = x - below - 0.5
    return below + np.where(np.abs(past_middle) <= _TIE, ties_up, past_middle > 0)


_COORDINATES: dict[str, Callable[[Array, _Axis], Array]] = {
    "align_corners": lambda x, axis: x * (axis.old - 1) / max(axis.new - 1, 1),
    "asymmetric": lambda x, axis: x / axis.scale,
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda x, axis: _half_pixel(x, axis) if axis.new > 1 else x,
    "tf_half_pixel_for_nn": lambda x, axis: (x + 0.5) / axis.scale,
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": functools.partial(_round, ties_up=True),
    "round_prefer_floor": functools.partial(_round, ties_up=False),
}
_POLICIES = {"not_larger": min, "not_smaller": max}


class Resize(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        self._is_old = opset < 11 or node.op_type == "Upsample"
        self._mode = self._choice("mode", "nearest", ("linear", "cubic"))
        default = "asymmetric" if self._is_old else "half_pixel"
        self._coordinates = self._choice("coordinate_transformation_mode", default, _COORDINATES)
        self._rounding = self._choice("nearest_mode", "round_prefer_floor", _ROUNDINGS)
        self._policy = self._choice("keep_aspect_ratio_policy", "stretch", _POLICIES)
        dtype = dtype_of(node.inputs[0])
        if self._mode != "nearest" and dtype.name not in ("float32", "float16"):
            raise UnsupportedError(f"it has no kernel to interpolate {dtype.name}")
        scales = constant(input_at(node, 2))
        has_whole_sizes = input_at(node, 3) is not None or (scales is not None and not (scales % 1).any())
        if self._coordinates == "align_corners" and not has_whole_sizes:
            raise UnsupportedError("runtimes disagree on align_corners with scales that may be fractions")
        if self._policy in _POLICIES and min(node.attributes.get_ints("axes") or [0]) < 0:
            raise UnsupportedError("runtimes disagree on keep_aspect_ratio_policy with negative axes")

    def _choice(self, name: str, default: str, others: Iterable[str]) -> str:
        chosen = self.node.attributes.get_string(name, default)
        if chosen != default and chosen not in others:
            raise UnsupportedError(f"its {name} is {chosen!r}")
        return chosen

    def kernels(self, target: Target) -> Iterable[Kernel]:
        kernel_for = lookups.remap_kernel if self._mode == "nearest" else lookups.interpolate_kernel
        return [kernel_for(dtype_of(self.inputs[0]))]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x] = required(inputs, 1)
        axes = {index: axis for index, axis in self._axes(x, inputs).items() if axis.scale != 1}
        shape = [axes[index].new if index in axes else length for index, length in enumerate(x.shape)]
        if 0 in shape:
            return [Tensor.empty(shape, x.dtype)]
        if tuple(shape) == x.shape:
            return [x]  # As in ONNX Runtime, even if a scale is a little over 1.
        if self._mode == "nearest":
            return [builder.remapped(x, {index: self._nearest(axis) for index, axis in axes.items()})]
        if self.node.attributes.get_int("antialias"):
            axes = {index: axis for index, axis in axes.items() if axis.new != axis.old}  # Likewise.
        order = order_like([x], x.rank)
        while axes:
            pair = dict(axes.popitem() for _ in range(min(len(axes), 2)))
            sizes = [x.shape[index] if index in axes else length for index, length in enumerate(shape)]
            y = (Tensor.empty if axes else builder.result)(sizes, x.dtype, order)
            builder.launch(
                lookups.interpolate(x, {index: self._taps(axis) for index, axis in pair.items()}, y)
            )
            x = y
        return [x]

    def _axes(self, x: Tensor, inputs: Sequence[Tensor | None]) -> dict[int, _Axis]:
        attributes = self.node.attributes
        indices = resolve_axes(attributes.get_ints("axes") or range(x.rank), x.rank)
        olds = [x.shape[index] for index in indices]
        scales, sizes = _numbers(optional(inputs, 1 if self._is_old else 2)), _numbers(optional(inputs, 3))
        given = sizes or scales or list(attributes.get_floats("scales") or ())
        if len(given) != len(indices) or not all(0 <= each < math.inf for each in given):
            raise UsageError(f"its sizes or scales {given} do not fit an input of shape {x.shape}")
        if not sizes:
            factors = [np.float32(each) for each in given]
            sizes = [int(factor * np.float32(old)) for factor, old in zip(factors, olds, strict=True)]
        elif any(new and not old for old, new in zip(olds, sizes, strict=True)):
            raise UsageError(f"an empty input of shape {x.shape} cannot be resized to {sizes}")
        else:
            factors = [np.float32(new / old if old else 1) for old, new in zip(olds, sizes, strict=True)]
            if self._policy in _POLICIES:
                factors = [_POLICIES[self._policy](factors)] * len(factors)
                sizes = [int(float(factors[0] * old) + 0.5) for old in olds]
        return dict(zip(indices, map(_Axis, olds, map(check_length, sizes), factors), strict=True))

    def _sources(self, axis: _Axis) -> Array:
        return _COORDINATES[self._coordinates](np.arange(axis.new, dtype=np.float32), axis)

    def _nearest(self, axis: _Axis) -> Array:
        rounding = ("ceil" if axis.scale < 1 else "floor") if self._is_old else self._rounding
        return np.clip(_ROUNDINGS[rounding](self._sources(axis)), 0, axis.old - 1).astype(np.int64)

    def _taps(self, axis: _Axis) -> lookups.Taps:
        attributes = self.node.attributes
        # Against aliasing, the filter widens as much as the picture shrinks.
        narrowing = min(float(axis.scale), 1) if attributes.get_int("antialias") else 1
        reach = math.ceil((1 if self._mode == "linear" else 2) / narrowing)
        sources = self._sources(axis).astype(np.float64)[:, None]
        positions = np.floor(sources) + np.arange(1 - reach, reach + 1)
        distances = np.abs(positions - sources) * narrowing
        if self._mode == "linear":
            weights = np.maximum(1 - distances, 0)
        else:
            weights = _cubic(distances, attributes.get_float("cubic_coeff_a", -0.75))
        if attributes.get_int("exclude_outside"):
            weights *= (positions >= 0) & (positions < axis.old)
        weights /= weights.sum(axis=1, keepdims=True)
        return lookups.Taps(np.clip(positions, 0, axis.old - 1).astype(np.int64), weights)


def _numbers(tensor: Tensor | None) -> list[Any]:
    return [] if tensor is None else list(tensor.numpy().reshape(-1).tolist())


def _cubic(distance: Array, a: float) -> Array:
    """Keys' convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))
