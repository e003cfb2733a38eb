"""Merge the nodes that compute the same thing.

onnx-ir's pass looks at the main graph alone, tells equal constants apart, and merges operators of
other domains, which may be random.
"""

from collections.abc import Hashable

import onnx_ir as ir

from fusion.passes.contents import SMALL, contents_of
from fusion.passes.editing import bypass, constant_tensor, graphs, remove, subgraphs
from fusion.passes.wiring import redirect

RANDOM_OPERATORS = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)
# A merged layer has two readers and absorbs neither; runtimes match a quantized operator by its own pair.
_KEPT_APART = frozenset(
    {*RANDOM_OPERATORS, "Dropout", "Conv", "ConvTranspose", "QuantizeLinear", "DequantizeLinear"}
)


def merge_duplicates(model: ir.Model) -> bool:
    changed = False
    for graph in graphs(model.graph):
        seen: dict[Hashable, ir.Node] = {}
        for node in graph:
            if node.op_type not in _KEPT_APART and node.domain == "" and not subgraphs(node):
                first = seen.setdefault(_signature(node), node)
                changed |= first is not node and _merge(node, first)
    return changed


def _signature(node: ir.Node) -> Hashable:
    if (
        len(node.outputs) == 1
        and (sizes := contents_of(node.outputs[0])) is not None
        and sizes.dtype == object
        and None not in sizes
    ):
        # The same sizes, from whichever tensors they were measured.
        return node.outputs[0].dtype, sizes.shape, tuple(sizes.flat)
    inputs = tuple(_tensor_key(tensor) if (tensor := constant_tensor(each)) else each for each in node.inputs)
    attributes = frozenset(
        # As text, -0.0 is not 0.0.
        (each.name, _tensor_key(each.value) if each.type == ir.AttributeType.TENSOR else repr(each.value))
        for each in node.attributes.data.values()
    )
    return node.op_type, inputs, attributes, tuple(bool(output.name) for output in node.outputs)


def _tensor_key(tensor: ir.TensorProtocol) -> Hashable:
    if tensor.size > SMALL or tensor.dtype == ir.DataType.STRING:
        return id(tensor)
    return tensor.dtype, tuple(tensor.shape.numpy()), tensor.tobytes()


def _merge(node: ir.Node, first: ir.Node) -> bool:
    if len(node.outputs) == 1:
        return bypass(node, first.outputs[0])
    if any(output.is_graph_output() for output in node.outputs):
        return False
    for old, new in zip(node.outputs, first.outputs, strict=True):
        redirect(old, new)
    remove(node)
    return True
