"""What every later step may take for granted about a model.

`onnx.checker` would read all weights, and refuses files that runtimes accept, such as unsorted ones.
"""

import functools
import graphlib
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from fusion.errors import ModelError
from fusion.files import limits

_Operator: TypeAlias = tuple[str, str, str]


def validate(model: onnx.ModelProto) -> bool:
    """Refuse a broken or oversized model. Returns whether its nodes are in topological order."""
    if not model.HasField("graph") or model.ir_version < 1:
        raise ModelError("not an ONNX model: it has no graph or no IR version")
    if not model.opset_import:
        raise ModelError("the model imports no opset; the file may be truncated")
    main = _Body()
    main.check_graph(model.graph)
    functions = {}
    for function in model.functions:
        body = functions[function.domain, function.name, function.overload] = _Body()
        body.check_nodes(function.node[:], function.input, function.output)
    _check_calls(main, functions)
    for body in (main, *functions.values()):
        body.check_order()
    return all(body.is_sorted for body in (main, *functions.values()))


@dataclass
class _Scope:
    nodes: Sequence[onnx.NodeProto]
    producers: dict[str, int]
    """The index of the node that gives each value; -1 for inputs and initializers."""
    current: int = 0
    edges: list[tuple[int, int]] = field(default_factory=list)


class _Body:
    """The main graph or a function, with its subgraphs."""

    def __init__(self) -> None:
        self.operators: Counter[_Operator] = Counter()
        self.depth = 0
        self._open: list[_Scope] = []
        self._unsorted: list[_Scope] = []

    @property
    def is_sorted(self) -> bool:
        return not self._unsorted

    def check_graph(self, graph: onnx.GraphProto) -> None:
        # Here and below, a slice: protobuf makes a list several times faster than it iterates.
        weights = graph.initializer[:]
        for tensor in weights:
            _check_tensor(tensor)
        for sparse in graph.sparse_initializer:
            _check_sparse(sparse)
        weights += [sparse.values for sparse in graph.sparse_initializer]
        given = [value.name for value in (*graph.input, *weights)]
        self.check_nodes(graph.node[:], given, [value.name for value in graph.output])

    def check_nodes(
        self, nodes: Sequence[onnx.NodeProto], given: Sequence[str], outputs: Sequence[str]
    ) -> None:
        self.depth = max(self.depth, len(self._open))
        limits.check_nesting(self.depth)
        limits.check_node_count(len(nodes))
        scope = _Scope(nodes, _producers(nodes, given))
        self._open.append(scope)
        operators = Counter((node.domain, node.op_type, node.overload) for node in nodes)
        _check_text(*(node.name for node in nodes), *itertools.chain(*operators))
        self.operators.update(operators)
        for scope.current, node in enumerate(nodes):
            for name in node.input[:]:
                if name and not self._read(name):
                    raise ModelError(f"{_label(node)} reads {name!r}, which nothing produces")
            for attribute in node.attribute[:]:
                self._check_attribute(attribute)
        scope.current = len(nodes)
        for name in outputs:
            if not self._read(name):
                raise ModelError(f"nothing produces the output {name!r}")
        self._open.pop()
        if any(producer >= reader for producer, reader in scope.edges):
            self._unsorted.append(scope)

    def check_order(self) -> None:
        for scope in self._unsorted:
            sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
            for producer, reader in scope.edges:
                sorter.add(reader, producer)
            try:
                sorter.prepare()
            except graphlib.CycleError as error:
                raise ModelError(
                    f"the graph has a cycle through {_label(scope.nodes[error.args[1][0]])}"
                ) from None

    def _read(self, name: str) -> bool:
        for scope in reversed(self._open):
            if (producer := scope.producers.get(name)) is not None:
                if producer >= 0:
                    scope.edges.append((producer, scope.current))
                return True
        return False

    def _check_attribute(self, attribute: onnx.AttributeProto) -> None:
        _check_text(attribute.name)
        if attribute.type == onnx.AttributeProto.UNDEFINED and not attribute.ref_attr_name:
            raise ModelError(f"the attribute {attribute.name!r} has no type")
        if attribute.HasField("t"):
            _check_tensor(attribute.t)
        elif attribute.HasField("g"):
            self.check_graph(attribute.g)
        elif attribute.HasField("sparse_tensor"):
            _check_sparse(attribute.sparse_tensor)
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            for graph in attribute.graphs:
                self.check_graph(graph)


def _producers(nodes: Sequence[onnx.NodeProto], given: Sequence[str]) -> dict[str, int]:
    producers = dict.fromkeys(given, -1)
    for index, node in enumerate(nodes):
        for name in filter(None, node.output[:]):
            if name in producers:
                raise ModelError(f"the value {name!r} is defined twice")
            producers[name] = index
    _check_text(*producers)
    return producers


def _check_calls(main: _Body, functions: dict[_Operator, _Body]) -> None:
    """Apply the limits to the model as a runtime sees it, with every function inlined."""
    sizes: dict[_Operator, int] = {}
    depths: dict[_Operator, int] = {}

    def measure(body: _Body) -> tuple[int, int]:
        size = sum(count * sizes.get(operator, 1) for operator, count in body.operators.items())
        depth = body.depth + max((1 + depths[each] for each in body.operators if each in depths), default=0)
        limits.check_node_count(size)
        limits.check_nesting(depth)
        return max(size, 1), depth

    callees = {
        name: [each for each in body.operators if each in functions] for name, body in functions.items()
    }
    try:
        for name in graphlib.TopologicalSorter(callees).static_order():
            sizes[name], depths[name] = measure(functions[name])
    except graphlib.CycleError as error:
        raise ModelError(f"function {error.args[1][0][1]!r} calls itself, which is a cycle") from None
    measure(main)


def _check_tensor(tensor: onnx.TensorProto) -> None:
    lengths = _lengths(tensor.data_type, *tensor.dims[:])
    if lengths is None:
        raise ModelError(f"tensor {tensor.name!r} has an unknown type or a negative dimension")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return
    raw_bytes, elements = lengths
    if raw_bytes is not None and tensor.HasField("raw_data"):
        fits = len(tensor.raw_data) == raw_bytes
    else:
        fits = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))) == elements
    if not fits:
        raise ModelError(f"the data of tensor {tensor.name!r} does not match its shape {list(tensor.dims)}")


@functools.lru_cache(maxsize=1024)
def _lengths(data_type: int, *dims: int) -> tuple[int | None, int] | None:
    """Of a tensor's raw data, and of the field for its type. None if there is no such tensor."""
    try:
        dtype = ir.DataType(data_type)
    except ValueError:
        return None
    if dtype == ir.DataType.UNDEFINED or min(dims, default=0) < 0:
        return None
    size = math.prod(dims)
    if dtype == ir.DataType.STRING:
        return None, size
    raw_bytes = (size * dtype.bitwidth + 7) // 8
    if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        return raw_bytes, 2 * size
    return raw_bytes, raw_bytes if dtype.bitwidth in (2, 4) else size


def _check_sparse(sparse: onnx.SparseTensorProto) -> None:
    name = sparse.values.name
    for part in (sparse.values, sparse.indices):
        if part.data_location == onnx.TensorProto.EXTERNAL:
            raise ModelError(f"sparse tensor {name!r} is in external data, which is not supported")
        _check_tensor(part)
    indices, count = ir.serde.TensorProtoTensor(sparse.indices).numpy(), math.prod(sparse.values.dims)
    bounds = list(sparse.dims) if indices.ndim == 2 else math.prod(sparse.dims)
    well_formed = indices.dtype.kind == "i" and indices.shape in ((count,), (count, len(sparse.dims)))
    if not well_formed or not np.all((indices >= 0) & (indices < bounds)):
        raise ModelError(f"the indices of sparse tensor {name!r} do not fit its values or its shape")


def _check_text(*names: str | bytes) -> None:
    """Protobuf hands over bytes where a string is not UTF-8."""
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(f"the name {name!r} is not UTF-8; the file is corrupt")


def _label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or next(iter(node.output), '')!r}"
