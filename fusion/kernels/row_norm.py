"""The kernel of Softmax and layer normalization."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion.kernels.kernel import THREADS, Argument, Kernel, Launch, define
from fusion.kernels.reduce import first_of_rows
from fusion.kernels.teams import Teams
from fusion.kernels.tensor import Tensor, Tensors
from fusion.kernels.walk import Walk, vector_of

_BATCH = 4
"""The loads that a thread has in flight."""


@dataclass(frozen=True)
class RowNorm:
    op_type: str
    """Softmax, LogSoftmax, LayerNormalization or RMSNormalization."""
    element: np.dtype[Any]
    epsilon: float = 0.0

    @functools.cached_property
    def kernel(self) -> Kernel:
        constants = define(
            Element=self.element,
            VECTOR=vector_of(self.element),
            IS_SOFTMAX=self.op_type in ("Softmax", "LogSoftmax"),
            IS_LOG=self.op_type == "LogSoftmax",
            IS_CENTRED=self.op_type == "LayerNormalization",
        )
        return Kernel("row_norm", constants, f"{self.element.name} {self.op_type}", lds_bytes=THREADS * 4)

    def launch(self, inputs: Tensors, y: Tensor, statistics: Tensors) -> Launch:
        """Along the last axis. The inputs `x`, `scale` and `bias` have the shape of `y`.

        The statistics `centres` and `factors` lack that axis, and share one layout.
        """
        x, whole = inputs["x"], [*inputs.values(), y]
        vector = vector_of(self.element)
        if not all(each.moves_in_vectors(-1, vector) for each in whole):
            vector = 1
        rows = Walk.over([*map(first_of_rows, whole), *statistics.values()])
        lie_along_rows = rows.items == 1 or x.strides[-1] < rows.strides[0][0]
        teams = Teams.sharing(rows, x.shape[-1] // vector, _BATCH, lie_along_rows=lie_along_rows)
        arguments: dict[str, Argument] = {
            **{
                name: {"data": tensor, "step": tensor.strides[-1] * vector, "strides": strides}
                for (name, tensor), strides in zip(inputs.items(), rows.strides, strict=False)
            },
            **statistics,
            "y": y,
            "teams": teams.as_argument(),
            "is_wide": vector > 1,
            "count": x.shape[-1],
            "y_step": y.strides[-1] * vector,
            "epsilon": self.epsilon,
            "y_strides": rows.strides[len(inputs)],
            "statistic_strides": rows.strides[-1],
        }
        return Launch(self.kernel, (teams.blocks, 1), arguments)
