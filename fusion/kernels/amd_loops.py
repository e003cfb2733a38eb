"""What hipRTC makes of each of AMD's tiles. `benchmarks/amd_loops.py` reads it from the code."""

import csv
import functools
from pathlib import Path
from typing import NamedTuple

from fusion.kernels.architectures import architecture_of
from fusion.kernels.tiles import Tile
from fusion.targets import Target

TABLE = Path(__file__).with_suffix(".csv")


class Loop(NamedTuple):
    """Of one wave. The cycles are those of one step, with loads of 16 bytes."""

    registers: int
    product_cycles: int
    """For which the products hold the vector unit."""
    pointwise_cycles: int
    """For which the other instructions do, in a 1x1 convolution."""
    windowed_cycles: int
    """The same under a window, where each step lies in one tap."""
    lds_cycles: int
    outer_cycles: int
    """Of the vector instructions before and after the loop."""


def key(tile: Tile, dtype: str, target: Target) -> tuple[str, ...]:
    return architecture_of(target).name, dtype, str(tile)


def loop_of(tile: Tile, dtype: str, target: Target) -> Loop:
    return _table()[key(tile, dtype, target)]


@functools.cache
def _table() -> dict[tuple[str, ...], Loop]:
    _, *rows = csv.reader(TABLE.read_text(encoding="utf-8").splitlines())
    return {tuple(row[:3]): Loop(*map(int, row[3:])) for row in rows}
