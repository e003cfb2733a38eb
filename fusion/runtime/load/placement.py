"""Which nodes of a graph we can run, and where. It is all known at load, from types and ranks."""

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from fusion.errors import ModelError, UnsupportedError
from fusion.graph.editing import constant_tensor, is_op
from fusion.runtime.load.lowering import Lowering
from fusion.runtime.operators import host_operands, is_view, operator_for
from fusion.runtime.operators.base import Operator
from fusion.runtime.operators.elementwise import fuse_chains
from fusion.runtime.operators.excitation import fuse_excitations
from fusion.runtime.operators.host import OnHost, can_evaluate
from fusion.targets import Target


class Survey:
    """Sorts the nodes of a graph whose shapes have been inferred. Raises `ModelError` for a malformed one."""

    def __init__(self, nodes: Iterable[ir.Node], opset: int, *, merges_convolutions: bool = True) -> None:
        self._nodes, self._opset = list(nodes), opset
        self._merges_convolutions = merges_convolutions  # not if each is to be MIOpen's, or timed apart
        self.refusals: dict[ir.Node, str] = {}
        """The nodes that we cannot run, each with the reason."""
        for node in self._nodes:
            try:
                operator_for(node, opset)
            except UnsupportedError as refusal:
                self.refusals[node] = str(refusal)
            except ModelError as error:
                raise ModelError(f"{node.op_type} node {node.name!r}: {error}") from error
        accepted = [node for node in self._nodes if node not in self.refusals]
        self.on_host = self._host_nodes(self._inputs_behind(accepted))
        """Shape arithmetic, which NumPy does once per plan. It is never refused."""
        self._views = {node for node in accepted if is_view(node)}
        for node in self.on_host:
            self.refusals.pop(node, None)
        self.cuts: dict[ir.Node, list[ir.Value]] = {}
        """Nodes that need on the host what the device or a fallback computes: those values.

        Such a node belongs in a later piece than their producers. They are that piece's `host_inputs`.
        """
        for node in accepted:
            if late := [value for value in host_operands(node) if self._is_computed(value)]:
                self.cuts[node] = late

    def lower(
        self,
        nodes: Sequence[ir.Node],
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        target: Target,
    ) -> Lowering:
        """A piece of the graph, in order, that holds no refused node and straddles no cut."""
        on_device = {node for node in nodes if node not in self.on_host}
        operators: dict[ir.Node, Operator] = {}
        absorbed: set[ir.Node] = set()
        for node in nodes:
            if node not in absorbed:
                operator = self._operator(node)
                followers = operator.absorb(on_device)
                absorbed.update(followers)
                on_device.difference_update(followers)
                operators[followers[-1] if followers else node] = operator
        # An operator runs in the place of its last node, when all that it reads is there.
        ordered = [operators[node] for node in nodes if node in operators]
        ordered = fuse_chains(fuse_excitations(ordered) if self._merges_convolutions else ordered, outputs)
        read_on_host = {value for node in nodes for value in self._host_reads(node)}
        return Lowering(ordered, inputs, outputs, target, read_on_host.intersection(inputs))

    def _operator(self, node: ir.Node) -> Operator:
        # A view of a constant shares its bytes, so that a transposed weight is still packed only once.
        if node in self.on_host and node not in self._views:
            return OnHost(node, self._opset)
        return operator_for(node, self._opset)

    def _host_reads(self, node: ir.Node) -> list[ir.Value]:
        return _values_read(node) if node in self.on_host else host_operands(node)

    def _is_computed(self, value: ir.Value) -> bool:
        return value.producer() is not None and value.producer() not in self.on_host

    def _host_nodes(self, host_inputs: Collection[ir.Value]) -> set[ir.Node]:
        """Those that follow from constants, sizes and `host_inputs` alone."""
        found: set[ir.Node] = set()
        for node in self._nodes:
            if (can_evaluate(node) or (is_view(node) and node not in self.refusals)) and all(
                value in host_inputs or value.producer() in found or constant_tensor(value) is not None
                for value in _values_read(node)
            ):
                found.add(node)
        return found

    def _inputs_behind(self, accepted: Sequence[ir.Node]) -> set[ir.Value]:
        """The graph's inputs that host operands follow from. Never an image: the graph is cut instead."""
        inputs = {value for node in self._nodes for value in _values_read(node) if value.is_graph_input()}
        possible = self._host_nodes(
            {each for each in inputs if each.shape is not None and len(each.shape) < 2}
        )
        pending = [value for node in accepted for value in host_operands(node)]
        needed: set[ir.Value] = set()
        while pending:
            value = pending.pop()
            if value not in needed and (producer := value.producer()) is not None and producer in possible:
                pending += _values_read(producer)
            needed.add(value)
        return needed & inputs


def _values_read(node: ir.Node) -> list[ir.Value]:
    """The inputs whose elements matter, and not only their shape or type."""
    if is_op(node, "Shape", "Size"):
        return []
    return [value for value in node.inputs[: 1 if is_op(node, "CastLike") else None] if value is not None]
