"""Reading and editing a graph. The hazards that all passes share are guarded here, once."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir

from fusion.graph import wiring
from fusion.graph.declarations import declares_more_than_is_proven

Array: TypeAlias = npt.NDArray[Any]
NodeRewrite: TypeAlias = Callable[[ir.Node], bool]
"""Changes or removes a node, and says whether it did. New nodes go after it, where a walk comes to them."""

_GRAPH_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


class SparseTensor(ir.LazyTensor):
    """Dense to whoever reads it, since onnx-ir has no other kind, and sparse again when saved."""

    proto: onnx.SparseTensorProto


def is_sparse(tensor: ir.TensorProtocol | None) -> TypeGuard[SparseTensor]:
    # `isinstance` is slow to say no of a class that derives from a protocol.
    return type(tensor) is SparseTensor


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    # Every walk comes through here, and iterating a UserDict is several times slower than its dict.
    for attribute in node.attributes.data.values():
        if attribute.type in _GRAPH_TYPES and not attribute.is_ref():
            found += [attribute.value] if attribute.type == ir.AttributeType.GRAPH else attribute.value
    return found


def walk(graph: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Every node, each after the nodes of its own bodies. The node in hand may be removed."""
    for node in graph:
        if node.attributes.data:
            for body in subgraphs(node):
                yield from walk(body)
        yield node


def graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """A graph, then the bodies nested in it."""
    yield graph
    for node in graph:
        for body in subgraphs(node):
            yield from graphs(body)


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and node.domain == ""


def is_foreign(node: ir.Node | None) -> bool:
    return node is not None and node.domain != ""


def label(node: ir.Node) -> str:
    """Its name, or that of its output if it has none."""
    return node.name or next((output.name for output in node.outputs if output.name), node.op_type)


def opset(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def settings_of(node: ir.Node) -> dict[str, Any]:
    """Its attributes as Python's values."""
    return {name: each.value for name, each in node.attributes.data.items()}


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of an initializer that no caller can override, unless it is sparse. Its data is not read."""
    if value is None or not value.is_initializer() or value.is_graph_input():
        return None
    return None if is_sparse(tensor := value.const_value) else tensor


def constant(value: ir.Value | None) -> Array | None:
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant of one element."""
    tensor = constant_tensor(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The node that reads `value`, if that one reading is all that would notice its loss."""
    uses = wiring.readings(value)
    if len(uses) != 1 or value.is_graph_output():
        return None
    [(reader, _)] = uses
    return reader if reader.graph is value.graph else None


def why_shared(value: ir.Value) -> str | None:
    """Why a node's result has no sole reader; None if it has."""
    if sole_reader(value):
        return None
    if value.is_graph_output():
        return "its result is an output of the graph"
    readers = value.consumers()
    if any(reader.graph is not value.graph for reader in readers):
        return "its result is read inside an If, Loop or Scan body"
    if len(readers) != 1:
        return f"its result has {len(readers)} readers"
    return f"the {readers[0].op_type} after it reads its result twice"


def escapee(nodes: Collection[ir.Node], results: Collection[ir.Value]) -> ir.Value | None:
    """A value of these nodes, other than `results`, that is wanted outside them."""
    inner = (value for node in nodes for value in node.outputs if value not in results)
    for value in inner:
        if value.is_graph_output() or any(reader not in nodes for reader, _ in wiring.readings(value)):
            return value
    return None


def remove(node: ir.Node) -> None:
    """Take a node out of its graph, and out of the readers of all that it and its bodies read."""
    for each in walk([node]):
        wiring.set_inputs(each, ())
    wiring.unlink(node)


def take_over(new: ir.Value, old: ir.Value) -> None:
    """Give `new` the name, description and readers of `old`, and its place among the graph's outputs."""
    new.name, new.type, new.shape, new.doc_string = old.name, old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
    new.meta.data.update(old.meta.data)
    wiring.replace_output(old, new)
    wiring.redirect(old, new)


def bypass(node: ir.Node, source: ir.Value) -> bool:
    """Remove a node whose first output equals `source`, unless the graph's outputs need it."""
    output = node.outputs[0]
    if not output.is_graph_output():
        wiring.redirect(output, source)
    elif _may_take_over(source, output, node):
        take_over(source, output)
    else:
        return False
    remove(node)
    return True


def _may_take_over(source: ir.Value, output: ir.Value, node: ir.Node) -> bool:
    is_inner = source.producer() is not None and not source.is_graph_output() and source.graph is node.graph
    return is_inner and (sole_reader(source) is node or not declares_more_than_is_proven(output))


class Names:
    """Hands out names that no value or node in a model has yet."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._attempts: Counter[str] = Counter()

    @cached_property
    def _taken(self) -> set[str | None]:
        taken: set[str | None] = set()
        for graph in graphs(self._model.graph):
            taken.update(graph.initializers.data, (value.name for value in graph.inputs))
            taken.update(value.name for node in graph for value in node.outputs)
            taken.update(node.name for node in graph)
        return taken

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._attempts[stem] += 1
            name = f"{stem}_{self._attempts[stem]}"
        self._taken.add(name)
        return name

    def add_constant(self, reader: ir.Node, stem: str, array: Array) -> ir.Value:
        """A new initializer in the graph of the node that will read it."""
        assert reader.graph is not None
        return add_initializer(reader.graph, self.fresh(stem), ir.Tensor(array))


def loose_constant(tensor: ir.TensorProtocol | Array, name: str | None = None) -> ir.Value:
    """A constant that is in no graph yet."""
    tensor = ir.Tensor(tensor) if isinstance(tensor, np.ndarray) else tensor
    shape = ir.Shape(tensor.shape.numpy())
    return ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)


def add_initializer(graph: ir.Graph, name: str | None, tensor: ir.TensorProtocol) -> ir.Value:
    tensor.name = name
    graph.register_initializer(value := loose_constant(tensor, name))
    return value
