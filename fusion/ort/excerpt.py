"""The nodes that ONNX Runtime has given us, as a model whose large weights stay in its memory."""

import copy
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import onnx
import onnx_ir as ir
from onnx import helper

from fusion.files import skeleton
from fusion.files.loading import load_skeleton
from fusion.files.tensors import LARGE_BYTES
from fusion.ort import reader
from fusion.ort.c_api import api

_FIRST_IR_WITH_OVERRIDES = 4


@dataclass
class Weight:
    """An initializer. A run is handed it again, and may be handed another: a caller's, or a shared one."""

    heading: onnx.TensorProto
    content: bytes | memoryview
    address: int
    is_constant: bool
    place: int | None
    """Among the inputs of the node that stands for the excerpt. None for some that only bodies read."""
    is_confirmed: bool = False
    """Whether a run was handed these bytes at `address`, which shows that they stay there."""

    @classmethod
    def of(cls, value: int, name: str, place: int | None, *, is_constant: bool) -> Self:
        memory = api.memory(value)
        is_shared = is_constant and place is not None and len(memory) >= LARGE_BYTES
        heading, address = reader.describe_tensor(value, name), api.get("GetTensorData", value)
        return cls(heading, memory if is_shared else bytes(memory), address, is_constant, place, is_shared)

    def as_handed(self, context: int) -> Self:
        """Itself, unless this run has another value."""
        if self.place is None:
            return self
        value = api.get("KernelContext_GetInput", context, self.place)
        if self._is_in(value):
            return self
        return self.of(value, self.heading.name, self.place, is_constant=True)

    def is_overridden(self, context: int) -> bool:
        return not self._is_in(api.get("KernelContext_GetInput", context, self.place))

    def _is_in(self, value: int) -> bool:
        """It never reads shared memory, which ONNX Runtime frees if it has another tensor for the name."""
        is_in_place = api.get("GetTensorData", value) == self.address
        if is_in_place and self.is_confirmed:
            return True
        if isinstance(self.content, memoryview) or api.layout(value)[1] != self.heading.dims:
            return False
        is_equal = bytes(api.memory(value)) == self.content
        self.is_confirmed |= is_equal and is_in_place and len(self.content) >= LARGE_BYTES
        return is_equal


@dataclass(frozen=True)
class Excerpt:
    proto: onnx.ModelProto
    """With no initializers."""
    inputs: Mapping[str, int]
    """Those that are no initializers, with their places as a weight has one."""
    weights: list[Weight]

    @classmethod
    def read(cls, graph: int, fused_node: int) -> Self:
        nodes = api.items("Graph_GetNodes", graph)
        read = {each.name: each for node in nodes for each in reader.values_read(node)}
        made = {each.name: each for node in nodes for each in reader.values("Node_GetOutputs", node)}
        places = {each.name: place for place, each in enumerate(reader.values("Node_GetInputs", fused_node))}
        weights = [
            Weight.of(each.initializer, name, places.get(name), is_constant=each.is_constant)
            for name, each in read.items()
            if each.initializer
        ]
        inputs = {name: place for name, place in places.items() if not read[name].initializer}
        body = onnx.GraphProto(name="excerpt")
        body.input.extend(read[name].proto() for name in places if not read[name].is_constant)
        body.output.extend(made[each.name].proto() for each in reader.values("Node_GetOutputs", fused_node))
        reader.read_nodes(nodes, body)
        version = max(api.get("Graph_GetOnnxIRVersion", graph), _FIRST_IR_WITH_OVERRIDES)
        opsets = [helper.make_opsetid(*each) for each in reader.read_opsets(graph).items()]
        return cls(onnx.ModelProto(ir_version=version, opset_import=opsets, graph=body), inputs, weights)

    def with_constants_of(self, context: int) -> Self:
        """As a run is handed them: `SessionOptions.add_initializer` replaces one after we have read it."""
        weights = [each.as_handed(context) if each.is_constant else each for each in self.weights]
        return self if all(map(operator.is_, weights, self.weights)) else replace(self, weights=weights)

    def model(self) -> ir.Model:
        proto = copy.deepcopy(self.proto)
        for index, weight in enumerate(self.weights):
            tensor = proto.graph.initializer.add()
            tensor.CopyFrom(weight.heading)
            if len(weight.content) < LARGE_BYTES:
                tensor.raw_data = bytes(weight.content)
            else:
                skeleton.refer(tensor, skeleton.MARK, index)
        return load_skeleton(proto, [each.content for each in self.weights])
