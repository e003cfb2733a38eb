"""The values that enter and leave the body of a Loop or a Scan, for shape inference."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from fusion.graph.declarations import declared_rank, restate
from fusion.graph.sizes import Dim, Dims, Pattern, Size, common, dims_of, set_dims, shape_of, with_unknowns
from fusion.passes.inference.onnx_inference import Inferred


class _Carried(NamedTuple):
    first: ir.Value | None
    current: ir.Value
    following: ir.Value


class Loop:
    """Its methods take a shape for each carried value."""

    def __init__(self, node: ir.Node, body: ir.Graph) -> None:
        self.body = body
        self._carried = list(map(_Carried, node.inputs[2:], body.inputs[2:], body.outputs[1:]))
        self.stacked = body.outputs[1 + len(self._carried) :]
        """Collected from each turn. A Loop that never turns sizes its results by their declarations."""

    def first_shapes(self) -> list[Pattern | None]:
        return [dims_of(each.first) for each in self._carried]

    def enter(self, shapes: Sequence[Pattern | None]) -> None:
        for (first, current, _), shape in zip(self._carried, shapes, strict=True):
            _feed(current, first, with_unknowns(shape))

    def handed_on(self, shapes: Sequence[Pattern | None]) -> list[Pattern | None]:
        """What the next turn gets of these."""
        return list(map(common, shapes, (dims_of(each.following) for each in self._carried)))

    def leave(self) -> None:
        for each in self._carried:
            restate(each.following)

    def finals(self, shapes: Sequence[Pattern | None]) -> list[Inferred]:
        pairs = zip(self._carried, shapes, strict=True)
        return [(each.current.type, with_unknowns(shape)) for each, shape in pairs]

    def stacks(self) -> Iterator[Inferred]:
        for value in self.stacked:
            dims = dims_of(value)
            yield value.type, None if dims is None else with_unknowns((None,) * (1 + len(dims)))


class Scan(Loop):
    """From opset 9 on; before, it had a batch axis."""

    def __init__(self, node: ir.Node, body: ir.Graph) -> None:
        self.body = body
        count = len(node.inputs) - node.attributes.get_int("num_scan_inputs", 0)
        self._carried = list(map(_Carried, node.inputs[:count], body.inputs, body.outputs))
        self.stacked = body.outputs[count:]
        input_axes = node.attributes.get_ints("scan_input_axes") or [0] * len(node.inputs)
        self._scanned = list(zip(node.inputs[count:], body.inputs[count:], input_axes, strict=False))
        self._output_axes = node.attributes.get_ints("scan_output_axes") or [0] * len(node.outputs)
        self._turns: Dim = Size()

    def enter(self, shapes: Sequence[Pattern | None]) -> None:
        super().enter(shapes)
        for whole, part, axis in self._scanned:
            if dims := list(dims_of(whole) or ()):
                self._turns = dims.pop(axis)
            _feed(part, whole, tuple(dims) if dims_of(whole) else None)

    def leave(self) -> None:
        """ONNX Runtime holds the body to the shapes of its outputs, and needs at least their ranks."""
        for value in self.body.outputs:
            dims = dims_of(value)
            value.shape = shape_of(declared_rank(value) if dims is None else dims)

    def stacks(self) -> Iterator[Inferred]:
        for value, axis in zip(self.stacked, self._output_axes, strict=False):
            if (dims := dims_of(value)) is not None:
                place = axis % (len(dims) + 1)
                dims = (*dims[:place], self._turns, *dims[place:])
            yield value.type, dims


def _feed(parameter: ir.Value, argument: ir.Value | None, dims: Dims | None) -> None:
    if argument is not None:
        parameter.type = parameter.type or argument.type
    set_dims(parameter, dims)
    restate(parameter)
