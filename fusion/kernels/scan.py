"""The kernel that gives the running sums of each row."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion.kernels.kernel import THREADS, Argument, Kernel, Launch, define
from fusion.kernels.reduce import BLOCKS_PER_UNIT
from fusion.kernels.reductions import SUM
from fusion.kernels.teams import Teams
from fusion.kernels.tensor import Tensor, ceil_div
from fusion.kernels.walk import Walk, first_of_rows
from fusion.targets import Target

_RUN = 8
"""The neighbours that a thread sums by itself."""
_MIN_STRETCHES = 5
"""Fewer would not repay the launch that totals them."""


@dataclass(frozen=True)
class Scan:
    element: np.dtype[Any]
    is_exclusive: bool
    is_reversed: bool

    @functools.cached_property
    def kernel(self) -> Kernel:
        total = SUM.partial_type(self.element)
        definitions = define(
            Element=self.element,
            Sum=total,
            RUN=_RUN,
            IS_EXCLUSIVE=self.is_exclusive,
            IS_REVERSED=self.is_reversed,
        )
        label = self.element.name + " exclusive" * self.is_exclusive + " reversed" * self.is_reversed
        return Kernel("scan", definitions, label, lds_bytes=THREADS * total.itemsize)

    def launches(self, target: Target, x: Tensor, y: Tensor) -> list[Launch]:
        """Along the last axis. The tensors have one shape, and are not empty."""
        length, blocks = x.shape[-1], BLOCKS_PER_UNIT * target.compute_units
        rows, runs = Walk.over([first_of_rows(y), first_of_rows(x)]), ceil_div(length, _RUN)
        per_thread = ceil_div(rows.items * runs, blocks * THREADS)
        lie_along_rows = rows.items == 1 or y.strides[-1] < rows.strides[0][0]
        teams = Teams.sharing(rows, runs, per_thread, lie_along_rows=lie_along_rows)
        tiles, room = ceil_div(runs, teams.size), blocks // teams.blocks
        tiles_each = tiles if min(room, tiles) < _MIN_STRETCHES else ceil_div(tiles, room)
        grid = (teams.blocks, ceil_div(tiles, tiles_each))
        arguments: dict[str, Argument] = {
            "x": x,
            "teams": teams.as_argument(),
            "is_wide": all(each.moves_in_vectors(-1, _RUN) for each in (x, y)),
            "length": length,
            "stretch": tiles_each * teams.size * _RUN,
            "x_step": x.strides[-1],
            "y_step": y.strides[-1],
            "y_strides": rows.strides[0],
            "x_strides": rows.strides[1],
        }
        if grid[1] == 1:
            return [Launch(self.kernel, grid, {**arguments, "y": y})]
        arguments["totals"] = Tensor.empty((grid[1], rows.items), SUM.partial_type(self.element))
        return [Launch(self.kernel, grid, {**arguments, "y": result}) for result in (None, y)]
