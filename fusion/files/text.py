"""Strings that are not UTF-8. Protobuf hands them over as bytes, and refuses to take them back."""

import functools
import logging
from collections.abc import Mapping

import onnx
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError, Message

from fusion.errors import ModelError

_logger = logging.getLogger(__name__)

_PROSE = frozenset({"doc_string", "producer_name", "producer_version", "denotation", "metadata_props"})
"""The fields that nothing refers to."""
_PLENTIFUL = (onnx.NodeProto, onnx.ValueInfoProto)
"""Protobuf checks one of these many times quicker than we walk it."""


def mend(model: onnx.ModelProto) -> None:
    """Escape the stray bytes in prose, and refuse those in a name."""
    escaped: set[str] = set()
    pending: list[tuple[Message, str, bool]] = [(model, "model", False)]
    while pending:
        message, place, in_prose = pending.pop()
        for field, content in message.ListFields():
            if field.type not in (field.TYPE_MESSAGE, field.TYPE_STRING):
                continue
            where, is_prose = f"{place}.{field.name}", in_prose or field.name in _PROSE
            for each in [content] if isinstance(content, Message | str | bytes) else content[:]:
                if isinstance(each, Message):
                    if not (isinstance(each, _PLENTIFUL) and is_utf8(each)):
                        pending.append((each, where, is_prose))
                elif isinstance(each, bytes):
                    if not is_prose:
                        raise ModelError(f"{where} is not UTF-8: {each[:100]!r}")
                    setattr(message, field.name, each.decode(errors="backslashreplace"))
                    escaped.add(where)
    for where in sorted(escaped):
        _logger.warning("%s is not UTF-8; its stray bytes are written as escapes", where)


def is_utf8(message: Message) -> bool:
    """Copies `message`, so it is not for a whole model with its weights."""
    try:
        _strict_classes()[message.DESCRIPTOR.full_name].FromString(message.SerializeToString())
    except DecodeError:
        return False
    return True


@functools.cache
def _strict_classes() -> Mapping[str, type[Message]]:
    """ONNX's messages under the rules of proto3, whose parser checks every string."""
    schema = descriptor_pb2.FileDescriptorProto.FromString(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)
    schema.syntax = "proto3"
    return dict(message_factory.GetMessages([schema]))
