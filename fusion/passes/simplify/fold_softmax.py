"""Recognise a Softmax or LogSoftmax that is spelled out. As one node it is one launch, summed in float32."""

import onnx_ir as ir

from fusion.graph.contents import numbers_of
from fusion.graph.editing import NodeRewrite, input_at, is_op, opset
from fusion.graph.eligibility import FLOAT_TYPES
from fusion.graph.evaluation import read_axes
from fusion.graph.sizes import dims_of
from fusion.graph.wiring import set_inputs

_FIRST_OPSET_WITH_ONE_AXIS = 13
"""Before it, a Softmax is over its axis and all that follow."""


def softmax_folder(model: ir.Model) -> NodeRewrite:
    def fold(node: ir.Node) -> bool:
        if not is_op(node, "Div", "Sub") or len(node.inputs) != 2:
            return False
        # exp(d) / sum(exp(d)), or d - log(sum(exp(d))), where d = x - max(x)
        is_log, (first, second) = node.op_type == "Sub", node.inputs
        total = _operand_of(second, "Log") if is_log else second
        powers = _operand_of(total, "ReduceSum")
        shifted = _operand_of(powers, "Exp")
        x = _operand_of(shifted, "Sub")
        if x is None or x.dtype not in FLOAT_TYPES or first is not (shifted if is_log else powers):
            return False
        peak, rank = _operand_of(shifted, "Sub", 1), len(dims_of(x) or ())
        axis = _axis_of(total, rank)
        if axis is None or _operand_of(peak, "ReduceMax") is not x or _axis_of(peak, rank) != axis:
            return False
        if opset(model) < _FIRST_OPSET_WITH_ONE_AXIS and axis != rank - 1:
            return False
        node.op_type = "LogSoftmax" if is_log else "Softmax"
        node.attributes.data = {"axis": ir.AttrInt64("axis", axis)}
        set_inputs(node, [x])
        return True

    return fold


def _operand_of(value: ir.Value | None, op_type: str, index: int = 0) -> ir.Value | None:
    node = value.producer() if value else None
    return input_at(node, index) if node and is_op(node, op_type) else None


def _axis_of(reduced: ir.Value | None, rank: int) -> int | None:
    """Of a reduction over one axis, which it keeps."""
    node = reduced.producer() if reduced else None
    assert node is not None
    axes = read_axes(node, numbers_of(input_at(node, 1))) or ()
    if len(axes) != 1 or not -rank <= axes[0] < rank or not node.attributes.get_int("keepdims", 1):
        return None
    return axes[0] % rank
