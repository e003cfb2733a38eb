"""The Python side of means.h."""

import numpy as np

from fusion.kernels.kernel import Argument
from fusion.kernels.tensor import Tensor


def lds_bytes(parts: int, width: int) -> int:
    return 4 * (parts * width + 1)


def arguments(y: Tensor, pixels: int, tiles: int, parts: int) -> dict[str, Argument]:
    """`y` is dense. An image has `tiles`, and each tile's channels are in `parts` blocks."""
    images, channels = y.shape[:2]
    given: dict[str, Argument] = {"y": y, "tiles": tiles, "channels": channels, "per_pixel": 1 / pixels}
    if tiles > 1:
        given["totals"] = Tensor.empty((images, tiles, channels), np.float32)
        given["arrivals"] = Tensor.counters(images * parts)
    return given
