"""The tiles of the implicit GEMM, and which of them a chip can hold."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from fusion.kernels.architectures import architecture_of, instruction_for, most_lds_bytes
from fusion.kernels.tensor import VECTOR_BYTES, ceil_div
from fusion.targets import Family, Target

SPLITS = (2, 3, 4, 6, 8, 12, 16)
BLOCK_FILTERS = 32
"""A wave takes filters in blocks of this many."""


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
    is_direct: bool = False
    """Whether the filters skip the LDS."""
    reads_ahead: bool = False
    """Whether a wave takes its operands from the LDS a product early."""
    residents: int = 2
    """The blocks of one of NVIDIA's units that the compiler must leave registers for."""

    def threads(self, target: Target) -> int:
        along_pixels, along_filters, along_depth = self.waves
        return along_pixels * along_filters * along_depth * target.wave_size

    def sums(self, target: Target) -> int:
        """That one thread holds."""
        return self.pixels * self.filters * self.waves[2] // self.threads(target)

    @property
    def pixel_sums_share(self) -> float:
        """The sums of pixels that weights with zero points need, for each of the other sums."""
        return BLOCK_FILTERS * self.waves[1] / self.filters

    def copies(self, target: Target) -> int:
        """The chunks that one thread copies per step."""
        return self.stage_bytes // VECTOR_BYTES // self.threads(target)

    @property
    def stage_bytes(self) -> int:
        return (self.pixels + self.filters) * self.chunks * VECTOR_BYTES

    @property
    def lds_bytes(self) -> int:
        wave_sums = (self.waves[2] - 1) * self.pixels * self.filters * 4
        rows = self.pixels + self.filters * (not self.is_direct)
        return max(self.stages * rows * self.chunks * VECTOR_BYTES, wave_sums)

    def constants(self) -> dict[str, int]:
        """As the kernels name them."""
        waves = zip(("PIXEL_WAVES", "FILTER_WAVES", "DEPTH_WAVES"), self.waves, strict=True)
        size = {"TILE_PIXELS": self.pixels, "TILE_FILTERS": self.filters, "TILE_CHUNKS": self.chunks}
        return {**size, **dict(waves), "STAGES": self.stages}

    def __str__(self) -> str:
        waves = "x".join(map(str, self.waves))
        size = f"{self.pixels}x{self.filters}x{self.chunks * VECTOR_BYTES}B"
        return (
            f"{size} waves {waves} stages {self.stages}"
            + " direct" * self.is_direct
            + " ahead" * self.reads_ahead
            + f" by {self.residents}" * (self.residents != 2)
        )


# Copies that bypass the registers allow more stages, and there is LDS for them.
_NVIDIA_MATRIX_TILES = (
    Tile(160, 128, 8, (2, 2, 1), 3),
    Tile(128, 128, 8, (2, 2, 1), 3, reads_ahead=True),
    Tile(96, 128, 8, (2, 2, 1), 3),
    Tile(80, 128, 16, (1, 4, 2), 4, reads_ahead=True),
    Tile(64, 128, 8, (2, 2, 1), 3),
    Tile(128, 96, 4, (4, 1, 1), 2),
    Tile(128, 96, 8, (4, 1, 1), 4, reads_ahead=True),
    Tile(64, 96, 16, (2, 1, 4), 5, reads_ahead=True),
    Tile(256, 64, 4, (4, 1, 1), 3),
    Tile(256, 64, 8, (4, 1, 1), 2),
    Tile(128, 64, 8, (2, 2, 1), 4, reads_ahead=True),
    Tile(64, 64, 8, (2, 2, 1), 6, reads_ahead=True),
    Tile(64, 64, 16, (2, 1, 4), 6, reads_ahead=True),
    Tile(128, 32, 4, (4, 1, 1), 2),
    Tile(128, 32, 8, (4, 1, 1), 3),
    Tile(64, 32, 4, (4, 1, 1), 2),
    Tile(64, 32, 8, (4, 1, 1), 4),
    Tile(64, 32, 16, (2, 1, 4), 8),
    Tile(32, 32, 16, (2, 1, 2), 4),
    Tile(16, 32, 8, (1, 1, 4), 4),
    Tile(16, 32, 32, (1, 1, 8), 4),
)
# To requantize a sum takes longer than a short product does, and more blocks hide its waits.
_NVIDIA_INTEGER_TILES = (
    *_NVIDIA_MATRIX_TILES,
    Tile(64, 128, 8, (2, 2, 1), 2, residents=4),
    Tile(128, 64, 8, (4, 1, 1), 2, residents=4),
    Tile(128, 64, 4, (4, 1, 1), 2, residents=4),
    Tile(64, 64, 4, (4, 1, 1), 2, residents=6),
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
# AMD's take at most 32 KiB, so that two blocks share a compute unit, and 64 sums a lane: with 128 hipRTC is
# at the edge of spilling. After a change, `benchmarks/amd_loops.py` must read their loops again.
_WMMA_TILES = (
    Tile(128, 128, 4, (4, 2, 1), 2),
    Tile(128, 128, 8, (4, 2, 1), 1),
    Tile(128, 64, 4, (2, 2, 1), 2),
    Tile(64, 64, 4, (2, 2, 1), 2),
    Tile(64, 64, 8, (2, 1, 2), 2),
    Tile(128, 32, 4, (4, 1, 1), 2),
    Tile(64, 32, 4, (4, 1, 1), 2),
    Tile(64, 32, 8, (2, 1, 2), 2),
    Tile(32, 32, 16, (1, 1, 4), 2),
    Tile(16, 32, 8, (1, 1, 4), 2),
    Tile(16, 32, 16, (1, 1, 4), 2),
)
# An MFMA outruns the LDS unless a wave has many sums. So the small tiles deal their waves along the depth,
# and keep their filters out of it.
_MFMA_TILES = (
    Tile(128, 128, 4, (2, 2, 1), 2),
    Tile(128, 128, 8, (2, 2, 1), 1),
    Tile(128, 64, 4, (2, 2, 1), 2),
    Tile(128, 64, 8, (2, 1, 2), 1),
    Tile(64, 64, 4, (2, 2, 1), 2),
    Tile(64, 64, 16, (2, 1, 2), 1),
    Tile(128, 32, 4, (2, 1, 1), 2),
    Tile(64, 32, 8, (4, 1, 1), 2),
    Tile(64, 32, 16, (1, 1, 4), 1, is_direct=True),
    Tile(32, 32, 16, (1, 1, 4), 1, is_direct=True),
    Tile(32, 32, 32, (1, 1, 4), 1, is_direct=True),
    Tile(16, 32, 16, (1, 1, 4), 1, is_direct=True),
)
# A lane reads 8 filters and an eighth of its wave's pixels, so a wave of 64 by 32 spares the LDS most.
_RDNA_REGISTER_TILES = (
    Tile(128, 128, 4, (2, 4, 1), 2),
    Tile(128, 64, 4, (2, 2, 1), 2),
    Tile(64, 64, 4, (2, 2, 1), 2),
    Tile(64, 64, 8, (1, 2, 2), 2),
    Tile(256, 32, 4, (4, 1, 1), 1),
    Tile(128, 32, 4, (4, 1, 1), 2),
    Tile(64, 32, 4, (4, 1, 1), 2),
    Tile(64, 32, 8, (1, 1, 4), 2),
    Tile(32, 32, 8, (1, 1, 4), 2),
    Tile(16, 32, 8, (1, 1, 4), 2),
)
# GCN has half the registers.
_GCN_TILES = (
    Tile(128, 64, 4, (2, 2, 1), 1),
    Tile(64, 64, 4, (2, 2, 1), 2),
    Tile(64, 32, 4, (2, 1, 1), 1),
    Tile(64, 32, 8, (4, 1, 1), 2),
    Tile(32, 32, 8, (1, 1, 4), 2),
    Tile(32, 32, 16, (2, 1, 2), 2),
    Tile(16, 32, 16, (1, 1, 4), 2),
)


@functools.cache
def tiles_for(dtype: str, load_bytes: int, target: Target) -> tuple[Tile, ...]:
    """The tiles that the chip holds, with no register spilled, when a load is `load_bytes` wide."""
    family = instruction_for(dtype, target).family
    # Without packed products, GCN widens its fp16 operands into registers.
    most_sums = 8 if (dtype, family, target.wave_size) == ("float16", Family.FMA, 64) else 160
    return tuple(
        tile
        for tile in _tiles_of(dtype, target)
        if tile.lds_bytes <= most_lds_bytes(target)
        and tile.sums(target) <= most_sums
        # A narrow load takes a register and an address all the same.
        and (load_bytes >= 8 or (tile.sums(target) <= 16 and tile.copies(target) <= 3))
        and (tile.threads(target) <= 128 or not takes_all_registers(dtype, load_bytes, target))
    )


def splits_for(blocks: int, steps: int, target: Target) -> Iterator[int]:
    """The ways to share each block's steps that give every share work, and that the chip has room for."""
    for splits in SPLITS:
        if blocks * splits <= 4 * target.compute_units and (splits - 1) * ceil_div(steps, splits) < steps:
            yield splits


def quantizing(tiles: tuple[Tile, ...], target: Target) -> tuple[Tile, ...]:
    """Those with registers for an x that comes as floats, which are four times its bytes."""
    most_chunks, most_sums = (2, 16) if has_few_registers(target) else (4, 160)
    return tuple(
        tile
        for tile in tiles
        if tile.pixels * tile.chunks <= most_chunks * tile.threads(target) and tile.sums(target) <= most_sums
    )


def with_gates(tiles: tuple[Tile, ...], target: Target) -> tuple[Tile, ...]:
    """Those with registers for a chunk of gates beside each chunk of x."""
    spare = architecture_of(target).spare_registers if target.is_amd else 160

    def held(tile: Tile) -> int:
        gates = ceil_div(tile.pixels * tile.chunks, tile.threads(target))
        return tile.sums(target) + 4 * (gates + tile.copies(target) * target.is_amd)

    return tuple(tile for tile in tiles if held(tile) <= spare)


def with_shortcut(tiles: tuple[Tile, ...], held_bytes: int, target: Target) -> tuple[Tile, ...]:
    """Beside gfx11's wide operands, a step that is twice as deep leaves no registers for a second input.

    A lane holds so many bytes of the shortcut for each of its sums.
    """
    most_held = (16 if has_few_registers(target) else 64) if target.is_amd else 256
    return tuple(
        tile
        for tile in tiles
        if (tile.stages > 1 or target.family is not Family.WMMA_GFX11)
        and tile.sums(target) * held_bytes <= most_held
    )


def takes_all_registers(dtype: str, load_bytes: int, target: Target) -> bool:
    """Whether a wave must have its SIMD to itself: a chunk of bytes in narrow loads takes up to 32."""
    return dtype == "int8" and load_bytes < 4 and _tiles_of(dtype, target) is _GCN_TILES


def has_few_registers(target: Target) -> bool:
    return architecture_of(target).registers <= 256


def plain_tile(target: Target) -> Tile:
    """It suits FMAs and loads of any width, and each of its waves has the whole depth."""
    return Tile(64, 32, target.wave_size // 8, (4, 1, 1), 2)


def _tiles_of(dtype: str, target: Target) -> tuple[Tile, ...]:
    family = instruction_for(dtype, target).family
    if family is Family.MMA:
        return _NVIDIA_INTEGER_TILES if dtype == "int8" else _NVIDIA_MATRIX_TILES
    if not target.is_amd:
        return _NVIDIA_REGISTER_TILES
    if family in (Family.FMA, Family.DOT2):
        return _RDNA_REGISTER_TILES if target.wave_size == 32 else _GCN_TILES
    return _MFMA_TILES if family is Family.MFMA else _WMMA_TILES
