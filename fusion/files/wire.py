"""Just enough of protobuf's wire format to take weights out of a model, or put them in, unread.

Protobuf's own parser and serializer each hold a copy of the whole message.
"""

import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import onnx_ir as ir
from google.protobuf.message import DecodeError

from fusion.files import limits

Buffer: TypeAlias = bytes | mmap.mmap
Piece: TypeAlias = bytes | ir.TensorProtocol
"""A stretch of an encoded message. A tensor stands for its raw data."""

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

# The fields of onnx.proto that lead to tensors: message -> field number -> message.
_ROUTES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}


class TruncatedError(DecodeError):  # type: ignore[misc]
    """A field runs past the end of its message."""


class Field(NamedTuple):
    number: int
    delimited: bool
    start: int
    payload: int
    end: int


def fields(buffer: Buffer, position: int, end: int) -> Iterator[Field]:
    """The fields of the message in `buffer[position:end]`."""
    while position < end:
        tag, payload = _read_varint(buffer, position, end)
        number, kind = tag >> 3, tag & 7
        if number == 0 or kind not in (_VARINT, _DELIMITED, *_FIXED_SIZES):
            raise DecodeError(f"no field starts at byte {position}")
        if kind == _DELIMITED:
            length, payload = _read_varint(buffer, payload, end)
            following = payload + length
        elif kind == _VARINT:
            _, following = _read_varint(buffer, payload, end)
        else:
            following = payload + _FIXED_SIZES[kind]
        if following > end:
            raise TruncatedError
        yield Field(number, kind == _DELIMITED, position, payload, following)
        position = following


def header(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a length-delimited field."""
    return _varint(number << 3 | _DELIMITED) + _varint(length)


def size_of(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


@dataclass
class TensorRewriter:
    """Encodes a model again with other tensors. All else is copied as it is."""

    buffer: Buffer
    enters: Callable[[Field], bool]
    """Whether a field may be, or hold, a tensor to rewrite."""
    rewrite_tensor: Callable[[Field], list[Piece]]
    _nodes: int = 0

    def rewrite_model(self) -> list[Piece]:
        return self._rewrite("model", Field(0, True, 0, 0, len(self.buffer)), depth=-1)

    def _rewrite(self, kind: str, message: Field, depth: int) -> list[Piece]:
        if kind == "tensor":
            return self.rewrite_tensor(message)
        depth += kind in ("graph", "function")
        limits.check_nesting(depth)
        pieces: list[Piece] = []
        copied = message.payload
        for field in fields(self.buffer, message.payload, message.end):
            inner_kind = _ROUTES[kind].get(field.number)
            if inner_kind == "node":
                self._nodes += 1
                limits.check_node_count(self._nodes)
            if inner_kind and field.delimited and self.enters(field):
                inner = self._rewrite(inner_kind, field, depth)
                pieces += [self.buffer[copied : field.start], header(field.number, size_of(inner)), *inner]
                copied = field.end
        return [*pieces, self.buffer[copied : message.end]]


def _read_varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    if position < end and (byte := buffer[position]) < 0x80:
        return byte, position + 1
    value = shift = 0
    while position < end:
        byte = buffer[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
        if shift >= 70:
            raise DecodeError(f"the number before byte {position} does not end")
    raise TruncatedError


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
