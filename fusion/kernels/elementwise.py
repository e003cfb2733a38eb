"""The kernel that computes a chain of elementwise operators."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion.kernels.kernel import DEVICE_TYPES, Argument, Kernel, Launch, define
from fusion.kernels.tensor import Tensor
from fusion.kernels.walk import Walk, computed_type, vector_of

MAX_OPERANDS = 8
MAX_PARAMETERS = 16


@dataclass(frozen=True)
class ElementwiseKernel:
    """Steps are C++ expressions over the operands `x0`..., the floats `p[0]`... and earlier steps `v0`..."""

    label: str
    operands: tuple[np.dtype[Any], ...]
    steps: tuple[tuple[np.dtype[Any], str], ...]
    """Each with its type. The last is the result. Steps of float16 are not rounded on the way."""
    cost = 0.0

    @property
    def result(self) -> np.dtype[Any]:
        return self.steps[-1][0]

    @functools.cached_property
    def kernel(self) -> Kernel:
        definitions = define(Result=self.result, VECTOR=vector_of(self.result))
        return Kernel("elementwise", f"{definitions}\n{self._source()}", f"{self.result.name} {self.label}")

    def launch(self, operands: Sequence[Tensor], y: Tensor, parameters: Sequence[float] = ()) -> Launch:
        """The operands broadcast to the shape of `y`."""
        walk = Walk.over([y, *(each.broadcast_to(y.shape) for each in operands)])
        vector = vector_of(y.dtype) if walk.moves_in_vectors(0, vector_of(y.dtype)) else 1
        counted = walk.in_vectors(vector)
        described: list[Argument] = [
            {
                "data": operand,
                "is_one_load": walk.moves_in_vectors(index, vector),
                "step": walk.strides[index][0],
                "strides": counted.strides[index],
            }
            for index, operand in enumerate(operands, 1)
        ]
        arguments: dict[str, Argument] = {
            "y": y,
            "operands": described,
            "axes": counted.as_argument(),
            "items": counted.items,
            "is_wide": vector > 1,
            "y_strides": counted.strides[0],
            "parameters": parameters,
        }
        return Launch.per_item(self.kernel, counted.items, arguments)

    def _source(self) -> str:
        operands = list(enumerate(self.operands))
        lines = [
            "template <int N>",
            "DEVICE auto compute(const Operand* operands, const float* p, const Coordinates& at) {",
            *(
                f"    const auto stored{index} = fetch<{DEVICE_TYPES[dtype.name]}, N>(operands[{index}], at);"
                for index, dtype in operands
            ),
            "    Pack<Computed<Result>, N> y;",
            "    UNROLL for (int i = 0; i < N; ++i) {",
            *(
                f"        const auto x{index} = convert<{computed_type(dtype)}>(stored{index}[i]);"
                for index, dtype in operands
            ),
            *(
                f"        const {computed_type(dtype)} v{index} = {expression};"
                for index, (dtype, expression) in enumerate(self.steps)
            ),
            f"        y[i] = v{len(self.steps) - 1};",
            "    }",
            "    return y;",
            "}",
        ]
        return "\n".join(lines)
