"""Take the shape of attention's scores from their factors. A Shape that reads scores keeps them in memory."""

import numpy as np
import onnx_ir as ir

from fusion.graph.editing import Names, constant_tensor, input_at, is_op, opset, remove, take_over
from fusion.graph.emitter import Emitter
from fusion.graph.sizes import dims_of, identical_shape

_KEEPING_SHAPE = ("Add", "Cast", "Div", "Mul", "Softmax", "Sub", "Where")
_MAX_STEPS = 8
_FIRST_OPSET = 11
_Factors = tuple[ir.Value, ir.Value]


def measured_scores(model: ir.Model) -> dict[ir.Node, _Factors]:
    """The Shape nodes of a batch of products, or of what keeps its shape. Needs inferred shapes."""
    shapes = (node for node in model.graph if is_op(node, "Shape") and opset(model) >= _FIRST_OPSET)
    return {node: factors for node in shapes if (factors := _factors_of(input_at(node, 0)))}


def measure_early(model: ir.Model) -> bool:
    names, found = Names(model), measured_scores(model)
    for node, factors in found.items():
        emit, rank = Emitter(opset(model)), len(dims_of(factors[0]) or ())
        a, b = (emit.op("Shape", [each]) for each in factors)
        these, those = (emit.slice(each, 0, -2, axis=0) for each in (a, b))
        batch = emit.op("Where", [emit.op("Equal", [these, emit.constant(1, np.int64)]), those, these])
        whole = emit.concat([batch, emit.slice(a, -2, -1, axis=0), emit.slice(b, -1, rank, axis=0)], 0)
        span = node.attributes.get_int("start", 0), node.attributes.get_int("end", rank)
        result = emit.slice(whole, *span, axis=0)
        for step in emit.nodes:
            step.outputs[0].name = names.fresh(f"{node.outputs[0].name}_{step.op_type}")
        take_over(result, node.outputs[0])
        node.prepend(emit.nodes)
        remove(node)
    return bool(found)


def _factors_of(value: ir.Value | None) -> _Factors | None:
    for _ in range(_MAX_STEPS):
        if value is None or (node := value.producer()) is None:
            return None
        if (
            is_op(node, "MatMul")
            and len(factors := [it for it in node.inputs if it and not constant_tensor(it)]) == 2
        ):
            a, b = factors
            is_batch = 2 < len(dims_of(a) or ()) == len(dims_of(b) or ())
            return (a, b) if is_batch and _leads_to_softmax(node.outputs[0]) else None
        sources = (each for each in node.inputs[is_op(node, "Where") :] if identical_shape(each, value))
        value = next(sources, None) if is_op(node, *_KEEPING_SHAPE) else None
    return None


def _leads_to_softmax(product: ir.Value) -> bool:
    readers = list(product.consumers())
    for _ in range(_MAX_STEPS):
        if any(is_op(each, "Softmax") for each in readers):
            return True
        steps = [each for each in readers if is_op(each, *_KEEPING_SHAPE, "Reshape")][:_MAX_STEPS]
        readers = [later for each in steps for later in each.outputs[0].consumers()]
    return False
