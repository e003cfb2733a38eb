"""ConvTranspose as an ordinary convolution and a pixel shuffle, which multiplies no inserted zeros.

With stride s, output position q * s + p gets the taps p, p + s, p + 2s... of inputs q, q - 1, q - 2...
So each phase p is a convolution of stride 1, and all phases together are one with s times the filters.
"""

import functools
import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from fusion.algebra.problems import ConvProblem, Window
from fusion.errors import ModelError, UnsupportedError, UsageError
from fusion.graph import ops
from fusion.graph.affine import Channels
from fusion.graph.editing import constant_tensor, input_at
from fusion.graph.sizes import dims_of
from fusion.kernels import lookups
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor, ceil_div, channels_last
from fusion.runtime.operators.base import dims_at_load, required, shared_dtype
from fusion.runtime.operators.convolution import ConvLayer
from fusion.runtime.operators.movement import remapped
from fusion.runtime.operators.tails import Tail, TailedOperator
from fusion.targets import Target


class ConvTranspose(TailedOperator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        dims = dims_at_load(input_at(node, 1))
        if len(dims) < 3 or not all(dims):
            raise UnsupportedError("its weights are empty, or their shape is unknown")
        self._weight_shape = tuple(filter(None, dims))
        self._groups = node.attributes.get_int("group", 1)
        self._window = window = ops.read_window(node, self._weight_shape[2:])
        self._extra = tuple(node.attributes.get_ints("output_padding") or (0,) * window.rank)
        self._asked = tuple(node.attributes.get_ints("output_shape") or ())[-window.rank :]
        if self._groups < 1 or self._weight_shape[0] % self._groups or len(self._extra) != window.rank:
            raise ModelError("its group or output_padding does not fit its weights")
        if window.auto_pad != "NOTSET" and any(map(int.__gt__, window.strides, window.extents)):
            raise UnsupportedError("runtimes disagree on auto_pad with a stride beyond the window")
        self._filters = self._weight_shape[1] * self._groups
        self._taps = tuple(map(ceil_div, window.extents, window.strides))
        bias = input_at(node, 2)
        self.tail = Tail(node.outputs[0], {} if bias is None else {"bias": bias})
        self._layer = self._make_layer()

    def absorb(self, available: Collection[ir.Node]) -> Sequence[ir.Node]:
        taken = self.tail.grow(Channels(self._filters, self._window.rank + 2), available, addends=False)
        self._layer = self._make_layer()
        return taken

    def kernels(self, target: Target) -> Iterable[Kernel]:
        is_packed_once = constant_tensor(self.node.inputs[1]) is not None
        packing = [] if is_packed_once else [lookups.remap_kernel(shared_dtype(self.node))]
        return [*self._layer.kernels(target), *packing]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        x, weights, *operands = required(inputs, len(inputs))
        if weights.shape != self._weight_shape or any(each.shape != (self._filters,) for each in operands):
            raise UsageError(
                f"its weights of shape {weights.shape} do not fit its bias, or their declaration"
            )
        how = ("phases", self._groups, self._window)
        packed = builder.derived(weights, how, functools.partial(self._weights_by_phase, builder, weights))
        repeated = {
            name: self._operand_by_phase(builder, each)
            for name, each in zip(self.tail.operands, operands, strict=True)
        }
        y = self._interleave(builder, self._layer.emit(builder, x, packed, repeated))
        for axis in range(self._window.rank):
            start, length = self._crop(axis, x.shape[2 + axis])
            if length < 1 or start + length > y.shape[2 + axis]:
                raise UsageError(f"an input of shape {x.shape} does not fit its pads or its output_shape")
            y = y.narrow(2 + axis, start, length)
        return [y]

    def _make_layer(self) -> ConvLayer:
        window, ones = self._window, (1,) * self._window.rank
        # The convolution must reach the last position kept. An output_shape may ask for a stride more.
        ends = (0,) * window.rank if self._asked else window.pads[window.rank :]
        after = [
            ceil_div(max(extent + extra - cropped, 1), stride) - (not self._asked)
            for extent, extra, cropped, stride in zip(
                window.extents, self._extra, ends, window.strides, strict=True
            )
        ]
        phases = Window(self._taps, ones, ones, (*(taps - 1 for taps in self._taps), *after))
        x = self.node.inputs[0]
        batch, _, *size = dims_at_load(x) if dims_of(x) else (None,) * (window.rank + 2)
        if len(size) != window.rank:
            raise ModelError("its input and its weights differ in rank")
        filters = self._filters * math.prod(window.strides)
        dtype, channels = shared_dtype(self.node).name, self._weight_shape[0]
        return ConvLayer(
            ConvProblem(
                dtype, batch, channels, tuple(size), filters, phases, self._groups, self.tail.epilogue
            )
        )

    def _weights_by_phase(self, builder: Builder, weights: Tensor) -> Tensor:
        """[(group, phases..., filter), channel, taps...]"""
        window, rank, groups = self._window, self._window.rank, self._groups
        tables = {}
        for axis, (stride, taps) in enumerate(zip(window.strides, self._taps, strict=True)):
            offsets = np.arange(stride)[:, None] + np.arange(taps)[::-1] * stride
            tap, between = np.divmod(offsets.reshape(-1), window.dilations[axis])
            tables[2 + axis] = np.where((between == 0) & (tap < window.kernel[axis]), tap, -1)
        channels, filters = weights.shape[0] // groups, weights.shape[1]
        pairs = (each for pair in zip(window.strides, self._taps, strict=True) for each in pair)
        split = remapped(builder, weights, tables).view((groups, channels, filters, *pairs))
        arranged = split.permute((0, *range(3, split.rank, 2), 2, *range(4, split.rank, 2), 1))
        flat = builder.dense(arranged).view((self._layer.problem.filters, *self._taps, channels))
        return flat.permute((0, rank + 1, *range(1, rank + 1)))

    def _operand_by_phase(self, builder: Builder, operand: Tensor) -> Tensor:
        groups, phases = self._groups, math.prod(self._window.strides)
        if phases == 1:
            return operand
        spread = operand.view((groups, 1, self._filters // groups)).broadcast_to(
            (groups, phases, self._filters // groups)
        )
        return builder.derived(
            operand, ("phases", groups, phases), lambda: builder.dense(spread).view((spread.size,))
        )

    def _interleave(self, builder: Builder, by_phase: Tensor) -> Tensor:
        strides, rank = self._window.strides, self._window.rank
        if set(strides) == {1}:
            return by_phase
        batch, _, *size = by_phase.shape
        split = by_phase.view((batch, self._groups, *strides, self._filters // self._groups, *size))
        pairs = (each for axis in range(rank) for each in (rank + 3 + axis, 2 + axis))
        source = split.permute((0, 1, rank + 2, *pairs))
        shape = (batch, self._filters, *map(int.__mul__, size, strides))
        y = Tensor.empty(shape, by_phase.dtype, channels_last(rank + 2))
        builder.copy(source, y.view(source.shape))
        return y

    def _crop(self, axis: int, length: int) -> tuple[int, int]:
        """The first position of the full result that is kept, and how many are."""
        window = self._window
        full = (length - 1) * window.strides[axis] + window.extents[axis] + self._extra[axis]
        if not self._asked and window.auto_pad == "NOTSET":
            before, after = window.pads[axis :: window.rank]
            return before, full - before - after
        kept = self._asked[axis] if self._asked else length * window.strides[axis]
        excess = max(full - kept, 0)
        return excess // 2 if window.auto_pad == "SAME_UPPER" else excess - excess // 2, kept
