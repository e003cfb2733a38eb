"""Remove the nodes that hand on an input unchanged."""

import onnx_ir as ir

from fusion.passes.contents import numbers_of
from fusion.passes.dead_code import is_read
from fusion.passes.editing import bypass, input_at, scalar
from fusion.passes.shape_rules import read_pads
from fusion.passes.sizes import dims_of, identical_shape


def remove_no_op(node: ir.Node) -> bool:
    source = _unchanged_input(node) if node.domain == "" and node.outputs else None
    return source is not None and bypass(node, source)


def _unchanged_input(node: ir.Node) -> ir.Value | None:
    x, output = input_at(node, 0), node.outputs[0]
    if x is None:
        return None
    match node.op_type:
        case "Add" | "Sub" | "Mul" | "Div":
            return _beside_neutral_element(node)
        case "Concat":
            return _only_part(node)
        case "Identity" | "Sum" | "Max" | "Min":
            is_no_op = len(node.inputs) == 1
        case "Dropout":
            infers = input_at(node, 2) is None or scalar(node.inputs[2]) == 0
            is_no_op = infers and not any(map(is_read, node.outputs[1:]))
        case "Cast" | "CastLike":
            is_no_op = x.dtype is not None and x.dtype == output.dtype
        case "Reshape" | "Expand" | "Flatten" | "Tile":
            is_no_op = identical_shape(x, output)
        case "Slice":
            steps = numbers_of(input_at(node, 4))
            forwards = input_at(node, 4) is None or (steps is not None and bool((steps > 0).all()))
            is_no_op = forwards and identical_shape(x, output)
        case "Transpose":
            order = list(node.attributes.get_ints("perm") or ())
            is_no_op = bool(order) and order == sorted(order)
        case "Pad":
            pads = read_pads(node, len(dims_of(x) or ()))
            is_no_op = bool(pads) and not any(pads or ())
        case _:
            is_no_op = False
    return x if is_no_op else None


def _only_part(concat: ir.Node) -> ir.Value | None:
    """The one input that is not empty along the axis."""
    axis = concat.attributes.get_int("axis") or 0

    def is_empty(value: ir.Value | None) -> bool:
        dims = dims_of(value) or ()
        return -len(dims) <= axis < len(dims) and dims[axis] == 0

    parts = [value for value in concat.inputs if not is_empty(value)]
    return parts[0] if len(parts) == 1 else None


def _beside_neutral_element(node: ir.Node) -> ir.Value | None:
    """The x of x + 0, x - 0, x * 1 or x / 1, unless the constant adds to its rank."""
    neutral = 0 if node.op_type in ("Add", "Sub") else 1
    orders = [node.inputs, node.inputs[::-1]] if node.op_type in ("Add", "Mul") else [node.inputs]
    for x, *others in orders:
        if len(others) == 1 and scalar(others[0]) == neutral and identical_shape(x, node.outputs[0]):
            return x
    return None
