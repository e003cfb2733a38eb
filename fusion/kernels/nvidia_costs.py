"""Estimates, in cycles, of what a schedule takes on one of NVIDIA's chips.

A launch takes the longer of two times: that of the work on its busiest compute unit, and that of the
waits in its longest chain of blocks. The constants are fitted to an H100; docs/kernels.md has the method.
"""

import functools
import math

import numpy as np

from fusion.kernels.architectures import instruction_for
from fusion.kernels.tensor import VECTOR_BYTES, ceil_div
from fusion.kernels.tiles import Tile
from fusion.kernels.work import DepthwiseWork, GemmWork
from fusion.targets import Target

_REGISTERS_PER_UNIT = 2**16
_WAVES_TO_FILL_A_UNIT = 4

# Bytes that a compute unit moves in a cycle.
_LDS_READ_RATE, _LDS_FILL_RATE, _CACHE_RATE, _STORE_RATE = 500, 80, 55, 12
# Cycles that a block waits.
_FIRST_LOAD, _NEXT_LOAD, _BARRIER, _SPLIT = 1900, 960, 140, 3500


def gemm_cycles(work: GemmWork, target: Target) -> float:
    tile, dtype, steps, splits = work.tile, work.dtype, work.steps, work.splits
    threads, area = tile.threads(target), tile.pixels * tile.filters
    step = _step_cycles(tile, dtype, target)
    partial_sums = tile.waves[2] - 1 + (splits > 1)
    stored_bytes = area * (np.dtype(dtype).itemsize + 4 * partial_sums)
    busy = steps * step + stored_bytes / _STORE_RATE + 1.25 * threads

    step_alone = 2 / 3 * step * max(1, _WAVES_TO_FILL_A_UNIT * target.wave_size / threads)
    waits = _FIRST_LOAD + steps * max(step_alone + _BARRIER, _NEXT_LOAD / (tile.stages - 1))
    if splits > 1:
        waits += _SPLIT + 9 * splits * area / threads

    blocks = ceil_div(work.tiles * splits, target.compute_units)
    registers = threads * (1.5 * tile.sums(target) + 60)
    resident = max(2, min(target.lds_per_unit // tile.lds_bytes, int(_REGISTERS_PER_UNIT // registers)))
    return math.hypot(blocks * busy, ceil_div(blocks, resident) * waits)


@functools.cache
def _step_cycles(tile: Tile, dtype: str, target: Target) -> float:
    rate, row_bytes = instruction_for(dtype, target).rate, tile.chunks * VECTOR_BYTES
    multiplying = tile.pixels * tile.filters * row_bytes / np.dtype(dtype).itemsize / rate
    reading = (tile.pixels * tile.waves[1] + tile.filters * tile.waves[0]) * row_bytes / _LDS_READ_RATE
    return max(multiplying + reading + tile.stage_bytes / _LDS_FILL_RATE, tile.stage_bytes / _CACHE_RATE)


def depthwise_cycles(work: DepthwiseWork, target: Target) -> float:
    instructions = 20 + work.outputs * (work.taps + 5) + work.loads * (8.5 + work.load_bytes / 3)
    busy = work.threads / target.compute_units * instructions / 72
    return math.hypot(busy, 1200 + 400 * work.trips + 3 * instructions)
