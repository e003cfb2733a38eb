"""The tiles of halo.h, the cells of LDS under them, and how they cover a result."""

import functools
import math
from typing import NamedTuple

from fusion.algebra.problems import Window
from fusion.errors import UnsupportedError
from fusion.kernels.architectures import instruction_for
from fusion.kernels.arguments import INDEX_LIMIT
from fusion.kernels.kernel import Argument
from fusion.kernels.tensor import VECTOR_BYTES, ceil_div
from fusion.kernels.tiles import Tile
from fusion.targets import Family, Target

PICTURE_CHANNELS = 4
"""The most that a picture has, and what each of its pixels is padded to."""

_NVIDIA_MATRIX_TILES = (
    Tile(256, 64, 2, (4, 1, 1), 2),
    Tile(256, 64, 4, (4, 1, 1), 2),
    Tile(256, 128, 2, (4, 2, 1), 3),
    Tile(128, 128, 2, (2, 2, 1), 2),
    Tile(128, 64, 2, (4, 1, 1), 2),
    Tile(64, 64, 4, (2, 1, 2), 3),
    Tile(256, 32, 4, (4, 1, 1), 2),
    Tile(128, 32, 4, (4, 1, 1), 2),
    Tile(128, 32, 4, (4, 1, 2), 3),
    Tile(64, 32, 4, (4, 1, 1), 3),
    Tile(32, 32, 4, (2, 1, 2), 3),
    Tile(16, 32, 8, (1, 1, 4), 4),
)
_NVIDIA_REGISTER_TILES = (
    Tile(256, 32, 2, (4, 1, 1), 2),
    Tile(128, 64, 2, (2, 2, 1), 2),
    Tile(128, 32, 2, (4, 1, 1), 2),
    Tile(64, 32, 4, (4, 1, 1), 2),
)
# AMD's have one stage, since the registers are the second.
_AMD_TILES = (
    Tile(256, 64, 2, (8, 1, 1), 1),
    Tile(256, 32, 2, (8, 1, 1), 1),
    Tile(128, 64, 2, (4, 2, 1), 1),
    Tile(128, 32, 4, (4, 1, 1), 1),
    Tile(128, 32, 2, (4, 1, 1), 1),
    Tile(64, 32, 4, (4, 1, 1), 1),
    Tile(64, 32, 2, (4, 1, 1), 1),
    Tile(32, 32, 4, (2, 1, 2), 1),
)
_SPARE_CELLS = 1.1
"""Over those under a square tile, for tiles that are oblong or run on into the next image."""


def halo_tiles(dtype: str, target: Target) -> tuple[Tile, ...]:
    family = instruction_for(dtype, target).family
    if not target.is_amd:
        return _NVIDIA_MATRIX_TILES if family is Family.MMA else _NVIDIA_REGISTER_TILES
    # Without packed products, GCN widens its fp16 operands into registers.
    most_sums = 8 if (dtype, family, target.wave_size) == ("float16", Family.FMA, 64) else 64
    return tuple(
        tile for tile in _AMD_TILES if tile.sums(target) <= most_sums and tile.threads(target) <= 256
    )


class Footprint(NamedTuple):
    """What lies under some results, as halo_operands.h lays it out."""

    window: Window
    chunks: int
    chunk_pixels: int
    """In a picture, and else 0."""

    @property
    def taps(self) -> int:
        return self.window.kernel[0] if self.chunk_pixels else math.prod(self.window.kernel)

    @property
    def numbers(self) -> int:
        """That are loaded one by one for each cell."""
        return PICTURE_CHANNELS * min(self.window.strides[1], self.chunk_pixels)

    def lines_under(self, lines: int) -> int:
        return (lines - 1) * self.window.strides[0] + self.window.extents[0]

    def phase_cells(self, columns: int) -> int:
        return columns + (self.window.extents[1] - 1) // self.window.strides[1]

    def line_cells(self, columns: int) -> int:
        stride = self.window.strides[1]
        if not self.chunk_pixels:
            return self.phase_cells(columns) * stride
        return ((columns - 1) * stride + self.chunks * self.chunk_pixels) // min(stride, self.chunk_pixels)

    @functools.lru_cache(maxsize=1024)  # noqa: B019 (it is a value)
    def capacity(self, pixels: int) -> int:
        """The cells that a variant has."""
        side = math.ceil(math.sqrt(pixels))
        return ceil_div(int(self.lines_under(side) * self.line_cells(side) * _SPARE_CELLS), 8) * 8

    def stage_bytes(self, tile: Tile) -> int:
        cells = self.capacity(tile.pixels)
        halo = cells if self.chunk_pixels else self.chunks * (cells + max(8 // self.chunks, 1))
        return (self.taps * tile.filters * self.chunks + halo) * VECTOR_BYTES


class Placement(NamedTuple):
    tiles: int
    cells: int
    """That the fullest tile uses."""
    lines: int
    columns: int
    strip: tuple[int, int]
    """Its lines and columns."""
    counts: tuple[int, int]
    """Of the tiles down and across a strip."""
    pooled: tuple[int, int]
    """The lines and columns that a tile gives."""
    strides: tuple[int, ...]
    """Of the pool."""

    def arguments(self) -> dict[str, Argument]:
        advance = (count * stride for count, stride in zip(self.pooled, self.strides, strict=True))
        return {
            "strip_lines": self.strip[0],
            "tile_lines": self.lines,
            "tile_width": self.columns,
            **dict(zip(("tiles_down", "tiles_across"), self.counts, strict=True)),
            **dict(zip(("pooled_lines", "pooled_columns"), self.pooled, strict=True)),
            **dict(zip(("advance_down", "advance_across"), advance, strict=True)),
        }


@functools.lru_cache(maxsize=4096)
def place(
    footprint: Footprint,
    pixels: int,
    batch: int,
    size: tuple[int, ...],
    pool: tuple[Window, tuple[int, ...]] | None,
    is_per_image: bool,
) -> Placement:
    """The fewest tiles of up to `pixels` that cover the results, and of those, with the least halo."""
    (height, width), capacity, strips = size, footprint.capacity(pixels), batch if is_per_image else 1
    if batch * footprint.lines_under(height) >= INDEX_LIMIT:
        raise UnsupportedError("its padded input has 2^31 lines or more, beyond the kernels' 32-bit indices")
    strip = (height if is_per_image else batch * height, width)
    (taps_y, taps_x), strides, given = (
        (pool[0].kernel, pool[0].strides, pool[1]) if pool else ((1, 1), (1, 1), strip)
    )
    between_images = 0 if is_per_image else max(footprint.lines_under(0), 0)

    def cells(lines: int, line_cells: int) -> int:
        crossings = min((height - math.gcd(height, lines) + lines - 1) // height, batch - 1)
        return (footprint.lines_under(lines) + crossings * between_images) * line_cells

    found = []
    widest = {min(pixels // lines, width) for lines in range(1, pixels + 1)}
    for across in {ceil_div(given[1], max((each - taps_x) // strides[1] + 1, 1)) for each in widest}:
        own_x = ceil_div(given[1], across)
        columns = (own_x - 1) * strides[1] + taps_x
        line_cells = footprint.line_cells(columns)
        most = min(pixels // columns, capacity // line_cells // footprint.window.strides[0] + 1)
        for own_y in range(min((most - taps_y) // strides[0] + 1, given[0]), 0, -1):
            lines = (own_y - 1) * strides[0] + taps_y
            if (used := cells(lines, line_cells)) <= capacity:
                counts = ceil_div(given[0], own_y), across
                tiles = strips * math.prod(counts)
                found.append(Placement(tiles, used, lines, columns, strip, counts, (own_y, own_x), strides))
                break
    return min(found)
