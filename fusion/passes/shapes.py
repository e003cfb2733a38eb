"""Shape inference: one walk through the graph, in which each unknown length is a `Size`.

The shapes that a file declares for its inner values go stale when someone edits its inputs, so they
count only for operators that nothing here knows.
"""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from fusion.errors import FusionError, ModelError
from fusion.passes.contents import infer_contents
from fusion.passes.editing import is_op, label, subgraphs
from fusion.passes.inputs import symbol_of
from fusion.passes.onnx_inference import Inferred, ask_onnx
from fusion.passes.shape_rules import apply_rule, result_type
from fusion.passes.sizes import Dim, Dims, Size, dims_of, nominal, set_dims
from fusion.passes.unfuse.expansions import discard, expand, has_rule
from fusion.passes.unfuse.nonstandard import is_standard


def infer_shapes(model: ir.Model) -> None:
    """Put a type and a shape on every value for which they can be known. Reads no large weights."""
    _Inference(model).run()


class _Inference:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._named: dict[str, Size] = {}

    def run(self) -> None:
        for value in self._model.graph.inputs:
            for symbol in filter(None, map(symbol_of, value.shape or ())):
                self._named.setdefault(symbol, Size())
            set_dims(value, self._declared(value))
        self._visit_graph(self._model.graph)

    def _declared(self, value: ir.Value) -> Dims | None:
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return None
        return tuple(map(self._declared_dim, value.shape))

    def _declared_dim(self, dim: int | ir.SymbolicDim) -> Dim:
        if isinstance(dim, int) and dim >= 0:
            return dim
        name = symbol_of(dim)
        return Size(name, self._named[name]) if name in self._named else Size()

    def _visit_graph(self, graph: ir.Graph) -> None:
        for value in graph.initializers.data.values():
            tensor = value.const_value
            if tensor is not None and not value.is_graph_input() and not value.is_graph_output():
                _set_type(value, tensor.dtype)
                if value.shape != tensor.shape:
                    value.shape = ir.Shape(tensor.shape.numpy())
        self._visit_nodes(graph)

    def _visit_nodes(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            try:
                found = self._infer(node)
                for index, output in enumerate(node.outputs):
                    self._record(output, *(found[index] if index < len(found) else (None, None)), node=node)
                infer_contents(node)
            except (AttributeError, IndexError, TypeError, ValueError) as error:
                # Nothing has held the node against its schema: that would cost more than inference.
                raise ModelError(f"{node.op_type} {label(node)!r} is malformed: {error}") from error

    def _infer(self, node: ir.Node) -> Sequence[Inferred]:
        if (dims := apply_rule(node)) is not None:
            indices = [(ir.TensorType(ir.DataType.INT64), dims)] if node.op_type == "MaxPool" else []
            return [(result_type(node), dims), *indices]
        if is_op(node, "Constant") and (tensor := ir.convenience.get_const_tensor(node.outputs[0])):
            return [(ir.TensorType(tensor.dtype), tuple(tensor.shape.numpy()))]
        bodies = subgraphs(node)
        if not bodies:
            return ask_onnx(node, self._model) or self._as_unfused(node)
        if is_op(node, "Loop"):
            return self._loop(node, bodies[0])
        for body in bodies:
            for value in body.inputs:
                set_dims(value, _rank_only(value))
            self._visit_graph(body)
        if is_op(node, "If") and len(bodies) == 2:
            return list(map(_either, bodies[0].outputs, bodies[1].outputs))
        return ()

    def _as_unfused(self, node: ir.Node) -> Sequence[Inferred]:
        """A fused operator of ONNX Runtime gives what its standard form does."""
        if not has_rule(node) or is_standard(node, self._model):
            return ()
        try:
            expansion = expand(node, self._model)
        except FusionError:
            return ()
        self._visit_nodes(expansion.nodes)
        discard(expansion.nodes)
        results = map(expansion.results.get, node.outputs)
        return [(value.type if value else None, dims_of(value)) for value in results]

    def _loop(self, node: ir.Node, body: ir.Graph) -> Sequence[Inferred]:
        for value in body.inputs:
            set_dims(value, _rank_only(value))
        carried = list(zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False))
        for first, current, following in carried:
            if first is not None:
                current.type = current.type or first.type
                set_dims(current, self._carried(first, current, following) or dims_of(current))
        self._visit_graph(body)
        finals = [_either(following, first) for first, _, following in carried]
        return finals + [(value.type, None) for value in body.outputs[1 + len(carried) :]]

    def _carried(self, first: ir.Value, current: ir.Value, following: ir.Value) -> Dims | None:
        """A carried length may change at each turn, unless the body declares it at both ends."""
        shapes = [dims_of(first), self._declared(current), self._declared(following)]
        known = [dims for dims in shapes if dims is not None]
        if len(known) < len(shapes) or len(set(map(len, known))) > 1:
            return None
        return tuple(
            column[0] if len(set(nominal(column))) == 1 else Size() for column in zip(*known, strict=True)
        )

    def _record(
        self, value: ir.Value, kind: ir.TypeProtocol | None, dims: Dims | None, node: ir.Node
    ) -> None:
        if kind is not None and (value.type is None or not value.is_graph_output()):
            if isinstance(kind, ir.TensorType):
                _set_type(value, kind.dtype)
            else:
                value.type = kind
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            return
        if dims is None:
            dims = _rank_only(value) if node.domain == "" else self._declared(value)
        set_dims(value, dims)


def _set_type(value: ir.Value, dtype: ir.DataType) -> None:
    # Values must not share a type: setting a dtype changes it in place.
    kind = value.type
    if kind is None or not isinstance(kind, ir.TensorType) or kind.dtype != dtype:
        value.type = ir.TensorType(dtype)


def _rank_only(value: ir.Value) -> Dims | None:
    is_known = value.shape is not None and isinstance(value.type, ir.TensorType)
    return tuple(Size() for _ in value.shape or ()) if is_known else None


def _either(a: ir.Value, b: ir.Value | None) -> Inferred:
    """What holds of a value that is one of two."""
    return a.type, _common(dims_of(a), dims_of(b))


def _common(a: Dims | None, b: Dims | None) -> Dims | None:
    def pick(this: Dim, that: Dim) -> Dim:
        return this if this == that else Size()

    return None if a is None or b is None or len(a) != len(b) else tuple(map(pick, a, b))
