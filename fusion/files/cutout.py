"""A part of a graph as a model of its own, for ONNX Runtime."""

import copy
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir

from fusion.errors import ModelError
from fusion.files import limits, skeleton, tensors
from fusion.graph.declarations import known_lengths
from fusion.graph.editing import graphs, subgraphs
from fusion.graph.parts import Part


class Cutout:
    """It holds its large weights unread, and outlasts changes to the graph."""

    def __init__(self, part: Part, model: ir.Model) -> None:
        self._weights: list[ir.TensorProtocol] = []
        bodies = (graph for node in part.nodes for body in subgraphs(node) for graph in graphs(body))
        initializers = [*part.weights, *(value for body in bodies for value in body.initializers.values())]
        held = {id(value.const_value) for value in initializers if not value.is_graph_input()}

        def set_aside(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if id(tensor) not in held or not tensors.is_large(tensor):
                return tensor
            self._weights.append(tensor)
            return tensors.placeholder(tensor, skeleton.MARK, len(self._weights) - 1)

        view: Any = ir.GraphView(
            part.inputs,
            part.outputs,
            nodes=part.nodes,
            initializers=part.weights,
            opset_imports=model.opset_imports,
            name="part",
        )
        whole = ir.Model(view, ir_version=model.ir_version, functions=[*model.functions.values()])
        self._proto = skeleton.serialize(whole, set_aside)
        _keep_proven_lengths(self._proto.graph, part)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._weights)

    def check_size(self) -> None:
        if self.weight_bytes > limits.MAX_MESSAGE_BYTES:
            raise ModelError("the nodes that have no kernel hold over 2 GiB of weights, which is the limit")

    def with_weights(self) -> bytes:
        self.check_size()
        proto = copy.deepcopy(self._proto)
        for _, tensor in _placeholders(proto.graph):
            tensor.raw_data = self._weights[skeleton.reference_of(tensor)[1]].tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        return bytes(proto.SerializeToString())

    def without_weights(self) -> bytes:
        """With the large ones as inputs. That is enough to learn whether it loads."""
        proto = copy.deepcopy(self._proto)
        for index, (graph, tensor) in enumerate([*_placeholders(proto.graph)]):
            name = tensor.name
            if graph is not proto.graph:  # Two bodies may use one name.
                name = f"fusion.weight.{index}"
                graph.node.insert(0, onnx.helper.make_node("Identity", [name], [tensor.name]))
            proto.graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
            graph.initializer.remove(tensor)
        return bytes(proto.SerializeToString())


def _keep_proven_lengths(graph: onnx.GraphProto, part: Part) -> None:
    """ONNX Runtime infers the others for itself."""
    del graph.value_info[:]
    for value, described in zip(part.inputs, graph.input, strict=True):
        if isinstance(value.type, ir.TensorType):
            described.type.CopyFrom(
                onnx.helper.make_tensor_type_proto(value.type.dtype, known_lengths(value))
            )
    for described in graph.output:
        if described.type.HasField("tensor_type"):
            described.type.tensor_type.ClearField("shape")


def _placeholders(graph: onnx.GraphProto) -> Iterator[tuple[onnx.GraphProto, onnx.TensorProto]]:
    for tensor in graph.initializer:
        if skeleton.reference_of(tensor)[0] == skeleton.MARK:
            yield graph, tensor
    for node in graph.node:
        for attribute in node.attribute:
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _placeholders(body)
