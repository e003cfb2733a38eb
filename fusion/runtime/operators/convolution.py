"""Conv, plain or fused, in one launch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from fusion.algebra.epilogue import TENSOR_OPERANDS
from fusion.algebra.problems import ConvProblem
from fusion.errors import UsageError
from fusion.graph import ops
from fusion.kernels import conv
from fusion.kernels.builder import Builder, as_pixels
from fusion.kernels.depthwise import Depthwise
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor, channels_last
from fusion.runtime.operators.base import Operator
from fusion.targets import Target


class ConvLayer:
    """A convolution whose batch and size may be symbolic. Other operators that are GEMMs use it too."""

    def __init__(self, problem: ConvProblem) -> None:
        conv.check(problem)
        self.problem = problem
        # A picture changes layout anyway; a fourth channel of zeros makes each pixel one load.
        is_picture = (problem.channels, problem.groups) == (3, 1)
        self._computed = replace(problem, channels=4) if is_picture else problem

    def kernels(self, target: Target) -> Iterable[Kernel]:
        if self.problem.is_static:
            problem = self._computed.as_2d()
            return [conv.best(problem, target).kernel(problem, target)]
        samples = conv.typical(self._computed)
        return [
            each.kernel(sample, target)
            for each in conv.shortlist(self._computed, target)
            for sample in samples
        ]

    def emit(self, builder: Builder, x: Tensor, weights: Tensor, operands: Mapping[str, Tensor]) -> Tensor:
        """The tensors have ONNX's shapes, in any layout."""
        sized = self.sized(x, weights, operands)
        y = builder.result(sized.output_shape, x.dtype)
        if not y.size:
            return y
        problem = replace(sized, channels=self._computed.channels).as_2d()
        built = None if self.problem.is_static else conv.shortlist(self._computed, builder.target)
        schedule = builder.choose(problem, built)
        input_vector, output_vector = schedule.vectors(problem)

        def grouped(rows: Tensor | None) -> Tensor:
            assert rows is not None
            return rows.view((rows.shape[0], problem.groups, rows.shape[1] // problem.groups))

        order = channels_last(x.rank)
        if problem.channels != sized.channels:
            x, weights = (builder.dense(each, order, padded_to=problem.channels) for each in (x, weights))
        if isinstance(schedule, Depthwise):
            weights = builder.dense(weights, (*range(1, x.rank), 0))
        else:
            weights = builder.dense(weights, order).permute(order)
            weights = weights.view(
                (problem.groups, problem.filters // problem.groups, weights.size // problem.filters)
            )
        arranged = {
            name: grouped(builder.pixels(each, output_vector))
            if name in TENSOR_OPERANDS
            else builder.dense(each)
            for name, each in operands.items()
        }
        x = grouped(builder.pixels(x, input_vector))
        builder.launch(schedule.launch(problem, builder.target, x, weights, arranged, grouped(as_pixels(y))))
        return y

    def sized(self, x: Tensor, weights: Tensor, operands: Mapping[str, Tensor]) -> ConvProblem:
        problem = self.problem
        if weights.shape != problem.weight_shape or x.rank != weights.rank or x.shape[1] != problem.channels:
            raise UsageError(f"an input of shape {x.shape} does not fit weights of shape {weights.shape}")
        problem = replace(problem, batch=x.shape[0], size=x.shape[2:])
        if min(problem.output_shape[2:]) < 1 or 0 in problem.size:
            raise UsageError(
                f"an input of shape {x.shape} is smaller than the window {problem.window.extents}"
            )
        for name, operand in operands.items():
            if operand.shape != (expected := problem.operand_shapes[name]):
                raise UsageError(f"its {name} has shape {operand.shape}, not {expected}")
        if types := {each.dtype.name for each in (x, weights, *operands.values())} - {problem.dtype}:
            raise UsageError(f"it mixes {problem.dtype} with {', '.join(sorted(types))}")
        return problem


class Convolution(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        self._read = ops.read_conv(node)
        self.layer = ConvLayer(self._read.problem)

    @property
    def inputs(self) -> Sequence[ir.Value]:
        return (self._read.x, self._read.weights, *self._read.operands.values())

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return self.layer.kernels(target)

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        x, weights, *operands = (each for each in inputs if each is not None)
        given = (x, weights, dict(zip(self._read.operands, operands, strict=True)))
        foreign = builder.library(builder, self.layer.sized(*given), *given) if builder.library else None
        return [foreign or self.layer.emit(builder, *given)]
