"""Reading a model. Its weights stay where they are until somebody asks for them."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from fusion.errors import ModelError
from fusion.files import impostors, skeleton, tensors, text, wire
from fusion.files.sources import DataFiles, FileSource, MemorySource, Source
from fusion.files.tensors import LARGE_BYTES, StoredTensor
from fusion.files.validation import validate

_logger = logging.getLogger(__name__)

_DATA_FILES = "fusion.data_files"
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_FLOAT_DATA = onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER


def load_model(path: str | os.PathLike[str]) -> ir.Model:
    """The model in a file: well-formed, within the limits and topologically sorted."""
    path = Path(path)
    try:
        if path.is_fifo():
            return load_bytes(path.read_bytes())
        if path.is_dir():
            raise ModelError("a folder, not an ONNX file")
        return _load_file(path)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error


def load_bytes(content: bytes) -> ir.Model:
    return _decode(content, MemorySource(content), DataFiles())


def load_proto(proto: onnx.ModelProto) -> ir.Model:
    """A model that shares nothing with `proto`."""
    private = onnx.ModelProto()
    private.CopyFrom(proto)
    text.mend(private)
    files = DataFiles()
    return _build(private, lambda tensor: _in_data_file(tensor, files), files)


def load_skeleton(proto: onnx.ModelProto, weights: Sequence[bytes | memoryview]) -> ir.Model:
    """Of a proto that it may keep, in which each external tensor's offset is an index into `weights`."""

    def resolve(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        return StoredTensor(tensor, MemorySource(weights[tensor.offset or 0]), 0)

    return _build(proto, resolve, DataFiles())


def copy_model(model: ir.Model) -> ir.Model:
    """A model that shares only the values of its weights with `model`.

    `model.clone()` also shares types and tensors, whose dtypes and names passes change.
    """
    files = files_of(model)
    weights: list[ir.TensorProtocol] = []

    def set_aside(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.ExternalTensor):
            weights.append(_in_data_file(tensor, files))
        elif tensors.is_large(tensor):
            weights.append(tensors.alias(tensor))
        else:
            return tensor
        return tensors.placeholder(tensor, skeleton.MARK, len(weights) - 1)

    proto = skeleton.serialize(model, set_aside)
    return _build(proto, lambda tensor: weights[tensor.offset or 0], files)


def files_of(model: ir.Model) -> DataFiles:
    """The files that `model` was loaded from."""
    return model.meta.get(_DATA_FILES) or DataFiles()


def _load_file(path: Path) -> ir.Model:
    """A writer replaces a model before its data. So if the model is still there, the data is its own."""
    while (source := FileSource(path)).size:
        try:
            with source.mapped(0, source.size) as mapping:
                model = _decode(mapping, source, DataFiles(path))
            if not source.is_replaced:
                return model
        except (ModelError, OSError):
            if not source.is_replaced:
                raise
    return load_bytes(b"")


def _decode(buffer: wire.Buffer, source: Source, files: DataFiles) -> ir.Model:
    def resolve(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        if tensor.location != skeleton.MARK:
            return _in_data_file(tensor, files)
        if tensor.length != tensor.nbytes:
            raise ModelError(f"the data of tensor {tensor.name!r} does not match its shape {tensor.shape}")
        return StoredTensor(tensor, source, tensor.offset or 0)

    try:
        return _build(_parse(buffer), resolve, files)
    except ModelError as error:
        if impostor := impostors.identify(buffer):
            raise ModelError(impostor) from error
        raise


def _parse(buffer: wire.Buffer) -> onnx.ModelProto:
    def without_weights(smallest: int) -> bytes:
        rewriter = wire.TensorRewriter(
            buffer, lambda field: field.end - field.payload >= smallest, lambda field: _detach(buffer, field)
        )
        return b"".join(piece for piece in rewriter.rewrite_model() if isinstance(piece, bytes))

    proto = onnx.ModelProto()
    try:
        encoded = without_weights(LARGE_BYTES)
        try:
            proto.ParseFromString(encoded)
        except DecodeError:
            # Protobuf does not say why. A walk through all of it finds nesting that is too deep.
            without_weights(0)
            raise
    except DecodeError as error:
        # Every writer starts with the IR version.
        if buffer[:1] != b"\x08":
            raise ModelError("not an ONNX model") from error
        if isinstance(error, wire.TruncatedError):
            raise ModelError(f"the file is truncated or corrupt ({len(buffer):,} bytes long)") from error
        raise ModelError("the file is corrupt, or not an ONNX model") from error
    if not text.is_utf8(proto):
        text.mend(proto)
    return proto


def _detach(buffer: wire.Buffer, message: wire.Field) -> list[wire.Piece]:
    """An encoded tensor with the position of its data in the place of the data."""
    for field in wire.fields(buffer, message.payload, message.end):
        if field.number in (_RAW_DATA, _FLOAT_DATA) and field.end - field.payload >= LARGE_BYTES:
            rest = buffer[message.payload : field.start] + buffer[field.end : message.end]
            tensor = onnx.TensorProto.FromString(rest)
            # Packed floats are byte for byte the raw data of a float tensor.
            is_raw = field.number == _RAW_DATA or tensor.data_type == onnx.TensorProto.FLOAT
            has_other_data = tensor.raw_data or tensor.float_data or tensor.data_location
            if is_raw and not has_other_data:
                tensor.ClearField("external_data")
                skeleton.refer(tensor, skeleton.MARK, field.payload, field.end - field.payload)
                return [tensor.SerializeToString()]
            break
    return [buffer[message.payload : message.end]]


def _in_data_file(tensor: ir.ExternalTensor, files: DataFiles) -> StoredTensor:
    location, offset = os.fsdecode(tensor.location), tensor.offset or 0
    source = files.open(location, os.fspath(tensor.base_dir))
    if offset < 0 or (tensor.length or tensor.nbytes) != tensor.nbytes:
        raise ModelError(
            f"the external data of tensor {tensor.name!r} does not match its shape {tensor.shape}"
        )
    if source.read(0, min(source.size, len(impostors.LFS_POINTER))) == impostors.LFS_POINTER:
        raise ModelError(f"the external data file {location!r} is a Git LFS pointer; run `git lfs pull`")
    if offset + tensor.nbytes > source.size:
        raise ModelError(
            f"the external data file {location!r} is truncated: it ends before {tensor.name!r} does"
        )
    return StoredTensor(tensor, source, offset)


def _build(
    proto: onnx.ModelProto, resolve: Callable[[ir.ExternalTensor], ir.TensorProtocol], files: DataFiles
) -> ir.Model:
    is_sorted = validate(proto)
    if proto.training_info:
        _logger.warning("the model's training_info is dropped")
    model = skeleton.deserialize(proto, resolve)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        if "ai.onnx" in graph.opset_imports:
            graph.opset_imports.setdefault("", graph.opset_imports.pop("ai.onnx"))
        if not is_sorted:
            graph.sort()
    model.meta[_DATA_FILES] = files
    return model
