"""A chain of elementwise nodes, as one generated kernel."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fusion.algebra.elementwise import ELEMENTWISE, device_code, formula
from fusion.algebra.formula import Variable
from fusion.algebra.problems import Problem
from fusion.algebra.types import FLOATS
from fusion.errors import FusionError, UnsupportedError
from fusion.fusions.protocol import Fusion, Match, Operation, Scope
from fusion.graph.editing import constant, constant_tensor, loose_constant, scalar, settings_of, why_shared
from fusion.graph.emitter import Emitter
from fusion.graph.reading import check_types, dtype_of, known_dims
from fusion.graph.sizes import dims_of
from fusion.graph.wiring import readings
from fusion.kernels.builder import Builder, collapsed, order_like
from fusion.kernels.elementwise import MAX_OPERANDS, MAX_PARAMETERS, ElementwiseKernel
from fusion.kernels.tensor import Tensor, Tensors, broadcast_shape
from fusion.targets import Target

MAX_NODES = 32
_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)


class _Step(NamedTuple):
    op_type: str
    inputs: tuple[Any, ...]
    """`_Input`s as it is read, and their names in a problem. None for one that is absent."""
    settings: tuple[tuple[str, Any], ...]
    dtype: np.dtype[Any]


class _Input(NamedTuple):
    value: ir.Value
    trailing_axes: int = 0
    """Of length 1, added to line it up with the channels."""


_Steps = dict[ir.Value, _Step]


@dataclass(frozen=True)
class PointwiseProblem(Problem):
    kind = "pointwise"
    dtype: str
    operators: tuple[str, ...]
    tensors: tuple[tuple[np.dtype[Any], int], ...]
    """The type and trailing axes of `x0`, `x1`... The other operands are the numbers `p[0]`, `p[1]`..."""
    steps: tuple[_Step, ...]
    """They give `v0`, `v1`..."""

    @property
    def chain(self) -> str:
        return "+".join(self.operators)

    @functools.cached_property
    def compiled(self) -> ElementwiseKernel:
        def spell(step: _Step) -> str:
            inputs = [name and Variable(name) for name in step.inputs]
            code = device_code(formula(step.op_type, inputs, dict(step.settings)))
            return f"widen(convert<f16>({code}))" if (step.op_type, step.dtype) == ("Cast", _HALF) else code

        steps = tuple((step.dtype, spell(step)) for step in self.steps)
        return ElementwiseKernel(self.chain, tuple(dtype for dtype, _ in self.tensors), steps)


class Pointwise(Fusion[PointwiseProblem, ElementwiseKernel]):
    kind = PointwiseProblem.kind
    anchors = frozenset(ELEMENTWISE) - {"GeluTanh"}
    examples = (
        """(float[n, 6, 5] x, float[6, 1] y0, float LOW) => (y) <float two = {2}> {
            s = Sub(x, y0)  p = Pow(s, two)  c = Clip(p, LOW)  m = Less(x, y0)  y = Where(m, c, s) }""",
        """(float[2, 4, 3, 3] x, float[4] G, float[4] B, float[4] M) => (y) <float[4] v = {1, 2, 3, 4}> {
            b = BatchNormalization(x, G, B, M, v)  y = Relu(b) }""",
    )

    def match(self, node: ir.Node, scope: Scope) -> Match[PointwiseProblem] | None:
        """The node, and those before it whose results nothing else reads."""
        nodes, steps = [node], _read(node)
        pending = list(_leaves(steps))
        while pending and len(nodes) < MAX_NODES:
            value = pending.pop().value
            earlier = value.producer()
            if earlier is None or earlier in nodes or earlier in scope.taken or value.is_graph_output():
                continue
            is_private = all(reader in nodes for reader, _ in readings(value))
            if is_private and earlier.domain == "" and earlier.op_type in self.anchors:
                try:
                    steps = _checked(_read(earlier) | steps)
                except FusionError:
                    continue
                nodes.insert(0, earlier)
                pending = list(_leaves(steps))  # All again, since there may be room for more now.
        if len(nodes) == 1:
            return None
        result = node.outputs[0]
        reason = why_shared(result) or f"the {result.consumers()[0].op_type} after it does not fit the chain"
        return Match(reason, [_operation(nodes, steps)])

    def read(self, node: ir.Node) -> Operation[PointwiseProblem]:
        return _operation([node], _read(node))

    def protected(self, node: ir.Node, scope: Scope) -> Sequence[ir.Node]:
        """None: a Cast joins the chain."""
        return ()

    def reference(self, emitter: Emitter, operation: Operation[PointwiseProblem]) -> list[ir.Value]:
        """float16 is computed in float32."""

        def widened(value: ir.Value, dtype: np.dtype[Any]) -> ir.Value:
            return emitter.cast(value, dtype, _SINGLE if dtype == _HALF else dtype)

        values = {name: widened(each, dtype_of(each)) for name, each in operation.operands.items()}
        for index, step in enumerate(operation.problem.steps):
            attributes = ir.convenience.convert_attributes(dict(step.settings))
            y = emitter.op(step.op_type, [*map(values.get, step.inputs)], attributes)
            values[f"v{index}"] = y = widened(y, step.dtype) if step.op_type == "Cast" else y
        return [emitter.cast(y, _SINGLE, _HALF) if step.dtype == _HALF else y]

    def schedules(
        self, problem: PointwiseProblem, target: Target, among: object = ()
    ) -> list[ElementwiseKernel]:
        return [problem.compiled]

    def emit(
        self, builder: Builder, problem: PointwiseProblem, schedule: ElementwiseKernel, tensors: Tensors
    ) -> list[Tensor]:
        given = list(tensors.values())
        pairs = zip(given, problem.tensors, strict=False)
        operands = [each.view(each.shape + (1,) * axes) if axes else each for each, (_, axes) in pairs]
        numbers = given[len(operands) :]
        shape = broadcast_shape(*{each.shape: None for each in (*operands, *numbers)})
        # What repeats in all operands is computed once, so that a mask of keys stays a row.
        operands = [*map(collapsed, operands)]
        distinct = broadcast_shape((1,) * len(shape), *(each.shape for each in operands))
        allocate = builder.result if distinct == shape else Tensor.empty
        y = allocate(distinct, schedule.result, order_like(operands, len(shape)))
        builder.launch(schedule.launch(operands, y, [each.numpy().item() for each in numbers]))
        return [y.broadcast_to(shape)]


def _read(node: ir.Node) -> _Steps:
    check_types(node, ELEMENTWISE[node.op_type].types)
    op_type, result, settings = node.op_type, node.outputs[0], settings_of(node)
    inputs = [_Input(value) if value else None for value in node.inputs]
    if op_type in ("Cast", "CastLike"):
        op_type, inputs, settings = "Cast", inputs[:1], {"to": int(result.dtype or 0)}
    formula(op_type, [Variable("") if each else None for each in inputs], settings)  # Refuses misfits.
    x, *others = (each.value for each in inputs if each)
    if op_type == "BatchNormalization":
        if settings.get("training_mode") or len(node.outputs) > 1:
            raise UnsupportedError("it is in training mode")
        if not settings.get("spatial", 1):
            raise UnsupportedError("its statistics are not per channel")
        axes = max(len(known_dims(x)) - 2, 0)
        if folded := _folded_statistics(others, settings.get("epsilon", 1e-5), axes):
            return _in_turn(x, zip(("Sub", "Mul", "Add"), folded, strict=True), result)
        inputs[1:] = [_Input(each, axes) for each in others]
    power = scalar(others[0]) if op_type == "Pow" else None
    if power in (2, 3) and len(known_dims(others[0])) <= len(dims_of(x) or ()):
        return _in_turn(x, [("Mul", x)] * (int(power) - 1), result)
    kept = tuple(each for each in settings.items() if isinstance(each[1], int | float | str))
    return _checked({result: _Step(op_type, tuple(inputs), kept, dtype_of(result))})


def _folded_statistics(statistics: Sequence[ir.Value], epsilon: float, axes: int) -> list[ir.Value]:
    """The mean, scale and shift of a BatchNormalization, if they are constant."""
    known = [array.astype(np.float64) for value in statistics if (array := constant(value)) is not None]
    if len(known) < len(statistics) or len({each.shape for each in known}) > 1:
        return []
    gamma, beta, mean, variance = (each.reshape(each.shape + (1,) * axes) for each in known)
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + epsilon)
        return [loose_constant(each.astype(_SINGLE)) for each in (mean, scale, beta)]


def _in_turn(x: ir.Value, steps: Iterable[tuple[str, ir.Value]], result: ir.Value) -> _Steps:
    """Binary operators, each of the result so far and another value."""
    *first, last = steps
    found: _Steps = {}
    for (op_type, other), y in zip([*first, last], [*(ir.Value() for _ in first), result], strict=True):
        found[y], x = _Step(op_type, (_Input(x), _Input(other)), (), dtype_of(result)), y
    return found


def _leaves(steps: _Steps) -> dict[_Input, bool]:
    """What the steps read, and whether it is a constant number: an argument, so that kernels are few."""
    inputs = (each for step in steps.values() for each in step.inputs if each and each.value not in steps)
    return {each: _is_number(each.value) for each in inputs}


def _is_number(value: ir.Value) -> bool:
    tensor = constant_tensor(value)
    return tensor is not None and tensor.size == 1 and tensor.dtype.numpy().name in FLOATS


def _checked(steps: _Steps) -> _Steps:
    """If one kernel has room for them."""
    numbers = list(_leaves(steps).values())
    if numbers.count(False) > MAX_OPERANDS or numbers.count(True) > MAX_PARAMETERS:
        raise UnsupportedError(f"it has more than {MAX_OPERANDS} inputs")
    if any(it and it.trailing_axes and it.value in steps for step in steps.values() for it in step.inputs):
        raise UnsupportedError("it would compute statistics for each element")
    return steps


def _operation(nodes: Sequence[ir.Node], steps: _Steps) -> Operation[PointwiseProblem]:
    leaves = _leaves(steps)
    tensors = [each for each, is_number in leaves.items() if not is_number]
    names = {each: f"x{index}" for index, each in enumerate(tensors)}
    names |= {each: f"p[{index}]" for index, each in enumerate(filter(leaves.get, leaves))}
    operands = {name: each.value for each, name in names.items()}
    names |= {_Input(value): f"v{index}" for index, value in enumerate(steps)}
    problem = PointwiseProblem(
        dtype_of(nodes[-1].outputs[0]).name,
        tuple(node.op_type for node in nodes),
        tuple((dtype_of(each.value), each.trailing_axes) for each in tensors),
        tuple(step._replace(inputs=tuple(map(names.get, step.inputs))) for step in steps.values()),
    )
    return Operation(problem, operands, nodes[-1], tuple(nodes))
