"""Follow the result of any layer for as long as an `Epilogue` can say what happens to it."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic

import onnx_ir as ir

from fusion.algebra.epilogue import CHANNEL_OPERANDS, Epilogue
from fusion.fusions.activations import match_activation
from fusion.fusions.protocol import Match, Operation, P
from fusion.graph.affine import Channels, affine_run, may_start_run, narrowed, vanishes
from fusion.graph.editing import constant_tensor, is_op, loose_constant, sole_reader, why_shared
from fusion.graph.emitter import Emitter
from fusion.graph.sizes import same_shape


def match_epilogue(layer: Operation[P], channels: Channels, *, with_bias: bool = False) -> Match[P]:
    """Whether or not a kernel executes it. `with_bias` is for a layer that no pass folds a bias into."""
    chain = _Chain(layer, channels)
    if with_bias:
        chain.take_bias()
    chain.take_addend("z")
    chain.take_activation()
    chain.take_scale_and_shift()
    chain.take_addend("residual")
    return Match(chain.reason(), chain.prefixes[:0:-1], layer, chain.activation)


def write_epilogue(
    emitter: Emitter, x: ir.Value, epilogue: Epilogue, operands: Mapping[str, ir.Value], dtype: str, rank: int
) -> ir.Value:
    """As standard operators, for a result that has `rank` axes after its channels."""
    variables = {"x": x}
    for name in epilogue.operands:
        variables[name] = operands[name]
        if name in CHANNEL_OPERANDS and rank:
            # [M] as [M, 1, 1], which broadcasts over the output.
            variables[name] = emitter.over_axes("Unsqueeze", operands[name], list(range(1, rank + 1)))
    return emitter.formula(epilogue.formula(), variables, dtype)


class _Chain(Generic[P]):
    """Each `take` adds a step, after which the chain may be cut, or notes what keeps it from doing so."""

    def __init__(self, layer: Operation[P], channels: Channels) -> None:
        self.prefixes, self._channels = [layer], channels
        self._result = layer.nodes[-1].outputs[0]
        self._dtype = ir.DataType.FLOAT16 if layer.problem.dtype == "float16" else ir.DataType.FLOAT
        self.activation: Sequence[ir.Node] = ()
        self._obstacle: str | None = None

    def reason(self) -> str:
        if reason := why_shared(self._result) or self._obstacle:
            return reason
        return f"the {self._result.consumers()[0].op_type} after it does not fit the epilogue"

    def take_bias(self) -> None:
        for node, affine in affine_run(self._result, self._channels)[:1]:
            bias = narrowed(affine.shift, self._dtype)
            if bias is not None and not affine.scales and "bias" not in self.prefixes[-1].operands:
                self._extend([node], {"bias": loose_constant(bias)}, bias=True)

    def take_addend(self, role: str) -> None:
        # With one reader, the addend is neither this value nor computed from it.
        node = sole_reader(self._result)
        if node is None or not is_op(node, "Add", "Sum") or len(node.inputs) != 2:
            return
        addend = node.inputs[1] if node.inputs[0] is self._result else node.inputs[0]
        if addend is None or not same_shape(addend, self._result):
            subject = f"the addend of the {node.op_type} after it"
            self._obstacle = f"{subject} is not known to have the output's shape"
        elif role not in self.prefixes[-1].operands:
            self._extend([node], {role: addend}, **{role: True})

    def take_activation(self) -> None:
        if found := match_activation(self._result, self._channels, self._dtype):
            slope = {} if found.slope is None else {"slope": loose_constant(found.slope)}
            self._extend(found.nodes, slope, activation=found.name, parameters=found.parameters)
            self.activation = found.nodes
        elif (
            (node := sole_reader(self._result))
            and is_op(node, "Clip", "PRelu")
            and any(each and not constant_tensor(each) for each in node.inputs[1:])
        ):
            self._obstacle = f"the {node.op_type} after it has an operand that is not constant"

    def take_scale_and_shift(self) -> None:
        run = affine_run(self._result, self._channels) if may_start_run(self._result) else []
        if not run:
            return
        _, affine = run[-1]
        scale, shift = narrowed(affine.scale, self._dtype), narrowed(affine.shift, self._dtype)
        if scale is None or shift is None or vanishes(affine.scale, self._dtype):
            return
        operands = {"scale": loose_constant(scale)} if affine.scales else {}
        if affine.shifts or not operands:
            operands["shift"] = loose_constant(shift)
        self._extend((node for node, _ in run), operands, **dict.fromkeys(operands, True))

    def _extend(self, nodes: Iterable[ir.Node], operands: Mapping[str, ir.Value], **steps: Any) -> None:
        last = self.prefixes[-1]
        problem, nodes = _extended(last.problem, **steps), (*last.nodes, *nodes)
        self.prefixes.append(Operation(problem, {**last.operands, **operands}, last.anchor, nodes))
        self._result, self._obstacle = nodes[-1].outputs[0], None


@functools.lru_cache(maxsize=1024)
def _extended(problem: Any, **steps: Any) -> Any:
    return replace(problem, epilogue=replace(problem.epilogue, **steps))
