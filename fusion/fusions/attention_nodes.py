"""Recognise attention from its Softmax: a product before it, a product after it, and what lies between."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fusion.algebra.attention import MAX_MASKS, MAX_NUMBERS, SCORES, AttentionProblem, Step
from fusion.algebra.types import FLOATS
from fusion.errors import UnsupportedError
from fusion.fusions.protocol import Operation, Scope
from fusion.graph.editing import constant_tensor, escapee, is_op, opset, scalar, sole_reader
from fusion.graph.reading import check_types, dtype_of, known_dims, read_inputs, shared_dtype
from fusion.graph.sizes import Dim, dims_of, nominal
from fusion.graph.wiring import readings

_SCORES_AT = {"Where": (1, 2)} | dict.fromkeys(("Cast", "Reshape", "Tanh"), (0,))
_SCORES_AT |= dict.fromkeys(("Add", "Div", "Max", "Min", "Mul", "Sub"), (0, 1))
"""The operators between the first product and the Softmax, and which of their inputs may be the scores."""
_VIEWS = ("Expand", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_MAX_VISITS = 32
"""Values that one search looks at."""


class _Link(NamedTuple):
    """A node, and the input by which the scores enter it."""

    node: ir.Node
    value: ir.Value


def read_attention(softmax: ir.Node, scope: Scope) -> Operation[AttentionProblem] | None:
    """None if it does not look like attention. Raises `UnsupportedError` if it only looks like it."""
    scores = read_inputs(softmax, "x")["x"]
    before = _search(scores, lambda value: _earlier(value, scope))
    if before is None:
        return None
    before.reverse()
    first = (before[0].value if before else scores).producer()
    assert first is not None
    after = _search(softmax.outputs[0], _later)
    if after is None:
        if any(map(constant_tensor, first.inputs)):
            return None  # a classifier
        raise UnsupportedError("its result does not go straight to a MatMul")
    rank = len(known_dims(scores))
    if softmax.attributes.get_int("axis", -1 if opset(scope.model) >= 13 else 1) not in (-1, rank - 1):
        raise UnsupportedError("its Softmax is not along the last axis")
    return _Reader(first, softmax, scope).read(before, after)


def _search(
    start: ir.Value,
    neighbours: Callable[[ir.Value], Iterable[tuple[_Link, ir.Value]]],
) -> list[_Link] | None:
    """The shortest path to the result of a MatMul."""
    pending, seen = deque([(start, list[_Link]())]), {start}
    while pending and len(seen) < _MAX_VISITS:
        value, path = pending.popleft()
        if is_op(value.producer(), "MatMul"):
            return path
        for link, further in neighbours(value):
            if further not in seen:
                seen.add(further)
                pending.append((further, [*path, link]))
    return None


def _earlier(value: ir.Value, scope: Scope) -> Iterable[tuple[_Link, ir.Value]]:
    if scope.is_free(node := value.producer(), *_SCORES_AT):
        for index, each in enumerate(node.inputs):
            if each is not None and index in _SCORES_AT[node.op_type]:
                yield _Link(node, each), each


def _later(value: ir.Value) -> Iterable[tuple[_Link, ir.Value]]:
    is_transposed = is_op(value.producer(), "Transpose")
    for node, index in readings(value):
        if is_op(node, "MatMul"):
            goes_on = index == is_transposed
        elif is_op(node, "Transpose"):
            order = range(len(dims_of(value) or ()))
            swapped = (*order[:-2], *order[:-3:-1])
            goes_on = tuple(node.attributes.get_ints("perm") or order[::-1]) == swapped
        else:
            goes_on = (is_op(node, "Cast", "Reshape") and index == 0) or (index == 2 and _is_guard(node))
        if goes_on and (not is_transposed or is_op(node, "MatMul")):
            yield _Link(node, value), node.outputs[0]


def _is_guard(node: ir.Node) -> bool:
    """PyTorch's Where(IsNaN(weights), 0, weights)."""
    if not is_op(node, "Where") or _number(node.inputs[1], node.inputs[2]) != 0:
        return False
    test = node.inputs[0].producer() if node.inputs[0] else None
    return test is not None and is_op(test, "IsNaN") and test.inputs[0] is node.inputs[2]


def _number(value: ir.Value | None, beside: ir.Value | None) -> float | None:
    """A floating-point constant of one element, which adds no axis to what it is combined with."""
    tensor = constant_tensor(value)
    if (
        tensor is None
        or not tensor.dtype.is_floating_point()
        or len(tensor.shape) > len(dims_of(beside) or ())
    ):
        return None
    return scalar(value)


def _factor(node: ir.Node, x: ir.Value | None) -> float | None:
    """By which a node scales `x`, if that is all that it does."""
    if (
        not is_op(node, "Mul", "Div")
        or len(node.inputs) != 2
        or x not in node.inputs[: 1 + is_op(node, "Mul")]
    ):
        return None
    number = _number(node.inputs[node.inputs[0] is x], x)
    if number is None or not 1e-6 < abs(number) < 1e6:  # so that a few of them stay far within float32
        return None
    return number if node.op_type == "Mul" else 1 / number


class _Reader:
    def __init__(self, first: ir.Node, softmax: ir.Node, scope: Scope) -> None:
        self._first, self._softmax, self._scope = first, softmax, scope
        self._nodes = [first, softmax]
        self._operands: dict[str, ir.Value] = {}
        self._passed_over: dict[ir.Value, ir.Value] = {}
        self._steps: list[Step] = []
        self._masks: list[str] = []
        self._scale = 1.0

    def read(self, before: Sequence[_Link], after: Sequence[_Link]) -> Operation[AttentionProblem]:
        (last, weights), guards = after[-1], [node for node, _ in after if is_op(node, "Where")]
        self._nodes += [node for node, _ in (*before, *after)]
        self._nodes += filter(None, (node.inputs[0].producer() for node in guards if node.inputs[0]))
        is_transposed = is_op(weights.producer(), "Transpose")
        (q, k), v = read_inputs(self._first, "q k").values(), read_inputs(last, "a b")["ba"[is_transposed]]
        for node in (self._first, last):
            check_types(node, FLOATS)
        self._check_privacy(last)
        if shared_dtype(self._first) != shared_dtype(last):
            raise UnsupportedError("its two products are of different types")
        if min(len(known_dims(each)) for each in (q, k, v, weights)) < 2:
            raise UnsupportedError("it multiplies a vector")

        self._operands |= {"q": self._unscaled(q), "k": self._unscaled(k), "v": v}
        keys = [(dims_of(k) or ())[-1], (dims_of(v) or ())[-1 if is_transposed else -2]]
        for link in (*before, *(each for each in after if is_op(each.node, "Reshape"))):
            self._take(link, keys)
        if any(not dtype_of(each).name.startswith("float") for _, each in after):
            raise UnsupportedError("its weights are cast to integers")
        self._check_limits()

        q_dims, k_dims, v_dims = map(known_dims, (q, k, v))
        depth, width = q_dims[-1] or k_dims[-2], v_dims[-2 if is_transposed else -1]
        if depth is None or width is None:
            raise UnsupportedError("the size of its heads is unknown")
        batches = [each[:-2] for each in (q_dims, k_dims, v_dims)]
        is_known = all(None not in each for each in batches)
        batch = max(math.prod(length or 0 for length in each) for each in batches) if is_known else None
        sizes = depth, width, batch, q_dims[-2], k_dims[-1]
        formula = float(np.float32(self._scale)), tuple(self._steps), tuple(self._masks)
        problem = AttentionProblem(dtype_of(v).name, *sizes, *formula, is_transposed, bool(guards))
        nodes = self._scope.in_order(self._nodes)
        return Operation(problem, self._operands, self._softmax, nodes, passed_over=self._passed_over)

    def _check_privacy(self, last: ir.Node) -> None:
        if value := escapee(self._nodes, last.outputs):
            subject = "scores" if self._scope.precedes(value, self._softmax) else "weights"
            fate = "an output of the graph" if value.is_graph_output() else "read by another node"
            raise UnsupportedError(f"its {subject} {value.name!r} are also {fate}")

    def _check_limits(self) -> None:
        if any(each.producer() in self._nodes for each in self._operands.values()):
            raise UnsupportedError("it uses its scores twice")
        numbers = sum(isinstance(each, float) for step in self._steps for each in step.inputs)
        if len(self._masks) > MAX_MASKS or numbers > MAX_NUMBERS:
            raise UnsupportedError(f"its scores meet more than {MAX_MASKS} tensors or {MAX_NUMBERS} numbers")

    def _unscaled(self, operand: ir.Value) -> ir.Value:
        """Takes in a factor on the queries or the keys, also from before their heads were split."""
        value = operand
        while sole_reader(value) and self._scope.is_free(node := value.producer(), "Mul", "Div", *_VIEWS):
            if is_op(node, *_VIEWS) and node.inputs[0]:
                value = node.inputs[0]
                continue
            for source in filter(None, node.inputs):
                if (factor := _factor(node, source)) is not None:
                    self._scale *= factor
                    self._nodes.append(node)
                    self._passed_over[value] = source
                    return source if value is operand else operand
            break
        return operand

    def _take(self, link: _Link, keys: list[Dim]) -> None:
        node, x = link
        check_types(node, ("bool",) if is_op(node, "Where") else FLOATS)
        if dtype_of(node.outputs[0]).name not in FLOATS:
            raise UnsupportedError(f"its scores are cast to {dtype_of(node.outputs[0])}")
        if not self._steps and (factor := _factor(node, x)) is not None and 1e-12 < abs(self._scale) < 1e12:
            self._scale *= factor
        elif is_op(node, "Reshape"):
            keys += (dims_of(x) or ())[-1:]
            if not set(nominal((dims_of(node.outputs[0]) or ())[-1:])) & set(nominal(tuple(keys))):
                raise UnsupportedError("a Reshape of its scores is not known to keep their last axis")
            role = f"shape{len(self._steps)}"
            self._operands[role] = read_inputs(node, "x shape")["shape"]
            self._steps.append(Step("Reshape", (SCORES, role), bool(node.attributes.get_int("allowzero"))))
        elif is_op(node, "Cast"):
            # After a mask it may make infinities. Before, it only rounds.
            if node.outputs[0].dtype == ir.DataType.FLOAT16 and self._steps:
                self._steps.append(Step("Cast", (SCORES,)))
        else:
            inputs = (SCORES if each is x else self._role_of(each, x) for each in node.inputs if each)
            self._steps.append(Step(node.op_type, tuple(inputs)))

    def _role_of(self, value: ir.Value, scores: ir.Value) -> str | float:
        if (number := _number(value, scores)) is not None:
            return number
        role = f"mask{len(self._masks)}"
        self._operands[role] = value
        self._masks.append(dtype_of(value).name)
        return role
