"""DynamicQuantizeLinear, once `passes/quantized` has left its first output to a QuantizeLinear."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from fusion.errors import UnsupportedError
from fusion.graph.quantizers import is_range
from fusion.kernels import ranges
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor
from fusion.runtime.operators.base import Operator, required
from fusion.targets import Target


class FindRange(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        if not is_range(node):
            raise UnsupportedError("it does not have its three outputs")

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [ranges.KERNEL]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x] = required(inputs, 1)
        return [Tensor.empty((0,), np.uint8), *ranges.emit_range(builder, x).values()]
