"""The implicit-GEMM convolution: its variants, what each costs, and its launches."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fusion.algebra.integers import IntegerConvProblem
from fusion.algebra.problems import POINTWISE, ConvProblem, PhasedProblem, Window
from fusion.kernels import amd_costs, epilogue, nvidia_costs
from fusion.kernels.architectures import architecture_of, instruction_for
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Argument, Kernel, Launch, define
from fusion.kernels.tensor import VECTOR_BYTES, Tensor, Tensors, ceil_div, widest_vector
from fusion.kernels.tiles import Tile, plain_tile, quantizing, takes_all_registers, tiles_for
from fusion.kernels.work import GemmWork, Windowing
from fusion.targets import Family, Target

SPLITS = (2, 3, 4, 6, 8, 12, 16)
_BUNDLE = 4
"""The neighbouring lanes whose loads AMD's chips merge."""
_BLOCK, _RUN = 32, 8
"""The filters of one product, and the most neighbours among them that a lane has."""
_Pair = tuple[int, int]


@dataclass(frozen=True)
class Tiling:
    """One way to run a convolution as a GEMM."""

    tile: Tile
    splits: int = 1
    """Blocks that share the depth of one tile. An argument, not part of the variant."""
    is_plain: bool = False
    """With FMAs and ordinary loads, whatever the chip has."""

    def schedules(self, problem: ConvProblem, target: Target) -> Iterator[Tiling]:
        """This tile with each split that gives every block work, and that the chip has room for."""
        pixel_tiles, filter_tiles, steps = self.blocks(problem)
        yield Tiling(self.tile)
        for splits in SPLITS:
            if pixel_tiles * filter_tiles * problem.groups * splits > 4 * target.compute_units:
                break
            if (splits - 1) * ceil_div(steps, splits) < steps:
                yield Tiling(self.tile, splits)

    def plain(self, target: Target) -> Tiling:
        return Tiling(plain_tile(target), is_plain=True)

    def vectors(self, problem: ConvProblem) -> tuple[int, int]:
        """The channels per access that it needs of the input and of the output."""
        channels, filters = problem.channels // problem.groups, _filters_per_phase(problem)
        gives_bytes = isinstance(problem, IntegerConvProblem) and problem.integers.tail.result.itemsize == 1
        runs = 1 + (gives_bytes and self.tile.filters // self.tile.waves[1] % (2 * _BLOCK) == 0)
        return widest_vector(channels, problem.dtype), min(widest_vector(filters, problem.dtype), runs * _RUN)

    def windowing(self, problem: ConvProblem) -> Windowing:
        window = problem.window
        if {*window.kernel, *window.strides} == {1} and not any(window.pads):
            return Windowing.POINTWISE
        is_whole = problem.channels // problem.groups % self.step_depth(problem) == 0
        return Windowing.ONE_TAP if is_whole else Windowing.ANY_TAPS

    def kernel(self, problem: ConvProblem, target: Target) -> Kernel:
        shape = self.vectors(problem), self.windowing(problem), isinstance(problem, PhasedProblem)
        ending = epilogue.ending_of(problem, target)
        return _kernel(self.tile, problem.dtype, *shape, ending, self.is_plain, target)

    def miniature(self, problem: ConvProblem) -> tuple[Tiling, ConvProblem]:
        """A small job for the same kernel: tiles whole and cut off, padding, nine steps, and a split."""
        (vector, output_vector), windowing = self.vectors(problem), self.windowing(problem)
        is_pointwise = windowing is Windowing.POINTWISE
        channels = self.step_depth(problem) * (9 if is_pointwise else 1)
        channels += vector * (windowing is not Windowing.ONE_TAP)
        window = POINTWISE if is_pointwise else Window((3, 3), (1, 1), (1, 1), (1, 1, 1, 1))
        height, filters = self.tile.pixels // 8, self.tile.filters + output_vector
        small = replace(problem, batch=2, channels=channels, size=(height, 5), window=window, groups=1)
        if isinstance(small, PhasedProblem):
            small, filters = replace(small, phases=(1, 2), crops=((0, height), (1, 8))), 2 * filters
        return replace(self, splits=2), replace(small, filters=filters)

    def blocks(self, problem: ConvProblem) -> tuple[int, int, int]:
        """The tiles along the pixels and the filters of a group, and the steps along the depth."""
        pixels, filters, depth = gemm_shape(problem)
        steps = ceil_div(depth, self.step_depth(problem))
        return ceil_div(pixels, self.tile.pixels), ceil_div(filters, self.tile.filters), steps

    def cost(self, problem: ConvProblem, target: Target) -> float:
        pixel_tiles, filter_tiles, steps = self.blocks(problem)
        pieces = VECTOR_BYTES // np.dtype(problem.dtype).itemsize // self.vectors(problem)[0]
        loop = self.tile, problem.dtype, self.windowing(problem), pieces
        grid = problem.groups, pixel_tiles, filter_tiles, self.splits, ceil_div(steps, self.splits)
        work = GemmWork(*loop, *grid, *_bytes_of(problem))
        return (amd_costs.gemm_cycles if target.is_amd else nvidia_costs.gemm_cycles)(work, target)

    def bundles(self, builder: Builder, weights: Tensor) -> Tensors:
        """For a direct tile, constant weights in the order in which its lanes load them."""
        (groups, filters, depth), run = weights.shape, VECTOR_BYTES // weights.dtype.itemsize
        if not (self.tile.is_direct and weights.is_constant) or filters % _BUNDLE or depth % run:
            return {}
        chunks = weights.view((groups * filters // _BUNDLE, _BUNDLE, depth // run, run))
        return {"bundles": builder.dense(chunks, (0, 2, 1, 3))}

    def launch(self, problem: ConvProblem, kernel: Kernel, tensors: Tensors, y: Tensor) -> Launch:
        """`x`, `y`, Z and the residual are [pixel, group, channel]; `weights` are [group, filter, depth]."""
        x, weights = tensors["x"], tensors["weights"]
        pixels, filters, depth = gemm_shape(problem)
        pixel_tiles, filter_tiles, steps = self.blocks(problem)
        tiles = pixel_tiles * filter_tiles * problem.groups
        arguments: dict[str, Argument] = {
            "epilogue": epilogue.arguments(problem, tensors, y, tiles),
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
        if other := tensors.get("other_x"):
            arguments |= {"other_x": other, "first_other_group": problem.groups - other.shape[1]}
        if self.tile.is_direct and "bundles" in tensors:
            arguments |= {"weights": tensors["bundles"], "bundle_shift": _BUNDLE.bit_length() - 1}
        if self.splits > 1:
            shape = (tiles, self.splits, self.tile.pixels, self.tile.filters)
            arguments |= {"partial_sums": Tensor.empty(shape, np.float32), "arrivals": Tensor.counters(tiles)}
        operations = 2 * pixels * problem.filters * depth
        return Launch(kernel, (tiles, self.splits), arguments, operations)

    def __str__(self) -> str:
        return f"gemm {self.tile} splits {self.splits}" + " plain" * self.is_plain

    def step_depth(self, problem: ConvProblem) -> int:
        return self.tile.chunks * VECTOR_BYTES // np.dtype(problem.dtype).itemsize


def variants(problem: ConvProblem, target: Target) -> list[Tiling]:
    vector = widest_vector(problem.channels // problem.groups, problem.dtype)
    load_bytes = vector * np.dtype(problem.dtype).itemsize
    tiles = tiles_for(problem.dtype, load_bytes, target)
    if isinstance(problem, IntegerConvProblem) and problem.integers.quantizes_input:
        tiles = quantizing(tiles, target)
    return [Tiling(tile) for tile in tiles]


@functools.lru_cache(maxsize=256)
def gemm_shape(problem: ConvProblem) -> tuple[int, int, int]:
    """The pixels, filters and depth of one group."""
    batch, filters, *size = problem.output_shape
    return batch * math.prod(size), filters // problem.groups, math.prod(problem.weight_shape[1:])


def _filters_per_phase(problem: ConvProblem) -> int:
    phases = math.prod(problem.phases) if isinstance(problem, PhasedProblem) else 1
    return problem.filters // problem.groups // phases


@functools.lru_cache(maxsize=256)
def _bytes_of(problem: ConvProblem) -> tuple[int, int, int]:
    shapes = problem.input_shape, problem.weight_shape, problem.output_shape
    x, weights, y = (math.prod(shape) * np.dtype(problem.dtype).itemsize for shape in shapes)
    return x, weights, y


@functools.cache
def _kernel(
    tile: Tile,
    dtype: str,
    vectors: _Pair,
    windowing: Windowing,
    phased: bool,
    ending: epilogue.Ending,
    is_plain: bool,
    target: Target,
) -> Kernel:
    constants = define(
        TILE_PIXELS=tile.pixels,
        TILE_FILTERS=tile.filters,
        TILE_CHUNKS=tile.chunks,
        PIXEL_WAVES=tile.waves[0],
        FILTER_WAVES=tile.waves[1],
        DEPTH_WAVES=tile.waves[2],
        STAGES=tile.stages,
        DIRECT=tile.is_direct,
        READS_AHEAD=tile.reads_ahead,
        VECTOR=vectors[0],
        OUTPUT_VECTOR=vectors[1],
        POINTWISE=windowing is Windowing.POINTWISE,
        STEP_IN_ONE_TAP=windowing is Windowing.ONE_TAP,
        PHASED=phased,
    )
    family = Family.FMA if is_plain else instruction_for(dtype, target).family
    kind = windowing.value + " in phases" * phased
    label = f"{dtype} {tile} {kind} x{vectors[0]} to x{vectors[1]} {ending.label}" + " plain" * is_plain
    definitions = f"{constants}\n{ending.definitions}"
    title = f"implicit GEMM on {family.value}"
    if ending.prefix:
        title = "integer " + title.replace(Family.FMA.value, "plain integers")
    uses_buffers = bool(architecture_of(target).buffer_flags) and not is_plain
    block = tile.threads(target), tile.lds_bytes
    is_alone = takes_all_registers(dtype, vectors[0], target)
    occupancy = min(target.lds_per_unit // tile.lds_bytes, 1 if is_alone else 2)
    return Kernel(f"{ending.prefix}gemm", definitions, label, *block, family, title, uses_buffers, occupancy)
