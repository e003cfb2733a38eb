"""The extent of every value in a model, worked out from its inputs and constants."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from fusion.graph.editing import is_op, subgraphs
from fusion.passes.precision import extent
from fusion.passes.precision.constants import has_references, measure, stored
from fusion.passes.precision.extent import Extent
from fusion.passes.precision.operators import ARITHMETIC, RECTIFIERS, is_layer
from fusion.passes.precision.range_rules import extent_of_result, extent_of_type, setting


class Ranges:
    def __init__(self, model: ir.Model) -> None:
        self.origins: dict[ir.Value, ir.Node] = {}
        """For each computed value that does not fit, the node at which the range was left."""
        self.learned: set[ir.Value] = set()
        """The values that a layer has had a part in."""
        self.sources: defaultdict[ir.Value, set[ir.Value]] = defaultdict(set)
        """What a value stands for on the other side of the border of a body or a function."""
        self._model = model
        self._extents: dict[ir.Value, Extent] = {}
        self._widening: set[ir.Graph] = set()
        self._visit(model.graph)

    def __getitem__(self, value: ir.Value) -> Extent:
        if value not in self._extents:
            self._extents[value] = _extent_of_source(value)
        return self._extents[value]

    def _visit(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            function = None if is_layer(node) else self._model.functions.get(node.op_identifier())
            if function is not None:
                self._call(node, function)
            elif is_op(node, "If"):
                self._branch(node)
            elif is_op(node, "Loop", "Scan", "SequenceMap"):
                for body in subgraphs(node):
                    self._loop(node, body)
            elif not is_op(node, "Constant"):
                for body in subgraphs(node):
                    self._visit(body)
                self._compute(node)

    def _compute(self, node: ir.Node) -> None:
        inputs = [value for value in node.inputs if value is not None]
        is_learned = is_layer(node) or not self.learned.isdisjoint(inputs)
        result = extent_of_result(node, [self[each] if each else None for each in node.inputs]).computed()
        if result.is_position and is_learned and is_op(node, *RECTIFIERS):
            # Positions that were weighted and activated are features like any others.
            result = Extent(low=result.low)
        for value in node.outputs:
            self._record(value, result, inputs, node)
            # Any further output is another part, or holds indices or statistics.
            result = result.unrelated() if is_op(node, "Split") else result.unrelated().unproven()
        if is_learned and not is_op(node, "Shape", "Size"):
            self.learned.update(node.outputs)

    def _record(self, value: ir.Value, found: Extent, inputs: Sequence[ir.Value], node: ir.Node) -> None:
        if value.dtype is not None and not value.dtype.is_floating_point() and not found.is_bounded:
            of_type = extent_of_type(value.dtype)
            found = of_type if of_type.is_bounded else of_type.between(found.low, found.high)
        self._extents[value] = found
        if not found.fits:
            # Indices beside the data, as in a Gather, are not to blame.
            data = [each for each in inputs if each.dtype == value.dtype] or inputs
            self.origins[value] = next((self.origins[each] for each in data if each in self.origins), node)

    def _bind(self, value: ir.Value, sources: Sequence[ir.Value | None], node: ir.Node) -> None:
        if given := [each for each in sources if each is not None]:
            self._record(value, extent.either([self[each] for each in given]), given, node)
            self.sources[value].update(given)
            if not self.learned.isdisjoint(given):
                self.learned.add(value)

    def _call(self, node: ir.Node, function: ir.Function) -> None:
        for parameter, argument in zip(function.inputs, node.inputs, strict=False):
            self._bind(parameter, [argument], node)
        self._visit(function)
        for output, result in zip(node.outputs, function.outputs, strict=False):
            self._bind(output, [result], node)

    def _branch(self, node: ir.Node) -> None:
        branches = subgraphs(node)
        for branch in branches:
            self._visit(branch)
        for output, *results in zip(node.outputs, *(each.outputs for each in branches), strict=False):
            self._bind(output, results, node)

    def _loop(self, node: ir.Node, body: ir.Graph) -> None:
        parameters, results = body.inputs[:], body.outputs[:]
        if node.op_type == "Loop":
            parameters, results = parameters[2:], results[1:]
        for parameter, argument in zip(reversed(parameters), reversed(node.inputs), strict=False):
            self._bind(parameter, [argument], node)
        scanned = len(parameters) if node.op_type == "SequenceMap" else setting(node, "num_scan_inputs", 0)
        carried = dict(zip(parameters[: len(parameters) - int(scanned)], results, strict=False))
        self._turn(node, body, carried)
        for output, result in zip(node.outputs, results, strict=False):
            self._bind(output, [result], node)
        for output, (state, result) in zip(node.outputs, carried.items(), strict=False):
            self._bind(output, [state, result], node)
            self.sources[state].add(result)
            if any(result in each.outputs and is_op(each, *ARITHMETIC) for each in state.consumers()):
                # A sum or a product over all turns.
                self._record(output, extent.unlimited(), [], node)

    def _turn(self, node: ir.Node, body: ir.Graph, carried: Mapping[ir.Value, ir.Value]) -> None:
        """One turn stands for all, unless it widens what it carries. Then the next starts from no limit."""
        for state in carried:
            is_ordinary = self[state].fits and body not in self._widening
            self._record(state, Extent() if is_ordinary else extent.unlimited(), [], node)
        self._visit(body)
        widens = any(self[state].fits and not self[result].fits for state, result in carried.items())
        if widens and body not in self._widening:
            self._widening.add(body)
            self._turn(node, body, carried)


def _extent_of_source(value: ir.Value) -> Extent:
    """Of an input or a constant."""
    if (numbers := stored(value)) is not None:
        return measure(numbers).unproven() if value.is_graph_input() else measure(numbers)
    # A Constant that takes its value from the call of its function may be anything.
    node = value.producer()
    return extent.unlimited() if node is not None and has_references(node) else extent_of_type(value.dtype)
