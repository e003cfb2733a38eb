"""What a launch has to do, as each vendor's estimates need to know it."""

import enum
from typing import NamedTuple

from fusion.kernels.tiles import Tile


class Windowing(enum.Enum):
    """How the GEMM finds a step's inputs."""

    POINTWISE = "pointwise"
    ONE_TAP = "tap by tap"
    ANY_TAPS = "windowed"


class GemmWork(NamedTuple):
    tile: Tile
    dtype: str
    windowing: Windowing
    pieces: int
    """The loads that fetch one chunk."""
    groups: int
    pixel_tiles: int
    filter_tiles: int
    splits: int
    steps: int
    """Of one block."""
    input_bytes: int
    weight_bytes: int
    output_bytes: int

    @property
    def tiles(self) -> int:
        return self.groups * self.pixel_tiles * self.filter_tiles


class DepthwiseWork(NamedTuple):
    """Each thread makes its `loads` in `trips` to memory, one after another."""

    threads: int
    outputs: int
    taps: int
    loads: int
    load_bytes: int
    trips: int
    memory_bytes: int
    """Of the whole input and output."""
