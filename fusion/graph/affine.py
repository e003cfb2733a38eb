"""Nodes that scale and shift each channel by constants."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fusion.graph.editing import Array, constant, constant_tensor, is_op, sole_reader

_ARITHMETIC = ("Add", "Sum", "Sub", "Mul", "Div")
_MAX_RUN = 32
"""Nodes. Without a bound, a long row that cannot be folded would be read again from each of its nodes."""
SWAMPING = 1024
"""An addend this many times a value rounds it: `x + 12582912 - 12582912` is an integer, and not x."""


@dataclass(frozen=True)
class Channels:
    """The layout of a layer's output: `count` channels on one of `rank` axes."""

    count: int
    rank: int
    axis: int = 1

    def read(self, value: ir.Value | None) -> Array | None:
        """A constant as one float64 per channel, if it varies along channels alone and adds no rank."""
        tensor = constant_tensor(value)
        if tensor is None or len(tensor.shape) > self.rank:
            return None
        aligned = (1,) * (self.rank - len(tensor.shape)) + tuple(tensor.shape.numpy())
        if aligned[self.axis] not in (1, self.count) or tensor.size != aligned[self.axis]:
            return None
        return np.full(self.count, tensor.numpy().reshape(-1), np.float64)


@dataclass(frozen=True)
class Affine:
    """y = x * scale + shift, per channel, in float64."""

    scale: Array
    shift: Array

    def then(self, other: Affine) -> Affine:
        return Affine(self.scale * other.scale, self.shift * other.scale + other.shift)

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())


def narrowed(array: Array, dtype: ir.DataType) -> Array | None:
    """`array` in a model's own type, or None if it does not fit."""
    result = array.astype(dtype.numpy())
    return result if np.isfinite(result).all() else None


def vanishes(array: Array, dtype: ir.DataType) -> bool:
    """Whether even its largest number is too small for the type to hold at full precision."""
    largest = max(array.max(initial=0), -array.min(initial=0))
    return bool(0 < largest < np.finfo(dtype.numpy()).smallest_normal)


def may_start_run(value: ir.Value) -> bool:
    """A quick look, before the caller works out the channels."""
    reader = sole_reader(value)
    if reader is None or not is_op(reader, "BatchNormalization", *_ARITHMETIC):
        return False
    return any(each is not None and each.is_initializer() for each in reader.inputs[:2])


def affine_run(
    value: ir.Value, channels: Channels, first: ir.Node | None = None
) -> list[tuple[ir.Node, Affine]]:
    """The affine nodes that follow `value` in a row, each with the effect of the row up to it.

    The row starts at the value's sole reader, unless `first` names one of several.
    """
    run: list[tuple[ir.Node, Affine]] = []
    node = first or sole_reader(value)
    while len(run) < _MAX_RUN and node and (step := _read_affine(node, value, channels)):
        run.append((node, run[-1][1].then(step) if run else step))
        node = sole_reader(value := node.outputs[0])
    return _before_rounding(run) if len(run) > 1 else run


def _before_rounding(run: list[tuple[ir.Node, Affine]]) -> list[tuple[ir.Node, Affine]]:
    """The row up to a shift that swamps x and is taken back later."""
    offsets = np.abs([affine.shift / affine.scale for _, affine in run])
    least_from_here = np.fmin.accumulate(offsets[::-1])[::-1]
    rounds = (offsets >= SWAMPING * np.maximum(least_from_here, 1)) & np.isfinite(offsets)
    return run[: min(rounds.nonzero()[0], default=len(run))]


def _read_affine(node: ir.Node, x: ir.Value, channels: Channels) -> Affine | None:
    if is_op(node, "BatchNormalization"):
        return _read_batch_norm(node, channels) if channels.axis % channels.rank == 1 else None
    if not is_op(node, *_ARITHMETIC) or len(node.inputs) != 2:
        return None
    x_is_first = node.inputs[0] is x
    other = channels.read(node.inputs[1 if x_is_first else 0])
    if other is None:
        return None
    ones, zeros = np.ones_like(other), np.zeros_like(other)
    match node.op_type:
        case "Mul":
            return Affine(other, zeros)
        case "Div":
            return Affine(1 / other, zeros) if x_is_first else None
        case "Sub":
            return Affine(ones, -other) if x_is_first else Affine(-ones, other)
    return Affine(ones, other)


def _read_batch_norm(node: ir.Node, channels: Channels) -> Affine | None:
    """y = (x - mean) / sqrt(variance + epsilon) * gamma + beta"""
    if len(node.outputs) != 1 or node.attributes.get_int("training_mode"):
        return None
    arrays = [constant(value) for value in node.inputs[1:]]
    if [each is not None and each.shape for each in arrays] != [(channels.count,)] * 4:
        return None
    gamma, beta, mean, variance = np.array(arrays, np.float64)
    scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
    return Affine(scale, beta - mean * scale)
