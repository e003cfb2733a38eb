"""Squeeze-and-excite: the two convolutions after a mean, and the Mul that applies their result."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from fusion.errors import UsageError
from fusion.graph import ops
from fusion.graph.editing import constant_tensor, is_op, sole_reader
from fusion.graph.sizes import dims_of
from fusion.kernels.builder import Builder, as_pixels
from fusion.kernels.excite import Excite
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor
from fusion.runtime.operators.base import Operator
from fusion.runtime.operators.convolution import Convolution
from fusion.targets import Target


class Excitation(Operator):
    def __init__(
        self, scaling: Operator, x: ir.Value, hidden: ops.Convolution, gate: ops.Convolution
    ) -> None:
        super().__init__(scaling.node, scaling.opset)
        self.excite = Excite(hidden.problem, gate.problem)
        self._inputs = {"x": x, "means": hidden.x}
        for name, layer in (("hidden", hidden), ("gate", gate)):
            self._inputs[f"{name}_weights"] = layer.weights
            self._inputs |= {f"{name}_{role}": value for role, value in layer.operands.items()}

    @property
    def inputs(self) -> Sequence[ir.Value]:
        return list(self._inputs.values())

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [self.excite.kernel]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        tensors = {name: each for name, each in zip(self._inputs, inputs, strict=True) if each is not None}
        x, channels = tensors.pop("x"), self.excite.hidden.channels
        if x.rank != 4 or x.shape[1] != channels or tensors["means"].shape != (*x.shape[:2], 1, 1):
            raise UsageError(f"an input of shape {x.shape} does not fit gates for {channels} channels")
        y = builder.result(x.shape, x.dtype)
        if y.size:
            tensors["gate_weights"] = tensors["gate_weights"].permute((1, 0, 2, 3))
            tensors = {name: builder.dense(each) for name, each in tensors.items()}
            x_rows, y_rows = builder.pixels(x, self.excite.vector), as_pixels(y)
            assert y_rows is not None
            builder.launch(self.excite.launch(builder.target, x_rows, y_rows, tensors))
        return [y]


def fuse_excitations(operators: Sequence[Operator]) -> list[Operator]:
    """The operators, with each squeeze-and-excite as one in the place of its Mul."""
    by_node = {operator.node: operator for operator in operators}
    for operator in operators:
        if isinstance(operator, Convolution) and (found := _match(operator.node, by_node)):
            gate_node, excitation = found
            del by_node[operator.node], by_node[gate_node]
            by_node[excitation.node] = excitation
    return list(by_node.values())


def _match(node: ir.Node, by_node: dict[ir.Node, Operator]) -> tuple[ir.Node, Excitation] | None:
    hidden = ops.read_conv(node)
    mean, gate_node = hidden.x.producer(), sole_reader(node.outputs[0])
    if mean is None or not is_op(mean, "GlobalAveragePool", "ReduceMean") or (x := mean.inputs[0]) is None:
        return None
    if gate_node is None or not isinstance(by_node.get(gate_node), Convolution):
        return None
    gate, scaling = ops.read_conv(gate_node), sole_reader(gate_node.outputs[0])
    if scaling is None or scaling not in by_node or not is_op(scaling, "Mul") or x not in scaling.inputs:
        return None
    constants = (hidden.weights, gate.weights, *hidden.operands.values(), *gate.operands.values())
    if any(constant_tensor(value) is None for value in constants) or not _is_one_per_plane(hidden.x, x):
        return None
    excitation = Excitation(by_node[scaling], x, hidden, gate)
    return (gate_node, excitation) if excitation.excite.is_supported else None


def _is_one_per_plane(means: ir.Value, x: ir.Value) -> bool:
    """The kernel is handed the means, so their shape is all that matters of how they were taken."""
    dims = dims_of(x) or ()
    return len(dims) == 4 and dims_of(means) == (*dims[:2], 1, 1)
