"""Estimates, in cycles, of what a launch takes on one of NVIDIA's chips.

After its start, a launch takes a norm of three times that partly overlap: the work of its busiest unit,
the waits in its longest chain of blocks, and its traffic to memory. Each is a sum of terms, whose weights
`benchmarks/fit_costs.py` fits to measured times.
"""

import csv
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from fusion.kernels.architectures import REGISTERS_PER_UNIT, SIMDS, instruction_for, memory_of, occupancy_for
from fusion.kernels.tensor import VECTOR_BYTES, ceil_div
from fusion.kernels.work import BlockWork, DepthwiseWork, GemmWork, StreamWork, Windowing, Work
from fusion.targets import Target

TABLE = Path(__file__).with_suffix(".csv")
NORM = 1.5
_MOST_THREADS, _MOST_BLOCKS, _RESERVED_LDS = 2048, 32, 1024
"""Of one unit, and of each block."""
_OTHER_REGISTERS = {"gemm": 72, "halo": 76, "separable": 88, "pair": 72}
_COLD_START = 500
"""Cycles that a launch takes longer among others than when it is repeated, as it is for the fit."""
_SECTOR, _LINE = 32, 128
"""Bytes, of the caches."""
_Amounts: TypeAlias = Mapping[str, float]


class Terms(NamedTuple):
    """Each part is how often it occurs, and its amounts. Their names are those of the table's rows."""

    kernel: str
    start: _Amounts
    parts: Mapping[str, tuple[float, _Amounts]]


def cycles(work: Work, target: Target) -> float:
    kernel, start, parts = terms_of(work, target)
    weights = _table()["int8" if work.dtype == "uint8" else work.dtype, kernel]

    def total(part: str, amounts: _Amounts) -> float:
        return sum(weights[part, name] * amount for name, amount in amounts.items() if amount)

    powers = sum(math.pow(count * total(part, it), NORM) for part, (count, it) in parts.items())
    return _COLD_START + total("start", start) + math.pow(powers, 1 / NORM)


def terms_of(work: Work, target: Target) -> Terms:
    match work:
        case GemmWork():
            return _gemm(work, target)
        case DepthwiseWork():
            return _depthwise(work, target)
        case BlockWork():
            return _block(work, target)
        case StreamWork():
            nbytes = work.elements * np.dtype(work.dtype).itemsize
            parts = {"memory": _memory(nbytes, target), "waits": (1, {"block": 1})}
            return Terms(work.kernel, {"launch": 1, "halvings": math.log2(work.run)}, parts)


def _gemm(work: GemmWork, target: Target) -> Terms:
    tile, steps, itemsize = work.tile, work.steps, np.dtype(work.dtype).itemsize
    threads, area, row_bytes = (
        tile.threads(target),
        tile.pixels * tile.filters,
        steps * tile.chunks * VECTOR_BYTES,
    )
    products = area * row_bytes / itemsize / instruction_for(work.dtype, target).rate
    loaded, is_crowded = steps * tile.stage_bytes, tile.residents > 2
    stored = work.output_bytes / max(work.tiles, 1)
    busy = {
        "products": products,
        "products in order": products * (not tile.reads_ahead),
        "operands": (tile.pixels * tile.waves[1] + tile.filters * tile.waves[0]) * row_bytes,
        "loads": loaded,
        "narrow loads": loaded * (work.pieces - 1),
        "loads across sectors": loaded * (work.pitches[0] % _SECTOR > 0),
        "loads across lines": loaded * (work.pitches[0] % min(tile.chunks * VECTOR_BYTES, _LINE) > 0),
        "window": steps * tile.pixels * tile.chunks * (work.windowing is not Windowing.POINTWISE),
        "taps": steps * threads * (work.windowing is Windowing.ANY_TAPS),
        "steps": steps * threads,
        "prologue": tile.pixels * row_bytes * work.has_prologue,
        "results": area * work.effort,
        "results across sectors": area * (work.pitches[1] % _SECTOR > 0),
        "results across lines": area * (work.pitches[1] % _LINE > 0),
        "stores": stored,
        "stores with spills": stored * (tile.sums(target) > 128),
        "restarts": area * work.restarts,
        "partial sums": area * (tile.waves[2] - 1 + (work.splits > 1)),
        "sums of pixels": products * tile.pixel_sums_share * work.sums_pixels,
        "zero points": area * work.sums_pixels,
        "spills by zero points": area * is_crowded * work.sums_pixels,
        "spills by restarts": area * is_crowded * work.restarts * (1 + work.has_prologue) * tile.chunks,
        "threads": threads,
    }
    waits = {
        "block": 1,
        "trips": steps / (tile.stages - 1),
        "barriers": steps,
        "prologue steps": steps * work.has_prologue,
        "empty starts": work.restarts,
        "depth waves": tile.waves[2] - 1,
        "split": work.splits > 1,
        "gathering": work.splits * area / threads * (work.splits > 1),
    }
    nbytes = work.input_bytes + work.weight_bytes + work.output_bytes
    allowed = REGISTERS_PER_UNIT // threads // tile.residents if is_crowded else math.inf
    held = threads, min(_registers("gemm", tile.sums(target)), allowed), tile.lds_bytes
    return _of_blocks("gemm", work.tiles * work.splits, held, busy, waits, nbytes, target)


def _block(work: BlockWork, target: Target) -> Terms:
    busy = {
        "products": work.products / instruction_for(work.dtype, target).rate,
        "sums of pixels": work.products * work.pixel_sums,
        "zero points": work.results * bool(work.pixel_sums),
        "operands": work.operand_bytes,
        "fmas": work.fmas,
        "widenings": work.widenings,
        "copies": work.copies,
        "results": work.results,
        "loads": work.loaded_bytes,
        "stores": work.stored_bytes,
        "steps": work.barriers * work.threads,
        "threads": work.threads,
    }
    waits = {
        "block": 1,
        "trips": work.trips,
        "barriers": work.barriers,
        "split": bool(work.gathered),
        "gathering": work.gathered * work.sums,
    }
    allowed = (
        REGISTERS_PER_UNIT / work.threads / occupancy_for(work.lds_bytes, work.threads, work.sums, target)
    )
    held = work.threads, min(_registers(work.kernel, work.sums), allowed), work.lds_bytes
    return _of_blocks(work.kernel, work.blocks, held, busy, waits, work.memory_bytes, target)


def _depthwise(work: DepthwiseWork, target: Target) -> Terms:
    each = {
        "fmas": work.outputs * work.taps,
        "results": work.outputs * work.effort,
        "loads": work.loads,
        "loaded bytes": work.loads * work.load_bytes,
        "threads": 1,
    }
    parts = {
        "busy": (work.threads / target.compute_units, each),
        "waits": (1, {**each, "trips": work.trips}),
        "memory": _memory(work.memory_bytes, target),
    }
    return Terms("depthwise", {"launch": 1}, parts)


def _of_blocks(
    kernel: str,
    blocks: int,
    held: tuple[int, float, int],
    busy: _Amounts,
    waits: _Amounts,
    nbytes: int,
    target: Target,
) -> Terms:
    """A block alone on its unit still waits for its own work, and for longer if it has few waves."""
    threads, registers, lds_bytes = held
    room = (
        target.lds_per_unit // (lds_bytes + _RESERVED_LDS),
        REGISTERS_PER_UNIT // (threads * registers),
        _MOST_THREADS // threads,
    )
    on_a_unit, resident = ceil_div(blocks, target.compute_units), int(max(min(*room, _MOST_BLOCKS), 1))
    share = SIMDS * target.wave_size / threads
    # The units share the second cache, so a load takes longer the more of them are at work.
    busy = {**busy, "crowded loads": busy["loads"] * blocks / max(on_a_unit * target.compute_units, 1)}
    alone = {
        name: amount * share for name, amount in busy.items() if name not in ("steps", "threads", "taps")
    }
    parts = {
        "busy": (on_a_unit, busy),
        "waits": (ceil_div(on_a_unit, resident), {**waits, **alone, "threads": threads}),
        "memory": _memory(nbytes, target),
    }
    return Terms(kernel, {"launch": 1}, parts)


def _registers(kernel: str, sums: int) -> float:
    """That NVRTC typically gives a thread."""
    return min(1.5 * sums + _OTHER_REGISTERS[kernel], 256)


def _memory(nbytes: int, target: Target) -> tuple[float, _Amounts]:
    memory = memory_of(target)
    return 1 / memory.bytes_per_cycle, {"bytes": nbytes, "uncached": max(nbytes - memory.cache_bytes / 2, 0)}


@functools.cache
def _table() -> dict[tuple[str, str], dict[tuple[str, str], float]]:
    _, *rows = csv.reader(TABLE.read_text(encoding="utf-8").splitlines())
    table: dict[tuple[str, str], dict[tuple[str, str], float]] = {}
    for dtype, kernel, part, name, weight in rows:
        table.setdefault((dtype, kernel), {})[part, name] = float(weight)
    return table
