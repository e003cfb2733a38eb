"""MaxPool, AveragePool and LpPool."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from fusion import ops
from fusion.errors import ModelError, UnsupportedError, UsageError
from fusion.kernels import reductions
from fusion.kernels.kernel import Kernel
from fusion.kernels.pool import SPATIAL_AXES, Pool
from fusion.kernels.tensor import Tensor, ceil_div
from fusion.runtime.builder import Builder
from fusion.runtime.operators.base import Operator, dtype_of, required
from fusion.targets import Target


class WindowedPool(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        kernel = tuple(node.attributes.get_ints("kernel_shape") or ())
        if min(kernel, default=0) < 1:
            raise ModelError(f"its kernel_shape is {list(kernel)}")
        if len(kernel) > len(SPATIAL_AXES):
            raise UnsupportedError(f"it pools over more than {len(SPATIAL_AXES)} axes")
        if any(each.uses() or each.is_graph_output() for each in node.outputs[1:]):
            raise UnsupportedError("no kernel finds the indices of the maxima")
        window = ops.read_window(node, kernel)
        reduction = {"MaxPool": reductions.MAX, "AveragePool": reductions.MEAN}.get(node.op_type)
        reduction = reduction or reductions.norm(node.attributes.get_int("p", 2))
        counts_pads = bool(node.attributes.get_int("count_include_pad"))
        self._pool = Pool(reduction, dtype_of(node.inputs[0]), window, counts_pads)
        is_explicit = node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        self._rounds_up = is_explicit and bool(node.attributes.get_int("ceil_mode"))
        if self._rounds_up and counts_pads and window.extents != kernel:
            raise UnsupportedError("runtimes disagree on dilations with ceil_mode and count_include_pad")

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [self._pool.kernel]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x], window = required(inputs, 1), self._pool.window
        if x.rank != window.rank + 2:
            raise UsageError(f"an input of shape {x.shape} does not fit the window {window.kernel}")
        size = self._output_size(x.shape[2:])
        if min(size) < 1 or 0 in x.shape[2:]:
            raise UsageError(f"an input of shape {x.shape} is smaller than the window {window.extents}")
        y = builder.result((*x.shape[:2], *size), x.dtype)
        builder.launch(self._pool.launch(x, y))
        return [y]

    def _output_size(self, size: tuple[int, ...]) -> Sequence[int]:
        window = self._pool.window
        if not self._rounds_up:
            return window.output_size(size)
        lengths = []
        for axis, length in enumerate(size):
            (before, after), stride = window.pads[axis :: window.rank], window.strides[axis]
            count = ceil_div(length + before + after - window.extents[axis], stride) + 1
            # A window that would start in the padding after the input does not count.
            lengths.append(count - ((count - 1) * stride >= length + before))
        return lengths
