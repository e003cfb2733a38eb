"""The implicit-GEMM convolution: its variants, what each costs, and its launches."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fusion.algebra.blocks import ExtendedProblem, Shortcut, operands_of
from fusion.algebra.integers import IntegerConvProblem
from fusion.algebra.problems import POINTWISE, ConvProblem, PhasedProblem, Window
from fusion.kernels import epilogue, integers
from fusion.kernels.architectures import architecture_of, instruction_for
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Argument, Kernel, Launch, define
from fusion.kernels.tensor import VECTOR_BYTES, Tensor, Tensors, ceil_div, channels_last, widest_vector
from fusion.kernels.tiles import (
    BLOCK_FILTERS,
    Tile,
    plain_tile,
    quantizing,
    splits_for,
    takes_all_registers,
    tiles_for,
    with_gates,
    with_shortcut,
)
from fusion.kernels.work import GemmWork, Windowing
from fusion.targets import Family, Target

_BUNDLE = 4
"""The neighbouring lanes whose loads AMD's chips merge."""
_RUN = 8
"""The most neighbours that a lane has among the filters of one product."""
_Pair = tuple[int, int]


class _Additions(NamedTuple):
    prologue: str
    has_shortcut: bool
    label: str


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
        blocks = pixel_tiles * filter_tiles * problem.groups
        if not _sums_apart(problem):
            yield from (Tiling(self.tile, each) for each in splits_for(blocks, steps, target))

    def plain(self, target: Target) -> Tiling:
        return Tiling(plain_tile(target), is_plain=True)

    def vectors(self, problem: ConvProblem) -> tuple[int, int]:
        """The channels per access that it needs of the input and of the output."""
        channels, filters = problem.channels // problem.groups, _filters_per_phase(problem)
        gives_bytes = isinstance(problem, IntegerConvProblem) and problem.integers.tail.result.itemsize == 1
        runs = 1 + (gives_bytes and self.tile.filters // self.tile.waves[1] % (2 * BLOCK_FILTERS) == 0)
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
        additions = _Additions(
            epilogue.prologue_of(problem), bool(_shortcut_of(problem)), epilogue.label_of(problem, ending)
        )
        return _kernel(self.tile, problem.dtype, *shape, ending, additions, self.is_plain, target)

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
        if isinstance(small, ExtendedProblem) and small.shortcut:
            shortcut = small.shortcut._replace(channels=self.step_depth(problem) + vector, strides=(2, 1))
            small = replace(small, shortcut=shortcut)
        return replace(self, splits=2 - _sums_apart(problem)), replace(small, filters=filters)

    def blocks(self, problem: ConvProblem) -> tuple[int, int, int]:
        """The tiles along the pixels and the filters of a group, and the steps along the depth."""
        pixels, filters, _ = gemm_shape(problem)
        steps = ceil_div(self.depth(problem), self.step_depth(problem))
        return ceil_div(pixels, self.tile.pixels), ceil_div(filters, self.tile.filters), steps

    def work(self, problem: ConvProblem, target: Target) -> GemmWork:
        pixel_tiles, filter_tiles, steps = self.blocks(problem)
        itemsize = np.dtype(problem.dtype).itemsize
        pieces = VECTOR_BYTES // itemsize // self.vectors(problem)[0]
        loop = self.tile, problem.dtype, self.windowing(problem), pieces
        grid = problem.groups, pixel_tiles, filter_tiles, self.splits, ceil_div(steps, self.splits)
        pitches = problem.channels * itemsize, problem.filters * itemsize
        ends = epilogue.effort(problem), epilogue.changes_input(problem)
        extras = _sums_apart(problem), epilogue.has_weight_zeros(problem)
        return GemmWork(*loop, *grid, *epilogue.bytes_moved(problem), *ends, pitches, *extras)

    def laid_out(self, builder: Builder, problem: ConvProblem, tensors: Tensors) -> Tensors:
        """`x` is [pixel, group, channel]; `weights` are [group, filter, depth]."""
        x, weights, vector = tensors["x"], tensors["weights"], self.vectors(problem)[0]
        order, groups, rows = channels_last(x.rank), problem.groups, builder.pixels(x, vector)
        shape = (groups, problem.filters // groups, weights.size // problem.filters)
        operands = {"x": rows.view((rows.shape[0], groups, rows.shape[1] // groups))}
        if other := tensors.get("shortcut_x"):
            batch, channels, *size = other.shape
            operands["shortcut_x"] = builder.pixels(other, vector).view((batch, *size, channels))
            weights = self._joined(builder, problem, weights, tensors["shortcut_weights"])
        else:
            weights = builder.dense(weights, order).permute(order).view(shape)
        return operands | {"weights": weights, **self.bundles(builder, weights)}

    def _joined(self, builder: Builder, problem: ConvProblem, weights: Tensor, others: Tensor) -> Tensor:
        """Of two constants, with the shortcut's from a whole step on."""

        def join() -> Tensor:
            joined = np.zeros((1, problem.filters, self.depth(problem)), problem.dtype)
            joined[0, :, : gemm_shape(problem)[2]] = np.moveaxis(weights.numpy(), 1, -1).reshape(
                problem.filters, -1
            )
            joined[0, :, -others.shape[1] :] = others.numpy()[..., 0, 0]
            return Tensor.constant(joined)

        return builder.derived(weights, (weakref.ref(others.storage), self.depth(problem)), join)

    def bundles(self, builder: Builder, weights: Tensor) -> Tensors:
        """For a direct tile, constant weights in the order in which its lanes load them."""
        (groups, filters, depth), run = weights.shape, VECTOR_BYTES // weights.dtype.itemsize
        if not (self.tile.is_direct and weights.is_constant) or filters % _BUNDLE or depth % run:
            return {}
        chunks = weights.view((groups * filters // _BUNDLE, _BUNDLE, depth // run, run))
        return {"bundles": builder.dense(chunks, (0, 2, 1, 3))}

    def launch(self, problem: ConvProblem, kernel: Kernel, tensors: Tensors, y: Tensor) -> Launch:
        """`y`, Z and the residual are [pixel, group, channel]."""
        x, weights = tensors["x"], tensors["weights"]
        pixels, filters, depth = gemm_shape(problem)
        pixel_tiles, filter_tiles, steps = self.blocks(problem)
        tiles = pixel_tiles * filter_tiles * problem.groups
        arguments: dict[str, Argument] = {
            "epilogue": epilogue.arguments(problem, tensors, y, tiles),
            "prologue": epilogue.prologue_arguments(problem, tensors),
            "x": x,
            "weights": weights,
            "pixels": pixels,
            "filters": filters,
            "depth": self.depth(problem),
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
        if shortcut := _shortcut_of(problem):
            other = tensors["shortcut_x"]
            apart = isinstance(problem, IntegerConvProblem) and integers.shortcut_of(problem)
            own = dict(operands_of("shortcut", tensors))
            arguments["shortcut"] = {
                "epilogue": integers.arguments(apart, own, None, is_inner=True) if apart else None,
                "x": other,
                "start": self.depth(problem) - shortcut.channels,
                "end_of_main": depth,
                **epilogue.strides_of(shortcut, other),
            }
            depth += shortcut.channels
        if self.tile.is_direct and "bundles" in tensors:
            arguments |= {"weights": tensors["bundles"], "bundle_shift": _BUNDLE.bit_length() - 1}
        if self.splits > 1:
            shape = (tiles, self.splits, self.tile.pixels, self.tile.filters)
            arguments |= {"partial_sums": Tensor.empty(shape, np.float32), "arrivals": Tensor.counters(tiles)}
        operations = 2 * pixels * problem.filters * depth
        return Launch(kernel, (tiles, self.splits), arguments, operations)

    def __str__(self) -> str:
        return f"gemm {self.tile} splits {self.splits}" + " plain" * self.is_plain

    def depth(self, problem: ConvProblem) -> int:
        depth, step, shortcut = gemm_shape(problem)[2], self.step_depth(problem), _shortcut_of(problem)
        return ceil_div(depth, step) * step + shortcut.channels if shortcut else depth

    def step_depth(self, problem: ConvProblem) -> int:
        return self.tile.chunks * VECTOR_BYTES // np.dtype(problem.dtype).itemsize


def refusal(problem: ExtendedProblem) -> str | None:
    terms, window = VECTOR_BYTES // np.dtype(problem.dtype).itemsize, problem.window
    if problem.pool or problem.finds_means:
        return "it has a pool or a mean"
    has_prologue = problem.prologue or problem.has_gates
    if has_prologue and (window != POINTWISE or problem.shortcut):
        return "it has a prologue, and a window or a shortcut"
    counts = problem.channels, problem.shortcut.channels if problem.shortcut else 0
    if (has_prologue or problem.shortcut) and (problem.groups > 1 or any(each % terms for each in counts)):
        return f"it is in groups, or its channels are no multiple of {terms}"
    return None


def variants(problem: ConvProblem, target: Target) -> list[Tiling]:
    if isinstance(problem, ExtendedProblem) and refusal(problem):
        return []
    vector = widest_vector(problem.channels // problem.groups, problem.dtype)
    load_bytes = vector * np.dtype(problem.dtype).itemsize
    tiles = tiles_for(problem.dtype, load_bytes, target)
    if isinstance(problem, IntegerConvProblem) and problem.integers.quantizes_input:
        tiles = quantizing(tiles, target)
    if epilogue.has_gates(problem):
        tiles = with_gates(tiles, target)
    if shortcut := _shortcut_of(problem):
        held_bytes = shortcut.integers.tail.result.itemsize if shortcut.integers else 0
        tiles = with_shortcut(tiles, held_bytes, target)
    return [Tiling(tile) for tile in tiles]


@functools.lru_cache(maxsize=256)
def gemm_shape(problem: ConvProblem) -> tuple[int, int, int]:
    """The pixels, filters and depth of one group."""
    batch, filters, *size = problem.output_shape
    return batch * math.prod(size), filters // problem.groups, math.prod(problem.weight_shape[1:])


def _shortcut_of(problem: ConvProblem) -> Shortcut | None:
    return problem.shortcut if isinstance(problem, ExtendedProblem) else None


def _sums_apart(problem: ConvProblem) -> bool:
    """A shortcut of integers is finished before the main layer's sums, so a block needs all its depth."""
    return isinstance(problem, IntegerConvProblem) and bool(_shortcut_of(problem))


def _filters_per_phase(problem: ConvProblem) -> int:
    phases = math.prod(problem.phases) if isinstance(problem, PhasedProblem) else 1
    return problem.filters // problem.groups // phases


@functools.cache
def _kernel(
    tile: Tile,
    dtype: str,
    vectors: _Pair,
    windowing: Windowing,
    phased: bool,
    ending: epilogue.Ending,
    additions: _Additions,
    is_plain: bool,
    target: Target,
) -> Kernel:
    constants = define(
        **tile.constants(),
        DIRECT=tile.is_direct,
        READS_AHEAD=tile.reads_ahead,
        VECTOR=vectors[0],
        OUTPUT_VECTOR=vectors[1],
        POINTWISE=windowing is Windowing.POINTWISE,
        STEP_IN_ONE_TAP=windowing is Windowing.ONE_TAP,
        PHASED=phased,
        SHORTCUT=additions.has_shortcut,
    )
    family = Family.FMA if is_plain else instruction_for(dtype, target).family
    kind = windowing.value + " in phases" * phased
    label = f"{dtype} {tile} {kind} x{vectors[0]} to x{vectors[1]} {additions.label}" + " plain" * is_plain
    definitions = f"{constants}\n{ending.definitions}\n{additions.prologue}"
    title = epilogue.title_of("implicit GEMM", family, ending)
    uses_buffers = bool(architecture_of(target).buffer_flags) and not is_plain
    block = tile.threads(target), tile.lds_bytes
    is_alone = takes_all_registers(dtype, vectors[0], target)
    occupancy = min(target.lds_per_unit // tile.lds_bytes, 1 if is_alone else tile.residents)
    return Kernel(f"{ending.prefix}gemm", definitions, label, *block, family, title, uses_buffers, occupancy)
