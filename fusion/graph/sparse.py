"""Sparse initializers, for which onnx-ir has no kind of tensor."""

from typing import TypeGuard

import onnx
import onnx_ir as ir


class SparseTensor(ir.LazyTensor):
    """Dense to whoever reads it, and sparse again when saved."""

    proto: onnx.SparseTensorProto


def is_sparse(tensor: ir.TensorProtocol | None) -> TypeGuard[SparseTensor]:
    # `isinstance` is slow to say no of a class that derives from a protocol.
    return type(tensor) is SparseTensor
