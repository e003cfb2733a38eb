"""What a launch has to do, as each vendor's estimates need to know it."""

import enum
from typing import Literal, NamedTuple, TypeAlias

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
    """With Z and the residual."""
    effort: float = 1
    """Of finishing one result, as `epilogue.effort` has it."""
    has_prologue: bool = False
    pitches: tuple[int, int] = (0, 0)
    """The bytes of a pixel's channels, and of its results."""
    restarts: int = 0
    """Of the main loop, each after its loads have run dry."""
    sums_pixels: bool = False
    """As it must where the weights have zero points."""

    @property
    def tiles(self) -> int:
        return self.groups * self.pixel_tiles * self.filter_tiles


class DepthwiseWork(NamedTuple):
    """Each thread makes its `loads` in `trips` to memory, one after another."""

    dtype: str
    threads: int
    outputs: int
    taps: int
    loads: int
    load_bytes: int
    trips: int
    memory_bytes: int
    """Of the whole input and output."""
    effort: float = 1


class BlockWork(NamedTuple):
    """Of a kernel with a halo in the LDS. From `products` to `gathered`, the counts are of one block."""

    kernel: str
    dtype: str
    blocks: int
    threads: int
    lds_bytes: int
    sums: int
    """That a thread holds."""
    products: float
    """Multiply-adds on the chip's instruction for the type."""
    operand_bytes: float
    """From the LDS."""
    fmas: float
    widenings: float
    """Numbers that pass through a lane besides."""
    copies: float
    """Loads, each with an address to work out."""
    results: float
    """Each weighted by its effort."""
    loaded_bytes: float
    stored_bytes: float
    trips: float
    """To memory, one after another."""
    barriers: int
    gathered: int
    """Blocks' worth of partial results that the last to arrive adds up."""
    memory_bytes: int
    """Of all operands and results."""
    pixel_sums: float = 0
    """For each of the other sums, where the weights have zero points."""


class StreamWork(NamedTuple):
    """Of a launch that does little but read and write."""

    kernel: Literal["elementwise", "pool", "reduce"]
    dtype: str
    elements: int
    run: int = 1
    """Of a reduction: the elements that make one result."""


Work: TypeAlias = GemmWork | DepthwiseWork | BlockWork | StreamWork
