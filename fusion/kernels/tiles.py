"""The tiles of the implicit GEMM, and which of them a chip can hold."""

import functools
from dataclasses import dataclass, replace

from fusion.kernels.tensor import VECTOR_BYTES
from fusion.targets import Family, Target

INSTRUCTION_CHUNKS = {
    Family.FMA: 1,
    Family.DOT2: 1,
    Family.WMMA_GFX11: 2,
    Family.WMMA_GFX12: 2,
    Family.MFMA: 4,
    Family.MMA: 2,
}
"""The depth that one `Matrix::multiply` of matrix.h takes, in units of 16 bytes."""


@dataclass(frozen=True)
class Tile:
    """What one block computes, and how its waves share it."""

    pixels: int
    filters: int
    chunks: int
    """The depth of one step, in units of 16 bytes."""
    waves: tuple[int, int, int]
    """Along the pixels, the filters and the depth."""
    stages: int
    """Steps that LDS holds at once."""

    def threads(self, target: Target) -> int:
        along_pixels, along_filters, along_depth = self.waves
        return along_pixels * along_filters * along_depth * target.wave_size

    @property
    def stage_bytes(self) -> int:
        return (self.pixels + self.filters) * self.chunks * VECTOR_BYTES

    @property
    def lds_bytes(self) -> int:
        wave_sums = (self.waves[2] - 1) * self.pixels * self.filters * 4
        return max(self.stages * self.stage_bytes, wave_sums)

    def __str__(self) -> str:
        waves = "x".join(map(str, self.waves))
        return (
            f"{self.pixels}x{self.filters}x{self.chunks * VECTOR_BYTES}B waves {waves} stages {self.stages}"
        )


_MATRIX_TILES = (
    Tile(128, 128, 8, (2, 2, 1), 3),
    Tile(128, 64, 4, (2, 2, 1), 4),
    Tile(128, 32, 4, (4, 1, 1), 2),
    Tile(64, 64, 8, (2, 2, 1), 4),
    Tile(32, 32, 16, (2, 1, 2), 4),
    Tile(16, 32, 16, (1, 1, 4), 4),
)
_REGISTER_TILES = (
    Tile(128, 64, 4, (2, 2, 1), 3),
    Tile(128, 32, 4, (4, 1, 1), 2),
    Tile(64, 64, 8, (1, 2, 2), 3),
    Tile(32, 32, 16, (1, 1, 4), 3),
    Tile(16, 32, 16, (1, 1, 4), 4),
)


def matrix_family(dtype: str, target: Target) -> Family:
    """fp32 means fp32, which no chip's fp16 matrix instructions give."""
    return target.family if dtype == "float16" else Family.FMA


@functools.cache
def tiles_for(dtype: str, target: Target) -> tuple[Tile, ...]:
    family = matrix_family(dtype, target)
    tiles: tuple[Tile, ...] = _REGISTER_TILES if family in (Family.FMA, Family.DOT2) else _MATRIX_TILES
    if target.is_amd:
        # AMD's copies to LDS pass through registers, which hold one step.
        tiles = tuple(dict.fromkeys(replace(tile, stages=2) for tile in tiles))
    return tuple(tile for tile in tiles if _fits(tile, family, target))


def _fits(tile: Tile, family: Family, target: Target) -> bool:
    rows_per_copy = tile.threads(target) // tile.chunks
    return (
        2 * tile.lds_bytes <= target.lds_per_unit
        and tile.pixels % rows_per_copy == tile.filters % rows_per_copy == 0
        and tile.chunks // tile.waves[2] % INSTRUCTION_CHUNKS[family] == 0
    )
