"""Shape arithmetic, which NumPy does once per plan."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fusion.errors import UsageError
from fusion.graph import evaluation
from fusion.graph.editing import Array
from fusion.graph.reading import dtype_of
from fusion.kernels.builder import Builder
from fusion.kernels.tensor import Tensor
from fusion.runtime.operators.base import Operator, check_length, required


class OnHost(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        self.inputs = node.inputs[: 1 if node.op_type == "CastLike" else None]
        self._latest: tuple[Sequence[Tensor | None], Tensor] | None = None
        """Kept, so that what follows from weights alone is computed and uploaded once."""

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        latest = self._latest
        if latest is None or latest[0] != inputs:
            with np.errstate(all="ignore"):
                result = self._evaluate(inputs).astype(dtype_of(self.outputs[0]))
            self._latest = latest = (inputs, Tensor.constant(result))
        return [latest[1]]

    def _evaluate(self, inputs: Sequence[Tensor | None]) -> Array:
        node = self.node
        if node.op_type == "Shape":
            span = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            return np.array(required(inputs, 1)[0].shape[span])
        if node.op_type == "Size":
            return np.array(required(inputs, 1)[0].size)
        arrays = [None if each is None else each.numpy() for each in inputs]
        present = [each for each in arrays if each is not None]
        if node.op_type in ("Cast", "CastLike"):
            return present[0]  # Out of range it is undefined, and no error: T5 casts log(0), and drops that.
        if node.op_type == "ConstantOfShape":
            check_length(math.prod(present[0].reshape(-1).tolist()))
        elif node.op_type == "Range":
            with contextlib.suppress(ArithmeticError, TypeError, ValueError):  # Reported below.
                check_length(evaluation.range_length(*present))
        result = evaluation.evaluate(node, arrays)
        if result is None:
            shown = ", ".join(str(each.tolist() if each.size <= 8 else f"<{each.shape}>") for each in present)
            raise UsageError(f"{node.op_type} is not defined for its inputs {shown}")
        return result
