"""The layout of a kernel file's `struct Arguments`, read from its source.

The file is the only description of it. A field is an `Input<T>`, `Output<T>`, `int`, `float`, `long long` or
`Divisor`, an `alignas(8)` struct of those, or an array of any with a literal length. The compiler confirms
what is read here, so a declaration that is misread does not build.
"""

import functools
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from fusion.kernels.sources import flattened

_FORMATS = {"Input": "Q", "Output": "Q", "int": "i", "float": "f", "long long": "q", "Divisor": "iII"}
_DECLARATION = re.compile(r"(long long|\w+)(?:<[^>]*>)?\s+([^;]+);")
_NAME = re.compile(r"(\w+)(?:\[(\d+)\])?")

Fields: TypeAlias = Mapping[str, "Field"]


@dataclass(frozen=True)
class Field:
    kind: str
    length: int | None
    members: Fields

    @property
    def format(self) -> str:
        """For `struct`."""
        return (_FORMATS.get(self.kind) or _format(self.members)) * (self.length or 1)


@functools.cache
def fields(kernel_name: str, struct_name: str = "Arguments") -> Fields:
    source = re.sub(r"//.*", "", flattened(kernel_name))
    body = re.search(rf"struct (?:alignas\(8\) )?{struct_name} \{{(.*?)\}};", source, re.DOTALL)
    assert body, f"{kernel_name}.hip declares no struct {struct_name}"
    return {
        name: Field(
            kind, int(length) if length else None, {} if kind in _FORMATS else fields(kernel_name, kind)
        )
        for kind, names in _DECLARATION.findall(body[1])
        for name, length in _NAME.findall(names)
    }


@functools.cache
def packer(kernel_name: str) -> struct.Struct:
    return struct.Struct(_format(fields(kernel_name)))


@functools.cache
def assertions(kernel_name: str) -> str:
    """C++ that compiles only if the structs lie in memory as they are packed."""
    facts = dict.fromkeys(_facts("Arguments", fields(kernel_name)))
    return "".join(f'static_assert({fact}, "layout.py misreads this struct");\n' for fact in facts)


def _format(members: Fields) -> str:
    return f"0Q{''.join(each.format for each in members.values())}0Q"


def _facts(struct_name: str, members: Fields) -> Iterator[str]:
    yield f"sizeof({struct_name}) == {struct.calcsize(_format(members))}"
    so_far = ""
    for name, field in members.items():
        so_far += field.format
        yield f"LIES_AT({struct_name}, {name}, {struct.calcsize(so_far) - struct.calcsize(field.format)})"
        if field.members:
            yield from _facts(field.kind, field.members)
