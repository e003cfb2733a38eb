"""The tiles of separable.h, what each needs of a chip, and how they cover a result."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusion.algebra.problems import Window
from fusion.kernels import means
from fusion.kernels.architectures import architecture_of, fits_lds, instruction_for
from fusion.kernels.depthwise import Patch
from fusion.kernels.tensor import VECTOR_BYTES, ceil_div
from fusion.kernels.tiles import BLOCK_FILTERS, Tile
from fusion.targets import Family, Target

_BLOCK_PIXELS = 16


class SlabTile(NamedTuple):
    pixels: int
    """That it expands."""
    slab: int
    """The channels that it takes at a time."""
    waves: tuple[int, int]
    """Along those two."""
    patch: Patch

    def __str__(self) -> str:
        return f"{self.pixels}x{self.slab} waves {self.waves[0]}x{self.waves[1]} {self.patch}"


_NVIDIA_TILES = (
    SlabTile(256, 32, (8, 1), Patch(2, 7, 2)),
    SlabTile(256, 32, (4, 1), Patch(1, 7, 2)),
    SlabTile(256, 32, (8, 1), Patch(1, 7, 2)),
    SlabTile(256, 32, (8, 1), Patch(1, 4, 2)),
    SlabTile(256, 64, (8, 1), Patch(1, 7, 2)),
    SlabTile(512, 32, (8, 1), Patch(1, 7, 2)),
    SlabTile(128, 32, (4, 1), Patch(1, 7, 2)),
    SlabTile(128, 32, (4, 1), Patch(1, 4, 2)),
    SlabTile(128, 32, (8, 1), Patch(1, 4, 2)),
    SlabTile(128, 64, (4, 2), Patch(1, 7, 2)),
    SlabTile(64, 32, (4, 1), Patch(1, 2, 2)),
    SlabTile(64, 32, (4, 1), Patch(1, 2, 4)),
    SlabTile(64, 32, (4, 1), Patch(1, 7, 2)),
    SlabTile(64, 64, (4, 2), Patch(1, 4, 2)),
    SlabTile(64, 64, (2, 2), Patch(1, 7, 2)),
    SlabTile(64, 64, (4, 2), Patch(1, 7, 2)),
    SlabTile(64, 128, (2, 4), Patch(1, 7, 4)),
)
_AMD_TILES = (
    SlabTile(256, 32, (8, 1), Patch(1, 4, 4)),
    SlabTile(256, 32, (8, 1), Patch(1, 7, 4)),
    SlabTile(128, 32, (4, 1), Patch(1, 4, 4)),
    SlabTile(128, 32, (4, 1), Patch(1, 2, 4)),
    SlabTile(64, 64, (2, 2), Patch(1, 4, 4)),
    SlabTile(64, 32, (4, 1), Patch(1, 2, 2)),
)


class Form(NamedTuple):
    """All that a variant depends on, but for its formulas."""

    dtype: str
    window: Window
    inputs: int
    """The channels that it expands, or 0."""
    filters: int
    """Of its projection, or 0."""
    finds_means: bool
    sums_pixels: bool
    """For weights with zero points."""


@dataclass(frozen=True)
class Layout:
    """A tile, fitted to a form."""

    tile: SlabTile
    window: Window
    expansion: Tile
    """Its stages are panels, which together hold the whole depth."""
    projection: Tile
    cells: int
    cell_chunks: int
    threads: int
    lds_bytes: int

    @property
    def patches_at_once(self) -> int:
        return self.threads * self.tile.patch.channels // self.tile.slab


class Placement(NamedTuple):
    effort: float
    counts: tuple[int, int]
    """Of the tiles down and across an image."""
    size: tuple[int, int]
    """Of one, as the rest are."""
    halo: tuple[int, ...]
    expanded: tuple[int, ...]
    patches: tuple[int, int]


@functools.lru_cache(maxsize=1024)
def layouts(form: Form, target: Target) -> tuple[Layout, ...]:
    """Those that the chip holds."""
    fitted = (_fitted(tile, form, target) for tile in (_AMD_TILES if target.is_amd else _NVIDIA_TILES))
    return tuple(each for each in dict.fromkeys(fitted) if _fits(each, form, target))


@functools.lru_cache(maxsize=4096)
def place(layout: Layout, size: tuple[int, ...], output: tuple[int, ...], form: Form) -> Placement:
    """With the fewest tiles and rounds of patches."""
    patch, found = layout.tile.patch, []
    (stride_y, stride_x), (extent_y, extent_x) = layout.window.strides, layout.window.extents
    widest = min(output[1], layout.tile.pixels // 4)
    for across in {
        ceil_div(output[1], each) for each in range(patch.columns, widest + patch.columns, patch.columns)
    }:
        columns = ceil_div(output[1], across)
        patch_columns, halo_width = ceil_div(columns, patch.columns), (columns - 1) * stride_x + extent_x
        overhang = (patch_columns * patch.columns - columns) * stride_x
        most = (
            (((layout.cells - overhang) // halo_width - extent_y) // stride_y + 1) // patch.rows * patch.rows
        )
        if form.inputs and (room := layout.tile.pixels // min(halo_width, size[1])) < size[0]:
            most = min(most, (room - extent_y) // stride_y + 1)
        if form.filters:
            most = min(
                most, layout.projection.pixels // (patch_columns * patch.columns * patch.rows) * patch.rows
            )
        if most < 1:
            continue
        lines = ceil_div(output[0], down := ceil_div(output[0], most))
        halo, patches = (
            ((lines - 1) * stride_y + extent_y, halo_width),
            (ceil_div(lines, patch.rows), patch_columns),
        )
        effort = (
            down * across * (1 + ceil_div(math.prod(patches), layout.patches_at_once)) + math.prod(halo) / 1e4
        )
        found.append(
            Placement(effort, (down, across), (lines, columns), halo, (*map(min, halo, size),), patches)
        )
    return min(found)


def _fitted(tile: SlabTile, form: Form, target: Target) -> Layout:
    itemsize, family = np.dtype(form.dtype).itemsize, instruction_for(form.dtype, target).family
    tile = tile._replace(slab=max(tile.slab, family.chunks * VECTOR_BYTES // itemsize))
    waves, slab_chunks = math.prod(tile.waves), tile.slab * itemsize // VECTOR_BYTES
    depth = max(ceil_div(form.inputs * itemsize, VECTOR_BYTES), 1)
    chunks = max(2 if depth <= 2 else 8 if depth % 8 == 0 else 4, family.chunks)
    stages = ceil_div(depth, chunks)
    expansion = Tile(tile.pixels, tile.slab, chunks, (*tile.waves, 1), stages)

    mixed = ceil_div(tile.pixels // math.prod(form.window.strides), _BLOCK_PIXELS)
    along = math.gcd(waves, mixed)
    unit, threads = waves // along * BLOCK_FILTERS, waves * target.wave_size
    widest = max((32 if target.is_amd else 64) * threads // (mixed * _BLOCK_PIXELS * unit), 1) * unit
    filters = ceil_div(ceil_div(max(form.filters, 1), ceil_div(max(form.filters, 1), widest)), unit) * unit
    projection = Tile(mixed * _BLOCK_PIXELS, filters, slab_chunks, (along, waves // along, 1), 1)

    side = math.ceil(math.sqrt(tile.pixels))
    cells = ceil_div(math.prod(side + extent - 1 for extent in form.window.extents), 8) * 8
    # Lanes that hold different pixels store the same chunk of each, except under `mma.sync`.
    cell_chunks = tile.slab * max(itemsize, 2) // VECTOR_BYTES
    cell_chunks += bool(form.inputs) and (family is not Family.MMA or cell_chunks > 4)
    chunk_count = stages * (tile.pixels + tile.slab if form.inputs else 2) * chunks + cells * cell_chunks
    chunk_count += (
        (projection.pixels + filters + max(8 // slab_chunks, 1)) * slab_chunks + 1 if form.filters else 3
    )
    parts = threads * tile.patch.channels // tile.slab if form.finds_means else 1
    floats = 4 * (math.prod(form.window.kernel) + 2) * tile.slab + means.lds_bytes(parts, tile.slab)
    lds_bytes = chunk_count * VECTOR_BYTES + floats
    return Layout(tile, form.window, expansion, projection, cells, cell_chunks, threads, lds_bytes)


def _fits(layout: Layout, form: Form, target: Target) -> bool:
    """One patch must fit, so that any size does."""
    tile, (rows, columns) = layout.tile, layout.tile.patch.span(form.window)
    is_roomy = rows * columns <= min(layout.cells, tile.pixels if form.inputs else layout.cells)
    is_roomy &= not form.filters or tile.patch.rows * tile.patch.columns <= layout.projection.pixels
    if layout.threads // layout.projection.chunks % 8 or not fits_lds(
        layout.lds_bytes, layout.threads, target
    ):
        return False
    if not target.is_amd:
        return is_roomy
    family = instruction_for(form.dtype, target).family
    sums = [
        each.sums(target) * bool(is_there) * (1 + form.sums_pixels * each.pixel_sums_share)
        for each, is_there in ((layout.expansion, form.inputs), (layout.projection, form.filters))
    ]
    if (form.dtype, family, target.wave_size) == ("float16", Family.FMA, 64) and max(sums) > 8:
        return False
    loaded = (
        tile.slab * layout.expansion.stages * layout.expansion.chunks
        if form.inputs
        else layout.cells * layout.cell_chunks
    )
    waiting = 4 * ceil_div(loaded, layout.threads) + 8
    first = 4 * layout.expansion.copies(target) * layout.expansion.stages * bool(form.inputs)
    mixing = (tile.patch.rows * tile.patch.columns + columns + form.window.kernel[1]) * tile.patch.channels
    return (
        is_roomy
        and sums[1] + max(first, sums[0], waiting + mixing) <= architecture_of(target).spare_registers
    )
