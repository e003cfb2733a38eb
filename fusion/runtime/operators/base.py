"""The contract of an operator: a node, as launches."""

import abc
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor
from fusion.runtime.builder import Builder
from fusion.targets import Target


class Operator(abc.ABC):
    """Made once per node, when the model loads. Raises `UnsupportedError` then if it cannot run it."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        self.node, self.opset = node, opset

    @property
    def inputs(self) -> Sequence[ir.Value | None]:
        return self.node.inputs

    @property
    def outputs(self) -> Sequence[ir.Value]:
        return self.node.outputs

    def kernels(self, target: Target) -> Iterable[Kernel]:
        """All that `emit` may launch at any size, apart from the builder's copies."""
        return ()

    @abc.abstractmethod
    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """Runs once per input shape. Raises `UsageError` if the shapes do not fit the node."""
