"""Remove the nodes that hand on an input unchanged."""

from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from fusion.graph.contents import numbers_of
from fusion.graph.editing import bypass, constant, input_at, scalar
from fusion.graph.sizes import dims_of, identical_shape
from fusion.passes.inference.shape_rules import read_pads
from fusion.passes.simplify.dead_code import is_read

_Source: TypeAlias = Callable[[ir.Node], ir.Value | None]
"""The input that a node hands on, if it does."""


def remove_no_op(node: ir.Node) -> bool:
    find_source = _SOURCES.get(node.op_type)
    if find_source is None or node.domain != "" or not node.outputs or input_at(node, 0) is None:
        return False
    source = find_source(node)
    return source is not None and bypass(node, source)


def _first_input_if(is_no_op: Callable[[ir.Node], bool]) -> _Source:
    return lambda node: node.inputs[0] if is_no_op(node) else None


def _drops_nothing(dropout: ir.Node) -> bool:
    infers = input_at(dropout, 2) is None or scalar(dropout.inputs[2]) == 0
    return infers and not any(map(is_read, dropout.outputs[1:]))


def _keeps_type(node: ir.Node) -> bool:
    x = node.inputs[0]
    return x is not None and x.dtype is not None and x.dtype == node.outputs[0].dtype


def _keeps_shape(node: ir.Node) -> bool:
    return identical_shape(node.inputs[0], node.outputs[0])


def _takes_all(node: ir.Node) -> bool:
    steps = numbers_of(input_at(node, 4))
    forwards = input_at(node, 4) is None or (steps is not None and bool((steps > 0).all()))
    return forwards and _keeps_shape(node)


def _keeps_order(transpose: ir.Node) -> bool:
    order = list(transpose.attributes.get_ints("perm") or ())
    return bool(order) and order == sorted(order)


def _pads_nothing(pad: ir.Node) -> bool:
    pads = read_pads(pad, len(dims_of(pad.inputs[0]) or ()))
    return bool(pads) and not any(pads or ())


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


def _only_choice(where: ir.Node) -> ir.Value | None:
    """If its condition is a constant that is the same everywhere, and the other inputs add no axis."""
    condition = constant(where.inputs[0])
    if condition is None or condition.any() != condition.all():
        return None
    chosen = input_at(where, 1 if condition.any() else 2)
    return chosen if identical_shape(chosen, where.outputs[0]) else None


_SOURCES: dict[str, _Source] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _beside_neutral_element),
    **dict.fromkeys(("Identity", "Sum", "Max", "Min"), _first_input_if(lambda node: len(node.inputs) == 1)),
    **dict.fromkeys(("Cast", "CastLike"), _first_input_if(_keeps_type)),
    **dict.fromkeys(("Reshape", "Expand", "Flatten", "Tile"), _first_input_if(_keeps_shape)),
    "Concat": _only_part,
    "Dropout": _first_input_if(_drops_nothing),
    "Pad": _first_input_if(_pads_nothing),
    "Slice": _first_input_if(_takes_all),
    "Transpose": _first_input_if(_keeps_order),
    "Where": _only_choice,
}
