"""The kernel that runs squeeze-and-excite's two layers and its scaling in one launch."""

import functools
from typing import NamedTuple

import numpy as np

from fusion.algebra.problems import POINTWISE, ConvProblem, ExciteProblem
from fusion.algebra.types import FLOATS
from fusion.errors import UnsupportedError
from fusion.kernels import epilogue
from fusion.kernels.architectures import architecture_of
from fusion.kernels.kernel import Argument, Kernel, Launch, define
from fusion.kernels.tensor import Tensor, Tensors, ceil_div, widest_vector
from fusion.targets import Target

THREADS = 512
MAX_CHANNELS, MAX_HIDDEN = 2048, 128
MIN_SLICE, MAX_SLICE = 16, 64
"""Vectors of channels in a block, if there are that many."""
MAX_WEIGHTS = 2**16
"""Of one layer. Every block reads the first whole; beyond this, separate GEMMs are quicker."""


class _Division(NamedTuple):
    """Of one image."""

    slices: int
    slice_vectors: int
    pixel_blocks: int
    pixels_per_block: int

    @property
    def blocks(self) -> int:
        return self.slices * self.pixel_blocks


class ExciteKernel:
    """Raises `UnsupportedError` if it cannot run the problem."""

    cost = 0.0

    def __init__(self, problem: ExciteProblem, target: Target) -> None:
        self._loads_early = architecture_of(target).registers > 256
        self._occupancy, self._wave_size = 2 if target.is_amd else 1, target.wave_size
        self.hidden, self.gate, self.scaled = problem.hidden, problem.gate, np.dtype(problem.dtype)
        channels, hidden = self.hidden.channels, self.hidden.filters
        for layer in self._layers().values():
            is_product = (layer.window, layer.groups, layer.size) == (POINTWISE, 1, (1, 1))
            if not is_product or layer.dtype not in FLOATS:
                raise UnsupportedError("its layers must be 1x1 in one group, and in float32 or float16")
            if not set(layer.epilogue.operands) <= {"bias"}:
                raise UnsupportedError("its layers may have a bias and an activation, and no more")
        if (self.gate.channels, self.gate.filters) != (hidden, channels):
            raise UnsupportedError("it has not one gate for each channel")
        if (
            channels > MAX_CHANNELS
            or not 0 < hidden <= MAX_HIDDEN
            or not 0 < channels * hidden <= MAX_WEIGHTS
        ):
            raise UnsupportedError("its layers are too wide for one block to compute")

    @property
    def vector(self) -> int:
        return widest_vector(self.hidden.channels, np.result_type(self.scaled, self.hidden.dtype))

    @functools.cached_property
    def kernel(self) -> Kernel:
        element = np.dtype(self.hidden.dtype)
        limits = define(
            MAX_CHANNELS=MAX_CHANNELS,
            MAX_HIDDEN=MAX_HIDDEN,
            MAX_SLICE=MAX_SLICE,
            LOADS_EARLY=self._loads_early,
            BATCH=8 // self._occupancy,
            **self._loads_at_once(),
        )
        variants = {name: epilogue.variant_of(layer.epilogue) for name, layer in self._layers().items()}
        functions = (
            epilogue.function(f"{name}_activation", variant, ()) for name, variant in variants.items()
        )
        return Kernel(
            "excite",
            "\n".join((define(Element=element, Scaled=self.scaled, VECTOR=self.vector), limits, *functions)),
            f"{self.scaled.name} x{self.vector} {', '.join(str(it.activation) for it in variants.values())}",
            THREADS,
            max(MAX_CHANNELS * element.itemsize, 4 * THREADS * self.vector)
            + 4 * (MAX_SLICE * self.vector + MAX_HIDDEN),
            occupancy=self._occupancy,
        )

    def launch(self, target: Target, x: Tensor, y: Tensor, tensors: Tensors) -> Launch:
        """`x` and `y` are [pixel, channel]. `tensors` are the means, weights and biases of excite.hip."""
        channels, hidden, images = self.hidden.channels, self.hidden.filters, tensors["means"].shape[0]
        pixels, vectors = x.shape[0] // images, channels // self.vector
        room, fewest = max(self._occupancy * target.compute_units // images, 1), ceil_div(vectors, MAX_SLICE)
        counts = range(fewest, max(min(vectors // MIN_SLICE, room), fewest) + 1)
        division = max((_divide(vectors, pixels, each, room) for each in counts), key=lambda it: it.blocks)
        arguments: dict[str, Argument] = {
            "x": x,
            "y": y,
            **tensors,
            **{f"{name}_parameters": layer.epilogue.parameters for name, layer in self._layers().items()},
            "channels": channels,
            "hidden": hidden,
            "pixels": pixels,
            "x_pitch": x.strides[0],
            "y_pitch": y.strides[0],
            **division._asdict(),
        }
        operations = 4 * images * channels * hidden + x.size
        return Launch(self.kernel, (images * division.blocks, 1), arguments, operations)

    def _loads_at_once(self) -> dict[str, int]:
        """No more than the layers have, since every thread of every block issues them."""
        most, hidden = 16 // self._occupancy**2, self.hidden.filters
        rows = min(ceil_div(hidden, THREADS // self._wave_size), most // 2)
        vectors = min(ceil_div(self.hidden.channels // self.vector, self._wave_size), most // rows)
        gate_rows = min(2 * ceil_div(hidden, 2 * THREADS // MAX_SLICE), 6 if most > 4 else 2)
        return {"HIDDEN_ROWS": rows, "HIDDEN_VECTORS": vectors, "GATE_ROWS": gate_rows}

    def _layers(self) -> dict[str, ConvProblem]:
        return {"hidden": self.hidden, "gate": self.gate}


def _divide(vectors: int, pixels: int, slices: int, room: int) -> _Division:
    slice_vectors = ceil_div(vectors, 2 * slices) * 2 if slices > 1 else vectors  # whole 32-byte sectors
    slices = ceil_div(vectors, slice_vectors)
    pixels_per_block = max(ceil_div(pixels, max(room // slices, 1)), 2 * (THREADS // slice_vectors))
    return _Division(slices, slice_vectors, ceil_div(pixels, pixels_per_block), pixels_per_block)
