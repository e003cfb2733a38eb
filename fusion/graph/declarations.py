"""How the shapes that a file declares are read, and put right.

A caller is held to the numbers in the model's inputs. Every other declaration is a hint: it goes stale
when someone edits the inputs, and exporters describe a Loop's body by its first turn.
"""

from collections.abc import Sequence
from typing import cast

import onnx_ir as ir

from fusion.graph.sizes import Dims, Lengths, Size, dims_of, is_inferred, lengths, shape_of


def length_of(dim: int | ir.SymbolicDim) -> int | None:
    """The number that a declared dimension is. Exporters write -1 for none."""
    return dim if isinstance(dim, int) and dim >= 0 else None


def symbol_of(dim: int | ir.SymbolicDim) -> str | None:
    """The name that a declared dimension shares with its equals. Exporters write `?` and such for none."""
    name = None if isinstance(dim, int) else dim.value
    return None if name in ("", "?", "-1", "*", "None") else name


def declared_shape(value: ir.Value) -> ir.Shape | None:
    """Of a tensor. On a sequence it would be that of the elements."""
    return value.shape if isinstance(value.type, ir.TensorType) else None


def declared_rank(value: ir.Value) -> Dims | None:
    """As many unknown lengths as it declares."""
    declared = declared_shape(value)
    return None if declared is None else tuple(Size() for _ in declared)


def fits(actual: Sequence[int | None], declared: ir.Shape) -> bool:
    return len(actual) == len(declared) and all(
        length_of(dim) in (None, length) for dim, length in zip(declared, actual, strict=True)
    )


def known_lengths(value: ir.Value) -> Lengths | None:
    """What is proven of a value or, if shape inference has not seen it, declared. None if no rank is."""
    if (dims := dims_of(value)) is not None or is_inferred(value):
        return lengths(dims)
    return None if value.shape is None else tuple(map(length_of, value.shape))


def known_numbers(value: ir.Value) -> tuple[int, ...] | None:
    """`known_lengths`, if all are numbers."""
    known = known_lengths(value)
    return None if known is None or None in known else cast("tuple[int, ...]", known)


def correct(value: ir.Value, *, drop_unproven: bool = False) -> None:
    """Mend what is false in a declaration, and leave the rest. ONNX's checker takes -1 for a number."""
    declared = value.shape
    if declared is None:
        return
    proven = lengths(dims_of(value))
    if proven is not None and len(proven) != len(declared):
        restate(value)
        return
    corrected = declared.copy()
    for axis, dim in enumerate(declared):
        truth = None if proven is None else proven[axis]
        if isinstance(dim, int) and (dim < 0 or truth is not None or drop_unproven):
            corrected[axis] = None if dim < 0 else truth
    value.shape = corrected


def restate(value: ir.Value) -> None:
    """Replace a declaration by what is proven."""
    value.shape = shape_of(dims_of(value))


def declares_more_than_is_proven(value: ir.Value) -> bool:
    """Whether it is an output with a number that may be stale. Runtimes believe it for its readers too."""
    if not value.is_graph_output() or value.shape is None:
        return False
    return not fits(lengths(dims_of(value)) or (None,) * len(value.shape), value.shape)
