"""Between ir.Model and ModelProto, with weights travelling apart and nothing lost on the way.

A skeleton is a ModelProto in which placeholders stand for some tensors. They are written as external
data, so that onnx-ir carries them unread. What onnx-ir cannot hold (sparse tensors, map types) is
disguised on the way in and restored on the way out.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import TypeAlias

import onnx
import onnx_ir as ir

from fusion.errors import ModelError
from fusion.files import tensors, value_info
from fusion.files.tensors import InlineTensor, sparse_tensor
from fusion.graph.editing import is_sparse

MARK = f"fusion-{os.urandom(16).hex()}"
"""The location of a placeholder. No file can forge it, and none is written with it."""
_SPARSE_MARK = f"{MARK}-sparse"
_MAP_TYPE_KEY = "fusion.map_type"

Exchange: TypeAlias = Callable[[ir.TensorProtocol], ir.TensorProtocol]
_Holder: TypeAlias = ir.Value | tuple[ir.Node, ir.Attr]
_HOLDING_TYPES = (ir.AttributeType.TENSOR, ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)

# Serializing swaps a model's tensors and types for a moment, and threads may share the model.
_serializing = threading.RLock()


@contextlib.contextmanager
def _as_model_errors() -> Iterator[None]:
    """onnx-ir wraps a fault once for each level of the graph; the innermost names it."""
    try:
        yield
    except (ir.serde.SerdeError, TypeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, UnicodeDecodeError | UnicodeEncodeError):
            raise ModelError(f"the text {cause.object[:100]!r} is not UTF-8") from error
        summary = str(cause).partition("\n")[0][:200]
        raise ModelError(f"the model is malformed or unsupported: {summary}") from error


@_as_model_errors()
def serialize(model: ir.Model, exchange: Exchange = lambda tensor: tensor) -> onnx.ModelProto:
    """`model` as a proto, with `exchange(tensor)` in the place of each dense tensor."""
    sparse: list[onnx.SparseTensorProto] = []

    def disguise(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not is_sparse(tensor):
            return exchange(tensor)
        sparse.append(tensor.proto)
        return tensors.placeholder(tensor, _SPARSE_MARK, len(sparse) - 1)

    with _serializing, _exchanged(model, disguise), value_info.set_aside(model.graph) as described:
        proto = ir.serde.serialize_model(model)
    _restore_map_types(proto.graph)
    value_info.write(described, proto.graph)
    if sparse:
        _restore_sparse(proto, sparse)
    return proto


@_as_model_errors()
def deserialize(
    proto: onnx.ModelProto, resolve: Callable[[ir.ExternalTensor], ir.TensorProtocol]
) -> ir.Model:
    """The model of a proto that it may keep and alter. `resolve` gives the tensor behind an external one."""
    sparse = _disguise_sparse(proto)
    _disguise_map_types(proto.graph)

    def adopt(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.serde.TensorProtoTensor):
            return InlineTensor(tensor.raw)
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        is_marked = tensor.location == _SPARSE_MARK
        return sparse_tensor(tensor, sparse[tensor.offset or 0]) if is_marked else resolve(tensor)

    model = ir.serde.deserialize_model(proto)
    for tensor, holder in _tensor_slots(model):
        _put(adopt(tensor), holder)
    return model


def refer(proto: onnx.TensorProto, location: str, offset: int, length: int | None = None) -> None:
    """Make a tensor without data an external one."""
    proto.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        if value is not None:
            proto.external_data.add(key=key, value=str(value))


def reference_of(proto: onnx.TensorProto) -> tuple[str | None, int]:
    """The location and offset of a placeholder."""
    entries = {entry.key: entry.value for entry in proto.external_data}
    return entries.get("location"), int(entries.get("offset", 0))


@contextlib.contextmanager
def _exchanged(model: ir.Model, exchange: Exchange) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for tensor, holder in _tensor_slots(model):
            if (other := exchange(tensor)) is not tensor:
                undo.callback(_put, tensor, holder)
                _put(other, holder)
        yield


def _tensor_slots(model: ir.Model) -> Iterator[tuple[ir.TensorProtocol, _Holder]]:
    """Each tensor of a model, and what holds it."""
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    for graph in graphs:
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None:
                yield tensor, value
        for node in graph:
            for attribute in tuple(node.attributes.data.values()):
                if attribute.type not in _HOLDING_TYPES or attribute.value is None:
                    continue
                if attribute.type == ir.AttributeType.TENSOR:
                    yield attribute.value, (node, attribute)
                elif attribute.type == ir.AttributeType.GRAPH:
                    graphs.append(attribute.value)
                else:
                    graphs.extend(attribute.value)


def _put(tensor: ir.TensorProtocol, holder: _Holder) -> None:
    if isinstance(holder, ir.Value):
        holder.const_value = tensor
        return
    node, attribute = holder
    if tensor is not attribute.value:
        attribute = ir.AttrTensor(attribute.name, tensor, doc_string=attribute.doc_string)
    node.attributes[attribute.name] = attribute


def _graphs_and_constants(model: onnx.ModelProto) -> tuple[list[onnx.GraphProto], list[onnx.AttributeProto]]:
    """All graphs, and the tensor attributes of all Constant nodes."""
    graphs, constants = [model.graph], []
    bodies = [model.graph.node, *(function.node for function in model.functions)]
    for body in bodies:
        for node in body:
            for attribute in node.attribute[:]:
                if attribute.HasField("t") or attribute.HasField("sparse_tensor"):
                    constants += [attribute] if node.op_type == "Constant" else []
                elif attribute.HasField("g"):
                    graphs.append(attribute.g)
                    bodies.append(attribute.g.node)
    return graphs, constants


def _disguise_sparse(model: onnx.ModelProto) -> list[onnx.SparseTensorProto]:
    found: list[onnx.SparseTensorProto] = []

    def disguise(sparse: onnx.SparseTensorProto, dense: onnx.TensorProto) -> None:
        dense.name, dense.data_type = sparse.values.name, sparse.values.data_type
        dense.dims.extend(sparse.dims)
        refer(dense, _SPARSE_MARK, len(found))
        found.append(onnx.SparseTensorProto.FromString(sparse.SerializeToString()))

    graphs, constants = _graphs_and_constants(model)
    for graph in graphs:
        for sparse in graph.sparse_initializer:
            disguise(sparse, graph.initializer.add())
    for attribute in constants:
        if attribute.HasField("sparse_tensor"):
            disguise(attribute.sparse_tensor, attribute.t)
            attribute.name, attribute.type = "value", onnx.AttributeProto.TENSOR
    return found


def _restore_sparse(model: onnx.ModelProto, originals: list[onnx.SparseTensorProto]) -> None:
    def restore(dense: onnx.TensorProto, sparse: onnx.SparseTensorProto) -> None:
        sparse.CopyFrom(originals[reference_of(dense)[1]])
        sparse.values.name = dense.name

    graphs, constants = _graphs_and_constants(model)
    for graph in graphs:
        for dense in graph.initializer:
            if reference_of(dense)[0] == _SPARSE_MARK:
                restore(dense, graph.sparse_initializer.add())
        names = {sparse.values.name for sparse in graph.sparse_initializer}
        for entries in (graph.initializer, graph.value_info):
            for index in reversed([index for index, entry in enumerate(entries) if entry.name in names]):
                del entries[index]
    for attribute in constants:
        if reference_of(attribute.t)[0] == _SPARSE_MARK:
            restore(attribute.t, attribute.sparse_tensor)
            attribute.ClearField("t")
            attribute.name, attribute.type = "sparse_value", onnx.AttributeProto.SPARSE_TENSOR


def _disguise_map_types(graph: onnx.GraphProto) -> None:
    """Classifiers that end in ZipMap have them."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.HasField("map_type") or value.type.sequence_type.elem_type.HasField("map_type"):
            value.metadata_props.add(key=_MAP_TYPE_KEY, value=value.type.SerializeToString().hex())
            value.ClearField("type")


def _restore_map_types(graph: onnx.GraphProto) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info):
        for index, entry in enumerate(value.metadata_props):
            if entry.key == _MAP_TYPE_KEY:
                value.type.ParseFromString(bytes.fromhex(entry.value))
                del value.metadata_props[index]
                break
