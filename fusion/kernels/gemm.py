"""The implicit-GEMM convolution: its variants, what each costs, and its launches."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fusion.algebra.epilogue import Epilogue
from fusion.algebra.problems import ConvProblem, PhasedProblem
from fusion.kernels import epilogue
from fusion.kernels.costs import gemm_cycles
from fusion.kernels.kernel import Argument, Kernel, Launch, define
from fusion.kernels.tensor import VECTOR_BYTES, Tensor, Tensors, ceil_div, widest_vector
from fusion.kernels.tiles import Tile, tiles_for
from fusion.targets import Target

SPLITS = (2, 3, 4, 6, 8, 12, 16)
_Pair = tuple[int, int]


@dataclass(frozen=True)
class Tiling:
    """One way to run a convolution as a GEMM."""

    tile: Tile
    splits: int = 1
    """Blocks that share the depth of one tile. An argument, not part of the variant."""

    def schedules(self, problem: ConvProblem, target: Target) -> Iterator[Tiling]:
        """This tile with each split that gives every block work, and that the chip has room for."""
        pixel_tiles, filter_tiles, steps = self.blocks(problem)
        yield Tiling(self.tile)
        for splits in SPLITS:
            if pixel_tiles * filter_tiles * problem.groups * splits > 4 * target.compute_units:
                break
            if (splits - 1) * ceil_div(steps, splits) < steps:
                yield Tiling(self.tile, splits)

    def vectors(self, problem: ConvProblem) -> tuple[int, int]:
        """The channels per access that it needs of the input and of the output."""
        channels, filters = problem.channels // problem.groups, _filters_per_phase(problem)
        return widest_vector(channels, problem.dtype), widest_vector(filters, problem.dtype)

    def kernel(self, problem: ConvProblem, target: Target) -> Kernel:
        windowing = _is_pointwise(problem), isinstance(problem, PhasedProblem)
        variant = epilogue.variant_of(problem.epilogue)
        return _kernel(self.tile, problem.dtype, self.vectors(problem), *windowing, variant, target)

    def blocks(self, problem: ConvProblem) -> tuple[int, int, int]:
        """The tiles along the pixels and the filters of a group, and the steps along the depth."""
        pixels, filters, depth = gemm_shape(problem)
        depth_bytes = depth * np.dtype(problem.dtype).itemsize
        steps = ceil_div(depth_bytes, self.tile.chunks * VECTOR_BYTES)
        return ceil_div(pixels, self.tile.pixels), ceil_div(filters, self.tile.filters), steps

    def cost(self, problem: ConvProblem, target: Target) -> float:
        pixel_tiles, filter_tiles, steps = self.blocks(problem)
        tiles = pixel_tiles * filter_tiles * problem.groups
        return gemm_cycles(self.tile, problem.dtype, target, tiles, ceil_div(steps, self.splits), self.splits)

    def launch(self, problem: ConvProblem, kernel: Kernel, tensors: Tensors, y: Tensor) -> Launch:
        """`x`, `y`, Z and the residual are [pixel, group, channel]; `weights` are [group, filter, depth]."""
        x, weights = tensors["x"], tensors["weights"]
        pixels, filters, depth = gemm_shape(problem)
        pixel_tiles, filter_tiles, steps = self.blocks(problem)
        tiles = pixel_tiles * filter_tiles * problem.groups
        arguments: dict[str, Argument] = {
            "epilogue": epilogue.arguments(problem.epilogue, tensors, y),
            "x": x,
            "weights": weights,
            "pixels": pixels,
            "filters": filters,
            "depth": depth,
            "x_pitch": x.strides[0],
            "x_group_pitch": x.strides[1],
            "weights_group_pitch": weights.strides[0],
            "weights_pitch": weights.strides[1],
            "y_group_pitch": y.strides[1],
            "splits": self.splits,
            "steps_per_split": ceil_div(steps, self.splits),
            "filter_tiles": filter_tiles,
            "pixel_tiles": pixel_tiles,
            "channels": problem.channels // problem.groups,
            "kernel_width": problem.window.kernel[1],
            **dict(zip(("stride_y", "stride_x"), problem.window.strides, strict=True)),
            **dict(zip(("dilation_y", "dilation_x"), problem.window.dilations, strict=True)),
            **epilogue.image_arguments(problem),
        }
        if isinstance(problem, PhasedProblem):
            (top, height), (left, width), (down, across) = *problem.crops, problem.phases
            arguments |= {"kept_top": top, "kept_left": left, "kept_height": height, "kept_width": width}
            arguments |= {"phases_down": down, "phases_across": across}
            arguments["phase_filters"] = _filters_per_phase(problem)
        if self.splits > 1:
            shape = (tiles, self.splits, self.tile.pixels, self.tile.filters)
            arguments |= {"partial_sums": Tensor.empty(shape, np.float32), "arrivals": Tensor.counters(tiles)}
        operations = 2 * pixels * problem.filters * depth
        return Launch(kernel, (tiles, self.splits), arguments, operations)

    def __str__(self) -> str:
        return f"gemm {self.tile} splits {self.splits}"


def variants(problem: ConvProblem, target: Target) -> list[Tiling]:
    vector = widest_vector(problem.channels // problem.groups, problem.dtype)
    load_bytes = vector * np.dtype(problem.dtype).itemsize
    return [Tiling(tile) for tile in tiles_for(problem.dtype, load_bytes, target)]


@functools.lru_cache(maxsize=256)
def gemm_shape(problem: ConvProblem) -> tuple[int, int, int]:
    """The pixels, filters and depth of one group."""
    batch, filters, *size = problem.output_shape
    return batch * math.prod(size), filters // problem.groups, math.prod(problem.weight_shape[1:])


def _filters_per_phase(problem: ConvProblem) -> int:
    phases = math.prod(problem.phases) if isinstance(problem, PhasedProblem) else 1
    return problem.filters // problem.groups // phases


def _is_pointwise(problem: ConvProblem) -> bool:
    window = problem.window
    return {*window.kernel, *window.strides} == {1} and not any(window.pads)


@functools.cache
def _kernel(
    tile: Tile, dtype: str, vectors: _Pair, pointwise: bool, phased: bool, variant: Epilogue, target: Target
) -> Kernel:
    constants = define(
        Element=np.dtype(dtype),
        TILE_PIXELS=tile.pixels,
        TILE_FILTERS=tile.filters,
        TILE_CHUNKS=tile.chunks,
        PIXEL_WAVES=tile.waves[0],
        FILTER_WAVES=tile.waves[1],
        DEPTH_WAVES=tile.waves[2],
        STAGES=tile.stages,
        VECTOR=vectors[0],
        OUTPUT_VECTOR=vectors[1],
        POINTWISE=pointwise,
        PHASED=phased,
    )
    filter_kind = ("pointwise" if pointwise else "windowed") + " in phases" * phased
    family = target.family_for(dtype)
    label = f"{dtype} {tile} {filter_kind} x{vectors[0]} to x{vectors[1]} {epilogue.label(variant)}"
    definitions, title = f"{constants}\n{epilogue.definitions(variant)}", f"implicit GEMM on {family.value}"
    return Kernel("gemm", definitions, label, tile.threads(target), tile.lds_bytes, family, title)
