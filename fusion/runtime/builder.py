"""What operators emit their launches into, and the changes of layout that they ask for."""

import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusion.kernels import copy
from fusion.kernels.conv import Schedule
from fusion.kernels.kernel import Launch
from fusion.kernels.tensor import VECTOR_BYTES, Storage, Tensor, channels_last
from fusion.problem import ConvProblem
from fusion.runtime.steps import Step
from fusion.targets import Target

Chooser: TypeAlias = Callable[[ConvProblem, Collection[Schedule] | None], Schedule]
"""Picks the schedule of a static problem, among the given variants if there are any."""
ConvLibrary: TypeAlias = Callable[
    ["Builder", ConvProblem, Tensor, Tensor, Mapping[str, Tensor]], Tensor | None
]
"""Emits a static problem's steps for x, the weights and the operands; or leaves it to us, with None."""

_packed: weakref.WeakKeyDictionary[Storage, dict[Hashable, Tensor]] = weakref.WeakKeyDictionary()
"""The layouts made of each constant. They last as long as it does, so weights are packed once."""


class Builder:
    """Collects the steps of one run at one input shape."""

    def __init__(self, target: Target, choose: Chooser, library: ConvLibrary | None = None) -> None:
        self.target, self.choose, self.library = target, choose, library
        self.steps: list[Step] = []
        self.node = ""
        """The name of the node that is being emitted."""
        self._copies: dict[Hashable, Tensor] = {}

    def launch(self, launch: Launch) -> None:
        if 0 not in launch.grid:
            self.steps.append(Step.of(launch, self.node))

    def copy(self, source: Tensor, destination: Tensor) -> Tensor:
        if destination.size:
            self.launch(copy.launch(source, destination))
        return destination

    def dense(
        self, tensor: Tensor, order: Sequence[int] | None = None, *, padded_to: int | None = None
    ) -> Tensor:
        """`tensor` with no gaps and its axes in `order` (ONNX's by default), aligned for any vector.

        It is copied only if need be, and on the host if it is a constant. `padded_to` lengthens the
        innermost axis with zeros.
        """
        order = tuple(range(tensor.rank) if order is None else order)
        shape = list(tensor.shape)
        if padded_to is not None:
            shape[order[-1]] = padded_to
        is_aligned = tensor.offset * tensor.dtype.itemsize % VECTOR_BYTES == 0
        if tuple(shape) == tensor.shape and is_aligned and tensor.permute(order).is_contiguous:
            return tensor
        made: dict[Hashable, Tensor] = (
            _packed.setdefault(tensor.storage, {}) if tensor.is_constant else self._copies
        )
        source = None if tensor.is_constant else tensor.storage  # a key must not keep a constant alive
        key = (source, tensor.shape, tensor.strides, tensor.offset, order, padded_to)
        if key not in made:
            result = Tensor.empty(shape, tensor.dtype, order)
            made[key] = _fill(result, tensor, order) if tensor.is_constant else self.copy(tensor, result)
        return made[key]

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """A view where the layout allows one."""
        return tensor.reshape(shape) or self.dense(tensor).view(shape)

    def pixels(self, tensor: Tensor, vector: int = 1) -> Tensor:
        """An [N, C, ...] tensor as [pixel, channel], where each `vector` channels are one access."""
        rows = as_pixels(tensor)
        if rows is None or not rows.moves_in_vectors(1, vector):
            rows = as_pixels(self.dense(tensor, channels_last(tensor.rank)))
        assert rows is not None
        return rows

    def result(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Tensor:
        """Memory for the current node's output, channels last. Pixels may lie any 16-byte multiple apart."""
        return Tensor.empty(shape, dtype, channels_last(len(shape)))


def as_pixels(tensor: Tensor) -> Tensor | None:
    """An [N, C, ...] tensor as [pixel, channel], if its pixels are evenly spaced."""
    channels = tensor.shape[1]
    return tensor.permute(channels_last(tensor.rank)).reshape((tensor.size // max(channels, 1), channels))


def _fill(result: Tensor, constant: Tensor, order: Sequence[int]) -> Tensor:
    values = constant.permute(order).numpy()
    contents = np.zeros(result.permute(order).shape, result.dtype)
    contents[tuple(map(slice, values.shape))] = values
    result.storage.contents = contents
    return result
