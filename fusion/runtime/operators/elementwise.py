"""Elementwise operators. A chain of them is one generated kernel."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from fusion.errors import UnsupportedError
from fusion.graph.editing import scalar
from fusion.kernels.builder import Builder, order_like
from fusion.kernels.elementwise import MAX_OPERANDS, MAX_PARAMETERS, Chain
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor
from fusion.runtime.operators.base import Operator, broadcast_shape, dims_at_load, dtype_of, required
from fusion.runtime.operators.expressions import READERS, Expression, Operand
from fusion.targets import Target

_MAX_NODES = 32
_Steps = dict[ir.Value, Expression]


class Elementwise(Operator):
    """A node, and the nodes before it whose results nothing else reads."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        self._steps: _Steps = {node.outputs[0]: READERS[node.op_type](node)}
        self._tensors, self._numbers = _leaves(self._steps)
        if len(self._tensors) > MAX_OPERANDS or len(self._numbers) > MAX_PARAMETERS:
            raise UnsupportedError(f"it has more than {MAX_OPERANDS} inputs")

    @property
    def inputs(self) -> Sequence[ir.Value]:
        return [each.value for each in self._tensors]

    def prepend(self, earlier: Elementwise) -> bool:
        """Takes over the steps of `earlier`, if one kernel has room for them."""
        steps = earlier._steps | self._steps
        tensors, numbers = _leaves(steps)
        if len(steps) > _MAX_NODES or len(tensors) > MAX_OPERANDS or len(numbers) > MAX_PARAMETERS:
            return False
        if any(each.trailing_axes and each.value in earlier._steps for each in self._tensors):
            return False
        self._steps, self._tensors, self._numbers = steps, tensors, numbers
        return True

    @functools.cached_property
    def _chain(self) -> Chain:
        names = {operand: f"x{index}" for index, operand in enumerate(self._tensors)}
        names |= {operand: f"p[{index}]" for index, operand in enumerate(self._numbers)}
        names |= {Operand(value): f"v{index}" for index, value in enumerate(self._steps)}

        def spell(expression: Expression) -> str:
            return re.sub(r"#(\d+)", lambda found: names[expression.operands[int(found[1])]], expression.text)

        return Chain(
            "+".join(node.op_type for value in self._steps if (node := value.producer())),
            tuple(dtype_of(each.value) for each in self._tensors),
            tuple((dtype_of(value), spell(expression)) for value, expression in self._steps.items()),
        )

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [self._chain.kernel]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        operands = [
            tensor.view(tensor.shape + (1,) * each.trailing_axes) if each.trailing_axes else tensor
            for tensor, each in zip(required(inputs, len(inputs)), self._tensors, strict=True)
        ]
        ones = [(1,) * len(dims_at_load(each.value)) for each in self._numbers]
        shape = broadcast_shape(*dict.fromkeys([*(each.shape for each in operands), *ones]))
        y = builder.result(shape, self._chain.result, order_like(operands, len(shape)))
        builder.launch(self._chain.launch(operands, y, list(self._numbers.values())))
        return [y]


def fuse_chains(operators: Sequence[Operator], outputs: Collection[ir.Value]) -> list[Operator]:
    """The operators, less each elementwise one that went into its only reader."""
    readers: dict[ir.Value | None, set[Operator | None]] = {value: {None} for value in outputs}
    kept = []
    for operator in reversed(operators):
        home = operator
        if isinstance(operator, Elementwise) and len(found := readers.get(operator.outputs[0], set())) == 1:
            [reader] = found
            if isinstance(reader, Elementwise) and reader.prepend(operator):
                home = reader
        if home is operator:
            kept.append(operator)
        for value in operator.inputs:
            readers.setdefault(value, set()).add(home)
    return kept[::-1]


def _leaves(steps: _Steps) -> tuple[list[Operand], dict[Operand, float]]:
    """What the steps read: tensors, and constant numbers, which are arguments so that variants are few."""
    read = dict.fromkeys(each for step in steps.values() for each in step.operands if each.value not in steps)
    numbers = {
        each: number
        for each in read
        if dtype_of(each.value).name in ("float32", "float16") and (number := scalar(each.value)) is not None
    }
    return [each for each in read if each not in numbers], numbers
