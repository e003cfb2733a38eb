"""The kernel that finds each row's largest or smallest elements, in order."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion.kernels.kernel import Argument, Kernel, Launch, define
from fusion.kernels.tensor import Tensor

_WAYS = 8
"""The runs that one pass merges. With more, there are fewer launches and each thread searches longer."""


@dataclass(frozen=True)
class Selection:
    element: np.dtype[Any]
    wants_largest: bool

    @functools.cached_property
    def kernel(self) -> Kernel:
        return Kernel("top_k", define(Element=self.element, WAYS=_WAYS), self.element.name)

    def launches(self, x: Tensor, k: int) -> tuple[list[Launch], Tensor, Tensor]:
        """The passes over a contiguous [row, position] tensor, and the values and indices that they leave."""
        launches, indices, run = [], None, 1
        while True:
            rows, length = x.shape
            merged_run = min(_WAYS * run, k)
            whole_merges, rest = divmod(length, _WAYS * run)
            kept = whole_merges * merged_run + min(rest, merged_run)
            y, y_indices = (Tensor.empty((rows, kept), dtype) for dtype in (self.element, np.int64))
            arguments: dict[str, Argument] = {
                "x": x,
                "x_indices": indices,
                "y": y,
                "y_indices": y_indices,
                "items": x.size,
                "wants_largest": self.wants_largest,
                "x_row": length,
                "x_run": run,
                "y_row": kept,
                "y_run": merged_run,
            }
            launches.append(Launch.per_item(self.kernel, x.size, arguments))
            if length <= _WAYS * run:
                return launches, y, y_indices
            x, indices, run = y, y_indices, merged_run
