"""The operators that run on the device."""

import onnx_ir as ir

from fusion import ops
from fusion.errors import UnsupportedError
from fusion.runtime.operators.base import Operator
from fusion.runtime.operators.convolution import Convolution

OPERATORS: dict[str, type[Operator]] = {
    "Conv": Convolution,
}


def operator_for(node: ir.Node, opset: int) -> Operator:
    """Raises `UnsupportedError`, with the reason, if no kernel of ours runs `node`."""
    if ops.is_fused_conv(node):
        return Convolution(node, opset)
    if node.domain != "" or node.op_type not in OPERATORS:
        raise UnsupportedError("the operator has no kernel")
    return OPERATORS[node.op_type](node, opset)
