"""The kernel that sums products along any axes, for the types that the GEMM lacks."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusion.kernels.kernel import Argument, Kernel, Launch, define
from fusion.kernels.tensor import Tensor
from fusion.kernels.walk import Walk


@functools.cache
def kernel(dtype: np.dtype[Any]) -> Kernel:
    return Kernel("contract", define(Element=dtype), dtype.name)


def launch(factors: Sequence[Tensor], y: Tensor) -> Launch:
    """The one or two factors have the axes of `y`, which is contiguous, and then those that are summed."""

    def parts(span: slice) -> list[Tensor]:
        return [replace(each, shape=each.shape[span], strides=each.strides[span]) for each in factors]

    outputs, terms = Walk.over([y, *parts(slice(y.rank))]), Walk.over(parts(slice(y.rank, None)))
    arguments: dict[str, Argument] = {
        "factors": [
            {"data": each, "strides": strides, "term_strides": term_strides}
            for each, strides, term_strides in zip(factors, outputs.strides[1:], terms.strides, strict=True)
        ],
        "y": y,
        "axes": outputs.as_argument(),
        "term_axes": terms.as_argument(),
        "items": outputs.items,
        "terms": terms.items,
    }
    return Launch.per_item(kernel(y.dtype), outputs.items, arguments)
