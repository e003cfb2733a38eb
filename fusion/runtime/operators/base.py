"""The contract of an operator: a node, as launches."""

import abc
from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from fusion.errors import UnsupportedError, UsageError
from fusion.graph.sizes import Lengths, dims_of, lengths
from fusion.kernels.arguments import INDEX_LIMIT
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor
from fusion.targets import Target


class Operator(abc.ABC):
    """Made once per node, when the model loads. Raises `UnsupportedError` then if it cannot run it."""

    fills_result: ClassVar[bool] = True
    """Whether what it takes from `Builder.result` is its output, which may then lie inside a Concat's."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        self.node, self.opset = node, opset

    @property
    def inputs(self) -> Sequence[ir.Value | None]:
        return self.node.inputs

    @property
    def outputs(self) -> Sequence[ir.Value]:
        return self.node.outputs

    def absorb(self, available: Collection[ir.Node]) -> Sequence[ir.Node]:
        """Takes over nodes that follow it, and returns them in order. Its inputs and outputs change."""
        return ()

    def kernels(self, target: Target) -> Iterable[Kernel]:
        """All that `emit` may launch at any size, apart from the builder's copies."""
        return ()

    @abc.abstractmethod
    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """Runs once per input shape. Raises `UsageError` if the shapes do not fit the node."""


def dtype_of(value: ir.Value | None) -> np.dtype[Any]:
    """Of a value that the catalog has checked."""
    assert value is not None and value.dtype is not None
    return value.dtype.numpy()


def shared_dtype(node: ir.Node) -> np.dtype[Any]:
    """The type of all its inputs."""
    dtypes = {dtype_of(value) for value in node.inputs if value is not None}
    if len(dtypes) > 1:
        raise UnsupportedError(f"it mixes {' with '.join(sorted(each.name for each in dtypes))}")
    return dtypes.pop()


def dims_at_load(value: ir.Value | None) -> Lengths:
    dims = lengths(dims_of(value))
    if dims is None:
        raise UnsupportedError("the rank of its input is unknown")
    return dims


def required(inputs: Sequence[Tensor | None], count: int) -> list[Tensor]:
    """The first `count` inputs."""
    present = [each for each in inputs[:count] if each is not None]
    if len(present) < count:
        raise UsageError(f"it needs {count} inputs")
    return present


def optional(inputs: Sequence[Tensor | None], index: int) -> Tensor | None:
    return inputs[index] if index < len(inputs) else None


def integers(node: ir.Node, name: str, given: Tensor | None) -> list[int] | None:
    """What was the attribute `name` in older opsets, and is the host operand `given` in newer ones."""
    numbers = node.attributes.get_ints(name) if given is None else given.numpy().reshape(-1).tolist()
    return None if numbers is None else list(numbers)


def resolve_axes(axes: Iterable[int], rank: int) -> list[int]:
    """Counted from the front."""
    axes = list(axes)
    if any(not -rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
        raise UsageError(f"its axes {axes} do not fit a tensor of rank {rank}")
    return [axis % rank for axis in axes]


def axis_of(node: ir.Node, rank: int, default: int) -> int:
    return resolve_axes([node.attributes.get_int("axis", default)], rank)[0]


def check_length(length: int) -> int:
    """For a length that comes from a model's values, before the host makes an array that long."""
    if not 0 <= length < INDEX_LIMIT:
        raise UsageError(f"its result would have a length of {length}, beyond what 32-bit indices allow")
    return length


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise UsageError(
            f"the shapes {' and '.join(str(tuple(each)) for each in shapes)} do not broadcast"
        ) from None


def stretched(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor`, broadcast to exactly `shape`."""
    if broadcast_shape(tensor.shape, shape) != tuple(shape):
        raise UsageError(f"the shape {tensor.shape} does not broadcast to {tuple(shape)}")
    return tensor.broadcast_to(shape)


def synthetic(array: np.ndarray[Any, Any]) -> ir.Value:
    """A constant that an operator derives at load and lists among its inputs. It is in no graph."""
    tensor = ir.Tensor(array)
    return ir.Value(type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)
