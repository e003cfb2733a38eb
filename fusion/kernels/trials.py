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
    finds_means: bool = False,
) -> Trial:
    """`launch` gets the operands and `y`. The means are the operand `means`, and follow y in the result."""
    tensors = {name: Tensor.constant(array) for name, array in arrays.items()}
    order = channels_last(expected.ndim)
    parts = [expected.transpose(order), *([expected.mean((2, 3))] if finds_means else [])]
    result = Tensor.empty((sum(each.size for each in parts),), dtype)
    y = replace(Tensor.empty(expected.shape, dtype, order), storage=result.storage)
    if finds_means:
        tensors["means"] = result.narrow(0, y.size, parts[1].size).view(parts[1].shape)
    return Trial(launch(tensors, y), result, np.concatenate([each.reshape(-1) for each in parts]))
