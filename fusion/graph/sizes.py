"""What is proven about the shape of a value.

A shape in a file proves little: `-1`, `?` and unnamed dimensions are equal to nothing, and the names
that exporters make up hide what is equal. So inference keeps its own record beside `value.shape`.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import TypeAlias, cast

import onnx_ir as ir

_DIMS = "fusion.dims"
_MAX_STRIDE = 1 << 32


class Size:
    """A length known only at run time. Two lengths are provably equal if they are the same object."""

    def __init__(self, name: str | None = None, nominal: Dim | None = None) -> None:
        self.name = name
        self.nominal: Dim = self if nominal is None else nominal
        """What it is if the file is right: in giving two lengths one name, or in what it says of a result.

        Runtimes check neither, and models do call both height and width `dynamic`. So this may admit an
        addend, whose size is checked at run time, and never a fold.
        """
        self._origin, self._offset, self._stride = self, 0, 1
        self._derived: dict[Hashable, Size] = {(0, 1): self}

    def derive(self, how: Hashable) -> Size:
        """The length that some fixed function, which `how` stands for, makes of this one."""
        if how not in self._derived:
            nominal = self.nominal
            self._derived[how] = Size(
                nominal=None if nominal is self or isinstance(nominal, int) else nominal.derive(how)
            )
        return self._derived[how]

    def slide(self, offset: int, stride: int) -> Size:
        """(self + offset) // stride.

        Slides compose into one, so two paths that shrink a length alike arrive at the same object.
        """
        whole = (self._offset + offset * self._stride, self._stride * stride)
        known = self._origin._derived
        if whole not in known:
            result = Size(nominal=None if self.nominal is self else slide(self.nominal, offset, stride))
            if whole[1] < _MAX_STRIDE:
                result._origin, (result._offset, result._stride) = self._origin, whole
            known[whole] = result
        return known[whole]


Dim: TypeAlias = int | Size
Dims: TypeAlias = tuple[Dim, ...]
Lengths: TypeAlias = tuple[int | None, ...]
"""None stands for a length that is known only at run time."""
Pattern: TypeAlias = tuple[Dim | None, ...]
"""What several shapes share, with None where they differ."""


def slide(dim: Dim, offset: int, stride: int) -> Dim:
    """(dim + offset) // stride. Runtimes disagree on a window that does not fit once."""
    if isinstance(dim, Size):
        return dim.slide(offset, stride)
    return (dim + offset) // stride if dim + offset >= stride else Size()


def tensor_dims(tensor: ir.TensorProtocol) -> tuple[int, ...]:
    """`tensor.shape.numpy()`, which is many times slower for checking that each is a number."""
    return cast("tuple[int, ...]", tuple(tensor.shape.dims))


def dims_of(value: ir.Value | None) -> Dims | None:
    """As of the last shape inference. None if not even the rank is known."""
    if value is None:
        return None
    if (tensor := value.const_value) is not None and value.is_initializer() and not value.is_graph_input():
        return tensor_dims(tensor)
    dims: Dims | None = value.meta.data.get(_DIMS)
    return dims


def is_inferred(value: ir.Value) -> bool:
    return _DIMS in value.meta.data


def set_dims(value: ir.Value, dims: Dims | None, *, keep_declared: bool = False) -> None:
    """What a graph declares of its own inputs and outputs stays as it is."""
    value.meta.data[_DIMS] = dims
    if not (keep_declared or value.is_graph_input() or value.is_graph_output()):
        value.shape = shape_of(dims)


def shape_of(dims: Dims | None) -> ir.Shape | None:
    return None if dims is None else _shape(static(dims) or tuple(map(_spelled, dims)))


def _spelled(dim: Dim) -> int | str | None:
    return dim if isinstance(dim, int) else dim.name


@functools.lru_cache(maxsize=1024)
def _shape(dims: tuple[int | str | None, ...]) -> ir.Shape:
    return ir.Shape(dims, frozen=True)


def static(dims: Dims | None) -> tuple[int, ...] | None:
    """The same dimensions, if all are numbers."""
    return None if dims is None or Size in map(type, dims) else cast("tuple[int, ...]", dims)


def lengths(dims: Dims | None) -> Lengths | None:
    return (
        None if dims is None else static(dims) or tuple(dim if isinstance(dim, int) else None for dim in dims)
    )


def common(a: Pattern | None, b: Pattern | None) -> Pattern | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(this if this == that else None for this, that in zip(a, b, strict=True))


def with_unknowns(pattern: Pattern | None) -> Dims | None:
    return None if pattern is None else tuple(Size() if dim is None else dim for dim in pattern)


def identical_shape(a: ir.Value | None, b: ir.Value | None) -> bool:
    """Whether two values have one shape, whatever the model is given."""
    dims = dims_of(a)
    return dims is not None and dims == dims_of(b)


def same_shape(a: ir.Value | None, b: ir.Value | None) -> bool:
    """Whether two values have one shape, given inputs whose dimensions of one name are equal."""
    these, those = dims_of(a), dims_of(b)
    return these is not None and those is not None and (these == those or nominal(these) == nominal(those))


def nominal(dims: Dims) -> list[Dim]:
    return [dim.nominal if isinstance(dim, Size) else dim for dim in dims]
