"""Compute ahead of time what depends only on constants and on known sizes."""

import functools
import math

import numpy as np
import onnx_ir as ir

from fusion.graph import editing
from fusion.graph.contents import contents_of, is_computable, numbers_of
from fusion.graph.editing import Array, Names, NodeRewrite, constant, constant_tensor, input_at, is_op
from fusion.graph.evaluation import NUMPY_TYPES, OPERATORS, evaluate
from fusion.graph.sizes import Size, dims_of, static
from fusion.graph.wiring import redirect
from fusion.passes.simplify.budget import MAX_GROWTH, MAX_WEIGHT_GROWTH, Budget


def constant_folder(model: ir.Model) -> NodeRewrite:
    return functools.partial(_fold, Names(model), Budget(model))


def _fold(names: Names, budget: Budget, node: ir.Node) -> bool:
    if not is_computable(node) or len(node.outputs) != 1 or _only_names_an_output(node):
        return False
    result = numbers_of(node.outputs[0])
    if result is None and constant_tensor(input_at(node, 0)) is not None:
        result = _compute(node, budget)
    if result is not None:
        _replace(node, result, names, budget)
        return True
    if node.op_type == "Reshape":
        return _fix_target(node, names)
    return node.op_type == "Range" and _make_bounds_scalar(node, names)


def _only_names_an_output(node: ir.Node) -> bool:
    if node.op_type == "Identity" and node.outputs[0].is_graph_output():
        return constant_tensor(node.inputs[0]) is not None
    return node.op_type == "Constant"


def _compute(node: ir.Node, budget: Budget) -> Array | None:
    """The result of a node over constants, if it is within the budget, which is asked first."""
    if node.op_type not in OPERATORS:
        return None
    inputs = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
    if not all(value is None or (constant_tensor(value) and value.dtype in NUMPY_TYPES) for value in inputs):
        return None
    output = node.outputs[0]
    shape = static(dims_of(output))
    if shape is None or output.dtype not in NUMPY_TYPES:
        return None
    dtype = output.dtype.numpy()
    limit = MAX_WEIGHT_GROWTH if _becomes_weights(output) else MAX_GROWTH
    if not budget.allows(math.prod(shape) * dtype.itemsize, inputs, limit):
        return None
    result = evaluate(node, [constant(value) for value in inputs])
    return np.asarray(result, dtype, order="C") if result is not None and result.shape == shape else None


def _becomes_weights(value: ir.Value) -> bool:
    reader = editing.sole_reader(value)
    if reader is not None and is_op(reader, "Reshape", "Transpose", "Cast", "Mul"):
        value = reader.outputs[0]
    return any(index == 1 and is_op(node, "Conv", "ConvTranspose", "Gemm") for node, index in value.uses())


def _replace(node: ir.Node, result: Array, names: Names, budget: Budget) -> None:
    output = node.outputs[0]
    assert node.graph is not None
    if output.is_graph_output():
        # Runtimes want a node behind each output.
        identity = ir.Node("", "Identity", [names.add_constant(node, f"{output.name}_folded", result)])
        editing.take_over(identity.outputs[0], output)
        identity.name = node.name
        node.append(identity)
    elif output.name:
        redirect(output, editing.add_initializer(node.graph, output.name, ir.Tensor(result)))
    spent = [value for value in node.inputs if value and constant_tensor(value) and budget.is_private(value)]
    editing.remove(node)
    for value in spent:
        # At once, so that a row of folds holds one tensor at a time.
        assert value.graph is not None and value.name is not None
        del value.graph.initializers[value.name]
        value.const_value = None


def _fix_target(reshape: ir.Node, names: Names) -> bool:
    """Make a computed target constant, with 0 for each size that the input keeps, or -1 for just one."""
    contents = contents_of(reshape.inputs[1]) if len(reshape.inputs) == 2 else None
    if contents is None or contents.dtype != object or contents.ndim != 1:
        return False
    entries, dims = contents.tolist(), dims_of(reshape.inputs[0]) or ()
    if 0 in entries and reshape.attributes.get_int("allowzero"):
        return False
    kept = {
        axis
        for axis, dim in enumerate(dims[: len(entries)])
        if isinstance(dim, Size) and entries[axis] is dim
    }
    unknown = {axis for axis, entry in enumerate(entries) if not isinstance(entry, int)}
    if unknown == kept:
        stand_in = 0
    elif len(unknown) == 1 and all(entry > 0 for entry in entries if isinstance(entry, int)):
        stand_in = -1
    else:
        return False
    target = np.array([entry if isinstance(entry, int) else stand_in for entry in entries], np.int64)
    reshape.replace_input_with(1, names.add_constant(reshape, f"{reshape.outputs[0].name}_shape", target))
    reshape.attributes.pop("allowzero", None)
    return True


def _make_bounds_scalar(node: ir.Node, names: Names) -> bool:
    """Exporters give Range vectors of one element. ONNX Runtime takes those only while they are computed."""
    changed = False
    for index, value in enumerate(node.inputs):
        if value is not None and (bound := constant(value)) is not None and bound.shape == (1,):
            node.replace_input_with(
                index, names.add_constant(node, f"{value.name}_scalar", bound.reshape(()))
            )
            changed = True
    return changed
