"""The extent of a node's result, from those of its inputs."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fusion.graph.editing import is_op
from fusion.graph.indexing import reduction_of
from fusion.graph.sizes import dims_of, static
from fusion.passes.precision import operators
from fusion.passes.precision.constants import has_references, measure
from fusion.passes.precision.extent import Extent, either, number, product, total, unlimited
from fusion.passes.simplify.duplicates import RANDOM_OPERATORS

_FEW_TERMS = 3
"""A sum of so few is no larger than an Add."""
_TRUTHS = operators.COMPARISONS | {"And", "IsInf", "IsNaN", "Not", "Or", "Xor"}
_UNLIMITED = frozenset({"Cosh", "CumProd", "Det", "Expm1", "ReduceProd", "Sinh", "Tan"})
_BRINGS_BACK = frozenset(
    {"Acosh", "Asinh", "Atan", "Log", "Log1p", "ReduceLogSum", "MeanVarianceNormalization"}
    | {"DequantizeLinear", "GRU", "LSTM", "RNN", "RandomNormalLike", "RandomUniformLike"}
)


def extent_of_type(dtype: ir.DataType | None) -> Extent:
    """Of a value of which nothing else is known. Bytes are pixels, and wider integers are positions."""
    if dtype is None or dtype.is_floating_point():
        return Extent()
    if dtype == ir.DataType.BOOL:
        return Extent(low=0, high=1)
    if dtype.is_integer() and dtype.bitwidth <= 8:
        return Extent(low=float(dtype.min), high=float(dtype.max))
    return unlimited(is_position=True)


def setting(node: ir.Node, name: str, default: float) -> float:
    """A numeric attribute. One that a function takes from its call reads as absent."""
    attribute = node.attributes.get(name)
    return default if attribute is None or attribute.is_ref() else float(attribute.value)


def extent_of_result(node: ir.Node, inputs: Sequence[Extent | None]) -> Extent:
    x, second, third = (*inputs, None, None, None)[:3]
    given = [each for each in inputs if each is not None]
    op = operators.standard_type(node)
    if x is None or op == "":
        return _of_layer(node, given) if operators.is_layer(node) else _of_unknown(node, inputs)
    match op:
        case "Add" | "Sum":
            return total(given)
        case "Sub" if second:
            return total([x, second.negated()])
        case "Mul" if second:
            return _of_multiplication(node, x, second)
        case "Div" if second:
            return product(x, second.inverted())
        case "Pow" if second:
            return unlimited() if second.number is None else x.raised(second.number)
        case "Sqrt":
            return x.between(max(x.low, 0), max(x.high, 0)).raised(0.5)
        case "Reciprocal":
            return x.inverted()
        case "Neg":
            return x.negated()
        case "Abs":
            return x.absolute()
        case "Exp":
            return replace(unlimited().between(*map(float, np.exp([x.low, x.high]))), is_faint=True)
        case "Relu":
            return _clipped(x, number(0), None).unrelated()
        case "Softplus":
            return replace(x.unrelated().between(0, math.inf), is_faint=True)
        case "Clip":
            low, high = setting(node, "min", -math.inf), setting(node, "max", math.inf)
            return _clipped(x, second or number(low), third or number(high))
        case "Max":
            return functools.reduce(_larger, given)
        case "Min":
            return functools.reduce(_larger, map(Extent.negated, given)).negated()
        case "Where":
            return either(given[1:] or given)
        case "Concat" | "Mean" | "SequenceConstruct":
            return either(given)
        case "Pad":
            return either([x, third or number(setting(node, "value", 0))])
        case "Trilu" | "Dropout" | "CenterCropPad":
            return either([x, number(0)])
        case "ScatterElements" | "ScatterND" if third:
            return unlimited() if _accumulates(node) else either([x, third])
        case "OneHot" if third:
            return third
        case "ConstantOfShape":
            return _of_filling(node)
        case "Shape" | "Size":
            return unlimited(1, is_position=True)
        case "ArgMax" | "ArgMin" | "NonZero" | "Range":
            return unlimited(is_position=True)
        case "Einsum":
            # Unless it weighs one operand by another that is bounded, it is a sum of any kind.
            is_weighting = len(given) == 2 and any(each.is_bounded for each in given)
            return _weighted(*given) if is_weighting else unlimited()
        case "BatchNormalization":
            return _of_layer(node, given[:3]).unproven()
        case "GridSample" | "RoiAlign" | "RotaryEmbedding" | "Resize" | "Upsample":
            return x.unproven()
    return _by_family(node, x, given) or _of_unknown(node, inputs)


def _by_family(node: ir.Node, x: Extent, inputs: Sequence[Extent]) -> Extent | None:
    op = node.op_type
    if op in operators.LAYERS:
        return _of_layer(node, inputs)
    if op in operators.RESHAPES | operators.MAXIMA | {"Cast", "CastLike"}:
        return x
    if op in operators.AVERAGES:
        return x.between(min(x.low, 0), max(x.high, 0))
    if op in operators.SELECTIONS:
        return x.unrelated()
    if op in operators.RECTIFIERS | operators.ROUNDINGS:
        return x.unrelated().unproven()
    if op in operators.SUMS:
        return _of_sum(node, x)
    if op in operators.PROBABILITIES | _TRUTHS:
        return Extent(low=0, high=1, is_faint=op in ("Sigmoid", "Softmax"))
    if op in operators.SQUASHES:
        return Extent(low=-1, high=1)
    if op in operators.NORMS:
        return _of_layer(node, [Extent(), *inputs[1:]])
    if op in _BRINGS_BACK:
        return Extent()
    return unlimited() if op in _UNLIMITED else None


def _of_unknown(node: ir.Node, inputs: Sequence[Extent | None]) -> Extent:
    """It is presumed to leave the range of its floating-point inputs as it is."""
    if node.op_type.endswith("LayerNormalization"):
        return Extent()
    pairs = list(zip(node.inputs, inputs, strict=True))
    if node.op_type.endswith("Attention"):
        # Its mask ends in its Softmax.
        del pairs[3:]
    wide = [value for value, each in pairs if value and each and not each.fits]
    return unlimited() if any(not each.dtype or each.dtype.is_floating_point() for each in wide) else Extent()


def _of_layer(node: ir.Node, inputs: Sequence[Extent]) -> Extent:
    if len(inputs) < 2:
        return Extent()
    x, weights, *addends = inputs
    result = product(_weighted(x, weights), number(setting(node, "alpha", 1)))
    return total([result, *(product(each, number(setting(node, "beta", 1))) for each in addends)])


def _weighted(x: Extent, weights: Extent) -> Extent:
    """Sums of products. Weights that were trained make an ordinary value of an ordinary one."""
    terms = product(x, weights)
    size = Extent(is_faint=terms.is_faint) if x.fits and weights.fits else terms
    return size.between(0 if terms.low >= 0 else -math.inf, math.inf)


def _of_multiplication(node: ir.Node, a: Extent, b: Extent) -> Extent:
    if operators.is_square(node):
        return a.raised(2)
    noise, other = (value.producer() if value else None for value in node.inputs[:2])
    if any(
        is_op(one, *RANDOM_OPERATORS) and is_op(two, "Exp") for one, two in [(noise, other), (other, noise)]
    ):
        # A sample of a learned distribution, which is as ordinary as the values that it was fitted to.
        return Extent()
    return product(a, b)


def _of_sum(node: ir.Node, x: Extent) -> Extent:
    op = node.op_type
    if op in ("DFT", "STFT", "Col2Im"):
        return unlimited()
    terms = x.raised(2) if op == "ReduceSumSquare" else x if op in ("CumSum", "ReduceSum") else x.absolute()
    if op == "ReduceSum" and 0 < (count := _count_terms(node)) <= _FEW_TERMS:
        return total([terms] * count)
    size = replace(
        terms,
        gain=math.inf,
        power=terms.power or 1,
        is_position=op == "CumSum" and (x.is_position or x.is_bounded),
    )
    return size.between(0 if terms.low >= 0 else -math.inf, math.inf)


def _count_terms(reduction: ir.Node) -> int:
    """In each element of its result; 0 if that is unknown."""
    before, after = dims_of(reduction.inputs[0]), dims_of(reduction.outputs[0])
    summed = (
        None if before is None or after is None else static((*(Counter(before) - Counter(after)).elements(),))
    )
    return 0 if summed is None else math.prod(summed)


def _larger(a: Extent, b: Extent) -> Extent:
    return _clipped(b, a, None) if a.power == 0 else _clipped(a, b, None)


def _clipped(x: Extent, low: Extent | None, high: Extent | None) -> Extent:
    """A bound adds to the size only if it pushes numbers away from zero."""
    if low is not None:
        size = either([x, low]) if low.power or low.high > 0 else x
        x = size.between(max(x.low, low.low), max(x.high, low.high))
    return x if high is None else _clipped(x.negated(), high.negated(), None).negated()


def _accumulates(scatter: ir.Node) -> bool:
    """A maximum counts too, since ONNX Runtime's CPU has no float16 ScatterND with a reduction."""
    return has_references(scatter) or reduction_of(scatter) != "none"


def _of_filling(node: ir.Node) -> Extent:
    if has_references(node):
        return unlimited()
    tensor = node.attributes.get_tensor("value")
    return number(0) if tensor is None else measure(tensor.numpy())
