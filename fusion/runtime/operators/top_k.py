"""TopK, with which a detector that needs no non-maximum suppression picks its boxes."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from fusion.errors import UsageError
from fusion.graph.reading import dtype_of
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor
from fusion.kernels.top_k import Selection
from fusion.runtime.operators.base import Operator, axis_of, optional, required
from fusion.targets import Target


class TopK(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        self._selection = Selection(dtype_of(node.inputs[0]), bool(node.attributes.get_int("largest", 1)))

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [self._selection.kernel]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x] = required(inputs, 1)
        axis = axis_of(self.node, x.rank, -1)
        length, k = x.shape[axis], self._k(optional(inputs, 1))
        if not 0 <= k <= length:
            raise UsageError(f"axis {axis} of an input of shape {x.shape} has no {k} elements to choose")
        shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
        if 0 in shape:
            return [Tensor.empty(shape, x.dtype), Tensor.empty(shape, np.int64)]
        order = [*range(axis), *range(axis + 1, x.rank), axis]
        rows = builder.dense(x, order).permute(order)
        launches, *results = self._selection.launches(rows.view((x.size // length, length)), k)
        for launch in launches:
            builder.launch(launch)
        back = [order.index(each) for each in range(x.rank)]
        return [each.view((*rows.shape[:-1], k)).permute(back) for each in results]

    def _k(self, given: Tensor | None) -> int:
        """An attribute up to opset 9."""
        k = self.node.attributes.get_int("k") if given is None or given.size != 1 else given.numpy().item()
        if k is None:
            raise UsageError("its k is not one number")
        return int(k)
