"""The value of a node whose inputs are known, for the operators that exporters leave on constants.

ONNX's reference evaluator is slow to import, departs from the runtimes on older opsets, and cannot
move symbolic sizes about. An operator that is not listed here is never folded: not the random ones,
and not DequantizeLinear, which would undo a quantization.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.algebra import elementwise
from fusion.algebra.formula import Variable
from fusion.errors import FusionError
from fusion.graph import indexing
from fusion.graph.editing import Array, settings_of
from fusion.graph.equations import read_equation

_T = ir.DataType
NUMPY_TYPES = frozenset(
    {_T.BOOL, _T.FLOAT16, _T.FLOAT, _T.DOUBLE}
    | {_T.INT8, _T.INT16, _T.INT32, _T.INT64, _T.UINT8, _T.UINT16, _T.UINT32, _T.UINT64}
)
_TO_THE_END = (2**31 - 1, 2**63 - 1)
"""As the end of a Slice, in either direction."""


def evaluate(node: ir.Node, inputs: Sequence[Array | None]) -> Array | None:
    """The one output of a node of `OPERATORS`, in any type. None if the inputs are not valid for it."""
    try:
        with np.errstate(all="ignore"):
            return np.asarray(OPERATORS[node.op_type](node, *inputs))
    except (ArithmeticError, FusionError, LookupError, MemoryError, TypeError, ValueError):
        # It may stand in a branch that never runs. If it does run, the runtime reports it.
        return None


def is_moved(node: ir.Node, index: int) -> bool:
    """Whether a node only rearranges this input, whose elements may thus be objects of any kind."""
    if node.op_type == "Where":
        return index > 0
    if node.op_type in indexing.SCATTERS:
        return index != 1 and indexing.reduction_of(node) == "none"
    return node.op_type in _MOVES and (index == 0 or node.op_type == "Concat")


def read_axes(node: ir.Node, given: Array | None) -> tuple[int, ...] | None:
    """They were an attribute before they became an input."""
    axes = node.attributes.get_ints("axes") if given is None else given.reshape(-1).tolist()
    return None if axes is None else tuple(axes)


def read_slices(node: ir.Node, *operands: Array | None) -> dict[int, slice]:
    """What a Slice takes along each axis that it names, given its inputs after the first."""
    given = [None if each is None else each.tolist() for each in operands]
    given = given or [node.attributes.get_ints(name) for name in ("starts", "ends", "axes")]
    starts, ends, axes, steps = (*given, None, None)[:4]
    if starts is None or ends is None:
        raise ValueError("a Slice needs starts and ends")
    spans = map(slice, starts, ends, steps or [1] * len(starts))
    return dict(zip(axes or range(len(starts)), spans, strict=True))


def as_python_slice(span: slice, length: int) -> slice:
    """Backwards from beyond the ends, ONNX Runtime takes other positions than Python would."""
    return slice(max(span.start, -length), None if span.stop in _TO_THE_END else span.stop, span.step)


def _slice(node: ir.Node, x: Array, *operands: Array | None) -> Array:
    index = [slice(None)] * x.ndim
    for axis, span in read_slices(node, *operands).items():
        index[axis] = as_python_slice(span, x.shape[axis])
    return x[tuple(index)]


def _reshape(node: ir.Node, x: Array, shape: Array) -> Array:
    return x.reshape(reshaped(x.shape, shape, bool(node.attributes.get_int("allowzero"))))


def reshaped(given: Sequence[int], target: Array, allows_zero: bool) -> tuple[int, ...]:
    """The shape that a Reshape gives. Raises `IndexError` or `ValueError` if there is none."""
    asked = target.reshape(-1).tolist()
    if min(asked, default=0) < -1:
        raise ValueError("NumPy would take it for -1")
    sizes = [given[axis] if size == 0 and not allows_zero else size for axis, size in enumerate(asked)]
    return np.empty(given, []).reshape(sizes).shape


def _flatten(node: ir.Node, x: Array) -> Array:
    if abs(axis := node.attributes.get_int("axis", 1)) > x.ndim:
        raise IndexError(axis)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _cast(node: ir.Node, x: Array, *_like: Array) -> Array:
    dtype = node.outputs[0].dtype
    assert dtype is not None
    result = x.astype(dtype.numpy())
    if x.dtype.kind == "f" and result.dtype.kind in "iu" and (result != np.trunc(x)).any():
        raise OverflowError("the result of a cast out of range is undefined")
    return result


def _cumulative_sum(node: ir.Node, x: Array, axis: Array) -> Array:
    backwards = (axis.item(),) if node.attributes.get_int("reverse") else ()
    terms = np.flip(x.astype(np.float64) if x.dtype.kind == "f" else x, backwards)
    sums = np.cumsum(terms, axis.item())
    if node.attributes.get_int("exclusive"):
        sums = np.delete(np.insert(sums, 0, 0, axis.item()), -1, axis.item())
    return np.flip(sums, backwards)


def _einsum(node: ir.Node, *operands: Array) -> Any:
    equation = read_equation(node, [each.ndim for each in operands])
    wide = (each.astype(np.float64) if each.dtype.kind == "f" else each for each in operands)
    return np.einsum(str(equation), *wide, optimize=True)


def _triangle(node: ir.Node, x: Array, diagonal: Array | None = None) -> Array:
    keep = np.triu if node.attributes.get_int("upper", 1) else np.tril
    return keep(x, 0 if diagonal is None else diagonal.item())


def _fill(node: ir.Node, shape: Array) -> Array:
    value = node.attributes.get_tensor("value")
    return np.full(shape.tolist(), np.float32(0) if value is None else value.numpy().reshape(()))


def range_length(start: Array, limit: Array, delta: Array) -> int:
    """Raises `ArithmeticError` or `ValueError` if there is none."""
    distance, step = limit.item() - start.item(), delta.item()
    return max(-(-distance // step) if isinstance(step, int) else math.ceil(distance / step), 0)


def _range(_node: ir.Node, start: Array, limit: Array, delta: Array) -> Array:
    """ONNX Runtime adds step by step, and rounds each time."""
    steps = np.full(range_length(start, limit, delta), delta.item(), start.dtype)
    steps[:1] = start.item()
    return np.cumsum(steps, dtype=start.dtype)


def _reduction(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def run(node: ir.Node, x: Array, given: Array | None = None) -> Any:
        axes = read_axes(node, given) or (() if node.attributes.get_int("noop_with_empty_axes") else None)
        wide = x.astype(np.float64) if x.dtype.kind == "f" else x
        return reduce(wide, axis=axes, keepdims=node.attributes.get_int("keepdims", 1) != 0)

    return run


def _elementwise(node: ir.Node, *inputs: Array | None) -> Any:
    arrays = {str(index): _widened(each) for index, each in enumerate(inputs) if each is not None}
    variables = [Variable(name) if name in arrays else None for name in map(str, range(len(inputs)))]
    return elementwise.evaluate(elementwise.formula(node.op_type, variables, settings_of(node)), arrays)


def _widened(x: Array) -> Array:
    """A formula of several steps would be rounded to float16 at each."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


_MOVES: dict[str, Callable[..., Any]] = {
    "Concat": lambda node, *parts: np.concatenate(parts, node.attributes.get_int("axis")),
    "Expand": lambda _, x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Flatten": _flatten,
    "Gather": lambda node, x, indices: np.take(x, indices, node.attributes.get_int("axis") or 0),
    "GatherElements": indexing.gather_elements,
    "GatherND": indexing.gather_nd,
    "Identity": lambda _, x: x,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda node, x, axes=None: np.squeeze(x, read_axes(node, axes) or None),
    "Tile": lambda _, x, repeats: np.tile(x, repeats),
    "Transpose": lambda node, x: np.transpose(x, node.attributes.get_ints("perm")),
    "Unsqueeze": lambda node, x, axes=None: np.expand_dims(x, read_axes(node, axes) or ()),
}

_LEFT_IN_FILES = ("Elu", "Erf", "HardSigmoid", "LeakyRelu", "PRelu", "Softplus")
"""Activations, which exporters do not leave on constants."""
OPERATORS: dict[str, Callable[..., Any]] = {
    **_MOVES,
    **{
        name: _elementwise
        for name, row in elementwise.ELEMENTWISE.items()
        if row.numpy and name not in _LEFT_IN_FILES
    },
    "Cast": _cast,
    "CastLike": _cast,
    "ConstantOfShape": _fill,
    "CumSum": _cumulative_sum,
    "Einsum": _einsum,
    "OneHot": indexing.one_hot,
    "Range": _range,
    **dict.fromkeys(indexing.SCATTERS, indexing.scatter),
    "Trilu": _triangle,
    "ReduceL2": _reduction(lambda x, **how: np.sqrt(np.sum(x * x, **how))),
    "ReduceMax": _reduction(np.max),
    "ReduceMean": _reduction(np.mean),
    "ReduceMin": _reduction(np.min),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
}
