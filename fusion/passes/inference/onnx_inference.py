"""ONNX's own inference, asked about one node at a time."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import onnx
import onnx_ir as ir

from fusion.graph.contents import numbers_of
from fusion.graph.sizes import Dim, Dims, Size, dims_of

Inferred: TypeAlias = tuple[ir.TypeProtocol | None, Dims | None]
"""For a sequence, the dimensions are those of each element."""

ML_DOMAIN = "ai.onnx.ml"
ELEMENT_RANK = "fusion.element_rank"
"""Under this key a sequence has the rank of all its elements, if that is proven."""
_FAILURES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


@dataclass(frozen=True)
class Question:
    """A node by itself, with what is known of its inputs. Its values are named by their places."""

    node: onnx.NodeProto
    types: dict[str, onnx.TypeProto]
    data: dict[str, onnx.TensorProto]
    symbols: dict[Size, str]

    @classmethod
    def of(cls, node: ir.Node) -> Self | None:
        """None if an input has no type."""
        given = {f"x{index}": value for index, value in enumerate(node.inputs) if value is not None}
        if any(value.type is None for value in given.values()):
            return None
        proto = onnx.NodeProto(
            op_type=node.op_type,
            domain=node.domain,
            input=["" if value is None else f"x{index}" for index, value in enumerate(node.inputs)],
            output=[f"y{index}" for index in range(len(node.outputs))],
            attribute=[ir.serde.serialize_attribute(each) for each in node.attributes.values()],
        )
        symbols: dict[Size, str] = {}
        types = {name: _type_proto(value, symbols) for name, value in given.items()}
        data = {
            name: onnx.numpy_helper.from_array(numbers, name)
            for name, value in given.items()
            if (numbers := numbers_of(value)) is not None
        }
        return cls(proto, types, data, symbols)


def ask_onnx(node: ir.Node, version: int) -> Sequence[Inferred]:
    """What ONNX can tell of each output, at a version of its domain. Empty if it knows nothing."""
    schema = find_schema(node.op_type, version, node.domain)
    if schema is None or (question := Question.of(node)) is None:
        return ()
    imports = [onnx.OperatorSetIdProto(domain=node.domain, version=version)]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, question.node, question.types, question.data, opset_imports=imports
        )
    except _FAILURES:
        return ()
    sizes = {name: size for size, name in question.symbols.items()}
    return [_read(found.get(name, onnx.TypeProto()), sizes) for name in question.node.output]


@functools.cache
def find_schema(op_type: str, version: int, domain: str = "") -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, min(version, 2**31 - 1), domain)
    except onnx.defs.SchemaError:
        return None


def _type_proto(value: ir.Value, symbols: dict[Size, str]) -> onnx.TypeProto:
    assert value.type is not None
    if (rank := value.meta.data.get(ELEMENT_RANK)) is not None:
        return onnx.helper.make_sequence_type_proto(_tensor_type(value.type.dtype, (None,) * rank))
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
        element = proto.sequence_type.elem_type
        dims = _read(element, {})[1] if element.HasField("tensor_type") else None
        return ir.serde.deserialize_type_proto_for_type(proto), dims
    tensor = proto.tensor_type
    dims = tuple(map(read_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
    return ir.TensorType(ir.DataType(tensor.elem_type)) if tensor.elem_type else None, dims
