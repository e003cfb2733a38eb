"""The Einsums that do not become MatMuls: views, and those of other types than float32 and float16."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from fusion.algebra.types import FLOATS, MAX_RANK
from fusion.errors import UnsupportedError, UsageError
from fusion.graph.equations import Labels, read_equation
from fusion.graph.reading import shared_dtype
from fusion.kernels import contract
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor
from fusion.runtime.operators.base import Operator, required
from fusion.targets import Target


class Einsum(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        self._equation = equation = read_equation(node)
        self._dtype = shared_dtype(node)
        if self._dtype.name in FLOATS and not equation.is_view:
            raise UnsupportedError("it did not become a MatMul")
        if len(equation.operands) > 2:
            raise UnsupportedError(f"it multiplies more than two tensors of {self._dtype.name}")
        if len(equation.labels) - len(equation.result) > MAX_RANK:
            raise UnsupportedError(f"it sums more than {MAX_RANK} axes")

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return () if self._equation.is_view else [contract.kernel(self._dtype)]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        equation = self._equation
        operands = list(zip(required(inputs, len(inputs)), equation.operands, strict=True))
        lengths = dict.fromkeys(equation.labels, 1)
        for x, labels in operands:
            own = dict(zip(labels, x.shape, strict=True))
            for label, length in zip(labels, x.shape, strict=True):
                if length != own[label] or (length != 1 and lengths[label] not in (1, length)):
                    shapes = " and ".join(str(each.shape) for each, _ in operands)
                    raise UsageError(f"the shapes {shapes} do not fit its equation")
                lengths[label] = lengths[label] if length == 1 else length
        factors = [_spread(x, labels, lengths) for x, labels in operands]
        if equation.is_view:
            return factors
        y = Tensor.empty([lengths[label] for label in equation.result], self._dtype)
        builder.launch(contract.launch(factors, y))
        return [y]


def _spread(x: Tensor, labels: Labels, lengths: dict[str, int]) -> Tensor:
    """With an axis for each of `lengths`. A step along a diagonal is one along each of its axes."""
    strides = dict.fromkeys(lengths, 0)
    for label, length, stride in zip(labels, x.shape, x.strides, strict=True):
        strides[label] += stride * (length == lengths[label])
    return replace(x, shape=tuple(lengths.values()), strides=tuple(strides.values()))
