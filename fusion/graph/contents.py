"""The elements of small tensors, above all of the shapes that a graph computes.

They are an array of numbers if all are known. Otherwise they are an array of objects: a number, a
`Size`, or None for an element of which nothing is known.
"""

import math

import numpy as np
import onnx_ir as ir

from fusion.graph.editing import Array, constant_tensor, input_at
from fusion.graph.evaluation import NUMPY_TYPES, OPERATORS, evaluate, is_moved
from fusion.graph.sizes import Size, dims_of, static

SMALL = 64
"""Elements."""
_CONTENTS = "fusion.contents"
_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)
_COMPUTABLE = frozenset({*OPERATORS, "Shape", "Size", "Constant"})


def contents_of(value: ir.Value | None) -> Array | None:
    """As of the last shape inference."""
    if value is None:
        return None
    if (tensor := constant_tensor(value)) is not None:
        return tensor.numpy() if tensor.size <= SMALL and tensor.dtype in NUMPY_TYPES else None
    contents: Array | None = value.meta.data.get(_CONTENTS)
    return contents


def numbers_of(value: ir.Value | None) -> Array | None:
    """The contents, if every element is known."""
    contents = contents_of(value)
    return None if contents is None or contents.dtype == object else contents


def is_computable(node: ir.Node) -> bool:
    """Whether its result may be known before the model runs."""
    return node.op_type in _COMPUTABLE and node.domain == ""


def infer_contents(node: ir.Node) -> None:
    """Record the contents of a node's output, whose type and shape have been inferred."""
    if len(node.outputs) != 1:
        return
    output = node.outputs[0]
    output.meta.data.pop(_CONTENTS, None)
    if not is_computable(node):
        return
    shape = static(dims_of(output))
    if shape is None or math.prod(shape) > SMALL or output.dtype not in NUMPY_TYPES:
        return
    contents = _compute(node)
    if contents is not None and contents.shape == shape:
        is_partial = contents.dtype == object and not all(isinstance(each, int) for each in contents.flat)
        output.meta[_CONTENTS] = contents if is_partial else contents.astype(output.dtype.numpy())


def _compute(node: ir.Node) -> Array | None:
    if node.op_type == "Constant":
        tensor = ir.convenience.get_const_tensor(node.outputs[0])
        return None if tensor is None else tensor.numpy()
    if node.op_type in ("Shape", "Size"):
        return _measure(node)
    if node.op_type == "Equal" and _is_size_against_negative(node):
        return np.zeros(static(dims_of(node.outputs[0])) or (), bool)
    values = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
    inputs: list[Array | None] = []
    for index, value in enumerate(values):
        contents = _or_unknowns(value) if is_moved(node, index) else numbers_of(value)
        if contents is None and value is not None:
            # Sizes survive a cast between index types.
            return contents_of(value) if _is_index_cast(node) else None
        inputs.append(contents)
    return evaluate(node, inputs)


def _measure(node: ir.Node) -> Array | None:
    dims = dims_of(node.inputs[0])
    if node.op_type == "Size":
        shape = static(dims)
        return None if shape is None else np.array(math.prod(shape))
    span = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
    return None if dims is None else np.array(dims[span], object)


def _or_unknowns(value: ir.Value | None) -> Array | None:
    contents = contents_of(value)
    if contents is not None or value is None or value.dtype not in _INDEX_TYPES:
        return contents
    shape = static(dims_of(value))
    return None if shape is None or math.prod(shape) > SMALL else np.full(shape, None)


def _is_size_against_negative(equal: ir.Node) -> bool:
    """Exporters look for -1 in the shape that an Expand is given, even if it was measured."""
    sizes, other = contents_of(equal.inputs[0]), numbers_of(input_at(equal, 1))
    if sizes is None or other is None or not (other < 0).all():
        return False
    return all(isinstance(each, Size) or (isinstance(each, int) and each >= 0) for each in sizes.flat)


def _is_index_cast(node: ir.Node) -> bool:
    contents = contents_of(node.inputs[0]) if node.op_type == "Cast" else None
    if contents is None or node.outputs[0].dtype not in _INDEX_TYPES:
        return False
    return all(abs(each) < 2**31 for each in contents.flat if isinstance(each, int))
