"""The tiles of attention: which a chip can hold, and what each costs."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from fusion.algebra.attention import AttentionProblem
from fusion.kernels.architectures import SIMDS, architecture_of, instruction_for
from fusion.kernels.tensor import VECTOR_BYTES, ceil_div
from fusion.targets import Family, Target

_BLOCK = 32
"""The columns of one of matrix.h's products."""


@dataclass(frozen=True)
class Tile:
    """What one block computes in a step, and how its waves share it."""

    queries: int
    keys: int
    waves: tuple[int, int]
    """Along the queries and the keys."""
    stages: int
    width: int = 128
    """The most columns of the values. Another block takes the rest, and computes the scores again."""

    def threads(self, target: Target) -> int:
        return math.prod(self.waves) * target.wave_size

    def __str__(self) -> str:
        waves = "x".join(map(str, self.waves))
        return f"{self.queries}x{self.keys}x{self.width} waves {waves} stages {self.stages}"


@dataclass(frozen=True)
class Head:
    """What a tile must hold."""

    dtype: str
    depth: int
    width: int

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    def panel_chunks(self, tile: Tile) -> int:
        """Eight, unless that would be padding."""
        panel = 8 * VECTOR_BYTES // self.itemsize
        return 4 if _blocks(self.depth) * _BLOCK % panel or tile.width % panel else 8

    def stage_bytes(self, tile: Tile) -> int:
        return tile.keys * (_blocks(self.depth) * _BLOCK + tile.width) * self.itemsize

    def lds_bytes(self, tile: Tile, target: Target) -> int:
        # A lane hands over its sums, and a chunk with its peaks and totals, for each 16 queries.
        progress = tile.queries * tile.width * 4 + tile.queries // 16 * target.wave_size * VECTOR_BYTES
        return max(tile.stages * self.stage_bytes(tile), (tile.waves[1] - 1) * progress)

    def registers(self, tile: Tile, target: Target) -> int:
        """Roughly, of one lane."""
        family, rows = instruction_for(self.dtype, target).family, tile.queries // tile.waves[0]
        queries = self.depth * self.itemsize // 4 * (2 if family is Family.WMMA_GFX11 else 1)
        held = rows * (queries + tile.width + tile.keys // tile.waves[1]) // target.wave_size
        copies = self.stage_bytes(tile) // 4 // tile.threads(target) * target.is_amd
        return held + copies + (72 if family.chunks == 1 else 48)


_NVIDIA_MATRIX_TILES = (
    Tile(128, 64, (4, 1), 2),
    Tile(64, 64, (4, 1), 2),
    Tile(64, 128, (4, 2), 2),
    Tile(32, 128, (2, 2), 2),
    Tile(64, 32, (4, 1), 2),
)
_NVIDIA_REGISTER_TILES = (
    Tile(128, 32, (4, 1), 2),
    Tile(64, 32, (4, 1), 2),
    Tile(32, 64, (2, 2), 2),
    Tile(64, 32, (4, 1), 2, 64),
)
# As in tiles.py, AMD's take at most 32 KiB, or 64 for eight waves on RDNA.
_RDNA_TILES = (
    Tile(128, 32, (4, 1), 2),
    Tile(128, 32, (4, 1), 1),
    Tile(64, 64, (4, 1), 2),
    Tile(64, 32, (4, 1), 1),
    Tile(32, 64, (2, 2), 1),
)
_WAVE64_TILES = (
    Tile(128, 64, (4, 1), 1),
    Tile(64, 64, (4, 1), 1),
    Tile(64, 32, (4, 1), 1),
    Tile(32, 64, (2, 2), 1),
    Tile(64, 32, (4, 1), 1, 32),
)


@functools.cache
def tiles_for(head: Head, target: Target) -> tuple[Tile, ...]:
    """Those that the chip holds two of, with no register spilled."""
    if not target.is_amd:
        tiles = _NVIDIA_MATRIX_TILES if head.dtype == "float16" else _NVIDIA_REGISTER_TILES
    else:
        tiles = _RDNA_TILES if target.wave_size == 32 else _WAVE64_TILES
    narrowed = dict.fromkeys(
        replace(each, width=min(each.width, _blocks(head.width) * _BLOCK)) for each in tiles
    )
    return tuple(each for each in narrowed if _fits(each, head, target)) or (plain_tile(target),)


def plain_tile(target: Target) -> Tile:
    """It suits any head, on FMAs."""
    return Tile(
        64 if target.wave_size == 32 else 32,
        32,
        (4 if target.wave_size == 32 else 2, 1),
        2 - target.is_amd,
        32,
    )


def _fits(tile: Tile, head: Head, target: Target) -> bool:
    architecture, threads = architecture_of(target), tile.threads(target)
    most_registers = min(256, architecture.registers // max(2, threads // target.wave_size // 2))
    return (
        tile.keys * head.panel_chunks(tile) >= threads
        and 2 * head.lds_bytes(tile, target) <= target.lds_per_unit
        and head.registers(tile, target) <= most_registers
    )


def cycles(tile: Tile, problem: AttentionProblem, target: Target) -> float:
    """The busiest unit's work, or the waits of its longest chain of blocks. AMD's figures were not timed."""
    assert problem.batch is not None and problem.queries is not None and problem.keys is not None
    head, waves = Head(problem.dtype, problem.depth, problem.width), math.prod(tile.waves)
    terms, scores = problem.depth + tile.width, tile.queries * tile.keys
    multiplying = scores * terms / instruction_for(problem.dtype, target).rate
    reading = (tile.waves[0] + 1) * head.stage_bytes(tile) / 256
    step = multiplying + reading + scores * (6 + 3 * len(problem.arithmetic)) / 128
    steps = ceil_div(max(problem.keys, 1), tile.keys)
    tiles = problem.batch * ceil_div(problem.queries, tile.queries) * ceil_div(problem.width, tile.width)
    blocks = ceil_div(tiles, target.compute_units)
    registers = architecture_of(target).registers * SIMDS // (head.registers(tile, target) * waves)
    resident = max(1, min(target.lds_per_unit // head.lds_bytes(tile, target), registers))
    busy = steps * step + tile.queries * terms * head.itemsize / 32
    waits = 2000 + steps * (200 + step * SIMDS / waves) + 300 * (tile.waves[1] - 1)
    return math.hypot(blocks * busy, ceil_div(blocks, resident) * waits)


def _blocks(columns: int) -> int:
    return ceil_div(columns, _BLOCK)
