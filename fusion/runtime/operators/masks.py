"""Trilu and OneHot, which choose each element by its position: the elementwise kernel, on tables of those."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from fusion.errors import UsageError
from fusion.graph.reading import dtype_of, read_inputs
from fusion.kernels.builder import Builder, order_like
from fusion.kernels.elementwise import ElementwiseKernel
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor
from fusion.runtime.operators.base import Operator, axis_of, check_length, optional, required
from fusion.targets import Target

_POSITION, _INDEX = np.dtype(np.int32), np.dtype(np.int64)
_MAIN_DIAGONAL = Tensor.constant(np.zeros((), _INDEX))


class Trilu(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        dtype = dtype_of(node.inputs[0])
        name, comparison = ("Triu", ">=") if node.attributes.get_int("upper", 1) else ("Tril", "<=")
        choice = (dtype, f"x2 - x1 {comparison} x3 ? x0 : 0")
        self._chain = ElementwiseKernel(name, (dtype, _POSITION, _POSITION, _INDEX), (choice,))

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [self._chain.kernel]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x], diagonal = required(inputs, 1), optional(inputs, 1) or _MAIN_DIAGONAL
        if x.rank < 2 or diagonal.size != 1:
            raise UsageError(
                f"it takes matrices and one k, and not the shapes {x.shape} and {diagonal.shape}"
            )
        y = Tensor.empty(x.shape, x.dtype, order_like([x], x.rank))
        rows, columns = (_positions(y, axis) for axis in (y.rank - 2, y.rank - 1))
        builder.launch(self._chain.launch([x, rows, columns, diagonal.view(())], y))
        return [y]


class OneHot(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        index, _, dtype = map(dtype_of, read_inputs(node, "indices depth values").values())
        steps = ((_INDEX, "static_cast<long long>(x0)"), (dtype, "v0 == x1 || v0 == x2 ? x4 : x3"))
        self._chain = ElementwiseKernel(
            f"OneHot of {index}", (index, _POSITION, _POSITION, dtype, dtype), steps
        )

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [self._chain.kernel]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        indices, depth, values = required(inputs, 3)
        if depth.size != 1 or not 1 <= depth.numpy().item() < np.inf or values.shape != (2,):
            raise UsageError("its depth is not one positive number, or its values are not two")
        axis, length = axis_of(self.node, indices.rank + 1, -1), check_length(int(depth.numpy().item()))
        before, after = indices.shape[:axis], indices.shape[axis:]
        y = Tensor.empty((*before, length, *after), values.dtype)
        off, on = (values.narrow(0, each, 1) for each in range(2))
        positions = _positions(y, axis), _positions(y, axis, -length)
        builder.launch(self._chain.launch([indices.view((*before, 1, *after)), *positions, off, on], y))
        return [y]


def _positions(y: Tensor, axis: int, first: int = 0) -> Tensor:
    """Of each element of `y` along an axis."""
    numbers = np.arange(first, first + y.shape[axis], dtype=_POSITION)
    return Tensor.constant(numbers.reshape(len(numbers), *[1] * (y.rank - 1 - axis)))
