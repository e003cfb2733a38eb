"""The kernel that computes a chain of elementwise operators."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion.kernels import chains
from fusion.kernels.kernel import Argument, Kernel, Launch, define
from fusion.kernels.tensor import Tensor
from fusion.kernels.walk import Walk, vector_of


@dataclass(frozen=True)
class ElementwiseKernel:
    label: str
    operands: tuple[np.dtype[Any], ...]
    steps: chains.Expressions
    cost = 0.0

    @property
    def result(self) -> np.dtype[Any]:
        return self.steps[-1][0]

    @functools.cached_property
    def kernel(self) -> Kernel:
        definitions = define(Result=self.result, VECTOR=vector_of(self.result))
        function = chains.function(self.operands, self.steps)
        return Kernel("elementwise", f"{definitions}\n{function}", f"{self.result.name} {self.label}")

    def launch(self, operands: Sequence[Tensor], y: Tensor, parameters: Sequence[float] = ()) -> Launch:
        """The operands broadcast to the shape of `y`."""
        stretched = [each.broadcast_to(y.shape) for each in operands]
        walk = Walk.over([y, *stretched])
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
        return Launch.per_item(
            self.kernel,
            counted.items,
            arguments,
            sliced=lambda part: self.launch([*map(part.of, stretched)], part.of(y), parameters),
        )
