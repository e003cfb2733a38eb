"""The convolution that keeps the inputs under a tile in the LDS: variants, costs and launches."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fusion.algebra.blocks import ExtendedProblem, MaxPool
from fusion.algebra.integers import IntegerConvProblem
from fusion.algebra.problems import POINTWISE, ConvProblem, Window
from fusion.kernels import epilogue, means
from fusion.kernels.architectures import architecture_of, fits_lds, instruction_for, occupancy_for
from fusion.kernels.builder import Builder
from fusion.kernels.halo_tiles import PICTURE_CHANNELS, Footprint, Placement, halo_tiles, place
from fusion.kernels.kernel import Argument, Kernel, Launch, define, define_window
from fusion.kernels.tensor import VECTOR_BYTES, Tensor, Tensors, ceil_div, channels_last, widest_vector
from fusion.kernels.tiles import Tile, splits_for
from fusion.kernels.work import BlockWork
from fusion.targets import Family, Target

MAX_EXTENT, MAX_STRIDE, MAX_POOL = 8, 2, 3


@dataclass(frozen=True)
class Halo:
    """One way to run a convolution from the LDS."""

    tile: Tile
    """Its chunks are those of one tap in a step. It has one stage if there is only one step."""
    splits: int = 1
    is_plain: bool = False

    def schedules(self, problem: ConvProblem, target: Target) -> Iterator[Halo]:
        whole = ExtendedProblem.of(problem)
        yield Halo(self.tile)
        if problem.groups == 1 and not whole.finds_means:
            blocks = self.placement(whole).tiles * ceil_div(problem.filters, self.tile.filters)
            yield from (Halo(self.tile, each) for each in splits_for(blocks, self.steps(problem), target))

    def plain(self, target: Target) -> Halo:
        is_plain_already = target.family is Family.FMA and not architecture_of(target).buffer_flags
        return self if is_plain_already else replace(self, is_plain=True)

    def vectors(self, problem: ConvProblem) -> tuple[int, int]:
        return _terms(problem), widest_vector(problem.filters, epilogue.cell_of(problem))

    def step_depth(self, problem: ConvProblem) -> int:
        return self.tile.chunks * _terms(problem)

    def steps(self, problem: ConvProblem) -> int:
        """Of the tile of filters that reaches over most channels."""
        return (
            1
            if is_picture(problem)
            else ceil_div(_reach(problem, self.tile.filters), self.step_depth(problem))
        )

    def footprint(self, problem: ConvProblem) -> Footprint:
        pixels = _terms(problem) // PICTURE_CHANNELS if is_picture(problem) else 0
        return Footprint(replace(problem.window, pads=()), self.tile.chunks, pixels)

    def placement(self, problem: ExtendedProblem) -> Placement:
        """An empty batch is never launched, and is weighed as one image."""
        batch, _, *size = problem.output_shape
        pool = problem.pool and (problem.pool.window, problem.result_shape[2:])
        is_per_image = bool(pool) or problem.finds_means
        return place(self.footprint(problem), self.tile.pixels, batch or 1, tuple(size), pool, is_per_image)

    def lds_bytes(self, problem: ExtendedProblem, target: Target) -> int:
        tile, vector_bytes = self.tile, self.vectors(problem)[1] * epilogue.cell_of(problem).itemsize
        stages = tile.stages * self.footprint(problem).stage_bytes(tile)
        row_vectors = tile.filters // self.vectors(problem)[1]
        rows = tile.pixels if problem.pool or problem.finds_means else 1
        parts = tile.threads(target) // row_vectors if problem.finds_means else 1
        results = (
            rows * (row_vectors + 1) * vector_bytes + means.lds_bytes(parts, tile.filters) + VECTOR_BYTES
        )
        return max(stages, (tile.waves[2] - 1) * tile.pixels * tile.filters * 4, results)

    def kernel(self, problem: ConvProblem, target: Target) -> Kernel:
        whole, tile, window = ExtendedProblem.of(problem), self.tile, problem.window
        pool, ending = whole.pool.window if whole.pool else POINTWISE, epilogue.ending_of(problem, target)
        vector = (
            _terms(problem) if is_picture(problem) else widest_vector(problem.weight_shape[1], problem.dtype)
        )
        constants = define(
            **tile.constants(),
            CELLS=self.footprint(problem).capacity(tile.pixels),
            IS_ONE_STEP=self.steps(problem) == 1,
            PICTURE=is_picture(problem),
            PICTURE_CHANNELS=problem.channels if is_picture(problem) else 1,
            IS_GROUPED=problem.groups > 1,
            HAS_STRAYS=_has_strays(problem, tile),
            WEIGHT_VECTOR=vector,
            OUTPUT_VECTOR=self.vectors(problem)[1],
            FINDS_MEANS=whole.finds_means,
            POOLS=bool(whole.pool),
            **dict(zip(("POOL_HEIGHT", "POOL_WIDTH"), pool.kernel, strict=True)),
            **dict(zip(("POOL_STRIDE_Y", "POOL_STRIDE_X"), pool.strides, strict=True)),
        )
        parts = constants, define_window(window), ending.definitions, epilogue.prologue_of(problem)
        family = Family.FMA if self.is_plain else instruction_for(problem.dtype, target).family
        kind = "picture" if is_picture(problem) else "groups" if problem.groups > 1 else "dense"
        label = f"{problem.dtype} {tile} {window.spelled} {kind} {epilogue.label_of(problem, ending)}"
        return Kernel(
            f"{ending.prefix}halo",
            "\n".join(parts),
            label + " plain" * self.is_plain,
            tile.threads(target),
            self.lds_bytes(whole, target),
            family,
            epilogue.title_of("implicit GEMM", family, ending),
            bool(architecture_of(target).buffer_flags) and not self.is_plain,
            occupancy_for(self.lds_bytes(whole, target), tile.threads(target), tile.sums(target), target),
            minds_nans=_has_strays(problem, tile),
        )

    def miniature(self, problem: ConvProblem) -> tuple[Halo, ConvProblem]:
        """A small job for the same kernel: tiles whole and cut off, two images, padding, and a split."""
        window, groups, channels = problem.window, problem.groups, problem.channels
        side, filters = math.isqrt(self.tile.pixels) + 3, self.tile.filters + self.vectors(problem)[1]
        if groups > 1:
            width, group_filters = channels // groups, problem.filters // groups
            groups = min(groups, _terms(problem) * ceil_div(filters, _terms(problem) * group_filters))
            channels, filters = groups * width, groups * group_filters
        elif self.steps(problem) > 1:
            channels = 4 * self.step_depth(problem) + _terms(problem)
        small = replace(
            problem,
            batch=2,
            channels=channels,
            size=tuple(side * stride + 1 for stride in window.strides),
            filters=filters,
            window=replace(window, pads=tuple(extent // 2 for extent in window.extents) * 2),
            groups=groups,
        )
        may_split = groups == 1 and self.steps(small) > 1 and not ExtendedProblem.of(problem).finds_means
        return replace(self, splits=1 + may_split), small

    def work(self, problem: ConvProblem, target: Target) -> BlockWork:
        whole, tile, footprint = ExtendedProblem.of(problem), self.tile, self.footprint(problem)
        placement, (input_size, itemsize, result_size) = self.placement(whole), epilogue.item_sizes(problem)
        steps, area = ceil_div(self.steps(problem), self.splits), tile.pixels * tile.filters
        depth, cells = steps * footprint.taps * self.step_depth(problem), footprint.capacity(tile.pixels)
        halo = steps * placement.cells * self.step_depth(problem)
        share = (
            min(problem.weight_shape[1] / (steps * self.step_depth(problem)), 1) if problem.groups > 1 else 1
        )
        copies = steps * footprint.stage_bytes(tile) / VECTOR_BYTES
        if is_picture(problem):
            halo, copies = placement.cells * footprint.numbers, copies + cells * footprint.numbers
        stored = area * math.prod(whole.result_shape[2:]) / math.prod(problem.output_shape[2:])
        weight_bytes = tile.filters * depth * share * itemsize
        rereads = 2 * bool(whole.pool) + whole.finds_means
        return BlockWork(
            "halo",
            problem.dtype,
            blocks=placement.tiles * ceil_div(problem.filters, tile.filters) * self.splits,
            threads=tile.threads(target),
            lds_bytes=self.lds_bytes(whole, target),
            sums=tile.sums(target),
            products=area * depth,
            operand_bytes=(tile.pixels * tile.waves[1] + tile.filters * tile.waves[0]) * depth * itemsize,
            fmas=0,
            widenings=halo * epilogue.changes_input(problem) + area * rereads,
            copies=copies + cells,
            results=area * epilogue.effort(problem),
            loaded_bytes=halo * input_size + weight_bytes + area * problem.addends * result_size,
            stored_bytes=stored * result_size + 4 * area * (tile.waves[2] - 1 + (self.splits > 1)),
            trips=1 + (steps - 1) / max(tile.stages - 1, 1),
            barriers=steps,
            gathered=self.splits * (self.splits > 1)
            or whole.finds_means * (placement.tiles > (whole.batch or 1)),
            memory_bytes=sum(epilogue.bytes_moved(problem)),
            pixel_sums=tile.pixel_sums_share * epilogue.has_weight_zeros(problem),
        )

    def laid_out(self, builder: Builder, problem: ConvProblem, tensors: Tensors) -> Tensors:
        """`x` is [image, channel, line, column]; `weights` are [step, filter, tap, channel]."""
        x, weights = tensors["x"], tensors["weights"]
        order, depth = channels_last(x.rank), self.step_depth(problem)
        if is_picture(problem):
            height, width = problem.window.kernel[0], weights.shape[-1]
            pixels = builder.dense(weights, order, padded_to=PICTURE_CHANNELS).permute(order)
            lines = pixels.view((1, problem.filters, height, width * PICTURE_CHANNELS))
            return {"x": x.view(problem.input_shape), "weights": builder.dense(lines, padded_to=depth)}
        (batch, channels, height, width), taps = problem.input_shape, math.prod(problem.window.kernel)
        rows = builder.pixels(x, _terms(problem)).view((batch, height, width, channels))
        # With each step's weights together, a wave's loads take whole lines of the cache.
        steps = channels // depth if problem.groups == 1 and channels % depth == 0 else 1
        cut = weights.reshape((problem.filters, steps, weights.shape[1] // steps, taps))
        cut = cut or builder.dense(weights).view((problem.filters, steps, weights.shape[1] // steps, taps))
        packed = builder.dense(cut, (1, 3, 0, 2)).permute((1, 0, 3, 2))
        return {"x": rows.permute((0, 3, 1, 2)), "weights": packed}

    def launch(self, problem: ConvProblem, kernel: Kernel, tensors: Tensors, y: Tensor) -> Launch:
        """`y`, Z and the residual have the pixels as their first axis."""
        whole, x, weights = ExtendedProblem.of(problem), tensors["x"], tensors["weights"]
        placement, footprint = self.placement(whole), self.footprint(problem)
        filter_tiles, steps = ceil_div(problem.filters, self.tile.filters), self.steps(problem)
        blocks, (batch, _, height, width) = placement.tiles * filter_tiles, problem.output_shape
        strides = ("image_stride", "channel_stride", "line_stride", "pixel_stride")
        arguments: dict[str, Argument] = {
            "epilogue": epilogue.arguments(problem, tensors, y, blocks),
            "prologue": epilogue.prologue_arguments(problem, tensors),
            "x": x,
            "weights": weights,
            "channels": problem.channels,
            **epilogue.image_arguments(problem),
            **dict(zip(strides, x.strides, strict=True)),
            "filters": problem.filters,
            "group_filters": problem.filters // problem.groups,
            "group_depth": weights.shape[0] * weights.shape[3],
            "filter_pitch": weights.strides[1],
            "tap_pitch": weights.strides[2],
            "step_pitch": weights.strides[0] if weights.shape[0] > 1 else self.step_depth(problem),
            "splits": self.splits,
            "steps_per_split": ceil_div(steps, self.splits),
            "filter_tiles": filter_tiles,
            "padded_height": footprint.lines_under(height),
            "line_cells": footprint.line_cells(placement.columns),
            "phase_cells": footprint.phase_cells(placement.columns),
            **placement.arguments(),
        }
        if whole.pool:
            top, left, *_ = whole.pool.window.at((height, width)).pads
            arguments |= dict(zip(("pooled_height", "pooled_width"), whole.result_shape[2:], strict=True))
            arguments |= {"pool_top": top, "pool_left": left}
        if whole.finds_means:
            tiles = placement.tiles // batch
            arguments["means"] = means.arguments(tensors["means"], height * width, tiles, filter_tiles)
        if self.splits > 1:
            shape = (blocks, self.splits, self.tile.pixels, self.tile.filters)
            arguments |= {
                "partial_sums": Tensor.empty(shape, np.float32),
                "arrivals": Tensor.counters(blocks),
            }
        operations = 2 * math.prod((*problem.output_shape, *problem.weight_shape[1:]))
        return Launch(kernel, (blocks, self.splits), arguments, operations)

    def __str__(self) -> str:
        return f"halo {self.tile} splits {self.splits}" + " plain" * self.is_plain


def is_picture(problem: ConvProblem) -> bool:
    is_narrow = problem.channels <= PICTURE_CHANNELS and problem.channels % _terms(problem) > 0
    return is_narrow and problem.groups == 1


def suits_picture(problem: ConvProblem) -> bool:
    window = problem.window
    return is_picture(problem) and window.rank == 2 and window.kernel != (1, 1) and not refusal(problem)


def refusal(problem: ConvProblem) -> str | None:
    """For a problem in 2-D."""
    window, whole = problem.window, ExtendedProblem.of(problem)
    if isinstance(problem, IntegerConvProblem) and (
        problem.groups > 1 or not problem.integers.weights_are_known
    ):
        return "it is of integers, and in groups or with weights that are not constant"
    if max(window.extents) > MAX_EXTENT or max(window.strides) > MAX_STRIDE:
        return f"its window spans more than {MAX_EXTENT} pixels, or its stride is over {MAX_STRIDE}"
    if is_picture(problem) and window.dilations[1] > 1:
        return "it is dilated, on a picture"
    if not is_picture(problem) and problem.channels % _terms(problem):
        return f"its channels are no multiple of {_terms(problem)}"
    if problem.groups > 1 and (problem.weight_shape[1] % 2 or problem.filters % _terms(problem)):
        return "its groups have an odd width"
    if whole.prologue and (problem.groups > 1 or is_picture(problem)):
        return "it is in groups, or on a picture"
    if whole.shortcut or whole.has_gates:
        return "it has a shortcut or gates too"
    return whole.pool and _pool_refusal(whole.pool)


def variants(problem: ConvProblem, target: Target) -> list[Halo]:
    """Those that the chip holds."""
    if refusal(problem):
        return []
    whole, family = ExtendedProblem.of(problem), instruction_for(problem.dtype, target).family
    found: dict[Halo, None] = {}
    for tile in halo_tiles(problem.dtype, target):
        if is_picture(problem):
            chunks = ceil_div(problem.window.kernel[1] * PICTURE_CHANNELS, _terms(problem))
            tile = replace(tile, chunks=max(1 << (chunks - 1).bit_length(), family.chunks))
        elif problem.window.kernel == (1, 1):  # One tap alone is too short a step.
            tile = replace(tile, chunks=max(tile.chunks, 4 if tile.pixels > 128 else 8))
        if Halo(tile).steps(problem) == 1:
            tile = replace(tile, stages=1)
        if _fits(Halo(tile), whole, target):
            found[Halo(tile)] = None
    return list(found)


def _fits(variant: Halo, problem: ExtendedProblem, target: Target) -> bool:
    tile, family = variant.tile, instruction_for(problem.dtype, target).family
    threads, row_vectors = tile.threads(target), tile.filters // variant.vectors(problem)[1]
    rows, footprint = threads // tile.chunks, variant.footprint(problem)
    if tile.chunks % (family.chunks * tile.waves[2]) or (tile.filters % rows and rows % tile.filters):
        return False
    if (problem.pool or problem.finds_means) and (threads % row_vectors or tile.filters > threads):
        return False
    if target.is_amd:  # Its copies pass through registers.
        copies = footprint.stage_bytes(tile) / threads / 4 * (1 + (variant.steps(problem) > 1) / 4)
        copies += footprint.capacity(tile.pixels) * footprint.numbers / threads
        if isinstance(problem, IntegerConvProblem):
            copies += _integer_registers(variant, problem, target)
        if (
            copies + tile.sums(target) + 24 * bool(problem.prologue) + 12 * (problem.groups > 1)
            > architecture_of(target).spare_registers
        ):
            return False
    return fits_lds(variant.lds_bytes(problem, target), threads, target)


def _integer_registers(variant: Halo, problem: IntegerConvProblem, target: Target) -> float:
    """For x as floats, a residual that loads early, and the sums of pixels."""
    tile, integers = variant.tile, problem.integers
    chunks = variant.footprint(problem).capacity(tile.pixels) * tile.chunks * (not is_picture(problem))
    floats = 12 * ceil_div(chunks, tile.threads(target)) * integers.quantizes_input
    of_pixels = integers.has_weight_zeros * tile.pixel_sums_share
    return floats + tile.sums(target) * (problem.addends / 4 + of_pixels)


def _pool_refusal(pool: MaxPool) -> str | None:
    window: Window = pool.window
    if max(window.extents + window.strides) > MAX_POOL or window.extents != window.kernel:
        return f"its pool is dilated, or over {MAX_POOL} pixels wide"
    if any(pad >= taps for pad, taps in zip(window.pads, window.kernel * 2, strict=True)):
        return "a window of its pool may hold nothing but padding"
    return None


def _terms(problem: ConvProblem) -> int:
    return VECTOR_BYTES // np.dtype(problem.dtype).itemsize


def _has_strays(problem: ConvProblem, tile: Tile) -> bool:
    """Whether a weight that is only filling can meet a real input, which may be infinite."""
    if isinstance(problem, IntegerConvProblem):
        return False
    if is_picture(problem):
        return problem.window.kernel[1] * PICTURE_CHANNELS < tile.chunks * _terms(problem)
    return problem.groups > 1


def _reach(problem: ConvProblem, filters: int) -> int:
    return _most_channels(
        problem.weight_shape[1], problem.filters // problem.groups, problem.groups, filters, _terms(problem)
    )


@functools.lru_cache(maxsize=1024)
def _most_channels(width: int, group_filters: int, groups: int, filters: int, terms: int) -> int:
    """That a tile of filters reads, from the start of a chunk. The tiles' places in their groups repeat."""
    firsts = range(0, group_filters * min(groups, filters * terms), filters)
    lasts = (min((first + filters - 1) // group_filters, groups - 1) for first in firsts)
    starts = (first // group_filters * width // terms * terms for first in firsts)
    return max((last + 1) * width - start for last, start in zip(lasts, starts, strict=True))
