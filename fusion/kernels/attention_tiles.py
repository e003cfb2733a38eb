"""The tiles of attention: which a chip can hold, and what each costs."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from fusion.algebra.attention import AttentionProblem
from fusion.kernels.architectures import SIMDS, architecture_of, instruction_for, most_lds_bytes
from fusion.kernels.tensor import VECTOR_BYTES, ceil_div
from fusion.targets import Family, Target

_BLOCK = 32
"""The columns of one of matrix.h's products."""

# Fitted on an H100 in float16; docs/kernels.md has the method. Bytes that a compute unit moves in a cycle:
_LDS_READ_RATE, _LDS_FILL_RATE, _CACHE_RATE = 230, 156, 34
# Its cycles for one score: in the softmax, and in each step before that.
_SOFTMAX, _STEP = 4.3 / 128, 3 / 128
# Cycles that a block waits.
_FIRST_LOAD, _BARRIER, _GATHERING = 2750, 300, 290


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
    masks: int

    @staticmethod
    def of(problem: AttentionProblem) -> "Head":
        return Head(problem.dtype, problem.depth, problem.width, len(problem.masks))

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
        scores = rows * tile.keys // tile.waves[1] // target.wave_size
        held = rows * (self.depth * self.itemsize // 4 + tile.width) // target.wave_size + scores
        copies = self.stage_bytes(tile) // 4 // tile.threads(target) * target.is_amd
        # On FMAs a lane holds whole chunks of 8 keys.
        operands = (
            68 + 12 * rows // 16 * (family is Family.WMMA_GFX11)
            if family.chunks > 1
            else 64 + 8 * self.itemsize + target.wave_size // 2
        )
        # hipRTC loads all of a step's mask before it uses any.
        return held + copies + operands + self.masks * max(12, scores * target.is_amd)


_NVIDIA_MATRIX_TILES = (
    Tile(128, 64, (4, 1), 3),
    Tile(128, 32, (4, 1), 3),
    Tile(64, 64, (4, 1), 2),
    Tile(64, 32, (4, 1), 2),
    Tile(64, 128, (4, 2), 2),
    Tile(32, 128, (2, 2), 2),
)
_NVIDIA_REGISTER_TILES = (Tile(128, 32, (4, 1), 2), Tile(64, 32, (4, 1), 2), Tile(32, 64, (2, 2), 2))
_RDNA_TILES = (
    Tile(128, 32, (4, 1), 2),
    Tile(64, 32, (4, 1), 1),
    Tile(32, 64, (2, 2), 1),
)
_CDNA_TILES = (
    Tile(128, 64, (4, 1), 1),
    Tile(64, 64, (4, 1), 1),
    Tile(64, 32, (4, 1), 1),
    Tile(32, 64, (2, 2), 1),
)


@functools.cache
def tiles_for(head: Head, target: Target) -> tuple[Tile, ...]:
    """Those that the chip holds with no register spilled. A large head may need narrower ones."""
    for width in range(_blocks(head.width) * _BLOCK, 0, -_BLOCK):
        tiles = (replace(each, width=width) for each in _tiles_of(head, target))
        if fitting := tuple(each for each in tiles if _fits(each, head, target)):
            return fitting
    return (plain_tile(target),)


def plain_tile(target: Target) -> Tile:
    """It suits any head, on FMAs."""
    waves = 128 // target.wave_size
    return Tile(16 * waves, 32, (waves, 1), 1 if target.is_amd else 2, _BLOCK)


def occupancy(tile: Tile, target: Target) -> int:
    """As `Kernel` has it. Two blocks of two waves take each SIMD of a unit once."""
    return 1 if tile.waves == (2, 1) or not target.is_amd else 2


def _tiles_of(head: Head, target: Target) -> tuple[Tile, ...]:
    family = instruction_for(head.dtype, target).family
    if not target.is_amd:
        return _NVIDIA_MATRIX_TILES if family is Family.MMA else _NVIDIA_REGISTER_TILES
    if target.wave_size == 32:
        return _RDNA_TILES
    # GCN has registers for one wave to a SIMD.
    return _CDNA_TILES if family is Family.MFMA else (plain_tile(target),)


def _fits(tile: Tile, head: Head, target: Target) -> bool:
    most_registers = min(244, architecture_of(target).registers // occupancy(tile, target))
    return (
        tile.keys * head.panel_chunks(tile) >= tile.threads(target)
        and head.lds_bytes(tile, target) <= most_lds_bytes(target)
        and head.registers(tile, target) <= most_registers
    )


def cycles(tile: Tile, problem: AttentionProblem, target: Target) -> float:
    """The busiest unit's work, or the waits of its longest chain of blocks."""
    assert problem.batch is not None and problem.queries is not None and problem.keys is not None
    head, waves = Head.of(problem), math.prod(tile.waves)
    terms, scores = problem.depth + tile.width, tile.queries * tile.keys
    multiplying = scores * terms / instruction_for(problem.dtype, target).rate
    moving = head.stage_bytes(tile) * (tile.waves[0] / _LDS_READ_RATE + 1 / _LDS_FILL_RATE)
    step = multiplying + moving + scores * (_SOFTMAX + _STEP * len(problem.arithmetic))
    steps = ceil_div(max(problem.keys, 1), tile.keys)
    tiles = problem.batch * ceil_div(problem.queries, tile.queries) * ceil_div(problem.width, tile.width)
    blocks = ceil_div(tiles, target.compute_units)
    registers = architecture_of(target).registers * SIMDS // (head.registers(tile, target) * waves)
    resident = max(1, min(target.lds_per_unit // head.lds_bytes(tile, target), registers))
    busy = steps * step + tile.queries * terms * head.itemsize * tile.waves[1] / _CACHE_RATE
    waits = _FIRST_LOAD + steps * (_BARRIER + step * SIMDS / waves) + _GATHERING * (tile.waves[1] - 1)
    return math.hypot(blocks * busy, ceil_div(blocks, resident) * waits)


def _blocks(columns: int) -> int:
    return ceil_div(columns, _BLOCK)
