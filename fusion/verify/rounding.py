"""Make ONNX Runtime's CPU provider round float16 values as a GPU does.

It has few float16 kernels. It runs the other operators in float32 between Casts, and then drops the
Casts that follow each other, even with its optimizer off. So no inner value is rounded or overflows.
"""

import numpy as np
import onnx_ir as ir

from fusion.graph import wiring
from fusion.graph.domains import OWN_DOMAIN
from fusion.graph.editing import Names, is_op, take_over, walk
from fusion.passes.inference.shapes import infer_shapes
from fusion.passes.precision.operators import is_layer
from fusion.passes.simplify.inline_functions import inline_functions

_FULL, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def has_half_precision(model: ir.Model) -> bool:
    """Whether any value is known to be float16, also inside a body or a function."""
    nodes = [node for each in (model.graph, *model.functions.values()) for node in walk(each)]
    return any(
        any(value is not None and value.dtype == _HALF for value in (*node.inputs, *node.outputs))
        or (is_op(node, "Cast") and "to" in node.attributes and node.attributes["to"].value == _HALF)
        for node in nodes
    )


def round_as_a_gpu(model: ir.Model) -> None:
    """Each float16 result is then rounded once. Values keep their names."""
    # The values inside a function have no types until it is inlined.
    inline_functions(model, lambda node: True)
    infer_shapes(model)
    names = Names(model)
    nodes = list(walk(model.graph))
    for function in model.functions.values():
        if function.domain == OWN_DOMAIN:
            _widen_constants(function)
        else:
            nodes += walk(function)
    for node in nodes:
        for value in filter(_may_be_half, node.outputs):
            _pin(value, names)
        if is_layer(node):
            _compute_in_full(node, names)


def _may_be_half(value: ir.Value) -> bool:
    if value.type is None:
        return bool(wiring.readings(value))
    return bool(value.name) and isinstance(value.type, ir.TensorType) and value.dtype == _HALF


def _pin(value: ir.Value, names: Names) -> None:
    """Identity has a float16 kernel, but one alone between float32 kernels is run in float32 too."""
    _append(_append(value, "Identity", names), "Identity", names)


def _compute_in_full(layer: ir.Node, names: Names) -> None:
    """A GPU accumulates, and runs the whole epilogue, in float32. A CPU's own float16 kernel may not."""
    result = layer.outputs[0]
    if result.dtype == _HALF:
        _append(result, "Cast", names, to=_HALF)
        widen(layer)


def widen(layer: ir.Node) -> None:
    """Have a float16 layer read its inputs through Casts, and give its result in float32."""
    result = layer.outputs[0]
    result.type = ir.TensorType(_FULL)
    for index, value in enumerate(layer.inputs):
        if value is not None:
            cast = ir.node("Cast", [value], {"to": _FULL}, outputs=[ir.val(f"{result.name}/input_{index}")])
            layer.prepend(cast)
            layer.replace_input_with(index, cast.outputs[0])


def _append(value: ir.Value, op_type: str, names: Names, **attributes: int) -> ir.Value:
    """Put a node between `value` and all that reads it. Returns its result, which takes the name."""
    producer = value.producer()
    assert producer is not None
    node = ir.node(op_type, [], attributes)
    [result] = node.outputs
    take_over(result, value)
    value.name = names.fresh(f"{result.name}/unrounded")
    wiring.set_inputs(node, [value])
    producer.append(node)
    return result


def _widen_constants(function: ir.Function) -> None:
    """They alone tie the function of a fused node to one type."""
    for node in function:
        if is_op(node, "Constant") and (tensor := node.attributes["value"].as_tensor()).dtype == _HALF:
            node.attributes.add(ir.AttrTensor("value", ir.tensor(tensor.numpy().astype(np.float32))))
        node.outputs[0].type = None
