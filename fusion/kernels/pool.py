"""The pooling kernel."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion.algebra.problems import Window
from fusion.kernels.kernel import Argument, Kernel, Launch, define
from fusion.kernels.reductions import Reduction
from fusion.kernels.tensor import VECTOR_BYTES, Tensor

SPATIAL_AXES = ("depth", "height", "width")


@dataclass(frozen=True)
class Pool:
    reduction: Reduction
    element: np.dtype[Any]
    window: Window
    counts_pads: bool = False
    counts_overhang: bool = False
    """Whether an average also divides by the taps beyond the pads."""

    @functools.cached_property
    def kernel(self) -> Kernel:
        depth, height, width = (1, 1, *self.window.kernel)[-3:]
        constants = define(
            Element=self.element,
            VECTOR=VECTOR_BYTES // self.element.itemsize,
            DEPTH=depth,
            HEIGHT=height,
            WIDTH=width,
        )
        partial = self.reduction.partial_type(self.element)
        return Kernel(
            "pool",
            f"{constants}\n{self.reduction.definitions(self.element, partial)}",
            f"{self.element.name} {self.reduction.name} {'x'.join(map(str, self.window.kernel))}",
        )

    def launch(self, x: Tensor, y: Tensor) -> Launch:
        """`x` has any layout; `y` has its channels last."""
        vector = VECTOR_BYTES // self.element.itemsize
        if not (x.moves_in_vectors(1, vector) and y.moves_in_vectors(1, vector)):
            vector = 1
        window = self.window.at(x.shape[2:])
        slides: list[Argument] = [{"length": 1, "counted_to": 1, "dilation": 1}] * (3 - window.rank)
        slides += [self._slide(window, axis, x, y) for axis in range(window.rank)]
        arguments = {
            "x": x,
            "y": y,
            **dict(zip(SPATIAL_AXES, slides, strict=True)),
            "items": y.size // vector,
            "is_wide": vector > 1,
            "x_channel_stride": x.strides[1],
            "x_image_stride": x.strides[0],
            "y_image_stride": y.strides[0],
            "channel_vectors": y.shape[1] // vector,
        }
        return Launch.per_item(
            self.kernel, y.size // vector, arguments, sliced=lambda part: self.launch(part.of(x), part.of(y))
        )

    def _slide(self, window: Window, axis: int, x: Tensor, y: Tensor) -> Argument:
        length, before, after = x.shape[2 + axis], window.pads[axis], window.pads[window.rank + axis]
        if self.counts_overhang:
            after += window.extents[axis]
        return {
            "length": length,
            "x_stride": x.strides[2 + axis],
            "y_stride": y.strides[2 + axis],
            "step": window.strides[axis],
            "dilation": window.dilations[axis],
            "pad": before,
            "counted_from": -before if self.counts_pads else 0,
            "counted_to": length + after if self.counts_pads else length,
            "outputs": y.shape[2 + axis],
        }
