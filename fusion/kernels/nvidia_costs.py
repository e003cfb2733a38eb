"""Estimates, in cycles, of what a schedule takes on one of NVIDIA's chips.

A launch takes the longer of two times: that of the work on its busiest compute unit, and that of the
waits in its longest chain of blocks. The constants are fitted to an H100; docs/kernels.md has the method.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from fusion.kernels.architectures import instruction_for
from fusion.kernels.tensor import VECTOR_BYTES, ceil_div
from fusion.kernels.tiles import Tile
from fusion.kernels.work import BlockWork, DepthwiseWork, GemmWork, Windowing
from fusion.targets import Target

_REGISTERS_PER_UNIT = 2**16
_WAVES_TO_FILL_A_UNIT = 4


class _Fit(NamedTuple):
    multiplying: float
    """What a step takes, as a share of its products at the instruction's rate; besides what follows."""
    read_rate: float
    fill_rate: float
    cache_rate: float
    store_rate: float
    """Bytes that a compute unit moves in a cycle: out of its LDS, into it, from the cache, and to it."""
    thread: float
    """Cycles to start one."""
    alone: float
    """The share of a step that a block takes with the unit to itself."""
    first_load: float
    next_load: float
    barrier: float
    split: float
    """Cycles that a block waits."""
    gathering: float
    finishing: float
    """Cycles for each sum of a thread."""
    ahead: float = 1
    windowed: float = 1
    """Factors on a step."""


_FITS = {
    "float16": _Fit(0.56, 119, math.inf, 86, 16.15, 7.73, 0.5, 380, 400, 234, 3430, 15.4, 32.4, 0.81, 1.42),
    "float32": _Fit(1, 500, 80, 55, 12, 1.25, 2 / 3, 1900, 960, 140, 3500, 9, 0),
}
# They differ in the instruction's rate, and a fit of its own gained nothing.
_FITS["int8"] = _FITS["float16"]


def gemm_cycles(work: GemmWork, target: Target) -> float:
    tile, dtype, steps, splits = work.tile, work.dtype, work.steps, work.splits
    fit, threads, area = _FITS[dtype], tile.threads(target), tile.pixels * tile.filters
    step = _step_cycles(tile, dtype, work.windowing, target)
    partial_sums = tile.waves[2] - 1 + (splits > 1)
    stored_bytes = area * (np.dtype(dtype).itemsize + 4 * partial_sums)
    busy = steps * step + stored_bytes / fit.store_rate + fit.thread * threads

    step_alone = fit.alone * step * max(1, _WAVES_TO_FILL_A_UNIT * target.wave_size / threads)
    waits = fit.first_load + steps * max(step_alone + fit.barrier, fit.next_load / (tile.stages - 1))
    waits += fit.finishing * tile.sums(target)
    if splits > 1:
        waits += fit.split + fit.gathering * splits * area / threads

    blocks = ceil_div(work.tiles * splits, target.compute_units)
    registers = threads * min(1.5 * tile.sums(target) + 60, 256)
    resident = min(target.lds_per_unit // tile.lds_bytes, int(_REGISTERS_PER_UNIT // registers))
    return math.hypot(blocks * busy, ceil_div(blocks, resident) * waits)


@functools.cache
def _step_cycles(tile: Tile, dtype: str, windowing: Windowing, target: Target) -> float:
    fit, rate, row_bytes = _FITS[dtype], instruction_for(dtype, target).rate, tile.chunks * VECTOR_BYTES
    multiplying = fit.multiplying * tile.pixels * tile.filters * row_bytes / np.dtype(dtype).itemsize / rate
    reading = (tile.pixels * tile.waves[1] + tile.filters * tile.waves[0]) * row_bytes / fit.read_rate
    factor = (fit.ahead if tile.reads_ahead else 1) * (
        1 if windowing is Windowing.POINTWISE else fit.windowed
    )
    issuing = (multiplying + reading + tile.stage_bytes / fit.fill_rate) * factor
    return max(issuing, tile.stage_bytes / fit.cache_rate)


def depthwise_cycles(work: DepthwiseWork, target: Target) -> float:
    instructions = 20 + work.outputs * (work.taps + 5) + work.loads * (8.5 + work.load_bytes / 3)
    busy = work.threads / target.compute_units * instructions / 72
    return math.hypot(busy, 1200 + 400 * work.trips + 3 * instructions)


def block_cycles(work: BlockWork, target: Target) -> float:
    blocks = ceil_div(work.blocks, target.compute_units)
    resident = max(min(target.lds_per_unit // (work.lds_bytes+1024), int(_REGISTERS_PER_UNIT // (work.threads*min(1.5*work.sums+60,255)))),1)
    busy = work.products/instruction_for(work.dtype, target).rate*.6+work.operand_bytes/200+(work.fmas+work.widenings+4*work.results+6*work.copies+100*work.threads)/110+work.loaded_bytes/100
    return math.hypot(blocks*busy, ceil_div(blocks,resident)*(600*work.trips+100*work.barriers+busy*.5+3000*bool(work.gathered)))


def streaming_cycles(nbytes: int, target: Target) -> float:
    return 3000 + nbytes / 1500


def cycles(work, target):
    f={'GemmWork':gemm_cycles,'DepthwiseWork':depthwise_cycles,'BlockWork':block_cycles}.get(type(work).__name__)
    return 1500+f(work,target) if f else streaming_cycles(work.elements*2,target)
