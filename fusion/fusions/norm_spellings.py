"""Recognise a LayerNorm or an RMSNorm, however it is spelled.

The nodes around a root are read as a formula of one value. Its normal form must be
`(x - mean) * root * scale + bias`, whatever the order and grouping, with constants for the last two.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fusion.algebra.formula import Term, Variable, call
from fusion.algebra.polynomial import Factor, agree, normal_form
from fusion.fusions.protocol import Scope
from fusion.graph.affine import SWAMPING
from fusion.graph.contents import numbers_of
from fusion.graph.editing import Array, constant, constant_tensor, escapee, input_at, is_op, scalar
from fusion.graph.eligibility import FLOAT_TYPES
from fusion.graph.evaluation import read_axes
from fusion.graph.sizes import Size, dims_of, static

_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceSumSquare")
_ARITHMETIC = ("Add", "Cast", "Div", "Max", "Mul", "Neg", "Pow", "Reciprocal", "Sqrt", "Sub")
MAX_ROW = 2**16
"""A longer one is better shared among blocks, as a reduction of its own is."""
_MAX_NODES, _MAX_MENTIONS = 24, 16
_TOLERANCE = 1e-6
"""Allows 1 / n in float32, in the place of a mean."""

_X = Variable("x")
_MEAN = call("Mean", _X)
_CENTRED = call("Sub", _X, _MEAN)
_MEAN_SQUARE = call("Mean", _X * _X)
_BY_MOMENTS = call("Sub", _MEAN_SQUARE, _MEAN * _MEAN)
_VARIANCES = {
    call("Mean", _CENTRED * _CENTRED): True,
    _BY_MOMENTS: True,
    call("Max", _BY_MOMENTS, 0.0): True,
    _MEAN_SQUARE: False,
}
"""Each with whether it is about the mean."""
_DEVIATION = Variable("deviation")
_SCALED, _SCALED_MEAN = (normal_form(each / _DEVIATION)[0][0] for each in (_X, _MEAN))


class Spelling(NamedTuple):
    x: ir.Value
    nodes: tuple[ir.Node, ...]
    """In order."""
    axes: range
    """Counted from the back."""
    is_centred: bool
    epsilon: float
    scale: Array | None
    bias: Array | None


def is_root(node: ir.Node) -> bool:
    return is_op(node, "Sqrt") or (is_op(node, "Pow") and scalar(input_at(node, 1)) in (0.5, -0.5))


def spellings(root: ir.Node, scope: Scope) -> Iterator[tuple[Spelling, ir.Value | None]]:
    """The norms that have this root, the longest first. Each comes with any inner value that others want."""

    def earlier(value: ir.Value) -> Iterable[ir.Value]:
        node = value.producer()
        return filter(None, node.inputs) if scope.is_free(node, *_ARITHMETIC, *_REDUCTIONS) else ()

    def later(value: ir.Value) -> Iterable[ir.Value]:
        return (node.outputs[0] for node in value.consumers()[:4] if scope.is_free(node, *_ARITHMETIC))

    sources = [each for each in _around(root.outputs[0], earlier) if not each.is_initializer()]
    if not any(is_op(each.producer(), *_REDUCTIONS) for each in sources):
        return
    ends = _around(root.outputs[0], later)
    for x in reversed(sources):
        if x.dtype in FLOAT_TYPES and (reader := _Reader(x, scope)).knows_spread(root):
            for end in reversed(ends):
                if spelling := reader.spelling(end):
                    yield spelling, escapee(spelling.nodes, [end])


def _around(start: ir.Value, neighbours: Callable[[ir.Value], Iterable[ir.Value]]) -> list[ir.Value]:
    """The nearest first."""
    found, pending = {start: None}, deque([start])
    while pending and len(found) < _MAX_NODES:
        new = [each for each in neighbours(pending.popleft()) if each not in found]
        found.update(dict.fromkeys(new))
        pending += new
    return list(found)


class _Formula(NamedTuple):
    term: Term
    nodes: frozenset[ir.Node] = frozenset()
    mentions: int = 1
    """Reusing results would make a term grow exponentially."""


class _Reader:
    """Reads values as formulas of `x` and constants."""

    def __init__(self, x: ir.Value, scope: Scope) -> None:
        self._x, self._scope, self._dims = x, scope, dims_of(x) or ()
        self._formulas: dict[ir.Value, _Formula | None] = {x: _Formula(_X)}
        self._constants: dict[str, Array] = {}
        self._axes = range(0)
        self._is_centred, self._epsilon = False, 0.0

    def knows_spread(self, root: ir.Node) -> bool:
        """Whether it is of a multiple of the variance, and an epsilon. Then its result is `_DEVIATION`."""
        is_inverse, inner = scalar(input_at(root, 1)) == -0.5, self._read(root.inputs[0])
        if inner is None:
            return False
        match form := normal_form(inner.term):
            case [[[["Reciprocal", [divisor]]], 1.0]]:
                is_inverse, form = not is_inverse, divisor
        for variance, is_centred in _VARIANCES.items():
            factors, coefficient = normal_form(variance)[0]
            times, epsilon = dict(form).get(factors, 0) / coefficient, dict(form).get((), 0.0)
            if (
                times > 0
                and epsilon >= 0
                and agree(form, normal_form(variance * times + epsilon), _TOLERANCE)
            ):
                self._is_centred, self._epsilon = is_centred, epsilon / times
                times = 1.0 if math.isclose(times, 1, rel_tol=_TOLERANCE) else math.sqrt(times)
                term = call("Div", 1 / times, _DEVIATION) if is_inverse else _DEVIATION * times
                self._formulas[root.outputs[0]] = _Formula(term, inner.nodes | {root})
                return True
        return False

    def spelling(self, end: ir.Value) -> Spelling | None:
        if (formula := self._read(end)) is None:
            return None
        parts: dict[tuple[Factor, ...], Any] = {}
        for factors, coefficient in normal_form(formula.term):
            weights = [self._constants[name] for name, _ in factors if name in self._constants]
            rest = tuple(each for each in factors if each[0] not in self._constants)
            parts[rest] = parts.get(rest, 0) + math.prod(weights, start=np.array(coefficient))
        scale, bias = parts.pop(_SCALED, None), parts.pop((), None)
        if scale is None or (self._is_centred and not np.array_equal(parts.pop(_SCALED_MEAN, 0), -scale)):
            return None
        if parts or not all(map(self._stays_within_x, self._constants_in(formula))):
            return None
        nodes, scale = self._scope.in_order(formula.nodes), None if (scale == 1).all() else scale
        return Spelling(self._x, nodes, self._axes, self._is_centred, self._epsilon, scale, bias)

    def _constants_in(self, formula: _Formula) -> Iterator[Array]:
        inputs = (
            constant(value)
            for node in formula.nodes
            if not is_op(node, *_REDUCTIONS)
            for value in node.inputs
        )
        return (each for each in inputs if each is not None)

    def _stays_within_x(self, array: Array) -> bool:
        """An unknown length of the row is presumed to be that of its weights, which each run checks."""
        return array.ndim <= len(self._dims) and all(
            length in (1, self._dims[axis]) or (axis in self._axes and isinstance(self._dims[axis], Size))
            for axis, length in enumerate(array.shape, -array.ndim)
        )

    def _read(self, value: ir.Value | None, depth: int = 0) -> _Formula | None:
        if value is None or value.dtype not in FLOAT_TYPES or depth > _MAX_NODES:
            return None
        if value not in self._formulas:
            self._formulas[value] = self._of_constant(value) or self._of_result(value, depth)
        return self._formulas[value]

    def _of_constant(self, value: ir.Value) -> _Formula | None:
        tensor = constant_tensor(value)
        if tensor is None or tensor.size > MAX_ROW or not np.isfinite(array := tensor.numpy()).all():
            return None
        if array.size == 1:
            return _Formula(float(array.item()), mentions=0)
        self._constants[name := f"weights{len(self._constants)}"] = array.astype(np.float64)
        return _Formula(Variable(name))

    def _of_result(self, value: ir.Value, depth: int) -> _Formula | None:
        if not self._scope.is_free(node := value.producer(), *_ARITHMETIC, *_REDUCTIONS):
            return None
        power = scalar(input_at(node, 1)) if is_op(node, "Pow") else None
        given = node.inputs[: 1 if power is not None or is_op(node, *_REDUCTIONS) else 3]
        parts = [each for each in (self._read(it, depth + 1) for it in given) if each]
        mentions, terms = sum(each.mentions for each in parts), [each.term for each in parts]
        if not 0 < len(parts) == len(given) or mentions > _MAX_MENTIONS:
            return None
        if is_op(node, "Add", "Sub") and any(isinstance(it, float) and abs(it) >= SWAMPING for it in terms):
            return None
        term: Term | None = terms[0]
        if is_op(node, *_REDUCTIONS):
            term = self._reduced(node, terms[0])
        elif not is_op(node, "Cast"):
            term = call(node.op_type, *terms, *([] if power is None else [power]))
        nodes = frozenset([node]).union(*(each.nodes for each in parts))
        return None if term is None else _Formula(term, nodes, mentions)

    def _reduced(self, node: ir.Node, term: Term) -> Term | None:
        """All reductions must be over the same neighbouring axes, and keep them."""
        given, rank = numbers_of(input_at(node, 1)), len(self._dims)
        named = read_axes(node, given) or ()
        axes = sorted(axis % rank - rank for axis in named if -rank <= axis < rank)
        if not axes or len(axes) < len(named) or not node.attributes.get_int("keepdims", 1):
            return None
        self._axes = self._axes or range(axes[0], axes[0] + len(axes))
        if axes != list(self._axes) or len(dims_of(node.inputs[0]) or ()) != rank:
            return None
        if is_op(node, "ReduceMean"):
            return call("Mean", term)
        lengths = static(tuple(self._dims[axis] for axis in axes))
        mean = call("Mean", call("Mul", term, term) if is_op(node, "ReduceSumSquare") else term)
        return None if lengths is None else mean * float(math.prod(lengths))
