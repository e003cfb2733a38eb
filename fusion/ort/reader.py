"""ONNX Runtime's graphs as protos. It has no call for that, so they are read node by node."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_bool, c_char_p, c_int, c_int64, c_size_t
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import AttributeProto, helper

from fusion.errors import UnsupportedError
from fusion.ort.c_api import OrtError, api, decode

_ATTRIBUTE_TYPES = {
    1: AttributeProto.INT,
    2: AttributeProto.INTS,
    3: AttributeProto.FLOAT,
    4: AttributeProto.FLOATS,
    5: AttributeProto.STRING,
    6: AttributeProto.STRINGS,
    7: AttributeProto.GRAPH,
    8: AttributeProto.TENSOR,
}
"""By ONNX Runtime's numbers."""


@dataclass(frozen=True)
class Value:
    """An `OrtValueInfo`. It lasts only as long as the callback that was given its graph."""

    handle: int

    @property
    def name(self) -> str:
        return api.text("GetValueInfoName", self.handle) if self.handle else ""

    @property
    def element_type(self) -> int:
        """UNDEFINED for all but tensors."""
        info = self._tensor_info()
        return int(api.get("GetTensorElementType", info, kind=c_int)) if info else onnx.TensorProto.UNDEFINED

    @property
    def initializer(self) -> int:
        """Its `OrtValue`, or 0. It may be that of a graph further out."""
        return int(api.get("ValueInfo_GetInitializerValue", self.handle))

    @property
    def is_constant(self) -> bool:
        return bool(api.get("ValueInfo_IsConstantInitializer", self.handle, kind=c_bool))

    def proto(self) -> onnx.ValueInfoProto:
        if not (info := self._tensor_info()):
            return onnx.ValueInfoProto(name=self.name)
        shape = None
        if api.raw["TensorTypeAndShape_HasShape"](info):
            lengths = api.dimensions(info)
            symbols = (c_char_p * len(lengths))()
            api.call("GetSymbolicDimensions", info, symbols, len(symbols))
            pairs = zip(lengths, symbols, strict=True)
            shape = [length if length >= 0 else decode(symbol) or None for length, symbol in pairs]
        return helper.make_tensor_value_info(self.name, self.element_type, shape)

    def _tensor_info(self) -> int:
        kind = api.get("GetValueInfoTypeInfo", self.handle)
        return int(kind and api.get("CastTypeInfoToTensorInfo", kind))


def values(function: str, handle: int) -> list[Value]:
    """Without the optional ones that are left out."""
    return [Value(each) for each in api.items(function, handle) if each]


def values_read(node: int) -> list[Value]:
    """With what its bodies read of the graphs around them."""
    return values("Node_GetInputs", node) + values("Node_GetImplicitInputs", node)


def read_opsets(graph: int) -> dict[str, int]:
    count = api.get("Graph_GetNumOperatorSets", graph)
    domains, versions = (c_char_p * count)(), (c_int64 * count)()
    api.call("Graph_GetOperatorSets", graph, domains, versions, count)
    return dict(zip(map(decode, domains), versions, strict=True))


def read_heading(node: int) -> onnx.NodeProto:
    """A node without its attributes."""
    inputs, outputs = ([Value(each).name for each in api.items(side, node)] for side in _SIDES)
    op_type, name, domain = (api.text(f"Node_Get{part}", node) for part in ("OperatorType", "Name", "Domain"))
    return onnx.NodeProto(op_type=op_type, name=name, domain=domain, input=inputs, output=outputs)


_SIDES = ("Node_GetInputs", "Node_GetOutputs")


def read_node(node: int) -> onnx.NodeProto:
    """Raises `UnsupportedError` if it holds what ONNX Runtime does not let us read."""
    proto = read_heading(node)
    count = api.get("Node_GetNumSubgraphs", node)
    graphs, names = (c_size_t * count)(), (c_char_p * count)()
    if count:
        api.call("Node_GetSubgraphs", node, graphs, count, names)
    for name, graph in zip(names, graphs, strict=True):
        proto.attribute.append(helper.make_attribute(decode(name), _read_body(graph)))
    for attribute in api.items("Node_GetAttributes", node):
        name = api.text("OpAttr_GetName", attribute)
        try:
            _read_attribute(attribute, name, proto)
        except (OrtError, KeyError) as error:
            raise UnsupportedError(f"its attribute {name} is of a type that cannot be read") from error
    return proto


def read_nodes(nodes: Sequence[int], graph: onnx.GraphProto) -> None:
    """With their results' types, which only ONNX Runtime knows for its own operators."""
    results = {each.name for each in graph.output}
    for node in nodes:
        graph.node.append(read_node(node))
        made = values("Node_GetOutputs", node)
        graph.value_info.extend(
            each.proto() for each in made if each.name not in results and each.element_type
        )


def describe_tensor(value: int, name: str) -> onnx.TensorProto:
    """An `OrtValue`, without its data."""
    element_type, shape = api.layout(value)
    if element_type == onnx.TensorProto.STRING:
        raise UnsupportedError("it holds text")
    return onnx.TensorProto(name=name, data_type=element_type, dims=shape)


def _read_tensor(value: int, name: str = "") -> onnx.TensorProto:
    tensor = describe_tensor(value, name)
    tensor.raw_data = bytes(api.memory(value))
    return tensor


def _read_body(graph: int) -> onnx.GraphProto:
    inputs, outputs = values("Graph_GetInputs", graph), values("Graph_GetOutputs", graph)
    if not all(each.element_type for each in inputs + outputs):
        raise UnsupportedError("its body takes or gives what is not a tensor")
    body = onnx.GraphProto(
        name=api.text("Graph_GetName", graph) or "body",
        input=[each.proto() for each in inputs],
        output=[each.proto() for each in outputs],
        initializer=[_read_tensor(it.initializer, it.name) for it in values("Graph_GetInitializers", graph)],
    )
    read_nodes(api.items("Graph_GetNodes", graph), body)
    return body


def _read_attribute(attribute: int, name: str, node: onnx.NodeProto) -> None:
    number = api.get("OpAttr_GetType", attribute, kind=c_int)
    if (kind := _ATTRIBUTE_TYPES[number]) == AttributeProto.GRAPH:
        return
    proto = node.attribute.add(name=name, type=kind)
    if kind == AttributeProto.TENSOR:
        value = api.get("OpAttr_GetTensorAttributeAsOrtValue", attribute)
        try:
            proto.t.CopyFrom(_read_tensor(value))
        finally:
            api.raw["ReleaseValue"](value)
        return
    content = _attribute_bytes(attribute, number)
    match kind:
        case AttributeProto.INT:
            (proto.i,) = np.frombuffer(content, np.int64).tolist()
        case AttributeProto.INTS:
            proto.ints.extend(np.frombuffer(content, np.int64).tolist())
        case AttributeProto.FLOAT:
            (proto.f,) = np.frombuffer(content, np.float32).tolist()
        case AttributeProto.FLOATS:
            proto.floats.extend(np.frombuffer(content, np.float32).tolist())
        case AttributeProto.STRING:
            proto.s = content
        case _:
            proto.strings.extend(content.split(b"\0")[:-1])


def _attribute_bytes(attribute: int, kind: int) -> bytes:
    size = c_size_t()
    # Given no room, it fails and tells the size.
    if status := api.raw["ReadOpAttr"](attribute, kind, None, 0, byref(size)):
        api.raw["ReleaseStatus"](status)
    content = ctypes.create_string_buffer(size.value)
    if size.value:
        api.get("ReadOpAttr", attribute, kind, content, size.value)
    return content.raw
