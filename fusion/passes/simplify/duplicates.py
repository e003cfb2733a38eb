"""Merge the nodes that compute the same thing.

onnx-ir's pass looks at the main graph alone, tells equal constants apart, and merges operators of
other domains, which may be random.
"""

from collections.abc import Hashable

import onnx_ir as ir

from fusion.graph.contents import SMALL, contents_of
from fusion.graph.declarations import declares_more_than_is_proven
from fusion.graph.editing import NodeRewrite, bypass, constant_tensor, remove, subgraphs
from fusion.graph.wiring import redirect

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


def duplicate_merger() -> NodeRewrite:
    """For one walk, in which each node comes after those before it in its graph."""
    seen: dict[Hashable, ir.Node] = {}

    def merge(node: ir.Node) -> bool:
        if node.op_type in _KEPT_APART or node.domain != "" or subgraphs(node):
            return False
        first = seen.setdefault((node.graph, _signature(node)), node)
        return first is not node and _merge(node, first)

    return merge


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
    if any(map(declares_more_than_is_proven, first.outputs)):
        return False
    if len(node.outputs) == 1:
        return bypass(node, first.outputs[0])
    if any(output.is_graph_output() for output in node.outputs):
        return False
    for old, new in zip(node.outputs, first.outputs, strict=True):
        redirect(old, new)
    remove(node)
    return True
