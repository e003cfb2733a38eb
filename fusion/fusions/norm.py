"""LayerNorm and RMSNorm, with the Add before them and the Casts around them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from fusion.algebra.problems import Problem
from fusion.algebra.types import FLOATS
from fusion.errors import ModelError, UnsupportedError, UsageError
from fusion.fusions import norm_spellings
from fusion.fusions.protocol import Fusion, Match, Operation, Scope
from fusion.graph.editing import escapee, is_op, loose_constant, sole_reader
from fusion.graph.eligibility import FLOAT_TYPES
from fusion.graph.emitter import Emitter
from fusion.graph.reading import check_types, dtype_of, known_dims, read_inputs, shared_dtype
from fusion.kernels.builder import Builder
from fusion.kernels.row_norm import RowNorm
from fusion.kernels.tensor import Tensor, Tensors, broadcast_shape, stretched
from fusion.targets import Target

_OPERATORS = {True: "LayerNormalization", False: "RMSNormalization"}
"""By whether they take the mean away."""
_SINGLE = np.dtype(np.float32)


@dataclass(frozen=True)
class NormProblem(Problem):
    """sum = x + addend; y = normalized(sum) * scale + bias; moved = y + offset"""

    kind = "norm"
    dtype: str
    is_centred: bool
    axes: range
    """Counted from the back."""
    epsilon: float
    types: tuple[tuple[str, str], ...] = ()
    """Of its operands, `y`, and the `sum` if that is wanted."""
    length: int | None = None
    """Of a row, if that is the last axis and is known."""

    @property
    def results(self) -> list[str]:
        roles = dict(self.types)
        return ["moved"] * ("offset" in roles) + ["y"] + ["sum"] * ("sum" in roles)

    @property
    def chain(self) -> str:
        before, after = (["Add"] * (role in dict(self.types)) for role in ("addend", "offset"))
        return "+".join([*before, _OPERATORS[self.is_centred], *after])

    @functools.cached_property
    def compiled(self) -> RowNorm:
        return RowNorm(_OPERATORS[self.is_centred], self.types, self.epsilon, self.length)


class Norm(Fusion[NormProblem, RowNorm]):
    kind = NormProblem.kind
    anchors = (*_OPERATORS.values(), "Pow", "Sqrt")
    examples = (
        """(float[n, 5, 24] x, float[5, 24] r, float[24] G, float[24] B) => (y, s) {
            s = Add(x, r)  y = LayerNormalization(s, G, B) }""",
        """(float[n, 7, h, w] x, float[7, 1, 1] G) => (y) <float epsilon = {0.001}, float two = {2}> {
            m = ReduceMean<axes = [1]>(x)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean<axes = [1]>(p)
            e = Add(v, epsilon)  r = Sqrt(e)  q = Div(d, r)  y = Mul(G, q) }""",
    )

    def match(self, node: ir.Node, scope: Scope) -> Match[NormProblem] | None:
        cores = [_read_operator(node)] if is_op(node, *_OPERATORS.values()) else _read_spelled(node, scope)
        candidates: list[_Norm | None] = []
        for core in cores:
            alone = _with_casts(core, scope)
            longer = _with_sum(alone, scope)
            candidates += [_with_offset(longer or alone, scope), longer, alone]
        return Match("the norm ends there", [*map(_typed, filter(None, candidates))]) if cores else None

    def protected(self, node: ir.Node, scope: Scope) -> Sequence[ir.Node]:
        """None: its squares stay in float32 for other runtimes, and it takes in the Casts."""
        return ()

    def reference(self, emitter: Emitter, operation: Operation[NormProblem]) -> list[ir.Value]:
        """float16 is computed in float32."""
        problem, types = operation.problem, dict(operation.problem.types)
        values = {role: emitter.cast(it, dtype_of(it), _SINGLE) for role, it in operation.operands.items()}

        def combined(x: ir.Value, op_type: str, role: str) -> ir.Value:
            return emitter.op(op_type, [x, values[role]]) if role in values else x

        y = values["sum"] = combined(values["x"], "Add", "addend")
        if problem.is_centred:
            y = emitter.op("Sub", [y, emitter.over_axes("ReduceMean", y, problem.axes)])
        variance = emitter.over_axes("ReduceMean", emitter.op("Mul", [y, y]), problem.axes)
        deviation = emitter.op(
            "Sqrt", [emitter.op("Add", [variance, emitter.constant(problem.epsilon, _SINGLE)])]
        )
        values["y"] = combined(combined(emitter.op("Div", [y, deviation]), "Mul", "scale"), "Add", "bias")
        values["moved"] = combined(values["y"], "Add", "offset")
        return [
            emitter.cast(values[it], _SINGLE, np.dtype(types.get(it, problem.dtype)))
            for it in problem.results
        ]

    def schedules(self, problem: NormProblem, target: Target, among: object = ()) -> list[RowNorm]:
        return [problem.compiled]

    def emit(
        self, builder: Builder, problem: NormProblem, schedule: RowNorm, tensors: Tensors
    ) -> list[Tensor]:
        own = broadcast_shape(*(tensors[role].shape for role in ("x", "addend") if role in tensors))
        shape = broadcast_shape(own, tensors["offset"].shape) if "offset" in tensors else own
        if any(shape[axis] != own[axis] for axis in problem.axes):
            raise UsageError(f"rows of shape {own} do not fit an addend of shape {tensors['offset'].shape}")
        for role in filter(tensors.__contains__, ("scale", "bias")):
            stretched(tensors[role], own)
        axes = range(len(shape) + problem.axes.start, len(shape) + problem.axes.stop)
        results = schedule.emit(builder, tensors, shape, axes, {})
        return [results[role] if role == "moved" else results[role].corner(own) for role in problem.results]


_Norm = Operation[NormProblem]


def _read_operator(node: ir.Node) -> _Norm:
    check_types(node, FLOATS)
    is_centred = is_op(node, "LayerNormalization")
    operands, dtype = read_inputs(node, "x scale", "bias" * is_centred), shared_dtype(node)
    if node.attributes.get_int("stash_type", 1) != ir.DataType.FLOAT:
        raise UnsupportedError("its statistics are not in float32")
    if len(node.outputs) > 1:
        raise UnsupportedError("it also gives its statistics")
    axis, rank = node.attributes.get_int("axis", -1), len(known_dims(operands["x"]))
    if not -rank <= axis < rank:
        raise ModelError(f"its axis is {axis}, for an input of rank {rank}")
    axes, epsilon = range(axis % rank - rank, 0), node.attributes.get_float("epsilon", 1e-5)
    return Operation(NormProblem(dtype.name, is_centred, axes, epsilon), operands, node, (node,))


def _read_spelled(root: ir.Node, scope: Scope) -> list[_Norm]:
    """The longest, and shorter ones: the next norm may take its bias for the Add before that."""
    found = list(norm_spellings.spellings(root, scope)) if norm_spellings.is_root(root) else []
    private = [spelling for spelling, shared in found if shared is None]
    if not private and found and (shared := found[0][1]):
        raise UnsupportedError(f"its inner value {shared.name!r} is also wanted elsewhere")
    return [_as_operation(each, root) for each in private[:3] if each.x is private[0].x]


def _as_operation(spelling: norm_spellings.Spelling, root: ir.Node) -> _Norm:
    x, nodes, axes, is_centred, epsilon, scale, bias = spelling
    lengths = [known_dims(x)[axis] for axis in axes]
    if (None in lengths and len(axes) > 1) or math.prod(filter(None, lengths)) > norm_spellings.MAX_ROW:
        raise UnsupportedError(f"its rows may be longer than {norm_spellings.MAX_ROW}")
    weights = {role: each for role, each in (("scale", scale), ("bias", bias)) if each is not None}
    is_exact = all((each.astype(dtype_of(x)) == each).all() for each in weights.values())
    dtype = dtype_of(x) if is_exact else _SINGLE
    operands = {"x": x} | {role: loose_constant(np.asarray(each, dtype)) for role, each in weights.items()}
    problem = NormProblem(dtype_of(nodes[-1].outputs[0]).name, is_centred, axes, epsilon)
    return Operation(problem, operands, root, nodes)


def _is_cast(node: ir.Node | None, scope: Scope) -> bool:
    return scope.is_free(node, "Cast") and all(
        each is not None and each.dtype in FLOAT_TYPES for each in (*node.inputs, *node.outputs)
    )


def _uncast(value: ir.Value, nodes: Sequence[ir.Node], scope: Scope) -> tuple[ir.Value, list[ir.Node]]:
    """What was widened to give a value, with the Cast if only `nodes` read that."""
    cast, is_private = value.producer(), not value.is_graph_output() and set(value.consumers()) <= set(nodes)
    if cast and _is_cast(cast, scope) and value.dtype == ir.DataType.FLOAT and is_private:
        return read_inputs(cast, "x")["x"], [cast]
    return value, []


def _with_casts(norm: _Norm, scope: Scope) -> _Norm:
    x, before = _uncast(norm.operands["x"], norm.nodes, scope)
    after = [reader] if (reader := sole_reader(norm.nodes[-1].outputs[0])) and _is_cast(reader, scope) else []
    return replace(norm, operands={**norm.operands, "x": x}, nodes=(*before, *norm.nodes, *after))


def _with_sum(norm: _Norm, scope: Scope) -> _Norm | None:
    total, weights = norm.operands["x"], [each for role, each in norm.operands.items() if role != "x"]
    if not scope.is_free(add := total.producer(), "Add", "Sum") or len(add.inputs) != 2:
        return None
    if not all(scope.precedes(each, add) for each in weights):
        return None
    (x, first), (addend, second) = (_uncast(each, [add], scope) for each in read_inputs(add, "a b").values())
    nodes = scope.in_order([*first, *second, add, *norm.nodes])
    wanted = (total,) if escapee(nodes, nodes[-1].outputs) else ()
    return replace(
        norm, operands={**norm.operands, "x": x, "addend": addend}, nodes=nodes, other_results=wanted
    )


def _with_offset(norm: _Norm, scope: Scope) -> _Norm | None:
    """DETR's layers want their input both as it is, and with its positions added."""
    own = norm.nodes[-1].outputs[0]
    casts = [each for each in own.consumers() if _is_cast(each, scope)]
    for term in (own, *(each.outputs[0] for each in casts)):
        for add in (each for each in term.consumers() if scope.is_free(each, "Add")):
            offset, after = add.inputs[add.inputs[0] is term], sole_reader(add.outputs[0])
            last = after if after and _is_cast(after, scope) else add
            nodes, moved = (*norm.nodes, *casts, *dict.fromkeys([add, last])), last.outputs[0]
            # Of y and its Casts, the one in the type of `moved` is the result, and no other is wanted.
            y = next(
                (it for it in (own, *(each.outputs[0] for each in casts)) if it.dtype == moved.dtype), None
            )
            if y is None or escapee(nodes, [moved, y, *norm.other_results]):
                continue
            # What comes before all its nodes cannot depend on the sum.
            is_early = offset is not None and scope.precedes(offset, norm.nodes[0])
            if offset and is_early and all(is_op(each, "MatMul") for each in moved.consumers()):
                operands, results = {**norm.operands, "offset": offset}, (y, *norm.other_results)
                return replace(norm, operands=operands, nodes=nodes, other_results=results)
    return None


def _typed(norm: _Norm) -> _Norm:
    last = norm.nodes[-1].outputs[0]
    values = {**norm.operands, "y": last}
    if len(norm.other_results) > ("offset" in values):
        values["sum"] = norm.other_results[-1]
    for node in norm.nodes:
        check_types(node, FLOATS)
    types = tuple((role, dtype_of(each).name) for role, each in values.items())
    length = known_dims(last)[-1] if norm.problem.axes == range(-1, 0) else None
    return replace(norm, problem=replace(norm.problem, dtype=dtype_of(last).name, types=types, length=length))
