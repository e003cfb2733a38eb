"""Packs a launch's arguments as its kernel file's `struct Arguments` declares them.

The file is the only description of the layout. A field is an `Input<T>`, `Output<T>`, `int`, `float`,
`long long` or `Divisor`, an `alignas(8)` struct of those, or an array of any with a literal length.
What a launch leaves out is zero.
"""

import functools
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fusion.errors import UsageError
from fusion.kernels.kernel import Launch, flattened
from fusion.kernels.tensor import Tensor

INDEX_LIMIT = 2**31
"""Kernels index with 32-bit integers."""

_FORMATS = {"Input": "Q", "Output": "Q", "int": "i", "float": "f", "long long": "q", "Divisor": "iII"}
_DECLARATION = re.compile(r"(long long|\w+)(?:<[^>]*>)?\s+([^;]+);")
_NAME = re.compile(r"(\w+)(?:\[(\d+)\])?")


@dataclass(frozen=True)
class _Field:
    kind: str
    length: int | None
    members: Mapping[str, "_Field"]


@functools.cache
def _fields(kernel_name: str, struct_name: str = "Arguments") -> Mapping[str, _Field]:
    source = re.sub(r"//.*", "", flattened(kernel_name))
    body = re.search(rf"struct (?:alignas\(8\) )?{struct_name} \{{(.*?)\}};", source, re.DOTALL)
    assert body, f"{kernel_name}.hip declares no struct {struct_name}"
    return {
        name: _Field(
            kind, int(length) if length else None, {} if kind in _FORMATS else _fields(kernel_name, kind)
        )
        for kind, names in _DECLARATION.findall(body[1])
        for name, length in _NAME.findall(names)
    }


@functools.cache
def _packer(kernel_name: str) -> struct.Struct:
    def spell(fields: Mapping[str, _Field]) -> str:
        parts = (
            (_FORMATS.get(each.kind) or spell(each.members)) * (each.length or 1) for each in fields.values()
        )
        return f"0Q{''.join(parts)}0Q"

    return struct.Struct(spell(_fields(kernel_name)))


def _leaves(fields: Mapping[str, _Field], given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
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
    for kind, value in _leaves(_fields(launch.kernel.name), launch.arguments):
        if isinstance(value, Tensor):
            found[kind].append(value)
    return found["Input"], found["Output"]


def pack(launch: Launch, address_of: Callable[[Tensor], int]) -> bytes:
    values: list[float] = []
    for kind, value in _leaves(_fields(launch.kernel.name), launch.arguments):
        if kind == "Divisor":
            values += _divisor(value or 1)
        else:
            values.append(address_of(value) if isinstance(value, Tensor) else value or 0)
    try:
        return _packer(launch.kernel.name).pack(*values)
    except struct.error as error:
        raise UsageError(
            f"a size is too large for the 32-bit indices of the {launch.kernel.name} kernel"
        ) from error


def _divisor(value: int) -> tuple[int, int, int]:
    """Granlund and Montgomery's round-up method: n // value == (n * multiplier // 2**32 + n) >> shift."""
    shift = (value - 1).bit_length()
    return value, 2**32 * (2**shift - value) // value + 1, shift
