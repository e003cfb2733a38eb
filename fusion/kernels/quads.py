"""A picture of bytes under a stride of 2, with each 2x2 pixels as one of 16 channels: one wide load."""

from dataclasses import replace

import numpy as np
import numpy.typing as npt

from fusion.algebra.integers import IntegerConvProblem
from fusion.algebra.problems import Window
from fusion.kernels.builder import Builder
from fusion.kernels.tensor import Tensor, ceil_div

CHANNELS = 4
"""Of a pixel, padded."""


def in_quads(problem: IntegerConvProblem) -> IntegerConvProblem | None:
    """For a static one in 2-D with explicit pads, unless another size may come that is odd."""
    window, size = problem.window, problem.input_shape[2:]
    if (
        not problem.size_is_fixed
        or (window.strides, window.dilations) != ((2, 2), (1, 1))
        or size[0] % 2
        or size[1] % 2
    ):
        return None
    skips = tuple(pad % 2 for pad in window.pads[:2])
    kernel = tuple(ceil_div(skip + taps, 2) for skip, taps in zip(skips, window.kernel, strict=True))
    before = tuple(ceil_div(pad, 2) for pad in window.pads[:2])
    halves = tuple(length // 2 for length in size)
    axes = zip(problem.output_shape[2:], halves, before, kernel, strict=True)
    after = tuple(outputs - length - pad + taps - 1 for outputs, length, pad, taps in axes)
    window = Window(kernel, (1, 1), (1, 1), (*before, *after))
    return replace(problem, channels=4 * CHANNELS, size=halves, window=window, quad_skips=skips)


def picture(builder: Builder, x: Tensor) -> Tensor:
    batch, channels, height, width = x.shape
    cut = x.view((batch, channels, height // 2, 2, width // 2, 2)).permute((0, 2, 4, 3, 5, 1))
    pixels = builder.dense(cut, padded_to=CHANNELS).view((batch, height // 2, width // 2, 4 * CHANNELS))
    return pixels.permute((0, 3, 1, 2))


def weights(problem: IntegerConvProblem, padded: npt.NDArray[np.int8]) -> npt.NDArray[np.int8]:
    """From those for whole quads, of CHANNELS channels."""
    rows, columns = problem.window.kernel
    cut = padded.reshape(problem.filters, CHANNELS, rows, 2, columns, 2)
    return cut.transpose(0, 3, 5, 1, 2, 4).reshape(problem.weight_shape)
