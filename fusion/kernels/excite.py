"""The kernel that runs squeeze-and-excite's two layers and its scaling in one launch."""

import functools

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
MAX_CHANNELS, MAX_HIDDEN, MAX_SLICE = 2048, 128, 256
MAX_WEIGHTS = 2**16
"""Of one layer. Every block reads the first whole; beyond this, separate GEMMs are quicker."""


class ExciteKernel:
    """Raises `UnsupportedError` if it cannot run the problem."""

    cost = 0.0

    def __init__(self, problem: ExciteProblem, target: Target) -> None:
        self._loads_early = architecture_of(target).registers > 256
        self._occupancy = 2 if target.is_amd else 1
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
            MAX_CHANNELS * element.itemsize + 4 * (THREADS + MAX_HIDDEN + MAX_SLICE),
            occupancy=self._occupancy,
        )

    def launch(self, target: Target, x: Tensor, y: Tensor, tensors: Tensors) -> Launch:
        """`x` and `y` are [pixel, channel]. `tensors` are the means, weights and biases of excite.hip."""
        channels, hidden, images = self.hidden.channels, self.hidden.filters, tensors["means"].shape[0]
        pixels, vectors = x.shape[0] // images, channels // self.vector
        slices = ceil_div(channels, MAX_SLICE)
        slice_vectors = ceil_div(vectors, slices)
        room = max(self._occupancy * target.compute_units // (images * slices), 1)
        pixels_per_block = max(ceil_div(pixels, room), 2 * (THREADS // slice_vectors))
        pixel_blocks = ceil_div(pixels, pixels_per_block)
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
            "pixels_per_block": pixels_per_block,
            # An even count reads whole 32-byte sectors.
            "row_threads": min(THREADS // hidden // 2 * 2, vectors, 16),
            "slice_vectors": slice_vectors,
            "slices": slices,
            "pixel_blocks": pixel_blocks,
        }
        operations = 4 * images * channels * hidden + x.size
        return Launch(self.kernel, (images * pixel_blocks * slices, 1), arguments, operations)

    def _layers(self) -> dict[str, ConvProblem]:
        return {"hidden": self.hidden, "gate": self.gate}
