"""Estimates, in cycles, of what a schedule takes on one of AMD's chips. Nothing here was fitted or timed.

A launch is bound by what its busiest processor issues or takes from the cache, by the chip's memory, and by
the waits in its longest chain of blocks. docs/kernels.md has the method.
"""

import functools
import math

import numpy as np

from fusion.kernels.amd_loops import loop_of
from fusion.kernels.architectures import (
    LDS_BYTES_PER_CYCLE,
    SIMDS,
    architecture_of,
    instruction_for,
    memory_of,
)
from fusion.kernels.tensor import VECTOR_BYTES, ceil_div
from fusion.kernels.tiles import Tile
from fusion.kernels.work import BlockWork, DepthwiseWork, GemmWork, StreamWork, Windowing, Work
from fusion.targets import Family, Target

_CACHE_RATE = 32
"""Bytes that a compute unit takes from the second cache in a cycle."""
_LANES = 64
"""That a compute unit computes for in a cycle."""
_TRIP, _BARRIER = 600, 100
"""Cycles that a wave waits: for a load that misses the first caches, and for its block and the LDS."""
_LAUNCH = 5000
"""Cycles from one launch's end to the next one's start, within a graph."""
_TAP_INSTRUCTIONS = 17
"""With which a lane moves its own place in the window."""
_PER_NUMBER, _PER_RESULT, _PER_COPY, _PER_THREAD = 4, 4, 8, 150
"""Vector instructions: to change a number on its way, to finish a plain result, to load, and to start."""
_PER_LEVEL = 8
"""To quantize a number on its way, as quantize.h does."""


def cycles(work: Work, target: Target) -> float:
    match work:
        case GemmWork():
            return _LAUNCH + _gemm_cycles(work, target)
        case DepthwiseWork():
            return _LAUNCH + _depthwise_cycles(work, target)
        case BlockWork():
            return _LAUNCH + _block_cycles(work, target)
        case StreamWork():
            nbytes = work.elements * np.dtype(work.dtype).itemsize
            return _LAUNCH + 2 * _TRIP + nbytes / memory_of(target).bytes_per_cycle


def _gemm_cycles(work: GemmWork, target: Target) -> float:
    tile, architecture = work.tile, architecture_of(target)
    loop, threads = loop_of(tile, work.dtype, target), tile.threads(target)
    processors = ceil_div(target.compute_units, architecture.units)
    blocks = ceil_div(work.tiles * work.splits, processors)
    resident = architecture.resident_blocks(threads, loop.registers, tile.lds_bytes)

    step = _step_cycles(tile, work.dtype, work.windowing, work.pieces, target)
    if work.has_prologue:
        terms = tile.pixels * tile.chunks * VECTOR_BYTES / np.dtype(work.dtype).itemsize / threads
        step += terms * (_PER_LEVEL if work.dtype == "int8" else _PER_NUMBER) * architecture.cycles_to_issue
    waves = ceil_div(blocks * threads, target.wave_size * SIMDS)
    issuing = waves * (work.steps * step + loop.outer_cycles / tile.waves[2])
    filling = blocks * work.steps * tile.stage_bytes / (_CACHE_RATE * architecture.units)
    moving = _memory_bytes(work, resident * processors, target) / memory_of(target).bytes_per_cycle

    multiplying = step + _BARRIER * (3 - tile.stages)
    loading = _TRIP + _BARRIER * (2 - tile.stages)  # With one stage, the next loads start after a barrier.
    waits = 2 * _TRIP + (work.steps - 1) * max(multiplying, loading) + multiplying
    waits += 2 * _BARRIER * (tile.waves[2] > 1) + _BARRIER * work.restarts
    if work.splits > 1:  # The stores, the count, and then each block's sums in turn.
        waits += _TRIP * (3 + work.splits / 2)
    return math.hypot(max(issuing, filling), moving, ceil_div(blocks, resident) * waits)


@functools.cache
def _step_cycles(tile: Tile, dtype: str, windowing: Windowing, pieces: int, target: Target) -> float:
    """That a wave takes of its SIMD."""
    architecture, loop = architecture_of(target), loop_of(tile, dtype, target)
    simds = SIMDS // architecture.units
    terms = tile.pixels * tile.filters * tile.chunks * VECTOR_BYTES // np.dtype(dtype).itemsize
    at_peak = terms / math.prod(tile.waves) * simds / instruction_for(dtype, target).rate
    spare = loop.pointwise_cycles if windowing is Windowing.POINTWISE else loop.windowed_cycles
    spare += _TAP_INSTRUCTIONS * architecture.cycles_to_issue * (windowing is Windowing.ANY_TAPS)
    return max(at_peak, loop.product_cycles + pieces * spare, loop.lds_cycles * simds)


def _memory_bytes(work: GemmWork, resident: int, target: Target) -> float:
    """Blocks that run together share what they read. Later ones read it again, unless the cache holds it."""
    tile, cache_bytes = work.tile, memory_of(target).cache_bytes
    across = min(work.filter_tiles, resident)

    def read(nbytes: int, times: int) -> int:
        return nbytes * (1 if nbytes / work.groups <= cache_bytes / 2 else times)

    inputs = read(work.input_bytes, ceil_div(work.filter_tiles, across))
    weights = read(work.weight_bytes, ceil_div(work.pixel_tiles, resident // across))
    partial_sums = work.tiles * work.splits * tile.pixels * tile.filters * 4 * (work.splits > 1)
    return inputs + weights + work.output_bytes + 2 * partial_sums


def _depthwise_cycles(work: DepthwiseWork, target: Target) -> float:
    architecture = architecture_of(target)
    instructions = 60 + work.outputs * (work.taps + 5) + work.loads * 4
    wave_cycles = instructions * architecture.cycles_to_issue
    waves = work.threads / target.wave_size / target.compute_units * architecture.units / SIMDS
    # The first cache hands a unit 64 bytes in a cycle, and no lane less than 4.
    loading = work.threads / target.compute_units * work.loads * max(work.load_bytes, 4) / 64
    moving = work.memory_bytes / memory_of(target).bytes_per_cycle
    waits = math.ceil(waves / architecture.most_waves * 2) * (_TRIP * (1 + work.trips) + wave_cycles)
    return math.hypot(waves * wave_cycles, loading, moving, waits)


def _block_cycles(work: BlockWork, target: Target) -> float:
    architecture, instruction = architecture_of(target), instruction_for(work.dtype, target)
    blocks = ceil_div(work.blocks, ceil_div(target.compute_units, architecture.units))
    resident = max(architecture.resident_blocks(work.threads, 2 * work.sums + 64, work.lds_bytes), 1)
    # An FMA widens its own operands, so a depthwise layer pays only for their loads.
    instructions = work.fmas + work.widenings * (0.25 if work.fmas else _PER_NUMBER)
    instructions += _PER_RESULT * work.results + _PER_COPY * work.copies + _PER_THREAD * work.threads
    others, products = instructions / _LANES, work.products / instruction.rate
    issuing = max(others, products) if instruction.family is Family.MFMA else others + products
    reading = work.operand_bytes / LDS_BYTES_PER_CYCLE
    busy = max(issuing, reading, work.loaded_bytes / _CACHE_RATE) / architecture.units
    alone = busy * max(SIMDS * target.wave_size / work.threads, 1)
    waits = (
        (1 + work.trips) * _TRIP
        + work.barriers * _BARRIER
        + alone
        + _TRIP * (3 + work.gathered / 2) * bool(work.gathered)
    )
    moving = work.memory_bytes / memory_of(target).bytes_per_cycle
    return math.hypot(blocks * busy, moving, ceil_div(blocks, resident) * waits)
