"""Which float32 values of a model would overflow float16 on some inputs.

The model itself is made to count such numbers, so that one run serves and no value is fetched.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from fusion.files.loading import copy_model
from fusion.graph.editing import Array, Names, is_op, opset, subgraphs
from fusion.graph.emitter import Emitter
from fusion.verify.trial import first_good_run

_LIMIT = 0.98 * float(np.finfo(np.float16).max)
"""Rounding on the way may take a value this large over the edge."""
_FULL = ir.DataType.FLOAT


def find_overflows(model: ir.Model, given: Mapping[str, Array]) -> set[str]:
    """By name, also inside If, Loop and Scan. Needs inferred types."""
    probed = copy_model(model)
    names, counts = _Prober(probed).probe(probed.graph)
    probed.graph.outputs.append(counts)
    _, results = first_good_run(probed, probed.graph, given, "look for overflows")
    return {name for name, count in zip(names, results[str(counts.name)], strict=True) if count > 0}


class _Prober:
    def __init__(self, model: ir.Model) -> None:
        self._names = Names(model)
        self._opset = opset(model)

    def probe(self, graph: ir.Graph) -> tuple[list[str], ir.Value]:
        """The values of a graph and its bodies, and a vector that is positive for those that overflow."""
        emit = Emitter(self._opset)
        limit, infinity = emit.constant(_LIMIT, np.float32), emit.constant(np.inf, np.float32)
        vector = emit.constant([1], np.int64)
        # The first entry stands for nothing, and keeps the vector from being empty.
        names, counts = [""], [emit.constant([0], np.float32)]
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            if value.name and isinstance(value.type, ir.TensorType) and value.dtype == _FULL:
                size = emit.op("Abs", [value])
                is_large, is_finite = emit.op("Greater", [size, limit]), emit.op("Less", [size, infinity])
                ones = emit.op("Cast", [emit.op("And", [is_large, is_finite])], [ir.AttrInt64("to", _FULL)])
                names.append(value.name)
                counts.append(emit.op("Reshape", [emit.op("ReduceSum", [ones]), vector]))
        for node in graph:
            if is_op(node, "If", "Loop", "Scan"):
                inner, found = self._branches(node) if node.op_type == "If" else self._loop(node, emit)
                names += inner
                counts.append(found)
        return names, self._finish(graph, emit, counts, len(names))

    def _branches(self, node: ir.Node) -> tuple[list[str], ir.Value]:
        """Each branch gives its own counts, and zeros for the other's."""
        probed = {branch: self.probe(branch) for branch in subgraphs(node)}
        names = [name for inner, _ in probed.values() for name in inner]
        for branch in probed:
            emit = Emitter(self._opset)
            parts = [
                counts if each is branch else emit.constant(np.zeros(len(inner)), np.float32)
                for each, (inner, counts) in probed.items()
            ]
            branch.outputs.append(self._finish(branch, emit, parts, len(names)))
        return names, self._add_output(node)

    def _loop(self, node: ir.Node, emit: Emitter) -> tuple[list[str], ir.Value]:
        """The counts become one more scanned output, with a row for each turn."""
        [body] = subgraphs(node)
        names, counts = self.probe(body)
        body.outputs.append(counts)
        for name in ("scan_output_axes", "scan_output_directions"):
            if (settings := node.attributes.get_ints(name)) is not None:
                node.attributes.add(ir.AttrInt64s(name, [*settings, 0]))
        rows = emit.op("Reshape", [self._add_output(node), emit.constant([-1, len(names)], np.int64)])
        # A loop may take no turn.
        zeros = emit.constant([[0] * len(names)], np.float32)
        means = emit.over_axes("ReduceMean", emit.op("Concat", [rows, zeros], [ir.AttrInt64("axis", 0)]), [0])
        return names, emit.op("Reshape", [means, emit.constant([-1], np.int64)])

    def _add_output(self, node: ir.Node) -> ir.Value:
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = self._names.fresh("overflows")
        return node.outputs[-1]

    def _finish(self, graph: ir.Graph, emit: Emitter, parts: list[ir.Value], length: int) -> ir.Value:
        counts = emit.op("Concat", parts, [ir.AttrInt64("axis", 0)])
        counts.type, counts.shape = ir.TensorType(_FULL), ir.Shape([length])
        for node in emit.nodes:
            node.name = node.outputs[0].name = self._names.fresh("overflows")
        graph.extend(emit.nodes)
        return counts
