"""Which nodes of a graph we can run, and where. It is all known at load, from types and ranks."""

from collections.abc import Sequence

import onnx_ir as ir

from fusion.errors import ModelError, UnsupportedError
from fusion.graph.editing import opset
from fusion.graph.host import host_nodes, host_operands, values_read
from fusion.runtime.load.lowering import Lowering
from fusion.runtime.operators import is_view, operator_for
from fusion.runtime.operators.base import Operator
from fusion.runtime.operators.fused import Fused
from fusion.runtime.operators.host import OnHost
from fusion.targets import Target


class Placement:
    """Of a model whose shapes have been inferred. Raises `ModelError` for a malformed node."""

    def __init__(self, model: ir.Model, target: Target) -> None:
        self._target = target
        self._operators: dict[ir.Node, Operator | Fused] = {}
        self.on_host = host_nodes(model.graph)
        """Shape arithmetic, which NumPy does once per plan. It is never refused."""
        self.refusals: dict[ir.Node, str] = {}
        """The nodes that we cannot run, each with the reason."""
        self.cuts: dict[ir.Node, list[ir.Value]] = {}
        """Nodes that need on the host what the device or a fallback computes: those values.

        Such a node belongs in a later partition than their producers. They are its `host_inputs`.
        """
        for node in model.graph:
            try:
                operator = operator_for(node, opset(model))
                if isinstance(operator, Fused):
                    operator.kernels(target)
                self._operators[node] = operator
            except UnsupportedError as refusal:
                if node not in self.on_host:
                    self.refusals[node] = str(refusal)
                    continue
            except ModelError as error:
                raise ModelError(f"{node.op_type} node {node.name!r}: {error}") from error
            # A view of a constant shares its bytes, so that a transposed weight is still packed only once.
            if node in self.on_host and not (is_view(node) and node in self._operators):
                self._operators[node] = OnHost(node, opset(model))
            if late := [
                each
                for each in host_operands(node)
                if each.producer() and each.producer() not in self.on_host
            ]:
                self.cuts[node] = late

    def lower(
        self, nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
    ) -> Lowering:
        """A part of the graph, in order, that holds no refused node and straddles no cut."""
        reads = (values_read(node) if node in self.on_host else host_operands(node) for node in nodes)
        on_host = set[ir.Value]().union(*reads)
        operators = [self._operators[node] for node in nodes]
        return Lowering(operators, inputs, outputs, self._target, on_host.intersection(inputs))
