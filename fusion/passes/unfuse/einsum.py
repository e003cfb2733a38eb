"""An Einsum of floats as Transposes, sums and MatMuls, which then fuse like any others."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fusion.errors import FusionError
from fusion.graph.editing import constant_tensor, is_op
from fusion.graph.emitter import Emitter
from fusion.graph.equations import Equation, Labels, read_equation
from fusion.graph.reading import checking_attributes, known_dims

_FIRST_OPSET_WITH_ALLOWZERO = 14


@dataclass(frozen=True)
class _Factor:
    value: ir.Value
    labels: Labels
    is_constant: bool = False


def is_arithmetic(node: ir.Node) -> bool:
    """Whether it is an Einsum that multiplies or sums, and that `einsum` can spell out."""
    with contextlib.suppress(FusionError), checking_attributes():  # The session says what is wrong with it.
        return is_op(node, "Einsum") and not read_equation(node).is_view
    return False


def is_linear_layer(node: ir.Node) -> bool:
    """Whether an Einsum multiplies one tensor by constant weights."""
    return len(node.inputs) == 2 and any(constant_tensor(each) is not None for each in node.inputs)


def einsum(node: ir.Node, emit: Emitter) -> list[ir.Value]:
    """The operands are multiplied from left to right. Each label is summed as soon as nothing else has it."""
    equation = read_equation(node)
    operands = list(zip(filter(None, node.inputs), equation.operands, strict=True))
    lengths = [each for x, labels in operands for each in zip(labels, known_dims(x), strict=True)]
    long = {label for label, length in lengths if length != 1}
    factors = [_without_repeats(emit, x, labels, long) for x, labels in operands]

    def wanted(*others: _Factor) -> Labels:
        return tuple(dict.fromkeys(sum((each.labels for each in others), equation.result)))

    product, *rest = factors
    while rest:
        factor = rest.pop(0)
        left = _summed(emit, product, wanted(factor, *rest))
        product = _product(emit, left, _summed(emit, factor, wanted(left, *rest)), wanted(*rest))
    return [_arranged(emit, _summed(emit, product, equation.result), equation.result)]


def _without_repeats(emit: Emitter, x: ir.Value, labels: Labels, long: Collection[str]) -> _Factor:
    """With no axis that only broadcasts, and with a diagonal for a label that it has twice."""
    is_constant, dims = x.is_initializer(), known_dims(x)
    if idle := [axis for axis, label in enumerate(labels) if dims[axis] == 1 and label in long]:
        x = emit.over_axes("Squeeze", x, idle)
        labels = tuple(label for axis, label in enumerate(labels) if axis not in idle)
    if (distinct := tuple(dict.fromkeys(labels))) != labels:
        x = emit.op("Einsum", [x], [ir.AttrString("equation", str(Equation((labels,), distinct)))])
    return _Factor(x, distinct, is_constant)


def _summed(emit: Emitter, x: _Factor, kept: Labels) -> _Factor:
    if not (axes := [axis for axis, label in enumerate(x.labels) if label not in kept]):
        return x
    total = emit.over_axes("Squeeze", emit.over_axes("ReduceSum", x.value, axes), axes)
    return _Factor(total, _among(x.labels, kept), x.is_constant)


def _product(emit: Emitter, a: _Factor, b: _Factor, kept: Labels) -> _Factor:
    """The labels that are not `kept` are in both. The others come in that order, if a MatMul allows."""
    kept, depth = _among(kept, a.labels + b.labels), tuple(each for each in a.labels if each not in kept)
    if not depth:
        return _Factor(emit.op("Mul", [_arranged(emit, each, kept) for each in (a, b)]), kept)
    # Weights go on the right, and otherwise whichever has the last axis.
    ends_the_result = bool(kept) and kept[-1] not in b.labels
    if (a.is_constant, ends_the_result) > (b.is_constant, False):
        a, b = b, a
    batch = _among(_among(kept, a.labels), b.labels)
    rows, columns = (tuple(each for each in kept if each not in other.labels) for other in (b, a))
    leading = batch or rows[:-1]
    rows = rows if batch else rows[-1:]
    y = emit.op(
        "MatMul", [_as_matrices(emit, a, leading, rows, depth), _as_matrices(emit, b, batch, depth, columns)]
    )
    if (len(rows), len(columns)) != (1, 1):
        y = _reshaped(emit, y, len(leading), [*_lengths(emit, a, rows), *_lengths(emit, b, columns)])
    return _Factor(y, leading + rows + columns)


def _as_matrices(emit: Emitter, x: _Factor, leading: Labels, rows: Labels, columns: Labels) -> ir.Value:
    arranged = _arranged(emit, x, leading + rows + columns)
    if (len(rows), len(columns)) == (1, 1):
        return arranged

    def merged(labels: Labels) -> ir.Value:
        lengths = _lengths(emit, x, labels) or [emit.constant([1], np.int64)]
        return functools.reduce(lambda *pair: emit.op("Mul", pair), lengths)

    return _reshaped(emit, arranged, len(leading), [merged(rows), merged(columns)])


def _arranged(emit: Emitter, x: _Factor, labels: Labels) -> ir.Value:
    """With these axes. Those that it lacks have a length of 1."""
    order = [x.labels.index(each) for each in _among(labels, x.labels)]
    y = x.value if order == sorted(order) else emit.transpose(x.value, *order)
    lacking = [axis for axis, label in enumerate(labels) if label not in x.labels]
    return emit.over_axes("Unsqueeze", y, lacking) if lacking else y


def _reshaped(emit: Emitter, x: ir.Value, leading: int, lengths: Sequence[ir.Value]) -> ir.Value:
    """It keeps that many `leading` axes."""
    target = emit.concat([emit.slice(emit.op("Shape", [x]), 0, leading, axis=0), *lengths], 0)
    attributes = [ir.AttrInt64("allowzero", 1)] * (emit.opset >= _FIRST_OPSET_WITH_ALLOWZERO)
    return emit.op("Reshape", [x, target], attributes)


def _lengths(emit: Emitter, x: _Factor, labels: Labels) -> list[ir.Value]:
    """Each as a vector of one element."""
    axes = map(x.labels.index, labels)
    return [emit.slice(emit.op("Shape", [x.value]), axis, axis + 1, axis=0) for axis in axes]


def _among(labels: Iterable[str], others: Collection[str]) -> Labels:
    return tuple(each for each in labels if each in others)
