"""Reading a node that anybody may have written.

`ModelError` means that the node is malformed; `UnsupportedError`, that too little is known of it.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.algebra.types import ANY, MAX_RANK
from fusion.errors import ModelError, UnsupportedError
from fusion.graph.editing import input_at
from fusion.graph.sizes import Lengths, dims_of, lengths


@contextlib.contextmanager
def checking_attributes() -> Iterator[None]:
    """onnx-ir raises TypeError for an attribute of another type than the one asked for."""
    try:
        yield
    except TypeError as error:
        raise ModelError(f"an attribute has the wrong type: {error}") from error


def read_inputs(node: ir.Node, required: str, optional: str = "") -> dict[str, ir.Value]:
    """The inputs that are present, by the names given with spaces between them."""
    names = [*required.split(), *optional.split()]
    if len(node.inputs) > len(names):
        raise ModelError(f"it has {len(node.inputs)} inputs, which is too many")
    found = {name: value for index, name in enumerate(names) if (value := input_at(node, index)) is not None}
    for name in required.split():
        if name not in found:
            raise ModelError(f"it lacks its input {name}")
    return found


def float_dtype_of(*values: ir.Value | None) -> np.dtype[Any]:
    """The type that all of `values` share."""
    for value in values:
        if value is not None and value.dtype:
            if not value.dtype.is_floating_point():
                raise ModelError(
                    f"it computes in {value.dtype.name.lower()}, which is no floating-point type"
                )
            return value.dtype.numpy()
    raise UnsupportedError("the type of its input is unknown")


def dtype_of(value: ir.Value | None) -> np.dtype[Any]:
    """Of a value that `check_types` has seen."""
    assert value is not None and value.dtype is not None
    return value.dtype.numpy()


def shared_dtype(node: ir.Node) -> np.dtype[Any]:
    """The type of all its inputs."""
    dtypes = {dtype_of(value) for value in node.inputs if value is not None}
    if len(dtypes) > 1:
        raise UnsupportedError(f"it mixes {' with '.join(sorted(each.name for each in dtypes))}")
    return dtypes.pop()


def known_dims(value: ir.Value | None) -> Lengths:
    dims = lengths(dims_of(value))
    if dims is None:
        raise UnsupportedError("the rank of its input is unknown")
    return dims


def check_types(node: ir.Node, first: tuple[str, ...]) -> None:
    """Whether kernels take its tensors. `first` lists the types for its first input."""
    if input_at(node, 0) is None or not node.outputs:
        raise ModelError("it lacks its input or its output")
    used = [each for each in node.outputs[1:] if each.uses() or each.is_graph_output()]
    for index, value in enumerate((*node.inputs, node.outputs[0], *used)):
        if value is None:
            continue
        if value.type is None or value.dtype is None:
            raise UnsupportedError(f"the type of {value.name!r} is unknown")
        if not isinstance(value.type, ir.TensorType):
            raise UnsupportedError(f"{value.name!r} is not a dense tensor")
        if _type_name(value.dtype) not in (ANY if index else first):
            raise UnsupportedError(f"it has no kernel for {_type_name(value.dtype)}")
        if len(dims_of(value) or ()) > MAX_RANK:
            raise UnsupportedError(f"{value.name!r} has more than {MAX_RANK} axes")


@functools.cache  # NumPy is slow to name a type.
def _type_name(dtype: ir.DataType) -> str:
    return dtype.name.lower() if dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED) else dtype.numpy().name
