"""The mean of each plane, from levels to levels. The layer before it then stores bytes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fusion.algebra.problems import Problem
from fusion.fusions.blocks import is_mean_of_planes
from fusion.fusions.chains import ORDINARY_SCALES
from fusion.fusions.protocol import Fusion, Match, Operation, Scope
from fusion.graph.editing import input_at, is_op, scalar, sole_reader
from fusion.graph.emitter import Emitter
from fusion.graph.quantizers import BYTES, Quantizer, dequantized_from, read_quantizer
from fusion.graph.reading import dtype_of
from fusion.graph.sizes import dims_of
from fusion.kernels import reductions
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Kernel
from fusion.kernels.reduce import Reduce, emit_reduction
from fusion.kernels.tensor import Tensor, Tensors
from fusion.targets import Target

_NUMBERS = ("x_scale", "x_zero", "y_scale", "y_zero")


@dataclass(frozen=True)
class IntegerMeanProblem(Problem):
    """It is its own only schedule."""

    kind = "mean"
    cost = 0.0
    dtype: str
    levels: str

    @property
    def chain(self) -> str:
        return "Dequantize+mean+Quantize"

    @functools.cached_property
    def reduce(self) -> Reduce:
        result = np.dtype(self.dtype)
        return Reduce(reductions.mean_of_levels(result), np.dtype(self.levels), result)

    @property
    def kernel(self) -> Kernel:
        return self.reduce.kernel


class IntegerMean(Fusion[IntegerMeanProblem, IntegerMeanProblem]):
    kind = IntegerMeanProblem.kind
    anchors = ("GlobalAveragePool", "ReduceMean")
    examples = (
        """(uint8[n, 20, h, 3] x) => (y)
            <float s = {0.02}, uint8 z = {121}, float t = {0.007}, int8 o = {-9}> {
            f = DequantizeLinear(x, s, z)  m = GlobalAveragePool(f)  y = QuantizeLinear(m, t, o) }""",
    )

    def match(self, node: ir.Node, scope: Scope) -> Match[IntegerMeanProblem] | None:
        if (found := between_quantizers(node)) is None or sole_reader(floats := found[0]) is not node:
            return None
        (_, x, y), first, last = found, floats.producer(), sole_reader(node.outputs[0])
        assert first and last
        numbers = zip(_NUMBERS, (x.scale, x.zero, y.scale, y.zero), strict=True)
        operands = {"x": x.x} | {role: each for role, each in numbers if each}
        problem = IntegerMeanProblem(dtype_of(last.outputs[0]).name, dtype_of(x.x).name)
        return Match("the mean ends there", [Operation(problem, operands, node, (first, node, last))])

    def protected(self, node: ir.Node, scope: Scope) -> Sequence[ir.Node]:
        return ()

    def reference(self, emitter: Emitter, operation: Operation[IntegerMeanProblem]) -> list[ir.Value]:
        operands = operation.operands
        floats = emitter.op("DequantizeLinear", [*map(operands.get, ("x", "x_scale", "x_zero"))])
        means = emitter.op("GlobalAveragePool", [floats])
        return [emitter.op("QuantizeLinear", [means, operands["y_scale"], operands["y_zero"]])]

    def schedules(
        self, problem: IntegerMeanProblem, target: Target, among: object = ()
    ) -> list[IntegerMeanProblem]:
        return [problem]

    def emit(
        self, builder: Builder, problem: IntegerMeanProblem, schedule: IntegerMeanProblem, tensors: Tensors
    ) -> list[Tensor]:
        x, numbers = (
            tensors["x"],
            [tensors[role].numpy().item() if role in tensors else 0 for role in _NUMBERS],
        )
        y = emit_reduction(builder, problem.reduce, x, (2, 3), parameters=numbers)
        return [y.view((*y.shape, 1, 1))]


def between_quantizers(node: ir.Node) -> tuple[ir.Value, Quantizer, Quantizer] | None:
    """Its input, and its quantizers, if it is such a mean and their parameters are plain numbers."""
    if (
        not is_mean_of_planes(node)
        or (floats := input_at(node, 0)) is None
        or len(dims_of(floats) or ()) != 4
    ):
        return None
    x, reader = dequantized_from(floats), sole_reader(node.outputs[0])
    if x is None or reader is None or not is_op(reader, "QuantizeLinear") or reader.graph is not node.graph:
        return None
    y, (low, high) = read_quantizer(reader), np.sqrt(ORDINARY_SCALES)  # Their ratio is to be ordinary.
    are_numbers = all(
        it.scale.dtype == ir.DataType.FLOAT and low < (scalar(it.scale) or 0) < high and not it.block_size
        for it in (x, y)
    )
    are_numbers &= scalar(y.zero) is not None and (x.zero is None or scalar(x.zero) is not None)
    are_bytes = x.x.dtype in BYTES and reader.outputs[0].dtype in BYTES
    return (floats, x, y) if are_numbers and are_bytes and floats.dtype == ir.DataType.FLOAT else None
