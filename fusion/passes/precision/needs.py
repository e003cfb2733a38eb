"""The values whose readers ask more of them than float16's three digits, or its smallest number."""

from collections.abc import Callable, Collection, Iterable, Iterator

import onnx_ir as ir

from fusion.graph.editing import input_at, is_op, walk
from fusion.passes.precision import operators
from fusion.passes.precision.extent import LARGEST, MOST_GAIN
from fusion.passes.precision.operators import is_layer, is_square, standard_type
from fusion.passes.precision.ranges import Ranges

_Passes = Callable[[ir.Node, ir.Value], bool]

_MOVES = operators.LOSSLESS | operators.MERGES | operators.RESAMPLINGS | {"Cast", "CastLike"}
_ELEMENTWISE = _MOVES | operators.ARITHMETIC | {"BatchNormalization", "LeakyRelu", "PRelu"}
_SUMMING = operators.AVERAGES | operators.SUMS
_PASSES_ON_SMALLNESS = (_ELEMENTWISE | _SUMMING | operators.RECTIFIERS | {"Tanh"}) - {"Softplus"}
_PASSES_ON_DIGITS = (_MOVES | operators.ARITHMETIC | _SUMMING | {"Gemm", "MatMul"}) - {"Relu"}

_DIVISORS = {"Div": 1, "Log": 0, "Reciprocal": 0, "ReduceLogSum": 0}
_COORDINATES = {"GridSample": 1, "RoiAlign": 1, "MaxRoiPool": 1, "AffineGrid": 0} | dict.fromkeys(
    ("Cos", "Sin", "Tan", "Equal", "Mod", "OneHot", *operators.ROUNDINGS), 0
)
"""Both give the position of that input."""


class Needs:
    """Each set holds the values that some node reads, and those from which they are directly computed."""

    def __init__(self, model: ir.Model, ranges: Ranges) -> None:
        self._ranges = ranges
        nodes = [node for each in (model.graph, *model.functions.values()) for node in walk(each)]
        magnified = (value for node in nodes for value in self._magnified_inputs(node))
        self.magnified = self._trace(magnified, self._passes_on_smallness)
        """Logarithms, divisors and the like, in which the smallest numbers count the most."""
        self.exact = self._trace(map(_coordinate_input, nodes), _any_input_of(_PASSES_ON_DIGITS))
        """Angles, coordinates and indices, whose error counts in full however large they are."""
        compared = [each for node in nodes if is_op(node, *operators.COMPARISONS) for each in node.inputs]
        self.visible = self._trace([*model.graph.outputs, *compared], self._shows)
        """Outputs and what is compared, where no sum hides a lost element."""
        logits = (input_at(node, 0) for node in nodes if is_op(node, "LogSoftmax", "Softmax"))
        self.scores = self._trace(logits, _any_input_of(_ELEMENTWISE))
        """Those to which masks are added."""

    def _trace(self, ends: Iterable[ir.Value | None], passes: _Passes) -> set[ir.Value]:
        """`ends`, and back from there each input that its node `passes` on."""
        found: set[ir.Value] = set()
        passed: set[ir.Node] = set()
        pending = [each for each in ends if each is not None]
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += self._ranges.sources.get(value, ())
                if (node := value.producer()) is not None and node not in passed:
                    passed.add(node)
                    pending += (each for each in node.inputs if each is not None and passes(node, each))
        return found

    def _magnified_inputs(self, node: ir.Node) -> Iterator[ir.Value | None]:
        op = standard_type(node)
        if op in _DIVISORS:
            yield input_at(node, _DIVISORS[op])
        x, other = input_at(node, 0), input_at(node, 1)
        if (
            op in ("LpNormalization", "NonZero", "Sign", "Sqrt")
            and x is not None
            and self._ranges[x].is_faint
        ):
            yield x
        if x is None or other is None:
            return
        first, second = self._ranges[x], self._ranges[other]
        if op == "Pow" and second.low < 1:
            yield x
        if op in ("Div", "Mul") or is_layer(node):
            limit = LARGEST if is_layer(node) else MOST_GAIN
            factors = ((x, second.inverted() if op == "Div" else second), (other, first))
            yield from (value for value, factor in factors if factor.power == 0 and factor.gain >= limit)

    def _passes_on_smallness(self, node: ir.Node, value: ir.Value) -> bool:
        if is_layer(node) or is_square(node):
            # A trained value is seldom small throughout, so its sums of products are not either.
            return self._ranges[value].is_faint
        return standard_type(node) in _PASSES_ON_SMALLNESS

    def _shows(self, node: ir.Node, value: ir.Value) -> bool:
        if is_op(node, *operators.ARITHMETIC):
            return all(each is value or self._ranges[each].power == 0 for each in node.inputs[:3] if each)
        return standard_type(node) in _ELEMENTWISE


def _any_input_of(op_types: Collection[str]) -> _Passes:
    return lambda node, _: standard_type(node) in op_types


def _coordinate_input(node: ir.Node) -> ir.Value | None:
    op, dtype = standard_type(node), node.outputs[0].dtype if node.outputs else None
    if op in ("Cast", "CastLike") and dtype is not None and dtype.is_integer():
        return input_at(node, 0)
    return input_at(node, _COORDINATES[op]) if op in _COORDINATES else None
