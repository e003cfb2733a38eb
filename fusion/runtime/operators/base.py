"""The contract of an operator: a node, as launches."""

import abc
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from fusion.errors import UsageError
from fusion.graph.reading import checking_attributes
from fusion.kernels.arguments import INDEX_LIMIT
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor
from fusion.targets import Target


class Operator(abc.ABC):
    """Made once per node, when the model loads. Raises `UnsupportedError` then if it cannot run it."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        self.node, self.opset, self.inputs, self.outputs = node, opset, node.inputs, node.outputs

    def kernels(self, target: Target) -> Iterable[Kernel]:
        """All that `emit` may launch at any size, apart from the builder's copies."""
        return ()

    @abc.abstractmethod
    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """Runs once per input shape. Raises `UsageError` if the shapes do not fit the node."""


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
    with checking_attributes():
        axis = node.attributes.get_int("axis", default)
    return resolve_axes([axis], rank)[0]


def check_length(length: int) -> int:
    """For a length that comes from a model's values, before the host makes an array that long."""
    if not 0 <= length < INDEX_LIMIT:
        raise UsageError(f"its result would have a length of {length}, beyond what 32-bit indices allow")
    return length
