"""MatMul and Gemm, each one launch of the implicit GEMM."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fusion.algebra.epilogue import TENSOR_OPERANDS, Epilogue
from fusion.algebra.problems import ConvProblem, Window
from fusion.errors import ModelError, UsageError
from fusion.graph.editing import input_at
from fusion.kernels import conv, gemm
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor, ceil_div
from fusion.kernels.walk import vector_of
from fusion.runtime.operators.base import (
    broadcast_shape,
    dims_at_load,
    required,
    shared_dtype,
    stretched,
)
from fusion.runtime.operators.convolution import ConvLayer
from fusion.runtime.operators.tails import Columns, Tail, TailedOperator
from fusion.targets import Target

_Dims = tuple[int | None, ...]
_POINTWISE = Window((1, 1), (1, 1), (1, 1), (0, 0, 0, 0))
_TYPICAL_LENGTHS = (33, 1025)
"""Stand for a short and a long unknown axis. They are odd, so their variants write any width."""


class _ByMatrix:
    """Rows times one matrix of known size: a pointwise convolution, and tuned like one."""

    def __init__(self, dtype: str, rows: _Dims, depth: int, columns: int, epilogue: Epilogue) -> None:
        count = None if None in rows else math.prod(filter(None, rows))
        self._rows_are_images = len(rows) == 1
        batch, width = (count, 1) if self._rows_are_images else (1, count)
        self._layer = ConvLayer(
            ConvProblem(dtype, batch, depth, (1, width), columns, _POINTWISE, 1, epilogue)
        )

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return self._layer.kernels(target)

    def emit(self, builder: Builder, a: Tensor, b: Tensor, operands: Mapping[str, Tensor]) -> Tensor:
        rows, (depth, columns) = math.prod(a.shape[:-1]), b.shape

        def as_image(tensor: Tensor) -> Tensor:
            width = tensor.shape[-1]
            shape = (rows, 1, 1, width) if self._rows_are_images else (1, 1, rows, width)
            return builder.reshape(tensor, shape).permute((0, 3, 1, 2))

        arranged = {
            name: as_image(each) if name in TENSOR_OPERANDS else each for name, each in operands.items()
        }
        weights = b.permute((1, 0)).view((columns, depth, 1, 1))
        return builder.pixels(self._layer.emit(builder, as_image(a), weights, arranged))


class _Batched:
    """A matrix on the right for each on the left: the groups of a convolution.

    Any length may be unknown at load, so the depth is padded to whole vectors, and the variants are those
    of typical sizes.
    """

    def __init__(self, dtype: str, dims: _Dims, epilogue: Epilogue) -> None:
        """`dims` are the batch's, the rows, the columns and the depth."""
        self._dtype, self._epilogue, self._vector = dtype, epilogue, vector_of(np.dtype(dtype))
        batch = math.prod(dim or 1 for dim in dims[:-3])
        self._samples = [
            self._problem(batch, *(dim or each for dim in dims[-3:])) for each in _TYPICAL_LENGTHS
        ]
        self._variants = functools.cache(self._choose_variants)

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return self._variants(target).values()

    def emit(self, builder: Builder, a: Tensor, b: Tensor, operands: Mapping[str, Tensor]) -> Tensor:
        batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
        count, (rows, depth), columns = math.prod(batch), a.shape[-2:], b.shape[-1]
        problem = self._problem(count, rows, columns, depth)

        def stacked(tensor: Tensor) -> Tensor:
            height, padded = tensor.shape[-2], problem.channels // count
            tensor = tensor.broadcast_to((*batch, height, depth))
            view = tensor.reshape((count, height, depth))
            if view and depth == padded and view.moves_in_vectors(2, self._vector):
                return view
            return builder.dense(tensor, padded_to=padded).view((count, height, padded))

        def by_row(tensor: Tensor) -> Tensor:
            return tensor.view((count, rows, columns)).permute((1, 0, 2))

        arranged = {
            name: by_row(builder.dense(each))
            if name in TENSOR_OPERANDS
            else builder.dense(each.broadcast_to((count, columns)))
            for name, each in operands.items()
        }
        y = Tensor.empty((count, rows, columns), a.dtype)
        variants = self._variants(builder.target)
        schedule = conv.best(problem, builder.target, variants)
        x, weights = stacked(a).permute((1, 0, 2)), stacked(_transposed(b))
        launch = schedule.launch(problem, builder.target, x, weights, arranged, by_row(y))
        builder.launch(replace(launch, kernel=variants[schedule.variant]))
        return y

    def _problem(self, count: int, rows: int, columns: int, depth: int) -> ConvProblem:
        channels = count * max(ceil_div(depth, self._vector), 1) * self._vector
        return ConvProblem(
            self._dtype, 1, channels, (1, rows), count * columns, _POINTWISE, count, self._epilogue
        )

    def _choose_variants(self, target: Target) -> dict[conv.Schedule, Kernel]:
        best = {conv.best(each, target, gemm.variants(each, target)).variant: each for each in self._samples}
        return {variant: variant.kernel(sample, target) for variant, sample in best.items()}


class MatMul(TailedOperator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        self._dtype = shared_dtype(node)
        self._left, self._right = dims_at_load(node.inputs[0]), dims_at_load(input_at(node, 1))
        if not self._left or not self._right:
            raise ModelError("it multiplies a scalar")
        self.tail = Tail(node.outputs[0], {})

    def absorb(self, available: Collection[ir.Node]) -> Sequence[ir.Node]:
        if min(len(self._left), len(self._right)) < 2:
            return ()
        columns = Columns(self._right[-1] or 1, max(len(self._left), len(self._right)))
        return self.tail.grow(columns, available, addends=True)

    @functools.cached_property
    def _product(self) -> _ByMatrix | _Batched:
        left = self._left if len(self._left) > 1 else (1, *self._left)
        *batch, depth, columns = self._right if len(self._right) > 1 else (*self._right, 1)
        if depth and columns and not batch:
            return _ByMatrix(self._dtype.name, left[:-1], depth, columns, self.tail.epilogue)
        return _Batched(self._dtype.name, (*left[:-1], columns, depth), self.tail.epilogue)

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return self._product.kernels(target)

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        a, b, *operands = required(inputs, len(inputs))
        return [self._multiply(builder, a, b, dict(zip(self.tail.operands, operands, strict=True)))]

    def _multiply(self, builder: Builder, a: Tensor, b: Tensor, operands: Mapping[str, Tensor]) -> Tensor:
        left = a if a.rank > 1 else a.view((1, a.size))
        right = b if b.rank > 1 else b.view((b.size, 1))
        if left.shape[-1] != right.shape[-2]:
            raise UsageError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
        batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
        full = (*batch, left.shape[-2], right.shape[-1])
        shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ()))
        if 0 in full:
            return Tensor.empty(shape, a.dtype)
        fitted = {
            name: stretched(each, full)
            if name in TENSOR_OPERANDS
            else stretched(each.view((each.size,)), full[-1:])
            for name, each in operands.items()
        }
        return self._product.emit(builder, left, right, fitted).view(shape)


class Gemm(MatMul):
    """alpha * A B + beta * C. Both factors are arguments of the epilogue, in float32."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        if len(self._right) != 2:
            raise ModelError("its second input is not a matrix")
        flips_left, flips_right = (bool(node.attributes.get_int(name)) for name in ("transA", "transB"))
        self._flips = (flips_left and len(self._left) > 1, flips_right)
        self._left, self._right = (
            (*dims[:-2], dims[-1], dims[-2]) if flip else dims
            for dims, flip in zip((self._left, self._right), self._flips, strict=True)
        )
        alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
        c = input_at(node, 2) if beta else None
        is_weighted = alpha != 1 or (c is not None and beta != 1)
        operands = {}
        if c is not None:
            per_column, whole = ("shift", "residual") if is_weighted else ("bias", "z")
            operands[per_column if set(dims_at_load(c)[:-1]) <= {1} else whole] = c
        self.tail = Tail(node.outputs[0], operands, weights=(alpha, beta) if is_weighted else ())

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        a, b, *operands = required(inputs, len(inputs))
        a, b = (_transposed(each) if flip else each for each, flip in zip((a, b), self._flips, strict=True))
        return super().emit(builder, [a, b, *operands])


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.permute((*range(tensor.rank - 2), tensor.rank - 1, tensor.rank - 2))
