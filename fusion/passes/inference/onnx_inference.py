"""ONNX's own inference, asked about one node at a time."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import onnx
import onnx_ir as ir

from fusion.graph.contents import numbers_of
from fusion.graph.sizes import Dim, Dims, Size, dims_of

Inferred: TypeAlias = tuple[ir.TypeProtocol | None, Dims | None]

_FAILURES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


def ask_onnx(node: ir.Node, version: int) -> Sequence[Inferred]:
    """What ONNX can tell of each output, at a version of its domain. Empty if it knows nothing."""
    if any(value is not None and value.type is None for value in node.inputs):
        return ()
    symbols: dict[Size, str] = {}
    types = [_type_proto(value, symbols) for value in node.inputs]
    attributes = [ir.serde.serialize_attribute(each) for each in node.attributes.values()]
    try:
        found = _ask_schema(node, types, attributes, version)
    except _FAILURES:
        return ()
    sizes = {name: size for size, name in symbols.items()}
    return [_read(each, sizes) for each in found]


@functools.cache
def find_schema(op_type: str, version: int, domain: str = "") -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, min(version, 2**31 - 1), domain)
    except onnx.defs.SchemaError:
        return None


def _ask_schema(
    node: ir.Node, types: list[onnx.TypeProto], attributes: list[onnx.AttributeProto], version: int
) -> list[onnx.TypeProto]:
    schema = find_schema(node.op_type, version, node.domain)
    if schema is None:
        return []
    inputs = ["" if value is None else f"x{index}" for index, value in enumerate(node.inputs)]
    outputs = [f"y{index}" for index in range(len(node.outputs))]
    proto = onnx.NodeProto(
        op_type=node.op_type, domain=node.domain, input=inputs, output=outputs, attribute=attributes
    )
    data = {
        name: onnx.numpy_helper.from_array(numbers)
        for name, value in zip(inputs, node.inputs, strict=True)
        if (numbers := numbers_of(value)) is not None
    }
    found = onnx.shape_inference.infer_node_outputs(
        schema,
        proto,
        {name: each for name, each in zip(inputs, types, strict=True) if name},
        data,
        opset_imports=[onnx.OperatorSetIdProto(domain=node.domain, version=version)],
    )
    return [found.get(name, onnx.TypeProto()) for name in outputs]


def _type_proto(value: ir.Value | None, symbols: dict[Size, str]) -> onnx.TypeProto:
    if value is None or value.type is None:
        return onnx.TypeProto()
    if not isinstance(value.type, ir.TensorType):
        proto = onnx.TypeProto()
        ir.serde.serialize_type_into(proto, value.type)
        return proto
    dims = dims_of(value)
    if dims is None:
        return _tensor_type(value.type.dtype, None)
    shape = (dim if isinstance(dim, int) else symbols.setdefault(dim, f"s{len(symbols)}") for dim in dims)
    return _tensor_type(value.type.dtype, tuple(shape))


_tensor_type = functools.lru_cache(maxsize=1024)(onnx.helper.make_tensor_type_proto)


def _read(proto: onnx.TypeProto, sizes: dict[str, Size]) -> Inferred:
    def read_dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        return sizes.get(dim.dim_param) or Size()

    if not proto.HasField("tensor_type"):
        is_container = proto.HasField("sequence_type") or proto.HasField("optional_type")
        # onnx-ir has no type for what ZipMap gives.
        if not is_container or proto.sequence_type.elem_type.HasField("map_type"):
            return None, None
        return ir.serde.deserialize_type_proto_for_type(proto), None
    tensor = proto.tensor_type
    dims = tuple(map(read_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
    return ir.TensorType(ir.DataType(tensor.elem_type)) if tensor.elem_type else None, dims
