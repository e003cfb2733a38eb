"""The operators through which we carry sizes ourselves, since ONNX's inference forgets symbolic ones.

A rule gives the dimensions of its node's one output. Where it gives None, ONNX's own inference is asked.
That differs from the runtimes in some corners, where a rule claims nothing: a size may become a constant.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from fusion.algebra.problems import Window
from fusion.errors import ModelError, UnsupportedError
from fusion.graph.contents import contents_of, numbers_of
from fusion.graph.domains import MICROSOFT_DOMAIN, is_conv, is_fused_conv
from fusion.graph.editing import input_at, is_foreign
from fusion.graph.equations import read_equation
from fusion.graph.evaluation import read_slices
from fusion.graph.sizes import Dim, Dims, Size, dims_of, nominal, set_dims, slide, static
from fusion.graph.windows import read_pool, read_window

_Rule: TypeAlias = Callable[[ir.Node], Dims | None]


def apply_rule(node: ir.Node) -> Dims | None:
    rule = _convolution if is_fused_conv(node) else _RULES.get(node.domain, {}).get(node.op_type)
    if rule is None:
        return None
    fits = len(node.outputs) == 1 or node.op_type == "MaxPool"  # Whose indices have the same shape.
    try:
        return rule(node) if fits and input_at(node, 0) is not None else None
    except (ModelError, UnsupportedError, TypeError):  # The last is for an attribute of the wrong type.
        return None


def result_type(node: ir.Node) -> ir.TypeProtocol | None:
    """Of a node for which a rule gave dimensions."""
    if node.op_type in _COMPARISONS:
        return ir.TensorType(ir.DataType.BOOL)
    if node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return ir.TensorType(ir.DataType.FLOAT if fill is None else fill.dtype)
    x = input_at(node, node.op_type == "Where")
    if x is not None and x.type is not None:
        return x.type
    weights = input_at(node, 1) if is_conv(node) else None
    return None if weights is None else weights.type


def _unchanged(node: ir.Node) -> Dims | None:
    return dims_of(node.inputs[0])


def _broadcast(shapes: Sequence[Dims | None]) -> Dims | None:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    if len(set(known)) == 1:
        return known[0]
    columns = zip_longest(*(shape[::-1] for shape in known), fillvalue=1)
    return tuple(map(_broadcast_axis, columns))[::-1]


def _broadcast_axis(dims: Iterable[Dim]) -> Dim:
    distinct = [dim for dim in dict.fromkeys(dims) if dim != 1]
    if len(distinct) <= 1:
        return distinct[0] if distinct else 1
    sizes = [dim for dim in distinct if isinstance(dim, Size)]
    if len(sizes) < len(distinct):
        return next(dim for dim in distinct if isinstance(dim, int))
    # Of two symbolic sizes either may turn out to be 1, so the result is neither.
    return Size(sizes[0].name, sizes[0].nominal) if len(set(nominal(tuple(sizes)))) == 1 else Size()


def _elementwise(node: ir.Node) -> Dims | None:
    return _broadcast([dims_of(value) for value in node.inputs])


def _product(node: ir.Node) -> Dims | None:
    a, b = dims_of(node.inputs[0]), dims_of(input_at(node, 1))
    if a is None or b is None or min(len(a), len(b)) < 3:
        return None
    batch = _broadcast([a[:-2], b[:-2]])
    return None if batch is None else (*batch, a[-2], b[-1])


def _einsum(node: ir.Node) -> Dims | None:
    equation = read_equation(node)
    operands = zip(equation.operands, node.inputs, strict=True)
    axes = [axis for labels, x in operands for axis in zip(labels, dims_of(x) or (), strict=True)]
    return tuple(_broadcast_axis(dim for label, dim in axes if label == each) for each in equation.result)


def _expand(node: ir.Node) -> Dims | None:
    return _broadcast([dims_of(node.inputs[0]), _filled(node, 1)])


def _filled(node: ir.Node, index: int = 0) -> Dims | None:
    target = _target(node, index)
    if target is None:
        return None
    return tuple(Size() if dim is None or (isinstance(dim, int) and dim < 0) else dim for dim in target)


def _range(node: ir.Node) -> Dims | None:
    match [None if (each := contents_of(value)) is None else each.tolist() for value in node.inputs]:
        case [0, Size() as limit, 1]:
            return (limit,)
        case [float(start), float(limit), float(delta)] if delta:
            # ONNX Runtime subtracts in float64 and ONNX's inference in float32.
            steps = np.ceil(np.array([limit - start, np.float32(limit - start)]) / delta)
            return None if steps[0] == steps[1] else (Size(),)
    return None


def _windowed(dims: Dims, window: Window) -> Iterable[Dim]:
    for axis, (dim, stride, extent) in enumerate(zip(dims, window.strides, window.extents, strict=True)):
        padding = window.pads[axis] + window.pads[axis + window.rank]
        yield slide(dim, stride - 1 if window.auto_pad != "NOTSET" else padding - extent + stride, stride)


def _convolution(node: ir.Node) -> Dims | None:
    x, weights = node.inputs[0], static(dims_of(input_at(node, 1)))
    if x is None or weights is None or len(weights) < 3:
        return None
    dims = dims_of(x) or tuple(Size() for _ in weights)
    if len(dims) != len(weights):
        return None
    if isinstance(dims[1], Size) and x.graph is node.graph:
        # The weights tell the input's rank and channels, which a residual from it needs.
        if x.type is None and isinstance(kind := result_type(node), ir.TensorType):
            x.type = ir.TensorType(kind.dtype)  # A shape is saved only with a type.
        channels = weights[1] * node.attributes.get_int("group", 1)
        set_dims(x, (dims[0], channels, *dims[2:]), keep_declared=is_foreign(x.producer()))
    return (dims[0], weights[0], *_windowed(dims[2:], read_window(node, weights[2:])))


def _transposed_convolution(node: ir.Node) -> Dims | None:
    dims, weights = dims_of(node.inputs[0]), dims_of(input_at(node, 1))
    if dims is None or weights is None or min(len(dims), len(weights)) < 3:
        return None
    filters = weights[1] * node.attributes.get_int("group", 1) if isinstance(weights[1], int) else Size()
    if asked := node.attributes.get_ints("output_shape"):
        return (dims[0], filters, *asked[2 - len(dims) :])  # ONNX drops the axes that get shorter.
    is_same = node.attributes.get_string("auto_pad", "").startswith("SAME")
    window = zip(weights[2:], node.attributes.get_ints("strides") or (), strict=False)
    has_gaps = any(isinstance(taps, Size) or taps < stride for taps, stride in window)
    if is_same and (has_gaps or any(node.attributes.get_ints("output_padding") or ())):
        return (dims[0], filters, *(Size() for _ in dims[2:]))  # Runtimes disagree.
    return None


def _pool(node: ir.Node) -> Dims | None:
    dims, window = dims_of(node.inputs[0]), read_pool(node)
    if dims is None or len(dims) != window.rank + 2:
        return None
    rounds_up = node.attributes.get_int("ceil_mode")
    ignores_pads = tuple(node.attributes.get_ints("pads") or window.pads) != window.pads
    if ignores_pads or (window.auto_pad != "NOTSET" and (rounds_up or window.extents != window.kernel)):
        return (*dims[:2], *(Size() for _ in window.kernel))  # Runtimes disagree.
    if rounds_up:
        return (*dims[:2], *(_rounded_up(dim, window, axis) for axis, dim in enumerate(dims[2:])))
    return (*dims[:2], *_windowed(dims[2:], window))


def _rounded_up(dim: Dim, window: Window, axis: int) -> Dim:
    """Runtimes disagree on whether a last window that starts past the input counts."""
    before, after = window.pads[axis :: window.rank]
    stride, extent = window.strides[axis], window.extents[axis]
    count = slide(dim, before + after - extent + 2 * stride - 1, stride)
    if isinstance(dim, int) and isinstance(count, int):
        return count if (count - 1) * stride < dim + before else Size()
    return count if after + stride <= extent else Size()


def _pad(node: ir.Node) -> Dims | None:
    dims = dims_of(node.inputs[0])
    pads = None if dims is None else read_pads(node, len(dims))
    if dims is None or pads is None:
        return None
    return tuple(slide(dim, sum(pads[axis :: len(dims)]), 1) for axis, dim in enumerate(dims))


def read_pads(pad: ir.Node, rank: int) -> list[int] | None:
    """What a Pad adds before each axis, then after each. None if that is computed at run time."""
    given = pad.attributes.get_ints("pads") if len(pad.inputs) == 1 else numbers_of(pad.inputs[1])
    axes = range(rank) if input_at(pad, 3) is None else numbers_of(pad.inputs[3])
    if given is None or axes is None or len(given) != 2 * len(axes):
        return None
    pads = [0] * (2 * rank)
    for index, axis in enumerate(axes):
        if not -rank <= axis < rank:
            return None
        pads[axis % rank :: rank] = map(int, given[index :: len(axes)])
    return pads


def _slice(node: ir.Node) -> Dims | None:
    dims, operands = dims_of(node.inputs[0]), [numbers_of(value) for value in node.inputs[1:]]
    if dims is None or any(
        value and each is None for value, each in zip(node.inputs[1:], operands, strict=True)
    ):
        return None
    result = list(dims)
    try:
        for axis, span in read_slices(node, *operands).items():
            result[axis] = _sliced(dims[axis], span)
    except (IndexError, ValueError):
        return None
    return tuple(result)


def _sliced(dim: Dim, span: slice) -> Dim:
    if isinstance(dim, Size):
        return dim if (span.start, span.step) == (0, 1) and span.stop >= 2**31 - 1 else Size()
    # Runtimes disagree on a backward Slice from beyond the ends.
    is_disputed = span.step < 0 and (span.start < -dim or span.stop >= 2**31 - 1)
    return Size() if is_disputed else len(range(dim)[span])


def _squeeze(node: ir.Node) -> Dims | None:
    """To runtimes an empty list of axes is an absent one; to ONNX's inference it is not."""
    dims, axes = static(dims_of(node.inputs[0])), numbers_of(input_at(node, 1))
    return None if dims is None or axes is None or axes.size else tuple(dim for dim in dims if dim != 1)


def _target(node: ir.Node, index: int = 1) -> tuple[Dim | None, ...] | None:
    """The elements of an input that holds a shape."""
    contents = contents_of(input_at(node, index))
    return tuple(contents.tolist()) if contents is not None and contents.ndim == 1 else None


def _reshape(node: ir.Node) -> Dims | None:
    dims, target = dims_of(node.inputs[0]), _target(node)
    if target is None:
        return None
    result: list[Dim] = []
    for axis, dim in enumerate(target):
        if dim == 0 and not node.attributes.get_int("allowzero"):
            dim = dims[axis] if dims is not None and axis < len(dims) else None
        result.append(Size() if dim is None or (isinstance(dim, int) and dim < 0) else dim)
    if dims is not None and -1 in target:
        axis = target.index(-1)
        result[axis] = _quotient(dims, result[:axis] + result[axis + 1 :])
    return tuple(result)


def _quotient(dividend: Sequence[Dim], divisor: Sequence[Dim]) -> Dim:
    """The product of some dimensions over that of others."""
    symbols = Counter(dim for dim in dividend if isinstance(dim, Size))
    symbols.subtract(dim for dim in divisor if isinstance(dim, Size))
    above, below = (math.prod(dim for dim in each if isinstance(dim, int)) for each in (dividend, divisor))
    if -symbols or below == 0 or above % below:
        return Size()
    match list(symbols.elements()):
        case []:
            return above // below
        case [only]:
            return only if above == below else only.derive(("times", above // below))
    return Size()


def _resize(node: ir.Node) -> Dims | None:
    dims = dims_of(node.inputs[0])
    if dims is None:
        return None
    axes = node.attributes.get_ints("axes") or range(len(dims))
    if not all(-len(dims) <= axis < len(dims) for axis in axes):
        return None
    lengths = _resized(node, [dims[axis] for axis in axes])
    by_axis = {axis % len(dims): length for axis, length in zip(axes, lengths, strict=True)}
    return tuple(by_axis.get(axis, dim) for axis, dim in enumerate(dims))


def _resized(node: ir.Node, dims: list[Dim]) -> list[Dim]:
    stretches = node.attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
    if node.attributes.get_string("coordinate_transformation_mode") != "tf_crop_and_resize":
        if stretches and (sizes := _target(node, 3)) and len(sizes) == len(dims):
            return [Size() if size is None else size for size in sizes]
        scales = _scales(node)
        if len(scales) == len(dims) and all(0 < scale < math.inf for scale in scales):
            return list(map(_scaled, dims, scales))
    return [Size() for _ in dims]


def _scales(node: ir.Node) -> Sequence[float]:
    """An attribute, then the second input, and from opset 11 the third."""
    if len(node.inputs) == 1:
        return node.attributes.get_floats("scales") or ()
    scales = numbers_of(node.inputs[min(2, len(node.inputs) - 1)])
    return () if scales is None else scales.reshape(-1).tolist()


def _scaled(dim: Dim, scale: float) -> Dim:
    if isinstance(dim, Size):
        return dim if scale == 1 else dim.derive(("times", scale))
    # Runtimes multiply in float32 and ONNX's inference in float64: 5 * 1.4 is 7 or 6.
    return int(dim * scale) if int(dim * scale) == int(dim * np.float32(scale)) else Size()


def _concat(node: ir.Node) -> Dims | None:
    parts = [dims for value in node.inputs if (dims := dims_of(value))]
    axis = node.attributes.get_int("axis")
    if len(parts) < len(node.inputs) or len(set(map(len, parts))) != 1 or axis is None:
        return None
    columns = list(zip(*parts, strict=True))
    if not -len(columns) <= axis < len(columns):
        return None
    result = [next((dim for dim in column if isinstance(dim, int)), column[0]) for column in columns]
    lengths = static(columns[axis])
    result[axis] = Size() if lengths is None else sum(lengths)
    return tuple(result)


_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_UNCHANGED = (
    "Abs BatchNormalization Ceil Celu Clip Cos Elu Erf Exp Floor Gelu GroupNormalization HardSigmoid "
    "HardSwish Identity InstanceNormalization LeakyRelu Log LogSoftmax LRN Mish Neg Not Reciprocal "
    "Relu Round Selu Sigmoid Sin Softmax Softplus Softsign Sqrt Swish Tanh"
)
_STANDARD_RULES: dict[str, _Rule] = {
    **dict.fromkeys(_UNCHANGED.split(), _unchanged),
    **dict.fromkeys(
        ("Add", "Sub", "Mul", "Div", "Pow", "PRelu", "Sum", "Max", "Min", "Where", *_COMPARISONS),
        _elementwise,
    ),
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _pool),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Concat": _concat,
    "ConstantOfShape": _filled,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "Einsum": _einsum,
    "Expand": _expand,
    "MatMul": _product,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
}
_MICROSOFT_RULES: dict[str, _Rule] = dict.fromkeys(("Gelu", "FastGelu", "BiasGelu", "QuickGelu"), _unchanged)
_RULES = {"": _STANDARD_RULES, MICROSOFT_DOMAIN: _MICROSOFT_RULES}
