"""What every later step may take for granted about a model.

`onnx.checker` would read all weights, and refuses files that runtimes accept, such as unsorted ones.
"""

import functools
import graphlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from fusion.errors import ModelError
from fusion.files import limits

_Operator: TypeAlias = tuple[str, str, str]
_Owner: TypeAlias = onnx.NodeProto | onnx.FunctionProto
_TEXT_TYPES = (onnx.AttributeProto.STRING, onnx.AttributeProto.STRINGS)


def validate(model: onnx.ModelProto) -> bool:
    """Refuse a broken or oversized model. Returns whether its nodes are in topological order."""
    if not model.HasField("graph") or model.ir_version < 1:
        raise ModelError("not an ONNX model: it has no graph or no IR version")
    if not model.opset_import:
        raise ModelError("the model imports no opset; the file may be truncated")
    _check_imports(model.opset_import)
    known_domains = {"", "ai.onnx", *(function.domain for function in model.functions)}
    main = _Body(known_domains)
    main.check_graph(model.graph)
    functions = {}
    for function in model.functions:
        operator = (_domain(function.domain), function.name, function.overload)
        if operator in functions:
            raise ModelError(f"the function {function.name!r} is defined twice")
        functions[operator] = _Body(known_domains)
        functions[operator].check_function(function)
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

    def __init__(self, known_domains: set[str]) -> None:
        self._known_domains = known_domains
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
        inputs, initializers = [each.name for each in graph.input], [each.name for each in weights]
        _check_distinct(inputs, "input")
        _check_distinct(initializers, "initializer")
        self._check_nodes(graph.node[:], inputs + initializers, [value.name for value in graph.output])

    def check_function(self, function: onnx.FunctionProto) -> None:
        attributes = [*function.attribute, *(each.name for each in function.attribute_proto)]
        _check_distinct(attributes, "attribute", function)
        _check_distinct(function.input, "input", function)
        for default in function.attribute_proto:
            _check_text(default, function)
        _check_imports(function.opset_import)
        self._check_nodes(function.node[:], function.input, function.output)

    def _check_nodes(
        self, nodes: Sequence[onnx.NodeProto], given: Sequence[str], outputs: Sequence[str]
    ) -> None:
        self.depth = max(self.depth, len(self._open))
        limits.check_nesting(self.depth)
        limits.check_node_count(len(nodes))
        scope = _Scope(nodes, _producers(nodes, given))
        self._open.append(scope)
        self.operators.update((_domain(node.domain), node.op_type, node.overload) for node in nodes)
        for scope.current, node in enumerate(nodes):
            for name in node.input[:]:
                if name and not self._read(name):
                    raise ModelError(f"{_label(node)} reads {name!r}, which nothing produces")
            attributes = node.attribute[:]
            _check_distinct([attribute.name for attribute in attributes], "attribute", node)
            for attribute in attributes:
                # A custom operator may keep any bytes in a string.
                if attribute.type in _TEXT_TYPES and node.domain in self._known_domains:
                    _check_text(attribute, node)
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


def _check_distinct(names: Sequence[str], kind: str, owner: _Owner | None = None) -> None:
    """Of namesakes, onnx-ir silently keeps the last."""
    if len(set(names)) == len(names):
        return
    for name, count in Counter(names).items():
        if name and count > 1:
            place = f" of {_label(owner)}" if owner else ""
            raise ModelError(f"the {kind} {name!r}{place} is defined twice")


def _check_imports(imports: Iterable[onnx.OperatorSetIdProto]) -> None:
    """Exporters do repeat an import, which is harmless while the versions agree."""
    versions: dict[str, int] = {}
    for each in imports:
        if (first := versions.setdefault(_domain(each.domain), each.version)) != each.version:
            name = each.domain or "ai.onnx"
            raise ModelError(f"the opset {name!r} is imported twice, as version {first} and {each.version}")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _producers(nodes: Sequence[onnx.NodeProto], given: Sequence[str]) -> dict[str, int]:
    producers = dict.fromkeys(given, -1)
    for index, node in enumerate(nodes):
        for name in filter(None, node.output[:]):
            if name in producers:
                raise ModelError(f"the value {name!r} is defined twice")
            producers[name] = index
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


def _check_text(attribute: onnx.AttributeProto, owner: _Owner) -> None:
    try:
        for each in (attribute.s, *attribute.strings):
            each.decode()
    except UnicodeDecodeError:
        raise ModelError(f"the attribute {attribute.name!r} of {_label(owner)} is not UTF-8") from None


def _label(owner: _Owner) -> str:
    if isinstance(owner, onnx.FunctionProto):
        return f"function {owner.name!r}"
    return f"{owner.op_type} node {owner.name or next(iter(owner.output), '')!r}"
