"""The nodes after a MatMul, Gemm or ConvTranspose that the GEMM's epilogue can do."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.algebra.epilogue import Epilogue
from fusion.fusions.activations import match_activation
from fusion.graph.affine import Affine, Channels, affine_run, narrowed, vanishes
from fusion.graph.editing import Array, constant_tensor, is_op, sole_reader
from fusion.graph.sizes import identical_shape
from fusion.runtime.operators.base import Operator, synthetic


class Columns(Channels):
    """Channels on the last axis, where a matrix product has them."""

    def read(self, value: ir.Value | None) -> Array | None:
        tensor = constant_tensor(value)
        if tensor is None or len(tensor.shape) > self.rank:
            return None
        last = (1, *tensor.shape.numpy())[-1]
        if last not in (1, self.count) or tensor.size != last:
            return None
        return np.full(self.count, tensor.numpy().reshape(-1), np.float64)


class Tail:
    """An epilogue that grows along the readers of `result`."""

    def __init__(
        self, result: ir.Value, operands: dict[str, ir.Value], weights: tuple[float, ...] = ()
    ) -> None:
        assert result.dtype is not None
        self.result, self.operands, self._dtype = result, operands, result.dtype
        steps: dict[str, Any] = dict.fromkeys(operands, True)
        self.epilogue = Epilogue(**steps, parameters=weights, is_weighted=bool(weights))
        self.nodes: list[ir.Node] = []

    @np.errstate(all="ignore")  # A fold that overflows is left out.
    def grow(self, channels: Channels, available: Collection[ir.Node], *, addends: bool) -> list[ir.Node]:
        """Returns the nodes that it took, all of them `available`."""
        if self.epilogue.is_weighted:
            return []
        self._take_bias(channels, available)
        if addends:
            self._take_addend("z", available)
        match = match_activation(self.result, channels, self._dtype)
        if match and all(node in available for node in match.nodes):
            slope = (
                {} if match.slope is None else {"slope": synthetic(match.slope.astype(self._dtype.numpy()))}
            )
            self._take(match.nodes, slope, activation=match.name, parameters=match.parameters)
        self._take_scale_and_shift(channels, available)
        if addends:
            self._take_addend("residual", available)
        return self.nodes

    def _take(self, nodes: Sequence[ir.Node], operands: dict[str, ir.Value], **steps: Any) -> None:
        self.nodes += nodes
        self.result = nodes[-1].outputs[0]
        self.operands |= operands
        self.epilogue = replace(self.epilogue, **steps)

    def _affine(self, channels: Channels, available: Collection[ir.Node]) -> list[tuple[ir.Node, Affine]]:
        run = []
        for node, affine in affine_run(self.result, channels):
            is_across = (
                is_op(node, "BatchNormalization") and isinstance(channels, Columns) and channels.rank != 2
            )
            if is_across or node not in available:
                break
            run.append((node, affine))
        return run

    def _take_bias(self, channels: Channels, available: Collection[ir.Node]) -> None:
        for node, affine in self._affine(channels, available)[:1]:
            bias = narrowed(affine.shift, self._dtype)
            if bias is not None and not affine.scales and not self.epilogue.bias:
                self._take([node], {"bias": synthetic(bias)}, bias=True)

    def _take_scale_and_shift(self, channels: Channels, available: Collection[ir.Node]) -> None:
        if run := self._affine(channels, available):
            affine = run[-1][1]
            scale, shift = narrowed(affine.scale, self._dtype), narrowed(affine.shift, self._dtype)
            if scale is not None and shift is not None and not vanishes(affine.scale, self._dtype):
                operands = {"scale": synthetic(scale), "shift": synthetic(shift)}
                self._take([node for node, _ in run], operands, scale=True, shift=True)

    def _take_addend(self, role: str, available: Collection[ir.Node]) -> None:
        node = sole_reader(self.result)
        if node is None or node not in available or role in self.operands:
            return
        if is_op(node, "Add", "Sum") and len(node.inputs) == 2:
            addend = node.inputs[1] if node.inputs[0] is self.result else node.inputs[0]
            if addend is not None and identical_shape(addend, self.result):
                self._take([node], {role: addend}, **{role: True})


class TailedOperator(Operator):
    """A product of the node's first two inputs, and its tail."""

    fills_result = False
    tail: Tail

    @property
    def inputs(self) -> Sequence[ir.Value | None]:
        return [*self.node.inputs[:2], *self.tail.operands.values()]

    @property
    def outputs(self) -> Sequence[ir.Value]:
        return [self.tail.result]
