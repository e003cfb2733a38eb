"""A trial of a layer, on constants. Those are laid out on the host, so it needs no other kernel."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from fusion.kernels.kernel import Launch, Trial
from fusion.kernels.tensor import Tensor, Tensors, channels_last


def trial_of(
    launch: Callable[[Tensors, Tensor], Launch],
    arrays: Mapping[str, npt.NDArray[Any]],
    expected: npt.NDArray[np.float64],
    dtype: np.dtype[Any],
    others: Mapping[str, npt.NDArray[np.float64]] = {},
) -> Trial:
    """`launch` gets the operands and `y`. The `others` are results among the operands, and follow y."""
    tensors = {name: Tensor.constant(array) for name, array in arrays.items()}
    order, parts = channels_last(expected.ndim), {"y": expected, **others}
    result, start = Tensor.empty((sum(each.size for each in parts.values()),), dtype), 0
    for name, each in parts.items():
        tensors[name] = replace(Tensor.empty(each.shape, dtype, order), storage=result.storage, offset=start)
        start += each.size
    y, flat = tensors.pop("y"), (each.transpose(order).reshape(-1) for each in parts.values())
    return Trial(launch(tensors, y), result, np.concatenate([*flat]))
