"""Shape inference: one walk through the graph, in which each unknown length is a `Size`.

It starts from the model's inputs alone, and corrects what the file declares of other values.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from fusion.errors import FusionError, ModelError
from fusion.graph.contents import infer_contents
from fusion.graph.declarations import correct, declared_rank, declared_shape, length_of, restate, symbol_of
from fusion.graph.editing import Names, NodeRewrite, is_foreign, is_op, label, subgraphs, walk
from fusion.graph.sizes import Dim, Dims, Pattern, Size, common, dims_of, set_dims, shape_of, with_unknowns
from fusion.passes.inference.loops import Loop, Scan
from fusion.passes.inference.onnx_inference import ELEMENT_RANK, Inferred, ask_onnx
from fusion.passes.inference.onnxruntime_inference import ask_onnxruntime
from fusion.passes.inference.shape_rules import apply_rule, result_type
from fusion.passes.inference.written_ranks import as_written
from fusion.passes.simplify.fold_branches import taken_branch
from fusion.passes.simplify.inline_functions import copy_body
from fusion.passes.unfuse.expansions import discard, expand, has_rule
from fusion.passes.unfuse.nonstandard import is_standard

_ANY_RANK = ("ConstantOfShape", "Expand", "If", "Loop", "Reshape", "Scan", "Squeeze")
"""The ranks of their inputs do not settle those of their outputs."""
_MAX_GUESSES = 4
"""At what a Loop keeps of its shapes. Each is a walk through its body, so a nested one gets half as many."""


def infer_shapes(model: ir.Model, rewrite: NodeRewrite | None = None) -> None:
    """Put a type and a shape on every value for which they can be known. Reads no large weights.

    `rewrite` is offered each node on the way, so that the nodes after it are inferred from its result.
    """
    named: dict[str, Size] = {}

    def given(dim: int | ir.SymbolicDim) -> Dim:
        if name := symbol_of(dim):
            return Size(name, named.setdefault(name, Size()))
        return Size() if (length := length_of(dim)) is None else length

    for value in model.graph.inputs:
        declared = declared_shape(value)
        set_dims(value, None if declared is None else tuple(map(given, declared)))
    _Walk(model, Names(model), named, model.opset_imports, model.functions, rewrite).visit(model.graph)
    for function in model.functions.values():
        _forget_lengths_in_bodies(function)


@dataclass(frozen=True)
class _Walk:
    model: ir.Model
    names: Names
    named: Mapping[str, Size]
    """The nominal lengths of the model's inputs."""
    opsets: Mapping[str, int]
    functions: Mapping[ir.OperatorIdentifier, ir.Function]
    """Those that it looks into."""
    rewrite: NodeRewrite | None
    guesses: int = 0
    """The Loops around it whose shapes may turn out false. If there are any, another walk follows."""

    def visit(self, graph: ir.Graph) -> None:
        for value in graph.initializers.data.values():
            tensor = value.const_value
            if tensor is not None and not value.is_graph_input() and not value.is_graph_output():
                _set_type(value, tensor.dtype)
                if value.shape != tensor.shape:
                    value.shape = ir.Shape(tensor.shape.numpy())
        if not self.guesses:
            for value in graph.inputs:
                correct(value)
        for node in graph:
            self._visit_node(node)
        if not self.guesses:
            for value in graph.outputs:
                # ONNX's inference would carry a stale number on to the readers.
                correct(value, drop_unproven=bool(value.uses()) and not is_foreign(value.producer()))

    def _visit_node(self, node: ir.Node) -> None:
        # An If that is folded leaves its branch to be visited in its place, and the other not at all.
        if self.rewrite and node.op_type == "If" and self.rewrite(node):
            return
        self._infer(node)
        while self.rewrite and self.rewrite(node) and node.graph is not None:
            self._infer(node)

    def _infer(self, node: ir.Node) -> None:
        try:
            found = self._results(node)
            for index, output in enumerate(node.outputs):
                self._record(output, *(found[index] if index < len(found) else (None, None)), node=node)
            infer_contents(node)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            # Nothing has held the node against its schema: that would cost more than inference.
            raise ModelError(f"{node.op_type} {label(node)!r} is malformed: {error}") from error

    def _results(self, node: ir.Node) -> Sequence[Inferred]:
        if (dims := apply_rule(node)) is not None:
            indices = [(ir.TensorType(ir.DataType.INT64), dims)] if node.op_type == "MaxPool" else []
            return [(result_type(node), dims), *indices]
        if is_op(node, "Constant") and (tensor := ir.convenience.get_const_tensor(node.outputs[0])):
            return [(ir.TensorType(tensor.dtype), tuple(tensor.shape.numpy()))]
        if bodies := subgraphs(node):
            return self._with_bodies(node, bodies)
        if (function := self.functions.get(node.op_identifier())) is not None:
            # Calls within calls stay unknown, since their number may double at each level.
            inside = replace(self, opsets=function.opset_imports, functions={}, rewrite=None)
            return inside._stand_ins(*copy_body(node, function, self.names))
        found = ask_onnx(node, self.opsets.get(node.domain, 0)) or self._as_unfused(node)
        if not any(kind for kind, _ in found) and not all(map(_is_declared, node.outputs)):
            found = ask_onnxruntime(node, self.opsets) or found
        return [
            (kind, as_written(node, at) if dims is None else dims) for at, (kind, dims) in enumerate(found)
        ]

    def _as_unfused(self, node: ir.Node) -> Sequence[Inferred]:
        """A fused operator of ONNX Runtime gives what its standard form does."""
        if not has_rule(node) or is_standard(node, self.model):
            return ()
        try:
            expansion = expand(node, self.model)
        except FusionError:
            return ()
        return self._stand_ins(expansion.nodes, map(expansion.results.get, node.outputs))

    def _stand_ins(self, nodes: Sequence[ir.Node], results: Iterable[ir.Value | None]) -> list[Inferred]:
        """Of nodes that were made only to be asked."""
        for node in nodes:
            self._infer(node)
        discard(nodes)
        return [(value.type if value else None, dims_of(value)) for value in results]

    def _with_bodies(self, node: ir.Node, bodies: Sequence[ir.Graph]) -> Sequence[Inferred]:
        for body in bodies:
            for value in body.inputs:
                set_dims(value, declared_rank(value))
        if is_op(node, "Loop"):
            loop = Loop(node, bodies[0])
            return self._loop(loop, self._kept_by(loop))
        if is_op(node, "Scan") and self.opsets.get("", 0) >= 9:
            scan = Scan(node, bodies[0])
            return self._loop(scan, scan.first_shapes())  # Its state keeps its shape by definition.
        for body in bodies:
            self.visit(body)
        if not is_op(node, "If") or len(bodies) != 2:
            return ()
        for value in (*bodies[0].outputs, *bodies[1].outputs):
            restate(value)
        taken = taken_branch(node)
        return list(map(_either, (taken or bodies[0]).outputs, (taken or bodies[1]).outputs))

    def _loop(self, loop: Loop, kept: Sequence[Pattern | None]) -> Sequence[Inferred]:
        if self.guesses:
            return loop.finals(kept)
        loop.enter(kept)
        self.visit(loop.body)
        loop.leave()
        return [*loop.finals(kept), *loop.stacks()]

    def _kept_by(self, loop: Loop) -> list[Pattern | None]:
        """By induction: a carried length is kept if the body, given that length, hands it on."""
        guesser = replace(self, rewrite=None, guesses=self.guesses + 1)
        kept = loop.first_shapes()
        for _ in range(max(_MAX_GUESSES >> self.guesses, 1)):
            loop.enter(kept)
            guesser.visit(loop.body)
            guessed, kept = kept, loop.handed_on(kept)
            if kept == guessed:
                return kept
        return [None] * len(kept)

    def _record(
        self, value: ir.Value, kind: ir.TypeProtocol | None, dims: Dims | None, node: ir.Node
    ) -> None:
        if kind is not None and (value.type is None or not value.is_graph_output()):
            if isinstance(kind, ir.TensorType):
                _set_type(value, kind.dtype)
            else:
                value.type = kind
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            set_dims(value, None)
            value.meta[ELEMENT_RANK] = None if dims is None else len(dims)
        elif dims is not None:
            set_dims(value, dims)
        elif is_foreign(node):
            # The declaration stays, since no other tool could work it out either.
            set_dims(value, self._hinted(value), keep_declared=True)
            correct(value)
        else:
            set_dims(value, declared_rank(value) if _has_one_rank(node) else None)

    def _hinted(self, value: ir.Value) -> Dims | None:
        def hint(dim: int | ir.SymbolicDim) -> Size:
            name = symbol_of(dim) or ""
            return Size(name, self.named[name]) if name in self.named else Size(nominal=length_of(dim))

        declared = declared_shape(value)
        return None if declared is None else tuple(map(hint, declared))


def _forget_lengths_in_bodies(function: ir.Function) -> None:
    """Runtimes hold them against each call, of whose sizes a fold may have revealed more."""
    for node in walk(function):
        for body in subgraphs(node) if is_op(node, "If", "Loop", "Scan") else ():
            stacked = Loop(node, body).stacked if is_op(node, "Loop") else ()
            results = (value for each in body if not is_foreign(each) for value in each.outputs)
            for value in {*body.inputs, *results}.difference(stacked):
                value.shape = shape_of(declared_rank(value))


def _set_type(value: ir.Value, dtype: ir.DataType) -> None:
    # Values must not share a type: setting a dtype changes it in place.
    kind = value.type
    if kind is None or not isinstance(kind, ir.TensorType) or kind.dtype != dtype:
        value.type = ir.TensorType(dtype)


def _is_declared(value: ir.Value) -> bool:
    """With its type and its rank, unless it is an output that the node does not give."""
    return value.name == "" or declared_shape(value) is not None


def _has_one_rank(node: ir.Node) -> bool:
    """Whether its results have the same rank in every run, so that a declared one cannot be stale."""
    tensors = (value for value in node.inputs if value and isinstance(value.type, ir.TensorType | None))
    return node.op_type not in _ANY_RANK and all(dims_of(value) is not None for value in tensors)


def _either(a: ir.Value, b: ir.Value) -> Inferred:
    """What holds of a value that is one of two."""
    return a.type, with_unknowns(common(dims_of(a), dims_of(b)))
