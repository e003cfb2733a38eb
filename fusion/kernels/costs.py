"""Estimates, in cycles, of what a schedule takes. They rank the candidates; only tuning measures.

A launch takes the longer of two times: that of the work on its busiest compute unit, and that of the
waits in its longest chain of blocks. The constants are fitted to an H100; docs/kernels.md has the method.
"""

import functools
import math

import numpy as np

from fusion.kernels.tensor import VECTOR_BYTES, ceil_div
from fusion.kernels.tiles import Tile
from fusion.targets import Family, Target

_NVIDIA_FMAS_PER_CYCLE = 117
_REGISTERS_PER_UNIT = 2**16
_WAVES_TO_FILL_A_UNIT = 4

# Bytes that a compute unit moves in a cycle.
_LDS_READ_RATE, _LDS_FILL_RATE, _CACHE_RATE, _STORE_RATE = 500, 80, 55, 12
# Cycles that a block waits.
_FIRST_LOAD, _NEXT_LOAD, _BARRIER, _SPLIT = 1900, 960, 140, 3500


def gemm_cycles(tile: Tile, dtype: str, target: Target, tiles: int, steps: int, splits: int) -> float:
    """`steps` are those of one block."""
    threads, area = tile.threads(target), tile.pixels * tile.filters
    step = _step_cycles(tile, dtype, target)
    partial_sums = tile.waves[2] - 1 + (splits > 1)
    stored_bytes = area * (np.dtype(dtype).itemsize + 4 * partial_sums)
    work = steps * step + stored_bytes / _STORE_RATE + 1.25 * threads

    step_alone = 2 / 3 * step * max(1, _WAVES_TO_FILL_A_UNIT * target.wave_size / threads)
    waits = _FIRST_LOAD + steps * max(step_alone + _BARRIER, _NEXT_LOAD / (tile.stages - 1))
    if splits > 1:
        waits += _SPLIT + 9 * splits * area / threads

    blocks = ceil_div(tiles * splits, target.compute_units)
    registers = threads * (1.5 * tile.sums(target) + 60)
    resident = max(2, min(target.lds_per_unit // tile.lds_bytes, int(_REGISTERS_PER_UNIT // registers)))
    return math.hypot(blocks * work, ceil_div(blocks, resident) * waits)


@functools.cache
def _step_cycles(tile: Tile, dtype: str, target: Target) -> float:
    family, row_bytes = target.family_for(dtype), tile.chunks * VECTOR_BYTES
    is_nvidia_fma = family is Family.FMA and not target.is_amd
    rate = _NVIDIA_FMAS_PER_CYCLE if is_nvidia_fma else family.products_per_cycle
    multiplying = tile.pixels * tile.filters * row_bytes / np.dtype(dtype).itemsize / rate
    reading = (tile.pixels * tile.waves[1] + tile.filters * tile.waves[0]) * row_bytes / _LDS_READ_RATE
    return max(multiplying + reading + tile.stage_bytes / _LDS_FILL_RATE, tile.stage_bytes / _CACHE_RATE)


def depthwise_cycles(
    target: Target, threads: int, outputs: int, taps: int, loads: int, load_bytes: int, trips: int
) -> float:
    """Each thread makes its `loads` in `trips` to memory, one after another."""
    instructions = 20 + outputs * (taps + 5) + loads * (8.5 + load_bytes / 3)
    work = threads / target.compute_units * instructions / 72
    return math.hypot(work, 1200 + 400 * trips + 3 * instructions)
