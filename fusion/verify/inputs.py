"""Seeded inputs for a model about which nothing else is known."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.errors import UsageError
from fusion.graph.declarations import fits, length_of, symbol_of
from fusion.graph.domains import is_conv
from fusion.graph.editing import Array

_MAX_ELEMENTS = 1 << 28


@dataclass(frozen=True)
class Guess:
    """Sizes for symbolic dimensions."""

    batch: int
    size: int
    last: int


# Many a model accepts fewer sizes than it declares. The first guess is small, survives five halvings,
# and would show a confusion of axes; the others are what vision models are usually trained on.
_GUESSES = (
    Guess(2, 64, 96),
    Guess(1, 64, 64),
    Guess(1, 48, 320),
    Guess(1, 32, 32),
    *(Guess(1, size, size) for size in (112, 224, 256, 512, 640, 1)),
)


def candidates(graph: ir.Graph, given: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
    """Sets of inputs to try in turn: `given`, and random values for the other inputs."""
    known = _check_given(graph, given)
    missing = [value for value in graph.inputs if not value.is_initializer() and value.name not in given]
    tried = set()
    # Values of one sign come last, for a model that takes a logarithm or a root of its input.
    for signed in (True, False):
        for guess in _GUESSES:
            symbols = dict(known)
            shapes = tuple(_shape(value, guess, symbols) for value in missing)
            if (shapes, signed and bool(missing)) in tried:
                continue
            tried.add((shapes, signed and bool(missing)))
            generator = np.random.default_rng(0)
            length = min((shape[-1] for shape in shapes if len(shape) > 1), default=1)
            made = {
                str(value.name): np.asarray(_values(value, shape, generator, signed, length), _dtype(value))
                for value, shape in zip(missing, shapes, strict=True)
            }
            yield {**made, **given}


def _check_given(graph: ir.Graph, given: Mapping[str, Array]) -> dict[str, int]:
    """Returns the sizes that they give to named dimensions."""
    inputs = {value.name: value for value in graph.inputs}
    symbols: dict[str, int] = {}
    for name, array in given.items():
        if name not in inputs:
            raise UsageError(
                f"the model has no input {name!r}; its inputs are {', '.join(map(repr, inputs))}"
            )
        value = inputs[name]
        if not isinstance(value.type, ir.TensorType):
            continue
        if not isinstance(array, np.ndarray):
            raise UsageError(f"input {name!r} must be a NumPy array, not {type(array).__name__}")
        if value.dtype != ir.DataType.STRING and array.dtype != _dtype(value):
            raise UsageError(f"input {name!r} must be {_dtype(value)}, not {array.dtype}")
        if value.shape is None:
            continue
        if not fits(array.shape, value.shape):
            raise UsageError(
                f"input {name!r} has shape {value.shape}, which {list(array.shape)} does not fit"
            )
        pairs = zip(value.shape, array.shape, strict=True)
        symbols.update({symbol: size for dim, size in pairs if (symbol := symbol_of(dim))})
    return symbols


def _shape(value: ir.Value, guess: Guess, symbols: dict[str, int]) -> tuple[int, ...]:
    if not isinstance(value.type, ir.TensorType) or value.shape is None or value.dtype == ir.DataType.STRING:
        raise UsageError(f"cannot make up values for input {value.name!r}; give them with --input")
    rank, sizes = len(value.shape), []
    for axis, dim in enumerate(value.shape):
        size = guess.batch if axis == 0 else guess.last if axis == rank - 1 else guess.size
        if axis == 1:
            size = _channels_read(value) or size
        if (length := length_of(dim)) is not None:
            size = length
        elif symbol := symbol_of(dim):
            size = symbols.setdefault(symbol, size)
        sizes.append(size)
    if math.prod(sizes) > _MAX_ELEMENTS:
        raise UsageError(
            f"input {value.name!r} of shape {sizes} is too large to make up; give it with --input"
        )
    return tuple(sizes)


def _channels_read(value: ir.Value) -> int | None:
    for node in value.consumers():
        weights = node.inputs[1] if is_conv(node) else None
        if weights is not None and weights.const_value is not None and len(weights.const_value.shape) > 2:
            return weights.const_value.shape.numpy()[1] * node.attributes.get_int("group", 1)
    return None


def _dtype(value: ir.Value) -> np.dtype[Any]:
    assert value.dtype is not None
    return value.dtype.numpy()


def _values(
    value: ir.Value, shape: tuple[int, ...], generator: np.random.Generator, signed: bool, length: int
) -> Any:
    """Scalars and vectors are mostly settings: a scale, or the `length` of a sequence."""
    assert value.dtype is not None
    is_setting = len(shape) < 2
    if value.dtype.is_floating_point():
        if (is_setting and math.prod(shape) <= 8) or not signed:
            return generator.uniform(0.5, 1, shape)
        return generator.standard_normal(shape, np.float32)
    if value.dtype == ir.DataType.BOOL:
        return generator.random(shape) < (1 if is_setting else 0.5)
    if rows := _rows_indexed(value):
        return generator.integers(0, rows, shape)
    if value.dtype.bitwidth == 8:
        return generator.integers(0, 256 if value.dtype == ir.DataType.UINT8 else 128, shape)
    return np.full(shape, length) if is_setting and signed else generator.integers(0, 2, shape) | (not signed)


def _rows_indexed(value: ir.Value) -> int | None:
    """The size of the smallest embedding that the value indexes."""
    rows = []
    for node in value.consumers():
        table = node.inputs[0]
        if node.op_type == "Gather" and table is not None and table.const_value is not None:
            rows.append(table.const_value.shape.numpy()[node.attributes.get_int("axis", 0)])
        elif node.op_type in ("Cast", "Identity", "Reshape", "Unsqueeze") and table is value:
            rows.append(_rows_indexed(node.outputs[0]) or 0)
    return min(filter(None, rows), default=None)
