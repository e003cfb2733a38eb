"""The tiles of the implicit GEMM, and which of them a chip can hold."""

import functools
from dataclasses import dataclass

from fusion.kernels.tensor import VECTOR_BYTES
from fusion.targets import Family, Target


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

    def sums(self, target: Target) -> int:
        """That one thread holds."""
        return self.pixels * self.filters * self.waves[2] // self.threads(target)

    def copies(self, target: Target) -> int:
        """The chunks that one thread copies per step."""
        return self.stage_bytes // VECTOR_BYTES // self.threads(target)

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


# Copies that bypass the registers allow more stages, and there is LDS for them.
_NVIDIA_MATRIX_TILES = (
    Tile(128, 128, 8, (2, 2, 1), 3),
    Tile(96, 128, 8, (2, 2, 1), 3),
    Tile(256, 64, 4, (4, 1, 1), 3),
    Tile(256, 64, 8, (4, 1, 1), 2),
    Tile(128, 64, 8, (2, 2, 1), 2),
    Tile(64, 128, 8, (2, 2, 1), 3),
    Tile(64, 64, 8, (2, 2, 1), 4),
    Tile(128, 96, 4, (4, 1, 1), 2),
    Tile(128, 32, 4, (4, 1, 1), 2),
    Tile(128, 32, 8, (4, 1, 1), 3),
    Tile(64, 32, 4, (4, 1, 1), 2),
    Tile(64, 32, 8, (4, 1, 1), 4),
    Tile(32, 32, 16, (2, 1, 2), 4),
    Tile(16, 32, 8, (1, 1, 4), 4),
    Tile(16, 32, 32, (1, 1, 8), 4),
)
_NVIDIA_REGISTER_TILES = (
    Tile(128, 64, 8, (2, 2, 1), 2),
    Tile(64, 64, 8, (2, 2, 1), 3),
    Tile(64, 64, 4, (1, 2, 1), 3),
    Tile(64, 64, 8, (1, 2, 2), 3),
    Tile(256, 32, 4, (4, 1, 1), 2),
    Tile(128, 32, 4, (4, 1, 1), 2),
    Tile(64, 32, 4, (4, 1, 1), 2),
    Tile(64, 32, 8, (2, 1, 2), 3),
    Tile(32, 32, 8, (1, 1, 4), 4),
    Tile(32, 32, 16, (2, 1, 4), 4),
    Tile(16, 32, 8, (1, 1, 4), 4),
    Tile(16, 32, 32, (1, 1, 8), 3),
)
# Four waves and 32 KiB at most, so that two blocks share a compute unit.
_AMD_TILES = (
    Tile(128, 128, 4, (2, 2, 1), 2),
    Tile(128, 64, 4, (2, 2, 1), 2),
    Tile(64, 64, 4, (2, 2, 1), 2),
    Tile(128, 32, 4, (4, 1, 1), 2),
    Tile(64, 32, 4, (4, 1, 1), 2),
    Tile(64, 32, 8, (4, 1, 1), 2),
    Tile(32, 32, 16, (2, 1, 2), 2),
    Tile(16, 32, 8, (1, 1, 4), 2),
    Tile(16, 32, 16, (1, 1, 4), 2),
)


@functools.cache
def tiles_for(dtype: str, load_bytes: int, target: Target) -> tuple[Tile, ...]:
    """The tiles that the chip holds two of, with no register spilled, when a load is `load_bytes` wide."""
    family = target.family_for(dtype)
    tiles: tuple[Tile, ...] = _AMD_TILES
    if not target.is_amd:
        tiles = _NVIDIA_MATRIX_TILES if family is Family.MMA else _NVIDIA_REGISTER_TILES
    most_sums = _most_sums(dtype, target)
    return tuple(
        tile
        for tile in tiles
        if _divides(tile, family, target)
        and 2 * tile.lds_bytes <= target.lds_per_unit
        and tile.sums(target) <= most_sums
        # A narrow load takes a register and an address all the same.
        and (load_bytes >= 8 or (tile.sums(target) <= min(16, most_sums // 2) and tile.copies(target) <= 3))
    )


def _divides(tile: Tile, family: Family, target: Target) -> bool:
    rows_per_copy = tile.threads(target) // tile.chunks
    return (
        tile.pixels % rows_per_copy == tile.filters % rows_per_copy == 0
        and tile.chunks // tile.waves[2] % family.chunks == 0
    )


def _most_sums(dtype: str, target: Target) -> int:
    if not target.is_amd:
        return 128
    if target.wave_size == 32 or target.family_for(dtype) is Family.MFMA:
        return 64
    # GCN has half the registers, and without packed products it widens its fp16 operands into them.
    return 16 if (dtype, target.family) == ("float16", Family.FMA) else 32
