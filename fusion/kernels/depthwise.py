"""Depthwise convolutions, and groups too narrow for a product of matrices: variants, costs, launches."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusion.algebra.problems import ConvProblem, PhasedProblem, Window
from fusion.algebra.types import FLOATS
from fusion.kernels import epilogue, ranges
from fusion.kernels.architectures import architecture_of, instruction_for
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Argument, Kernel, Launch, define, define_window
from fusion.kernels.tensor import Tensor, Tensors, ceil_div, widest_vector
from fusion.kernels.tiles import BLOCK_FILTERS
from fusion.kernels.work import DepthwiseWork
from fusion.targets import Target

MAX_TAPS, MAX_EXTENT, MAX_STRIDE = 49, 32, 4
"""The kernel unrolls its whole window. Larger ones run as a grouped GEMM."""
THREADS = 128
_UNROLLED_LOADS = 80


@dataclass(frozen=True)
class Patch:
    """What one thread computes."""

    rows: int
    columns: int
    channels: int
    is_unrolled: bool = True
    """Whether all its rows are loaded at once, which is quickest but takes many registers."""
    is_plain: bool = False
    """With ordinary loads, whatever the chip has."""

    def schedules(self, problem: ConvProblem, target: Target) -> Iterator[Patch]:
        yield self

    def plain(self, target: Target) -> Patch:
        """Itself, where the chip has only ordinary loads."""
        return replace(self, is_plain=True) if architecture_of(target).buffer_flags else self

    def vectors(self, problem: ConvProblem) -> tuple[int, int]:
        return self.channels, self.channels

    def kernel(self, problem: ConvProblem, target: Target) -> Kernel:
        window = replace(problem.window, pads=())
        uses_buffers = bool(architecture_of(target).buffer_flags) and not self.is_plain
        ending = epilogue.ending_of(problem, target)
        return _kernel(self, problem.dtype, window, ending, uses_buffers, not is_depthwise(problem))

    def constants(self) -> dict[str, int]:
        """As patch.h names them."""
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "VECTOR": self.channels,
            "IS_UNROLLED": self.is_unrolled,
        }

    def miniature(self, problem: ConvProblem) -> tuple[Patch, ConvProblem]:
        """A small job for the same kernel: patches whole and cut off, and padding on every side."""
        window, (rows, columns) = replace(problem.window, pads=(1, 1, 1, 1)), self.span(problem.window)
        size, groups = (rows + 2 * window.strides[0], columns + 2 * window.strides[1]), 3 * self.channels
        channels, filters = (each // problem.groups * groups for each in (problem.channels, problem.filters))
        return self, replace(
            problem, batch=2, channels=channels, size=size, filters=filters, window=window, groups=groups
        )

    def patches(self, problem: ConvProblem) -> tuple[int, int, int, int]:
        """Along the batch, the height, the width and the channels."""
        batch, channels, height, width = problem.output_shape
        return batch, ceil_div(height, self.rows), ceil_div(width, self.columns), channels // self.channels

    def work(self, problem: ConvProblem, target: Target) -> DepthwiseWork:
        taps, outputs = math.prod(problem.window.kernel), self.rows * self.columns
        rows, columns = self.span(problem.window)
        trips = 1 if self.is_unrolled else problem.window.kernel[0]
        loads = (rows if self.is_unrolled else trips) * columns + taps
        (itemsize, _, result_size), threads = epilogue.item_sizes(problem), math.prod(self.patches(problem))
        memory_bytes = (
            math.prod(problem.input_shape) * itemsize + math.prod(problem.output_shape) * result_size
        )
        if not is_depthwise(problem):
            width = problem.weight_shape[1]
            rounds = width // self.channels
            taps, loads, trips = taps * width, (loads - taps) * rounds + taps * width, trips * rounds
        each = outputs * self.channels, taps, loads, self.channels * itemsize, trips
        return DepthwiseWork(problem.dtype, threads, *each, memory_bytes, epilogue.effort(problem))

    def span(self, window: Window) -> tuple[int, int]:
        """The input rows and columns under the patch."""
        (stride_y, stride_x), (extent_y, extent_x) = window.strides, window.extents
        return (self.rows - 1) * stride_y + extent_y, (self.columns - 1) * stride_x + extent_x

    def fits_registers(self, window: Window, target: Target) -> bool:
        """Its sums, one row of inputs, and the weights of the rows that it is in the middle of."""
        rows, columns = self.span(window)
        live = self.rows * self.columns + columns + self.rows * window.kernel[1]
        registers = 128 if architecture_of(target).registers > 256 else 80
        loads = rows * columns if self.is_unrolled else columns
        return live * self.channels <= registers and loads <= _UNROLLED_LOADS

    def laid_out(self, builder: Builder, problem: ConvProblem, tensors: Tensors) -> Tensors:
        x, weights = tensors["x"], tensors["weights"]
        return {
            "x": builder.pixels(x, self.channels),
            "weights": builder.dense(weights, (*range(1, x.rank), 0)),
        }

    def launch(self, problem: ConvProblem, kernel: Kernel, tensors: Tensors, y: Tensor) -> Launch:
        """`x`, `y`, Z and the residual have the pixels as their first axis."""
        counts = _, patch_rows, patch_columns, vectors = self.patches(problem)
        arguments: dict[str, Argument] = {
            "epilogue": epilogue.arguments(problem, tensors, y, ceil_div(math.prod(counts), THREADS)),
            "x": tensors["x"],
            "weights": tensors["weights"],
            "patches": math.prod(counts),
            "x_pitch": tensors["x"].strides[0],
            "vectors": vectors,
            "patch_columns": patch_columns,
            "patch_rows": patch_rows,
            "group_channels": problem.weight_shape[1],
            "group_filters": problem.filters // problem.groups,
            **epilogue.image_arguments(problem),
        }
        operations = 2 * y.size * math.prod(problem.weight_shape[1:])
        return Launch.per_item(kernel, math.prod(counts), arguments, operations)

    def __str__(self) -> str:
        manner = " by rows" * (not self.is_unrolled) + " plain" * self.is_plain
        return f"patch {self.rows}x{self.columns}x{self.channels}{manner}"


_NVIDIA_PATCHES = (
    Patch(1, 1, 4),
    Patch(1, 1, 8),
    Patch(1, 2, 2),
    Patch(2, 2, 2),
    Patch(2, 4, 2),
    Patch(2, 7, 2),
    Patch(1, 7, 4, is_unrolled=False),
    Patch(1, 4, 4, is_unrolled=False),
    Patch(1, 1, 1, is_unrolled=False),
)
# On AMD each load and store costs vector instructions for its offset, so these have wider ones.
_AMD_PATCHES: tuple[Patch, ...] = (
    Patch(1, 1, 8),
    Patch(2, 2, 8),
    Patch(1, 2, 4),
    Patch(2, 4, 4),
    Patch(2, 7, 4),
    Patch(2, 4, 2),
    Patch(1, 4, 4, is_unrolled=False),
    Patch(1, 1, 1, is_unrolled=False),
)


# A weight serves only the patch's pixels, so these have more of them for each load.
_GROUP_PATCHES = (
    Patch(1, 8, 4, is_unrolled=False),
    Patch(1, 7, 4, is_unrolled=False),
    Patch(1, 4, 4, is_unrolled=False),
    Patch(1, 2, 4, is_unrolled=False),
    Patch(1, 1, 2, is_unrolled=False),
)


def is_depthwise(problem: ConvProblem) -> bool:
    return problem.groups == problem.channels == problem.filters > 1


def _is_narrow(problem: ConvProblem, target: Target) -> bool:
    """Whether a product, which is filled up to a block of filters, takes over twice as long as FMAs would."""
    if problem.groups == 1 or problem.dtype not in FLOATS or problem.window.kernel == (1, 1):
        return False
    fmas = 64 if target.is_amd else 128
    filled = BLOCK_FILTERS / (problem.filters // problem.groups) / instruction_for(problem.dtype, target).rate
    return filled > 2 / fmas


def accepts(problem: ConvProblem, target: Target) -> bool:
    window = problem.window
    return (
        (is_depthwise(problem) or _is_narrow(problem, target))
        and not isinstance(problem, PhasedProblem)
        and math.prod(window.kernel) <= MAX_TAPS
        and max(window.extents) <= MAX_EXTENT
        and max(window.strides) <= MAX_STRIDE
    )


def variants(problem: ConvProblem, target: Target) -> list[Patch]:
    count, listed = problem.channels, _AMD_PATCHES if target.is_amd else _NVIDIA_PATCHES
    if not is_depthwise(problem):
        count, listed = math.gcd(problem.channels, problem.filters) // problem.groups, _GROUP_PATCHES
    widest = widest_vector(count, problem.dtype)
    patches = dict.fromkeys(replace(patch, channels=min(patch.channels, widest)) for patch in listed)
    return [patch for patch in patches if patch.fits_registers(problem.window, target)]


@functools.cache
def _kernel(
    patch: Patch, dtype: str, window: Window, ending: epilogue.Ending, uses_buffers: bool, is_grouped: bool
) -> Kernel:
    parts = define(**patch.constants(), IS_GROUPED=is_grouped), define_window(window), ending.definitions
    label = f"{dtype} {patch} {window.spelled}{' groups' * is_grouped} {ending.label}"
    lds_bytes = ranges.LDS_BYTES * bool(ending.prefix)
    name, title = f"{ending.prefix}depthwise", "narrow groups on FMA" * is_grouped
    return Kernel(name, "\n".join(parts), label, THREADS, lds_bytes, title=title, uses_buffers=uses_buffers)
