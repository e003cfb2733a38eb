"""Packs a launch's arguments as its kernel file declares them. What a launch leaves out is zero."""

import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fusion.errors import UsageError
from fusion.kernels import layout
from fusion.kernels.kernel import Launch
from fusion.kernels.tensor import Tensor

INDEX_LIMIT = 2**31
"""Kernels index with 32-bit integers."""


def _leaves(fields: layout.Fields, given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    assert given.keys() <= fields.keys(), f"no such argument: {given.keys() - fields.keys()}"
    for name, field in fields.items():
        items = [given.get(name)]
        if field.length is not None:
            items = list(given.get(name, ()))
            items += [None] * (field.length - len(items))
        for item in items:
            if field.members:
                yield from _leaves(field.members, item or {})
            else:
                yield field.kind, item


def tensors_of(launch: Launch) -> tuple[list[Tensor], list[Tensor]]:
    """What a launch reads, and what it writes."""
    found: dict[str, list[Tensor]] = {"Input": [], "Output": []}
    for kind, value in _leaves(layout.fields(launch.kernel.name), launch.arguments):
        if isinstance(value, Tensor):
            found[kind].append(value)
    return found["Input"], found["Output"]


def pack(launch: Launch, address_of: Callable[[Tensor], int]) -> bytes:
    values: list[float] = []
    for kind, value in _leaves(layout.fields(launch.kernel.name), launch.arguments):
        if kind == "Divisor":
            values += _divisor(value or 1)
        else:
            values.append(address_of(value) if isinstance(value, Tensor) else value or 0)
    try:
        return layout.packer(launch.kernel.name).pack(*values)
    except struct.error as error:
        raise UsageError(
            f"a size is too large for the 32-bit indices of the {launch.kernel.name} kernel"
        ) from error


def _divisor(value: int) -> tuple[int, int, int]:
    """Granlund and Montgomery's round-up method: n // value == (n * multiplier // 2**32 + n) >> shift."""
    shift = (value - 1).bit_length()
    return value, 2**32 * (2**shift - value) // value + 1, shift
