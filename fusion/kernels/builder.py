"""What operators emit their launches into, and the changes of layout that they ask for."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from fusion.kernels import copy, layout, lookups
from fusion.kernels.elision import Elision
from fusion.kernels.kernel import Launch
from fusion.kernels.steps import Step
from fusion.kernels.tensor import VECTOR_BYTES, Storage, Tensor, channels_last
from fusion.targets import Target

_packed: weakref.WeakKeyDictionary[Storage, dict[Hashable, Tensor]] = weakref.WeakKeyDictionary()
"""The layouts made of each constant. They last as long as it does, so weights are packed once."""


@dataclass(frozen=True, eq=False)
class Joined:
    """A tensor that several values share. Its other lengths are theirs."""

    channels: int


class Slot(NamedTuple):
    joined: Joined
    start: int
    channels: int


class Builder:
    """Collects the steps of one run at one input shape."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.steps: list[Step] = []
        self.node = ""
        """The name of the node that is being emitted."""
        self.slots: Sequence[Slot | None] = ()
        """Where a Concat wants each of that node's outputs."""
        self.elision = Elision()
        self._written_backwards: set[Storage] = set()
        self._copies: dict[Hashable, Tensor] = {}
        self._joined: dict[Hashable, Tensor] = {}

    def launch(self, launch: Launch) -> None:
        if 0 not in launch.grid:
            self.steps.append(self._in_order(Step.of(launch, self.node), launch))

    def _in_order(self, step: Step, launch: Launch) -> Step:
        """Backwards after a writer that ran forwards, if it can: it starts on what is still in the cache."""
        x = launch.arguments.get("x")
        is_reversible = "last_block" in layout.fields(launch.kernel.name)
        if not is_reversible or not isinstance(x, Tensor) or x.storage in self._written_backwards:
            self._written_backwards.difference_update(each.storage for each in step.writes)
            return step
        self._written_backwards.update(each.storage for each in step.writes)
        return step._replace(
            work=replace(launch, arguments={**launch.arguments, "last_block": launch.grid[0] - 1})
        )

    def copy(self, source: Tensor, destination: Tensor) -> Tensor:
        if destination.size:
            self.launch(copy.launch(source, destination))
            self.elision.note_copy(self.steps[-1], source, destination)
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

        def arrange() -> Tensor:
            result = Tensor.empty(shape, tensor.dtype, order)
            return _fill(result, tensor, order) if tensor.is_constant else self.copy(tensor, result)

        return self.derived(tensor, (order, padded_to), arrange)

    def derived(self, tensor: Tensor, how: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """What `make` makes of `tensor`, once per run; or once for good, if it is a whole constant."""
        # A part or a broadcast of a constant may differ with each input size, and must not pile up.
        if tensor.is_constant and tensor.size * tensor.dtype.itemsize == tensor.storage.nbytes:
            made, source = _packed.setdefault(tensor.storage, {}), None  # a key must not keep it alive
        else:
            made, source = self._copies, tensor.storage
        key = (source, tensor.shape, tensor.strides, tensor.offset, how)
        if key not in made:
            made[key] = make()
        return made[key]

    def remapped(
        self,
        x: Tensor,
        tables: Mapping[int, npt.NDArray[Any]],
        fill: Tensor | None = None,
        *,
        is_result: bool = True,
    ) -> Tensor:
        """`x` at the positions that each axis's table lists, and `fill`, or zero, at negative ones."""
        if not tables:
            return x
        if x.is_constant and (fill is None or fill.is_constant):
            values, number = x.numpy(), fill.numpy().item() if fill else 0
            for axis, table in tables.items():
                filler = np.full((*values.shape[:axis], 1, *values.shape[axis + 1 :]), number, x.dtype)
                values = np.concatenate([values, filler], axis).take(np.maximum(table, -1), axis)
            return Tensor.constant(values)
        shape = [len(tables[axis]) if axis in tables else length for axis, length in enumerate(x.shape)]
        y = (self.result if is_result else Tensor.empty)(shape, x.dtype, order_like([x], x.rank))
        self.launch(lookups.remap(x, tables, y, fill))
        return y

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """A view where the layout allows one."""
        if view := tensor.reshape(shape):
            return view
        if not tensor.is_constant and long_axes(tensor)[-1] != max(long_axes(tensor)):
            # A channel shuffle, say: the channels stay last if the new shape can have them so.
            result = Tensor.empty(shape, tensor.dtype, channels_last(len(shape)))
            if destination := result.reshape(tensor.shape):
                self.copy(tensor, destination)
                return result
        return self.dense(tensor).view(shape)

    def pixels(self, tensor: Tensor, vector: int = 1) -> Tensor:
        """An [N, C, ...] tensor as [pixel, channel], where each `vector` channels are one access."""
        rows = _as_pixels(tensor)
        if rows is None or not rows.moves_in_vectors(1, vector):
            rows = _as_pixels(self.dense(tensor, channels_last(tensor.rank)))
        assert rows is not None
        return rows

    def result(
        self,
        shape: Sequence[int],
        dtype: np.dtype[Any],
        order: Sequence[int] | None = None,
        *,
        output: int = 0,
    ) -> Tensor:
        """Memory for the current node's output, with its axes in `order`, or channels last.

        If the channels are last, pixels may lie any 16-byte multiple apart.
        """
        usual = channels_last(len(shape))
        if order is None or _long(order, shape) == _long(usual, shape):
            return self.in_slot(shape, dtype, output=output) or Tensor.empty(shape, dtype, usual)
        return Tensor.empty(shape, dtype, order)

    def in_slot(
        self, shape: Sequence[int], dtype: np.dtype[Any], *, output: int = 0, allocate: bool = True
    ) -> Tensor | None:
        """The current node's part of a Concat's output, if it has one."""
        slot = self.slots[output] if self.slots else None
        if slot is None or len(shape) < 2 or shape[1] != slot.channels:
            return None
        whole = (shape[0], slot.joined.channels, *shape[2:])
        key = (slot.joined, whole, dtype)
        if allocate and key not in self._joined:
            self._joined[key] = Tensor.empty(whole, dtype, channels_last(len(shape)))
        return self._joined[key].narrow(1, slot.start, slot.channels) if key in self._joined else None


def order_like(tensors: Iterable[Tensor], rank: int) -> Sequence[int]:
    """The layout of the largest of these that has the full rank, activations before constants."""
    candidates = [each for each in tensors if each.rank == rank and 0 not in each.strides]
    if not candidates:
        return range(rank)
    return max(candidates, key=lambda each: (each.size, not each.is_constant)).order


def collapsed(tensor: Tensor) -> Tensor:
    """With one element along each axis on which it repeats, as a mask does along the queries."""
    for axis, (length, stride) in enumerate(zip(tensor.shape, tensor.strides, strict=True)):
        if length > 1 and tensor.size and (stride == 0 or _is_uniform(tensor, axis)):
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def _is_uniform(tensor: Tensor, axis: int) -> bool:
    if not tensor.is_constant:
        return False
    bits = np.moveaxis(tensor.numpy().view(f"u{tensor.dtype.itemsize}"), axis, 0)
    return bool(bits[:1].flat[0] == bits[-1:].flat[0] and (bits == bits[:1]).all())


def long_axes(tensor: Tensor) -> list[int]:
    """Those longer than 1, from outermost to innermost in memory."""
    return _long(tensor.order, tensor.shape)


def _long(order: Sequence[int], shape: Sequence[int]) -> list[int]:
    return [axis for axis in order if shape[axis] != 1]


def _as_pixels(tensor: Tensor) -> Tensor | None:
    """An [N, C, ...] tensor as [pixel, channel], if its pixels are evenly spaced."""
    channels = tensor.shape[1]
    return tensor.permute(channels_last(tensor.rank)).reshape((tensor.size // max(channels, 1), channels))


def _fill(result: Tensor, constant: Tensor, order: Sequence[int]) -> Tensor:
    values = constant.permute(order).numpy()
    contents = np.zeros(result.permute(order).shape, result.dtype)
    contents[tuple(map(slice, values.shape))] = values
    result.storage.contents = contents
    return result
