"""The tiles of pair.hip, and what each needs of a chip."""

import functools
from typing import NamedTuple

import numpy as np

from fusion.kernels.architectures import architecture_of, fits_lds
from fusion.kernels.tensor import VECTOR_BYTES, ceil_div
from fusion.kernels.tiles import BLOCK_FILTERS, Tile, has_few_registers
from fusion.targets import Target

# Their filters are a slab. A form decides their chunks.
_NVIDIA_TILES = (
    Tile(128, 64, 0, (4, 1, 1), 2),
    Tile(128, 64, 0, (4, 2, 1), 2),
    Tile(128, 32, 0, (4, 1, 1), 3),
    Tile(128, 32, 0, (8, 1, 1), 2),
    Tile(192, 64, 0, (4, 2, 1), 2),
    Tile(96, 64, 0, (2, 2, 1), 2),
    Tile(64, 64, 0, (4, 2, 1), 2),
    Tile(64, 64, 0, (2, 2, 1), 2),
    Tile(64, 128, 0, (2, 4, 1), 2),
    Tile(64, 32, 0, (4, 1, 1), 3),
    Tile(32, 64, 0, (2, 2, 1), 4),
    Tile(32, 128, 0, (2, 4, 1), 3),
    Tile(16, 128, 0, (1, 4, 1), 3),
    Tile(16, 256, 0, (1, 8, 1), 2),
)
_AMD_TILES = (
    Tile(128, 32, 0, (8, 1, 1), 1),
    Tile(128, 32, 0, (4, 1, 1), 1),
    Tile(64, 64, 0, (4, 2, 1), 1),
    Tile(64, 32, 0, (4, 1, 1), 1),
    Tile(32, 64, 0, (2, 2, 1), 1),
)


class Form(NamedTuple):
    """All that a variant depends on, but for its formulas."""

    dtype: str
    inputs: int
    shortcut_inputs: int
    channels: int
    filters: int
    has_prologue: bool


class Layout(NamedTuple):
    """A tile, fitted to a form."""

    first: Tile
    """Its chunks are those of a panel."""
    second: Tile
    panels: tuple[int, int]
    """Of the main layer's depth, and of the shortcut's."""
    most_channels: int
    lds_bytes: int

    @property
    def depth_chunks(self) -> int:
        return sum(self.panels) * self.first.chunks

    @property
    def stage_chunks(self) -> int:
        return self.first.filters * self.depth_chunks + self.second.filters * self.second.chunks

    def sums(self, target: Target) -> int:
        return self.first.sums(target) + self.second.sums(target)

    def __str__(self) -> str:
        first = self.first
        return f"{first.pixels}x{first.filters} waves {first.waves[0]}x{first.waves[1]} stages {first.stages}"


@functools.lru_cache(maxsize=1024)
def layouts(form: Form, target: Target) -> tuple[Layout, ...]:
    """Those that the chip holds."""
    fitted = (_fitted(tile, form) for tile in (_AMD_TILES if target.is_amd else _NVIDIA_TILES))
    return tuple(each for each in fitted if _fits(each, form, target))


def _fitted(tile: Tile, form: Form) -> Layout:
    terms = VECTOR_BYTES // np.dtype(form.dtype).itemsize
    depths = form.inputs // terms, form.shortcut_inputs // terms
    chunks, unit = 4 if any(each % 8 for each in depths) else 8, tile.waves[1] * BLOCK_FILTERS
    first = Tile(tile.pixels, tile.filters, chunks, tile.waves, tile.stages)
    second = Tile(tile.pixels, ceil_div(form.filters, unit) * unit, tile.filters // terms, tile.waves, 1)
    most_channels = max(1 << (form.channels - 1).bit_length(), 256)
    layout = Layout(
        first, second, (ceil_div(depths[0], chunks), ceil_div(depths[1], chunks)), most_channels, 0
    )
    held = tile.stages * layout.stage_chunks + tile.pixels * (layout.depth_chunks + second.chunks)
    return layout._replace(lds_bytes=held * VECTOR_BYTES + 4 * most_channels * (1 + 2 * form.has_prologue))


def _fits(layout: Layout, form: Form, target: Target) -> bool:
    first, threads = layout.first, layout.first.threads(target)
    if threads // layout.second.chunks % 8 or not fits_lds(layout.lds_bytes, threads, target):
        return False
    z = first.sums(target) * np.dtype(form.dtype).itemsize / 4
    if not target.is_amd:
        return layout.sums(target) + z <= 176
    if has_few_registers(target):
        return False
    weights, inputs = (
        4 * ceil_div(it, threads) for it in (layout.stage_chunks, first.pixels * layout.depth_chunks)
    )
    held = layout.second.sums(target) + z + weights + max(first.sums(target), inputs)
    return held <= architecture_of(target).spare_registers
