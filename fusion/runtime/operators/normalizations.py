"""Softmax and the normalizations that compute their own statistics."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from fusion.algebra.problems import Window
from fusion.errors import ModelError, UnsupportedError, UsageError
from fusion.graph.reading import dtype_of, shared_dtype
from fusion.graph.sizes import dims_of, lengths
from fusion.kernels import reductions
from fusion.kernels.builder import Builder, order_like
from fusion.kernels.elementwise import ElementwiseKernel
from fusion.kernels.kernel import Kernel
from fusion.kernels.pool import Pool
from fusion.kernels.reduce import Reduce, emit_reduction
from fusion.kernels.row_norm import RowNorm
from fusion.kernels.tensor import Tensor
from fusion.runtime.operators.base import Operator, axis_of, required
from fusion.targets import Target

_SINGLE = np.dtype(np.float32)


class RowNormalization(Operator):
    """Softmax, LogSoftmax, LayerNormalization and RMSNormalization, each in one launch."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        dtype = shared_dtype(node)
        if node.attributes.get_int("stash_type", 1) != ir.DataType.FLOAT:
            raise UnsupportedError("its statistics are not in float32")
        self._is_softmax = node.op_type.endswith("Softmax")
        roles = [role for role, value in zip(("x", "scale", "bias"), node.inputs, strict=False) if value]
        types = tuple((role, dtype.name) for role in (*roles, "y"))
        dims, axis = lengths(dims_of(node.inputs[0])) or (None,), node.attributes.get_int("axis")
        is_last = axis in (-1, len(dims) - 1) or (axis is None and opset >= 13)
        length = dims[-1] if is_last and len(node.outputs) == 1 else None
        self._norm = RowNorm(node.op_type, types, node.attributes.get_float("epsilon", 1e-5), length)

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [self._norm.kernel]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        x, *_ = required(inputs, 1 if self._is_softmax else 2)
        axis = axis_of(self.node, x.rank, 1 if self._is_softmax and self.opset < 13 else -1)
        # A row is the one axis in a recent Softmax, and otherwise all the axes from there on.
        end = axis + 1 if self._is_softmax and self.opset >= 13 else x.rank
        given = {role: each for role, each in zip(("x", "scale", "bias"), inputs, strict=False) if each}
        names = ("centres", "factors")[: len(self.outputs) - 1]
        statistics = {name: Tensor.empty(x.shape[:axis], _SINGLE) for name in names}
        y = self._norm.emit(builder, given, x.shape, range(axis, end), statistics)["y"]
        kept = x.shape[:axis] + (1,) * (x.rank - axis)
        return [y, *(each.view(kept) for each in statistics.values())]


class GroupNormalization(Operator):
    """And InstanceNormalization. Its rows are long and few, so its statistics get launches of their own."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        dtype = shared_dtype(node)
        self._mean = Reduce(reductions.MEAN, dtype, _SINGLE)
        self._variance = Reduce(reductions.MEAN_SQUARE, dtype, _SINGLE, is_centred=True)
        formula = "(x0 - x1) / sqrtf(x2 + p[0]) * x3 + x4"
        operands = (dtype, _SINGLE, _SINGLE, dtype, dtype)
        self._scaling = ElementwiseKernel("normalization", operands, ((dtype, formula),))

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [self._mean.kernel, self._variance.kernel, self._scaling.kernel]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        x, *affine = required(inputs, 3)
        _check_channels(x)
        batch, channels, *size = x.shape
        groups = self.node.attributes.get_int("num_groups", channels)
        if (
            groups < 1
            or channels % groups
            or any(each.shape not in ((channels,), (groups,)) for each in affine)
        ):
            raise UsageError(f"an input of shape {x.shape} does not fit its groups, scale and bias")
        grouped, ones = x.view((batch, groups, channels // groups, *size)), (1,) * len(size)
        axes = range(2, grouped.rank)
        mean = emit_reduction(builder, self._mean, grouped, axes)
        variance = emit_reduction(builder, self._variance, grouped, axes, mean)
        operands = [grouped, *(each.view((batch, groups, 1, *ones)) for each in (mean, variance))]
        operands += [each.view((groups, each.size // groups, *ones)) for each in affine]
        y = builder.result(x.shape, x.dtype, order_like([x], x.rank))
        epsilon = self.node.attributes.get_float("epsilon", 1e-5)
        builder.launch(self._scaling.launch(operands, y.view(grouped.shape), [epsilon]))
        return [y]


class LpNormalization(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        dtype, power = dtype_of(node.inputs[0]), node.attributes.get_int("p", 2)
        if power not in (1, 2):
            raise ModelError(f"its p is {power}")
        self._norm = Reduce(reductions.norm(power), dtype, _SINGLE)
        formula = "x1 == 0.0f ? 0.0f : x0 / x1"
        self._scaling = ElementwiseKernel("unit length", (dtype, _SINGLE), ((dtype, formula),))

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [self._norm.kernel, self._scaling.kernel]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x] = required(inputs, 1)
        axis = axis_of(self.node, x.rank, -1)
        norms = emit_reduction(builder, self._norm, x, [axis]).view(
            (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        )
        y = builder.result(x.shape, x.dtype, order_like([x], x.rank))
        builder.launch(self._scaling.launch([x, norms], y))
        return [y]


class LocalResponseNormalization(Operator):
    """A pool along the channels. It keeps the root of the sum of squares, which float16 can hold."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        attributes, dtype = node.attributes, dtype_of(node.inputs[0])
        size = attributes.get_int("size", 0)
        if size < 1:
            raise ModelError(f"its size is {size}")
        self._pool = Pool(reductions.L2, dtype, Window((size,), (1,), (1,), ((size - 1) // 2, size // 2)))
        formula = "x0 * powf(p[0] + p[1] * x1 * x1, -p[2])"
        self._scaling = ElementwiseKernel("LRN", (dtype, dtype), ((dtype, formula),))
        bias, alpha, beta = map(attributes.get_float, ("bias", "alpha", "beta"), (1.0, 1e-4, 0.75))
        self._parameters = (bias, alpha / size, beta)

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [self._pool.kernel, self._scaling.kernel]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        [x] = required(inputs, 1)
        _check_channels(x)
        pixels, y = builder.pixels(x), builder.result(x.shape, x.dtype)
        lines = (pixels.shape[0], 1, pixels.shape[1])
        norms, written = Tensor.empty(lines, x.dtype), builder.pixels(y)
        builder.launch(self._pool.launch(pixels.view(lines), norms))
        builder.launch(self._scaling.launch([pixels, norms.view(pixels.shape)], written, self._parameters))
        return [y]


def _check_channels(x: Tensor) -> None:
    if x.rank < 2:
        raise UsageError(f"an input of shape {x.shape} has no channels")
