"""Tensors whose values are produced when asked for, and not kept."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from fusion.errors import ModelError
from fusion.files import limits
from fusion.files.sources import Source
from fusion.graph.editing import SparseTensor, is_sparse

LARGE_BYTES = 1024
"""Smaller tensors, such as shapes and axes, stay in the graph, where shape inference reads them."""
_CHUNK_BYTES = 8 << 20


def is_large(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= LARGE_BYTES


def _description(like: ir.TensorProtocol) -> dict[str, Any]:
    return {
        "dtype": like.dtype,
        "shape": ir.Shape(like.shape.numpy(), frozen=True),
        "name": like.name,
        "doc_string": like.doc_string,
        "metadata_props": dict(like.metadata_props),
    }


def alias(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A tensor with the same values, which can be renamed without touching the first."""
    if isinstance(tensor, StoredTensor):
        return StoredTensor(tensor, tensor.source, tensor.offset)
    if is_sparse(tensor):
        return sparse_tensor(tensor, tensor.proto)
    return ir.LazyTensor(lambda: tensor, **_description(tensor))


def placeholder(like: ir.TensorProtocol, location: str, offset: int) -> ir.ExternalTensor:
    return ir.ExternalTensor(location, offset, like.nbytes, **_description(like))


def chunks(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    """The raw data, a part at a time where it comes from a file."""
    if isinstance(tensor, StoredTensor):
        for done in range(0, tensor.nbytes, _CHUNK_BYTES):
            yield tensor.source.read(tensor.offset + done, min(_CHUNK_BYTES, tensor.nbytes - done))
        return
    content = tensor.tobytes()
    if len(content) != tensor.nbytes:
        raise ModelError(f"tensor {tensor.name!r} holds {len(content)} bytes and needs {tensor.nbytes}")
    yield content


class _Layout(NamedTuple):
    dtype: ir.DataType
    shape: ir.Shape
    size: int
    nbytes: int


@functools.lru_cache(maxsize=1024)
def _layout(data_type: int, *dims: int) -> _Layout:
    dtype, size = ir.DataType(data_type), math.prod(dims)
    return _Layout(dtype, ir.Shape(dims, frozen=True), size, (size * dtype.bitwidth + 7) // 8)


class InlineTensor(ir.serde.TensorProtoTensor):
    """Numbers in a proto. onnx-ir's class builds its type and shape anew whenever a pass asks."""

    __slots__ = ("_layout",)

    def __init__(self, proto: onnx.TensorProto) -> None:
        super().__init__(proto)
        self._layout = _layout(proto.data_type, *proto.dims[:])
        # onnx-ir has its own copy of these, and would write both.
        proto.ClearField("metadata_props")

    @property
    def dtype(self) -> ir.DataType:  # type: ignore[override]
        return self._layout.dtype

    @property
    def shape(self) -> ir.Shape:  # type: ignore[override]
        return self._layout.shape

    @property
    def size(self) -> int:
        return self._layout.size

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes


class StoredTensor(ir.LazyTensor):
    """Raw data in a model's file or in a data file."""

    def __init__(self, like: ir.TensorProtocol, source: Source, offset: int) -> None:
        super().__init__(functools.partial(_read, like, source, offset), **_description(like))
        self.source, self.offset = source, offset

    def tobytes(self) -> bytes:
        return self.source.read(self.offset, self.nbytes)


def _read(like: ir.TensorProtocol, source: Source, offset: int) -> ir.TensorProtocol:
    content, shape = source.read(offset, like.nbytes), like.shape.numpy()
    if like.dtype.bitwidth < 8:
        return ir.serde.TensorProtoTensor(
            onnx.TensorProto(data_type=like.dtype, dims=shape, raw_data=content)
        )
    return ir.Tensor(np.frombuffer(content, like.dtype.numpy()).reshape(shape), like.dtype)


def sparse_tensor(like: ir.TensorProtocol, proto: onnx.SparseTensorProto) -> SparseTensor:
    tensor = SparseTensor(functools.partial(_densify, like, proto), **_description(like))
    tensor.proto = proto
    return tensor


def _densify(like: ir.TensorProtocol, proto: onnx.SparseTensorProto) -> ir.TensorProtocol:
    if like.nbytes > limits.MAX_MESSAGE_BYTES:
        raise ModelError(f"sparse tensor {like.name!r} is over 2 GiB when dense, which is the limit")
    values, indices = (ir.serde.TensorProtoTensor(part).numpy() for part in (proto.values, proto.indices))
    dense = np.zeros(like.shape.numpy(), values.dtype)
    if indices.ndim == 1:
        dense.flat[indices] = values
    elif values.size:
        dense[tuple(indices.T)] = values
    return ir.Tensor(dense, like.dtype)
