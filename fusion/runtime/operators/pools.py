"""MaxPool, AveragePool and LpPool."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from fusion.errors import UnsupportedError, UsageError
from fusion.graph.reading import dtype_of
from fusion.graph.sizes import dims_of, lengths
from fusion.graph.windows import read_pool
from fusion.kernels import reductions
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Kernel
from fusion.kernels.pool import SPATIAL_AXES, Pool
from fusion.kernels.tensor import Tensor
from fusion.runtime.operators.base import Operator, required
from fusion.targets import Target


class WindowedPool(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        window = read_pool(node)
        if window.rank > len(SPATIAL_AXES):
            raise UnsupportedError(f"it pools over more than {len(SPATIAL_AXES)} axes")
        if any(each.uses() or each.is_graph_output() for each in node.outputs[1:]):
            raise UnsupportedError("no kernel finds the indices of the maxima")
        reduction = {"MaxPool": reductions.MAX, "AveragePool": reductions.MEAN}.get(node.op_type)
        reduction = reduction or reductions.norm(node.attributes.get_int("p", 2))
        counts_pads = bool(node.attributes.get_int("count_include_pad"))
        self._rounds_up = bool(node.attributes.get_int("ceil_mode"))
        counts_overhang = opset < 19 and not self._rounds_up  # ONNX Runtime has another kernel for those.
        self._pool = Pool(reduction, dtype_of(node.inputs[0]), window, counts_pads, counts_overhang)
        if dispute := self._dispute():
            raise UnsupportedError(f"runtimes disagree on {dispute}")

    def _dispute(self) -> str | None:
        window = self._pool.window
        size = (lengths(dims_of(self.inputs[0])) or ())[2:]
        size = size if len(size) == window.rank else (None,) * window.rank
        if window.may_skip_start(size):
            return "auto_pad with a stride far beyond the window"
        if window.extents == window.kernel:
            return None
        if window.auto_pad != "NOTSET":
            return "dilations with auto_pad"
        if self._rounds_up and self._pool.counts_pads:
            return "dilations with ceil_mode and count_include_pad"
        axes = zip(size, window.dilations, window.pads, strict=False)
        if any(before and (length or 1) < dilation for length, dilation, before in axes):
            return "a dilated window that may hold nothing but padding"
        return None

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [self._pool.kernel]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x], window = required(inputs, 1), self._pool.window
        if x.rank != window.rank + 2:
            raise UsageError(f"an input of shape {x.shape} does not fit the window {window.kernel}")
        size = tuple(window.pooled_size(x.shape[2:], self._rounds_up))
        if min(size) < 0 or 0 in x.shape[2:]:
            raise UsageError(f"an input of shape {x.shape} is smaller than the window {window.extents}")
        y = builder.result((*x.shape[:2], *size), x.dtype)
        if y.size:
            builder.launch(self._pool.launch(x, y))
        return [y]
