"""From operators to steps. Nothing here touches a device."""

from collections.abc import Sequence

import onnx_ir as ir

from fusion.errors import UsageError
from fusion.kernels import copy
from fusion.kernels.kernel import DEVICE_TYPES, Kernel
from fusion.kernels.tensor import Tensor
from fusion.runtime.builder import Builder, Chooser, ConvLibrary
from fusion.runtime.operators.base import Operator
from fusion.runtime.steps import Trace
from fusion.targets import Target


class Lowering:
    """Operators in order, with the values that enter and leave them. Their other inputs are initializers."""

    def __init__(
        self,
        operators: Sequence[Operator],
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        target: Target,
    ) -> None:
        self.operators, self.inputs, self.outputs, self.target = operators, inputs, outputs, target
        read = {value for operator in operators for value in operator.inputs if value is not None}
        self._constants = {
            value: Tensor.constant(value.const_value.numpy())
            for value in (read | set(outputs)) - set(inputs)
            if value.const_value is not None and value.is_initializer()
        }

    def kernels(self) -> list[Kernel]:
        """All that a trace may launch, at any input size."""
        values = [*self.inputs, *(value for operator in self.operators for value in operator.outputs)]
        dtypes = dict.fromkeys(value.dtype.numpy() for value in values if value.dtype is not None)
        kernels = [
            each for dtype in dtypes if dtype.name in DEVICE_TYPES for each in copy.kernels(dtype, dtype)
        ]
        kernels += [kernel for operator in self.operators for kernel in operator.kernels(self.target)]
        return list(dict.fromkeys(kernels))

    def trace(self, inputs: Sequence[Tensor], choose: Chooser, library: ConvLibrary | None = None) -> Trace:
        builder = Builder(self.target, choose, library)
        tensors = self._constants | dict(zip(self.inputs, inputs, strict=True))
        for operator in self.operators:
            builder.node = operator.node.name or operator.node.op_type
            given = [None if value is None else tensors[value] for value in operator.inputs]
            try:
                results = operator.emit(builder, given)
            except UsageError as error:
                raise UsageError(f"node {builder.node!r}: {error}") from error
            tensors.update(zip(operator.outputs, results, strict=False))
        builder.node = "outputs"
        outputs = [builder.dense(tensors[value]) for value in self.outputs]
        return Trace(builder.steps, list(inputs), outputs)
