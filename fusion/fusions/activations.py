"""Recognise an activation, however it is spelled.

The elementwise nodes that depend on a value alone are read as a formula, whose normal form is
compared with those of the spellings in `ACTIVATIONS`. Nothing here knows one activation from another.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import onnx_ir as ir

from fusion.algebra.elementwise import formula
from fusion.algebra.epilogue import ACTIVATIONS, Activation
from fusion.algebra.formula import Term, Variable, calls_in
from fusion.algebra.polynomial import agree, normal_form
from fusion.errors import ModelError
from fusion.graph.affine import SWAMPING, Channels
from fusion.graph.editing import Array, constant_tensor, scalar, settings_of

_X, _SLOPE = Variable("x"), Variable("slope")
_MAX_NODES = 10
"""The longest spelling, GELU by tanh with its cube multiplied out, has nine."""
_MAX_MENTIONS = 8
"""Of x in a formula, where that GELU has five. Reusing results would make a formula grow exponentially."""
_MAX_INPUTS = 3
"""Of a node, as Where has. A wide Sum would be read again from each of its inputs."""
_TOLERANCE = {ir.DataType.FLOAT: 5e-6, ir.DataType.FLOAT16: 1e-3}
"""Allows a constant written to six digits, or rounded to the type."""
_ARITHMETIC = frozenset({"Add", "Sub", "Neg", "Mul", "Div", "Pow", "Reciprocal", "Sum"})


class Spelling(NamedTuple):
    name: str
    parameters: tuple[float, ...]
    slope: Array | None
    nodes: tuple[ir.Node, ...]
    """The last one gives the result."""


def match_activation(x: ir.Value, channels: Channels, dtype: ir.DataType) -> Spelling | None:
    """The longest activation of `x` whose inner values, and `x` itself, nothing else reads."""
    if x.is_graph_output():
        return None
    region = _Region(x, channels)
    best = None
    for term in region.grow():
        if found := _recognise(term, _TOLERANCE[dtype]):
            slope = region.slope if ACTIVATIONS[found[0]].has_slope else None
            best = Spelling(*found, slope if slope is None else slope.astype(dtype.numpy()), (*region.nodes,))
    return best


class _Region:
    """The nodes that compute from one value and constants alone."""

    def __init__(self, x: ir.Value, channels: Channels) -> None:
        self.nodes: list[ir.Node] = []
        self.slope: Array | None = None
        self._slope_value: ir.Value | None = None
        self._graph = x.graph
        self._channels = channels
        self._terms: dict[ir.Value, Term] = {x: _X}
        self._mentions: dict[ir.Value | None, int] = {x: 1}
        self._readers = list(x.consumers())

    def grow(self) -> Iterator[Term]:
        """Take in a node at a time. Yields the formula whenever only the newest value leaves the region."""
        while len(self.nodes) + len(self._readers) <= _MAX_NODES and (step := self._next()):
            node, term = step
            output = node.outputs[0]
            self._mentions[output] = sum(self._mentions.get(value, 0) for value in node.inputs)
            if self._mentions[output] > _MAX_MENTIONS:
                return
            self.nodes.append(node)
            self._terms[output] = term
            self._readers.remove(node)
            if not self._readers:
                yield term
            if output.is_graph_output():
                return
            self._readers = list(dict.fromkeys([*self._readers, *output.consumers()]))

    def _next(self) -> tuple[ir.Node, Term] | None:
        for node in self._readers:
            if node.graph is self._graph and len(node.outputs) == 1 and (term := self._read(node)):
                return node, term
        return None

    def _read(self, node: ir.Node) -> Term | None:
        op = _operator(node)
        if op not in _OPERATORS or len(node.inputs) > _MAX_INPUTS:
            return None
        arguments: list[Term | None] = []
        for value in node.inputs:
            arguments.append(self._argument(value) if value else None)
            if value and arguments[-1] is None:
                return None
        if op in ("Add", "Sub", "Sum") and any(
            isinstance(each, float) and abs(each) >= SWAMPING for each in arguments
        ):
            return None
        try:
            return formula(op, arguments, settings_of(node))
        except ModelError:
            return None

    def _argument(self, value: ir.Value) -> Term | None:
        if value in self._terms:
            return self._terms[value]
        tensor = constant_tensor(value)
        if tensor is None or len(tensor.shape) > self._channels.rank:
            return None
        if tensor.size == 1:
            return scalar(value)
        if self._slope_value is None and (slope := self._channels.read(value)) is not None:
            self._slope_value, self.slope = value, slope
        return _SLOPE if value is self._slope_value else None


def _operator(node: ir.Node) -> str:
    """ONNX Runtime's own have been unfused by now."""
    return node.op_type if node.domain == "" else ""


def _spellings(activation: Activation, parameters: tuple[float, ...]) -> Iterator[Term]:
    slope = (_SLOPE,) if activation.has_slope else ()
    for spell in (activation.formula, *activation.spellings):
        if (term := spell(_X, *slope, *parameters)) is not None:
            yield term


def _functions(term: Term) -> frozenset[str]:
    return frozenset(each.op for each in calls_in(term)) - _ARITHMETIC


_FUNCTIONS = {
    name: {
        _functions(term)
        for sample in (0.0, 0.5)
        for term in _spellings(activation, (sample,) * len(activation.parameters))
    }
    for name, activation in ACTIVATIONS.items()
}
"""What each activation's spellings call, arithmetic aside. A spelling must hold at one of the samples."""
_NONLINEAR = frozenset().union(*itertools.chain(*_FUNCTIONS.values())) - {"GeluTanh"}
_OPERATORS = _ARITHMETIC | _NONLINEAR


def is_arithmetic(node: ir.Node) -> bool:
    return _operator(node) in _ARITHMETIC


def is_nonlinear(node: ir.Node) -> bool:
    """Whether it is one of the functions that activations are spelled with."""
    return _operator(node) in _NONLINEAR


@lru_cache(maxsize=1024)
def _recognise(term: Term, tolerance: float) -> tuple[str, tuple[float, ...]] | None:
    """The activation that a formula computes, and its parameters."""
    functions = _functions(term)
    candidates = [name for name in ACTIVATIONS if functions in _FUNCTIONS[name]]
    if not candidates:
        return None
    form = normal_form(term)
    numbers = [each for step in calls_in(term) for each in step.arguments if isinstance(each, float)]
    for name in candidates:
        activation = ACTIVATIONS[name]
        # A parameter is one of the formula's own numbers, so it needs no tolerance.
        allowed = 0.0 if activation.parameters else tolerance
        choices = dict.fromkeys([*numbers, 0.0, math.inf, -math.inf])
        for parameters in itertools.product(choices, repeat=len(activation.parameters)):
            if any(agree(form, normal_form(each), allowed) for each in _spellings(activation, parameters)):
                return name, parameters
    return None
