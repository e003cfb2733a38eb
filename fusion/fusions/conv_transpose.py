"""ConvTranspose and its epilogue, as an ordinary convolution that multiplies no inserted zeros.

With stride s, output position q * s + p gets the taps p, p + s, p + 2s... of inputs q, q - 1, q - 2...
So each phase p is a convolution of stride 1, and all phases together are one with s times the filters.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fusion.algebra.epilogue import Epilogue
from fusion.algebra.problems import LayerProblem, PhasedProblem, Window
from fusion.algebra.types import FLOATS
from fusion.errors import ModelError, UnsupportedError, UsageError
from fusion.fusions.epilogues import match_epilogue, write_epilogue
from fusion.fusions.protocol import Fusion, Match, Operation, Scope
from fusion.graph.affine import Channels
from fusion.graph.editing import constant_tensor
from fusion.graph.emitter import Emitter
from fusion.graph.reading import check_types, known_dims, read_inputs, shared_dtype
from fusion.graph.sizes import dims_of
from fusion.graph.windows import read_window
from fusion.kernels import conv, lookups
from fusion.kernels.builder import Builder
from fusion.kernels.conv import ConvSchedule, Schedules
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor, Tensors, ceil_div
from fusion.targets import Target


@dataclass(frozen=True, kw_only=True)
class ConvTransposeProblem(LayerProblem):
    kind, operator = "conv-transpose", "ConvTranspose"
    output_padding: tuple[int, ...]
    asked_size: tuple[int, ...]
    """The node's `output_shape`, if it has one."""

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.channels, self.filters // self.groups, *self.window.kernel)

    @functools.cached_property
    def output_shape(self) -> tuple[int, ...]:
        return (self.input_shape[0], self.filters, *(length for _, length in self._crops()))

    @property
    def taps(self) -> tuple[int, ...]:
        """Of one phase."""
        return tuple(map(ceil_div, self.window.extents, self.window.strides))

    def as_convolution(self) -> PhasedProblem:
        window, ones = self.window, (1,) * self.window.rank
        # The convolution must reach the last position kept. An output_shape may ask for a stride more.
        ends = (0,) * window.rank if self.asked_size else window.pads[window.rank :]
        axes = zip(window.extents, self.output_padding, ends, window.strides, strict=True)
        reaches = [ceil_div(max(extent + extra - end, 1), stride) for extent, extra, end, stride in axes]
        after = reaches if self.asked_size else [each - 1 for each in reaches]
        phases = Window(self.taps, ones, ones, (*(taps - 1 for taps in self.taps), *after))
        layer = (self.dtype, self.batch, self.channels, self.size, self.filters * math.prod(window.strides))
        crops = ((0, 1), *self._crops())[-2:] if self.is_static else ()
        return PhasedProblem(*layer, phases, self.groups, self.epilogue, (1, *window.strides)[-2:], crops)

    def _crops(self) -> Iterable[tuple[int, int]]:
        """Along each axis, the first position of the full result that is kept, and how many are."""
        window = self.window
        for axis, length in enumerate(self.input_shape[2:]):
            full = (length - 1) * window.strides[axis] + window.extents[axis] + self.output_padding[axis]
            if not self.asked_size and window.auto_pad == "NOTSET":
                yield window.pads[axis], full - sum(window.pads[axis :: window.rank])
            else:
                kept = self.asked_size[axis] if self.asked_size else length * window.strides[axis]
                excess = max(full - kept, 0)
                yield excess // 2 if window.auto_pad == "SAME_UPPER" else excess - excess // 2, kept


class ConvTranspose(Fusion[ConvTransposeProblem, ConvSchedule]):
    kind = ConvTransposeProblem.kind
    anchors = ("ConvTranspose",)
    examples = (
        """(float[n, 8, 5, 7] x, float[8, 12, 4, 3] W, float[12] B) => (y) {
            t = ConvTranspose<strides = [2, 3], pads = [1, 0, 2, 1]>(x, W, B)  y = HardSwish(t) }""",
        """(float[2, 8, 6] x, float[8, 4, 3] W) => (y) {
            t = ConvTranspose<pads = [2, 0], group = 2>(x, W)  a = Relu(t)  y = Add(a, x) }""",
    )

    def match(self, node: ir.Node, scope: Scope) -> Match[ConvTransposeProblem]:
        layer = self.read(node)
        channels = Channels(layer.problem.filters, len(layer.problem.size) + 2)
        return match_epilogue(layer, channels, with_bias=True)

    def read(self, node: ir.Node) -> Operation[ConvTransposeProblem]:
        check_types(node, FLOATS)
        operands = read_inputs(node, "x weights", "bias")
        dims = known_dims(operands["weights"])
        if len(dims) < 3 or not all(dims):
            raise UnsupportedError("its weights are empty, or their shape is unknown")
        channels, filters, *kernel = filter(None, dims)
        groups, window = node.attributes.get_int("group", 1), read_window(node, tuple(kernel))
        padding = tuple(node.attributes.get_ints("output_padding") or (0,) * window.rank)
        asked = tuple(node.attributes.get_ints("output_shape") or ())[-window.rank :]
        batch, _, *size = known_dims(operands["x"]) if dims_of(operands["x"]) else (None,) * len(dims)
        if groups < 1 or channels % groups or {len(padding), len(asked or size), len(size)} != {window.rank}:
            raise ModelError("its input, group, output_padding or output_shape does not fit its weights")
        if window.auto_pad != "NOTSET" and any(map(int.__gt__, window.strides, window.extents)):
            raise UnsupportedError("runtimes disagree on auto_pad with a stride beyond the window")
        layer = (shared_dtype(node).name, batch, channels, tuple(size), filters * groups, window, groups)
        epilogue = Epilogue(bias="bias" in operands)
        problem = ConvTransposeProblem(*layer, epilogue, output_padding=padding, asked_size=asked)
        return Operation(problem, operands, node, (node,))

    def reference(self, emitter: Emitter, operation: Operation[ConvTransposeProblem]) -> list[ir.Value]:
        problem, operands = operation.problem, operation.operands
        y = emitter.op("ConvTranspose", [operands["x"], operands["weights"]], self.attributes(operation))
        return [write_epilogue(emitter, y, problem.epilogue, operands, problem.dtype, problem.window.rank)]

    def schedules(self, problem: ConvTransposeProblem, target: Target, among: Schedules = ()) -> Schedules:
        return conv.schedules(problem.as_convolution(), target, among)

    def samples(self, problem: ConvTransposeProblem) -> Iterable[PhasedProblem]:
        return conv.samples(problem.as_convolution())

    def helpers(self, operation: Operation[ConvTransposeProblem]) -> Iterable[Kernel]:
        is_packed_once = constant_tensor(operation.operands["weights"]) is not None
        return [] if is_packed_once else [lookups.remap_kernel(np.dtype(operation.problem.dtype))]

    def emit(
        self,
        builder: Builder,
        problem: ConvTransposeProblem,
        schedule: ConvSchedule,
        tensors: Tensors,
    ) -> list[Tensor]:
        weights, phased = tensors["weights"], problem.as_convolution()
        reach = zip(phased.crops[::-1], phased.phases[::-1], phased.output_shape[:1:-1], strict=False)
        if any(start + length > stride * computed for (start, length), stride, computed in reach):
            raise UsageError(f"an input of shape {problem.input_shape} does not fit its output_shape")
        how = ("phases", problem.groups, problem.window)
        packed = builder.derived(weights, how, functools.partial(_by_phase, builder, problem, weights))
        y = builder.result(problem.output_shape, weights.dtype)
        return [schedule.emit(builder, {**tensors, "weights": packed}, y)]


def _by_phase(builder: Builder, problem: ConvTransposeProblem, weights: Tensor) -> Tensor:
    """[(group, phases..., filter), channel, taps...]"""
    window, rank, groups = problem.window, problem.window.rank, problem.groups
    tables = {}
    for axis, (stride, taps) in enumerate(zip(window.strides, problem.taps, strict=True)):
        offsets = np.arange(stride)[:, None] + np.arange(taps)[::-1] * stride
        tap, between = np.divmod(offsets.reshape(-1), window.dilations[axis])
        tables[2 + axis] = np.where((between == 0) & (tap < window.kernel[axis]), tap, -1)
    channels, filters = weights.shape[0] // groups, weights.shape[1]
    pairs = (each for pair in zip(window.strides, problem.taps, strict=True) for each in pair)
    split = builder.remapped(weights, tables, is_result=False).view((groups, channels, filters, *pairs))
    arranged = split.permute((0, *range(3, split.rank, 2), 2, *range(4, split.rank, 2), 1))
    flat = builder.dense(arranged).view((problem.as_convolution().filters, *problem.taps, channels))
    return flat.permute((0, rank + 1, *range(1, rank + 1)))
