"""Writing a model, one weight at a time."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from fusion.errors import ModelError
from fusion.files import limits, output, skeleton, tensors, wire
from fusion.files.guard import Guard
from fusion.files.loading import files_of

# Runtimes map a weight from its data file only if it starts on a page; 64 KiB suits Windows too.
_PAGE_BYTES = 1 << 16
_PAGED_FROM_BYTES = 1 << 20
_ALIGNMENT = 64


def save_model(
    model: ir.Model,
    path: str | os.PathLike[str],
    *,
    external_data: bool | None = None,
    also_read: Iterable[Path | None] = (),
) -> None:
    """Write `model` so that `path` holds either all of it or what it held before.

    With `external_data`, the weights go to `<path>.data`. The default is to do so if the model came
    with external data or does not fit in one file. Neither file may replace one that was `also_read`.
    """
    path = Path(path)
    data_path = Guard(model, also_read=also_read).claim_for_model(path, external_data=external_data)
    encoding = _Encoding(model)
    fits = wire.size_of(inline := encoding.inline()) <= limits.MAX_MESSAGE_BYTES
    if external_data is None:
        external_data = bool(files_of(model).paths) or not fits
    if external_data and encoding.weights:
        output.write_pair(
            path, lambda name: _content(encoding.referring_to(name)), data_path, encoding.data()
        )
    elif fits:
        output.write_file(path, _content(inline))
    else:
        raise ModelError(f"cannot write {path}: the model is over 2 GiB, so it needs external data")


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """`model` with all of its weights inside."""
    return skeleton.serialize(model)


def to_bytes(model: ir.Model) -> bytes:
    pieces = _Encoding(model).inline()
    if wire.size_of(pieces) > limits.MAX_MESSAGE_BYTES:
        raise ModelError("the model is over 2 GiB, so it can only be saved to a file")
    return b"".join(_content(pieces))


class _Encoding:
    """A model's encoded skeleton and its weights, by their offsets in a data file."""

    def __init__(self, model: ir.Model) -> None:
        self.weights: dict[int, ir.TensorProtocol] = {}
        self._data_bytes = 0
        self._skeleton: bytes = skeleton.serialize(model, self._set_aside).SerializeToString()

    def inline(self) -> list[wire.Piece]:
        return self._fill(None)

    def referring_to(self, data_file: str) -> list[wire.Piece]:
        return self._fill(data_file)

    def data(self) -> Iterator[bytes]:
        written = 0
        for offset, weight in self.weights.items():
            yield bytes(offset - written)
            yield from tensors.chunks(weight)
            written = offset + weight.nbytes

    def _set_aside(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not tensors.is_large(tensor):
            # A small external tensor comes inside: its file is not the one we write.
            return tensors.alias(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor
        offset = self._data_bytes + -self._data_bytes % (
            _PAGE_BYTES if tensor.nbytes >= _PAGED_FROM_BYTES else _ALIGNMENT
        )
        self.weights[offset] = tensor
        self._data_bytes = offset + tensor.nbytes
        return tensors.placeholder(tensor, skeleton.MARK, offset)

    def _fill(self, data_file: str | None) -> list[wire.Piece]:
        mark = skeleton.MARK.encode()

        def fill_tensor(field: wire.Field) -> list[wire.Piece]:
            proto = onnx.TensorProto.FromString(self._skeleton[field.payload : field.end])
            _, offset = skeleton.reference_of(proto)
            weight = self.weights[offset]
            proto.ClearField("external_data")
            if data_file is not None:
                skeleton.refer(proto, data_file, offset, weight.nbytes)
                return [proto.SerializeToString()]
            proto.ClearField("data_location")
            return [
                proto.SerializeToString(),
                wire.header(proto.RAW_DATA_FIELD_NUMBER, weight.nbytes),
                weight,
            ]

        def holds_placeholder(field: wire.Field) -> bool:
            return self._skeleton.find(mark, field.payload, field.end) >= 0

        return wire.TensorRewriter(self._skeleton, holds_placeholder, fill_tensor).rewrite_model()


def _content(pieces: Iterable[wire.Piece]) -> Iterator[bytes]:
    for piece in pieces:
        yield from [piece] if isinstance(piece, bytes) else tensors.chunks(piece)
