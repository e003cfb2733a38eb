"""Writing the types and shapes of a graph's inner values.

onnx-ir spells out each one, a dimension at a time, though a graph has few distinct ones. It also
describes each initializer, which repeats what the tensor says. That was most of the time of saving.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeAlias

import onnx
import onnx_ir as ir

Description: TypeAlias = tuple[ir.Value, ir.TensorType, ir.Shape | None]


@contextlib.contextmanager
def set_aside(graph: ir.Graph) -> Iterator[list[Description]]:
    """Hide from onnx-ir the values that are described by a tensor type alone. Gives those to `write`."""
    weights = _plain(value for value in graph.initializers.values() if not value.is_graph_input())
    results = _plain(value for node in graph for value in node.outputs)
    try:
        for value, _, _ in (*weights, *results):
            value.type = value.shape = None
        yield results
    finally:
        for value, kind, shape in (*weights, *results):
            value.type, value.shape = kind, shape


def write(descriptions: Iterable[Description], graph: onnx.GraphProto) -> None:
    # Shape inference gives equal shapes one object.
    written: dict[Hashable, onnx.ValueInfoProto] = {}
    for value, kind, shape in descriptions:
        key = kind.dtype, kind.denotation, id(shape)
        if key not in written:
            written[key] = ir.serde.serialize_value(ir.Value(name="", type=kind, shape=shape))
        entry = graph.value_info.add()
        entry.CopyFrom(written[key])
        entry.name = value.name


def _plain(values: Iterable[ir.Value]) -> list[Description]:
    return [
        (value, kind, value.shape)
        for value in values
        if isinstance(kind := value.type, ir.TensorType)
        and value.name
        and not (value.is_graph_output() or value.doc_string or value.metadata_props)
    ]
