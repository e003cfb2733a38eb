"""Writing formulas as standard ONNX operators that are valid at a given opset."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from fusion.algebra.elementwise import ELEMENTWISE
from fusion.algebra.formula import Call, Term, Variable, calls_in

_FIRST_OPSET_WITH_AXES_AS_INPUT = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13, "ReduceMean": 18}


def at_least_single(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which arithmetic keeps the precision and the range of a float attribute."""
    return dtype if dtype == np.float64 else np.dtype(np.float32)


class Emitter:
    """Collects nodes that are not yet in a graph. Each method returns the value that it computed."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[ir.Node] = []

    def op(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: Iterable[ir.Attr] = ()
    ) -> ir.Value:
        return self.several(op_type, inputs, 1, attributes)[0]

    def several(
        self, op_type: str, inputs: Sequence[ir.Value | None], count: int, attributes: Iterable[ir.Attr] = ()
    ) -> Sequence[ir.Value]:
        self.nodes.append(ir.Node("", op_type, inputs, attributes, num_outputs=count))
        return self.nodes[-1].outputs

    def constant(self, numbers: npt.ArrayLike, dtype: npt.DTypeLike) -> ir.Value:
        with np.errstate(over="ignore"):
            tensor = ir.Tensor(np.array(numbers, dtype))
        return self.op("Constant", [], [ir.AttrTensor("value", tensor)])

    def cast(self, x: ir.Value, given: np.dtype[Any], wanted: np.dtype[Any]) -> ir.Value:
        if given == wanted:
            return x
        return self.op("Cast", [x], [ir.AttrInt64("to", ir.DataType.from_numpy(wanted))])

    def over_axes(self, op_type: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        if self.opset < _FIRST_OPSET_WITH_AXES_AS_INPUT[op_type]:
            return self.op(op_type, [x], [ir.AttrInt64s("axes", axes)])
        return self.op(op_type, [x, self.constant(axes, np.int64)])

    def reshape(self, x: ir.Value, *target: int) -> ir.Value:
        return self.op("Reshape", [x, self.constant(target, np.int64)])

    def transpose(self, x: ir.Value, *axes: int) -> ir.Value:
        return self.op("Transpose", [x], [ir.AttrInt64s("perm", axes)])

    def concat(self, parts: Sequence[ir.Value], axis: int) -> ir.Value:
        return self.op("Concat", parts, [ir.AttrInt64("axis", axis)])

    def slice(self, x: ir.Value, start: int, stop: int, step: int = 1, *, axis: int) -> ir.Value:
        """From opset 10."""
        return self.op("Slice", [x, *(self.constant([each], np.int64) for each in (start, stop, axis, step))])

    def positions(self, x: ir.Value, axis: int) -> ir.Value:
        """0, 1, 2... for each element along the axis."""
        length = self.op("Gather", [self.op("Shape", [x]), self.constant(axis, np.int64)])
        return self.op("Range", [self.constant(0, np.int64), length, self.constant(1, np.int64)])

    def formula(self, term: Term, variables: Mapping[str, ir.Value], dtype: npt.DTypeLike) -> ir.Value:
        """`dtype` is that of the variables, and is given to the formula's numbers."""
        values: dict[Term, ir.Value] = {Variable(name): value for name, value in variables.items()}

        def value_of(each: Any) -> ir.Value:
            if each not in values:
                values[each] = self.constant(each, dtype)
            return values[each]

        for step in calls_in(term):
            inputs, attributes = self._split_arguments(step)
            values[step] = self.op(step.op, [value_of(each) for each in inputs], attributes)
        return value_of(term)

    def _split_arguments(self, step: Call) -> tuple[Sequence[Term], list[ir.Attr]]:
        names = list(ELEMENTWISE[step.op].attributes)
        if step.op == "Clip" and self.opset < 11:
            names = ["min", "max"]
        split = len(step.arguments) - len(names)
        numbers = [each for each in step.arguments[split:] if not isinstance(each, Variable | Call)]
        attributes = [ir.AttrFloat32(name, number) for name, number in zip(names, numbers, strict=True)]
        return step.arguments[:split], attributes
