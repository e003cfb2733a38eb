"""The kernel that samples a picture or a volume at the points of a grid."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion.kernels.kernel import Argument, Kernel, Launch, define
from fusion.kernels.lookups import ignoring, launch_over, moves_in_vectors
from fusion.kernels.tensor import Tensor
from fusion.kernels.walk import Walk, first_of_rows, vector_of

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
"""Along each side, by mode."""
PADDINGS = ("zeros", "border", "reflection")


@dataclass(frozen=True)
class Sampler:
    element: np.dtype[Any]
    coordinate: np.dtype[Any]
    sides: int
    mode: str
    padding: str
    aligns_corners: bool

    @functools.cached_property
    def kernel(self) -> Kernel:
        definitions = define(
            Element=self.element,
            Coordinate=self.coordinate,
            VECTOR=vector_of(self.element),
            SIDES=self.sides,
            TAPS=TAPS[self.mode],
            REPEATS_BORDER=self.padding == "border",
            REFLECTS=self.padding == "reflection",
            ALIGNS_CORNERS=self.aligns_corners,
        )
        label = f"{self.element.name} by {self.coordinate.name} {self.sides}-D {self.mode} {self.padding}"
        return Kernel("grid_sample", definitions, label + " aligned" * self.aligns_corners)

    def launch(self, x: Tensor, grid: Tensor, y: Tensor) -> Launch:
        """The tensors have the axes that GridSample gives them."""
        sides = range(x.rank - 1, 1, -1)
        points = first_of_rows(grid).view((y.shape[0], 1, *y.shape[2:])).broadcast_to(y.shape)
        walk = Walk.over([y, ignoring(x, *sides), points])
        is_wide = walk.strides[2][0] == 0 and moves_in_vectors(walk, x, [x.strides[axis] for axis in sides])
        arguments: dict[str, Argument] = {
            "grid": grid,
            "sides": [
                {
                    "length": x.shape[axis],
                    "step": x.strides[axis],
                    "period": 2 * (x.shape[axis] - self.aligns_corners),
                }
                for axis in sides
            ],
            "spacing": grid.strides[-1],
            "grid_strides": walk.strides[2],
        }
        return launch_over(walk, self.kernel, x, y, arguments, is_wide=is_wide)
