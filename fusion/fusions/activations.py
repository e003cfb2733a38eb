"""Recognise an activation, however it is spelled.

The elementwise nodes that depend on a value alone are read as a formula, whose normal form is
compared with those of the spellings in `ACTIVATIONS`. Nothing here knows one activation from another.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import onnx_ir as ir

from fusion.algebra.epilogue import ACTIVATIONS, Activation
from fusion.algebra.formula import PRIMITIVES, Call, Term, Variable, call, calls_in
from fusion.algebra.polynomial import agree, normal_form
from fusion.graph.affine import SWAMPING, Channels
from fusion.graph.editing import Array, constant_tensor, input_at, scalar

_X, _SLOPE = Variable("x"), Variable("slope")
_MAX_NODES = 10
"""The longest spelling, GELU by tanh with its cube multiplied out, has nine."""
_MAX_MENTIONS = 8
"""Of x in a formula, where that GELU has five. Reusing results would make a formula grow exponentially."""
_MAX_INPUTS = 3
"""Of a node, as Where has. A wide Sum would be read again from each of its inputs."""
_TOLERANCE = {ir.DataType.FLOAT: 5e-6, ir.DataType.FLOAT16: 1e-3}
"""Allows a constant written to six digits, or rounded to the type."""
_ARITHMETIC = frozenset({"Add", "Sub", "Neg", "Mul", "Div", "Pow", "Reciprocal"})


@dataclass(frozen=True)
class Match:
    name: str
    parameters: tuple[float, ...]
    slope: Array | None
    nodes: tuple[ir.Node, ...]
    """The last one gives the result."""


def match_activation(x: ir.Value, channels: Channels, dtype: ir.DataType) -> Match | None:
    """The longest activation of `x` whose inner values, and `x` itself, nothing else reads."""
    if x.is_graph_output():
        return None
    region = _Region(x, channels)
    best = None
    for formula in region.grow():
        if found := _recognise(formula, _TOLERANCE[dtype]):
            best = Match(*found, region.slope if ACTIVATIONS[found[0]].has_slope else None, (*region.nodes,))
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

    def _read(self, node: ir.Node) -> Call | None:
        op = _operator(node)
        if op not in _OPERATORS or len(node.inputs) > _MAX_INPUTS:
            return None
        arguments: list[Term] = []
        for value in filter(None, node.inputs):
            if (argument := self._argument(value)) is None:
                return None
            arguments.append(argument)
        if op in ("Add", "Sub") and any(
            isinstance(each, float) and abs(each) >= SWAMPING for each in arguments
        ):
            return None
        if op == "Clip":
            return _read_clip(node, arguments[0])
        if op == "Swish":
            alpha = node.attributes.get_float("alpha", 1.0)
            return call("Mul", arguments[0], call("Sigmoid", call("Mul", arguments[0], alpha)))
        defaults = PRIMITIVES[op].attributes if op in PRIMITIVES else {}
        return call(op, *arguments, *(node.attributes.get_float(*each) for each in defaults.items()))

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
    """The name by which formulas know a node's operator. ONNX Runtime's own have been unfused by now."""
    if node.domain != "":
        return ""
    if node.op_type == "Gelu" and node.attributes.get_string("approximate") == "tanh":
        return "GeluTanh"
    return "Add" if node.op_type == "Sum" else node.op_type


def _read_clip(node: ir.Node, x: Term) -> Call | None:
    """Its bounds are attributes up to opset 10 and inputs from 11, and either may be absent."""
    bounds = []
    for index, name, default in ((1, "min", -math.inf), (2, "max", math.inf)):
        value = input_at(node, index)
        bound = node.attributes.get_float(name, default) if value is None else scalar(value)
        if bound is None:
            return None
        bounds.append(bound)
    return call("Clip", x, *bounds)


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
_NONLINEAR = frozenset({"Swish"}).union(*itertools.chain(*_FUNCTIONS.values()))
_OPERATORS = _ARITHMETIC | _NONLINEAR


def is_arithmetic(node: ir.Node) -> bool:
    return _operator(node) in _ARITHMETIC


def is_nonlinear(node: ir.Node) -> bool:
    """Whether it is one of the functions that activations are spelled with."""
    return _operator(node) in _NONLINEAR


@lru_cache(maxsize=1024)
def _recognise(formula: Term, tolerance: float) -> tuple[str, tuple[float, ...]] | None:
    """The activation that a formula computes, and its parameters."""
    functions = _functions(formula)
    candidates = [name for name in ACTIVATIONS if functions in _FUNCTIONS[name]]
    if not candidates:
        return None
    form = normal_form(formula)
    numbers = [each for step in calls_in(formula) for each in step.arguments if isinstance(each, float)]
    for name in candidates:
        activation = ACTIVATIONS[name]
        # A parameter is one of the formula's own numbers, so it needs no tolerance.
        allowed = 0.0 if activation.parameters else tolerance
        choices = dict.fromkeys([*numbers, 0.0, math.inf, -math.inf])
        for parameters in itertools.product(choices, repeat=len(activation.parameters)):
            if any(agree(form, normal_form(each), allowed) for each in _spellings(activation, parameters)):
                return name, parameters
    return None
