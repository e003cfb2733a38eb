"""The values that enter and leave the body of a Loop or a Scan, for shape inference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from fusion.passes.declarations import restate
from fusion.passes.editing import is_op
from fusion.passes.onnx_inference import Inferred
from fusion.passes.sizes import Dims, Pattern, Size, common, dims_of, set_dims, with_unknowns

_FIRST_SCAN_WITHOUT_BATCH = 9


class _Carried(NamedTuple):
    first: ir.Value | None
    current: ir.Value
    following: ir.Value


@dataclass(frozen=True)
class Loop:
    body: ir.Graph
    carried: Sequence[_Carried]
    stacked: Sequence[ir.Value]
    """The body's outputs that are collected over the turns. Runtimes size an empty stack by their shapes."""
    is_scan: bool

    def first_shapes(self) -> list[Pattern | None]:
        return [dims_of(each.first) for each in self.carried]

    def enter(self, shapes: Sequence[Pattern | None]) -> None:
        for (first, current, _), shape in zip(self.carried, shapes, strict=True):
            _feed(current, first, with_unknowns(shape))

    def handed_on(self, shapes: Sequence[Pattern | None]) -> list[Pattern | None]:
        """What the next turn gets of these."""
        return [
            common(shape, dims_of(each.following)) for shape, each in zip(shapes, self.carried, strict=True)
        ]

    def leave(self) -> None:
        # ONNX Runtime wants a shape on each output of a Scan's body, even where none is proven.
        for each in () if self.is_scan else self.carried:
            restate(each.following)

    def results(self, shapes: Sequence[Pattern | None], *, body_is_proven: bool) -> list[Inferred]:
        found = [
            (each.following.type, with_unknowns(shape))
            for each, shape in zip(self.carried, shapes, strict=True)
        ]
        for value in self.stacked:
            dims = dims_of(value) if body_is_proven else None
            found.append((value.type, None if dims is None else tuple(Size() for _ in range(len(dims) + 1))))
        return found


def read(node: ir.Node, body: ir.Graph, opset: int) -> Loop | None:
    """None if it is no loop. The slices that a Scan's body is given get their shapes here."""
    if is_op(node, "Loop"):
        carried = list(map(_Carried, node.inputs[2:], body.inputs[2:], body.outputs[1:]))
        return Loop(body, carried, body.outputs[1 + len(carried) :], is_scan=False)
    if not is_op(node, "Scan") or opset < _FIRST_SCAN_WITHOUT_BATCH:
        return None
    count = len(node.inputs) - node.attributes.get_int("num_scan_inputs", 0)
    axes = node.attributes.get_ints("scan_input_axes") or [0] * len(node.inputs)
    for whole, part, axis in zip(node.inputs[count:], body.inputs[count:], axes, strict=False):
        dims = dims_of(whole)
        _feed(part, whole, (*dims[: axis % len(dims)], *dims[axis % len(dims) + 1 :]) if dims else None)
    carried = list(map(_Carried, node.inputs[:count], body.inputs, body.outputs))
    return Loop(body, carried, body.outputs[count:], is_scan=True)


def _feed(parameter: ir.Value, argument: ir.Value | None, dims: Dims | None) -> None:
    if argument is not None:
        parameter.type = parameter.type or argument.type
    set_dims(parameter, dims)
    restate(parameter)
