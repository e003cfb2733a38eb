"""Estimates, in cycles, of what a schedule takes. They rank the candidates; only tuning measures.

A launch takes the longer of two times: that of the work on its busiest compute unit, and that of the
waits in its longest chain of blocks.
"""

import math

import numpy as np

from fusion.kernels.tensor import VECTOR_BYTES, ceil_div
from fusion.kernels.tiles import Tile, matrix_family
from fusion.targets import Family, Target

_PRODUCTS_PER_CYCLE = {
    Family.FMA: 64,
    Family.DOT2: 128,
    Family.WMMA_GFX11: 256,
    Family.WMMA_GFX12: 512,
    Family.MFMA: 512,
    Family.MMA: 1300,
}
"""Of one compute unit."""


def gemm_cycles(tile: Tile, dtype: str, target: Target, tiles: int, steps: int, splits: int) -> float:
    """`steps` are those of one block."""
    family, itemsize = matrix_family(dtype, target), np.dtype(dtype).itemsize
    row_bytes, area = tile.chunks * VECTOR_BYTES, tile.pixels * tile.filters
    rate = _PRODUCTS_PER_CYCLE[family] * (2 if family is Family.FMA and not target.is_amd else 1)
    multiplying = area * row_bytes / itemsize / rate
    reading = (tile.pixels * tile.waves[1] + tile.filters * tile.waves[0]) * row_bytes / 128
    step = multiplying + reading * (1.0 if family is Family.FMA else 0.4) + tile.stage_bytes / 100
    step = max(step, tile.stage_bytes / 30)
    work = steps * step + area * (itemsize + 8 * (splits > 1)) / 32 + tile.threads(target)
    waits = 1500 + steps * max(step + 100, 700 / (tile.stages - 1)) + (splits > 1) * (2000 + 100 * splits)
    blocks = ceil_div(tiles * splits, target.compute_units)
    registers = tile.threads(target) * (1.5 * tile.sums(target) + 60)
    resident = max(2, min(target.lds_per_unit // tile.lds_bytes, int(2**16 // registers)))
    return math.hypot(blocks * work, ceil_div(blocks, resident) * waits)


def depthwise_cycles(
    target: Target, threads: int, outputs: int, taps: int, loads: int, load_bytes: int, trips: int
) -> float:
    """Each thread makes its `loads` in `trips` to memory, one after another."""
    instructions = 60 + outputs * (taps + 5) + loads * (4 + load_bytes / 2)
    work = threads / target.compute_units * (instructions / 128 + loads * load_bytes / 128)
    return math.hypot(work, 600 * trips + 3 * instructions)
