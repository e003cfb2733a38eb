"""Attention: two products and the Softmax between them, in a kernel that stores no score."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fusion.algebra.attention import SCORES, AttentionProblem, Step
from fusion.errors import UsageError
from fusion.fusions.attention_nodes import read_attention
from fusion.fusions.protocol import Fusion, Match, Operation, Scope
from fusion.graph.emitter import Emitter
from fusion.graph.evaluation import reshaped
from fusion.graph.reading import dtype_of
from fusion.kernels import attention
from fusion.kernels.attention import AttentionSchedule, Operands
from fusion.kernels.builder import Builder, collapsed
from fusion.kernels.kernel import Launch
from fusion.kernels.matrices import Matrices
from fusion.kernels.tensor import Tensor, Tensors, broadcast_shape, ceil_div, swapped
from fusion.kernels.walk import vector_of
from fusion.targets import Target

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_Shape = tuple[int, ...]


class Attention(Fusion[AttentionProblem, AttentionSchedule]):
    kind = AttentionProblem.kind
    anchors = ("Softmax",)
    examples = (
        """(float[n, h, 2, 16] x, float[n, 2, 16, w] k, float[n, 2, w, 8] v, float[n, 1, 1, w] m) => (y)
            <float scale = {0.25}> { q = Transpose<perm = [0, 2, 1, 3]>(x)  p = MatMul(q, k)
            s = Mul(p, scale)  b = Add(s, m)  a = Softmax<axis = -1>(b)  y = MatMul(a, v) }""",
        """(float[6, 70, 8] q, float[6, 8, 70] k, float[6, 40, 70] v, float[3, 70, 70] B) => (y)
            <int64[4] apart = {2, 3, 70, 70}, int64[3] joined = {6, 70, 70}> { p = MatMul(q, k)
            r = Reshape(p, apart)  b = Add(B, r)  s = Reshape(b, joined)  a = Softmax<axis = 2>(s)
            t = Transpose<perm = [0, 2, 1]>(a)  y = MatMul(v, t) }""",
    )

    def match(self, node: ir.Node, scope: Scope) -> Match[AttentionProblem] | None:
        operation = read_attention(node, scope)
        return Match("the attention ends there", [operation]) if operation else None

    def protected(self, node: ir.Node, scope: Scope) -> Sequence[ir.Node]:
        """None: it takes in the Casts."""
        return ()

    def reference(self, emitter: Emitter, operation: Operation[AttentionProblem]) -> list[ir.Value]:
        """float16 is computed in float32."""
        problem, values = operation.problem, dict(operation.operands)
        for role, value in operation.operands.items():
            if dtype_of(value) == _HALF:
                values[role] = emitter.cast(value, _HALF, _SINGLE)
        product = emitter.op("MatMul", [values["q"], values["k"]])
        x = emitter.op("Mul", [product, emitter.constant(problem.scale, _SINGLE)])
        for step in problem.steps:
            values[SCORES] = x
            inputs = [
                values[it] if isinstance(it, str) else emitter.constant(it, _SINGLE) for it in step.inputs
            ]
            if step.op_type == "Cast":
                x = emitter.cast(emitter.cast(x, _SINGLE, _HALF), _HALF, _SINGLE)
            else:
                x = emitter.op(step.op_type, inputs, [ir.AttrInt64("allowzero", 1)] * step.allows_zero)
        x = emitter.op("Softmax", [x], [ir.AttrInt64("axis", -1)])
        if problem.is_guarded:
            x = emitter.op("Where", [emitter.op("IsNaN", [x]), emitter.constant(0, _SINGLE), x])
        if problem.is_transposed:
            y = emitter.op("Einsum", [values["v"], x], [ir.AttrString("equation", "...dk,...qk->...dq")])
        else:
            y = emitter.op("MatMul", [x, values["v"]])
        return [emitter.cast(y, _SINGLE, np.dtype(problem.dtype))]

    def schedules(
        self, problem: AttentionProblem, target: Target, among: Iterable[AttentionSchedule] = ()
    ) -> list[AttentionSchedule]:
        return attention.schedules(problem, target, among)

    def emit(
        self, builder: Builder, problem: AttentionProblem, schedule: AttentionSchedule, tensors: Tensors
    ) -> list[Tensor]:
        q, k = tensors["q"], _transposed(tensors["k"])
        v = _transposed(tensors["v"]) if problem.is_transposed else tensors["v"]
        shapes = [(*broadcast_shape(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-2])]
        for step in problem.steps:
            shapes.append(_shape_after(step, shapes[-1], tensors))
        *batch, queries, keys = shapes[-1]
        if keys != v.shape[-2]:
            raise UsageError(f"weights of shape {shapes[-1]} do not fit values of shape {v.shape}")
        shape = (*broadcast_shape(batch, v.shape[:-2]), queries, problem.width)
        if 0 in (*shape, keys):
            y = Tensor.constant(np.zeros((), v.dtype)).broadcast_to(shape)
        else:
            y = Tensor.empty(shape, v.dtype)
            _launch(builder, schedule, {**tensors, "k": k, "v": v}, shapes, y)
        return [_transposed(y) if problem.is_transposed else y]


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.permute(swapped(range(tensor.rank)))


def _shape_after(step: Step, shape: _Shape, tensors: Tensors) -> _Shape:
    operands = [tensors[role] for role in _roles(step)]
    if step.op_type != "Reshape":
        return broadcast_shape(shape, *(each.shape for each in operands))
    try:
        if (result := reshaped(shape, operands[0].numpy(), step.allows_zero))[-1] == shape[-1]:
            return result
    except (IndexError, ValueError):
        pass
    raise UsageError(f"scores of shape {shape} cannot be reshaped to {operands[0].numpy().tolist()}")


def _roles(step: Step) -> list[str]:
    return [each for each in step.inputs if isinstance(each, str) and each != SCORES]


def _launch(
    builder: Builder, schedule: AttentionSchedule, tensors: Tensors, shapes: Sequence[_Shape], y: Tensor
) -> None:
    """`shapes` are those of the scores, before the steps and after each."""
    problem, vector = schedule.problem, vector_of(y.dtype)
    changes = list(zip(problem.steps, shapes, shapes[1:], strict=False))
    # Where a Reshape deals the queries anew, each is an item of the batch: slow, and right.
    is_by_row = any(step.op_type == "Reshape" and a[-2:] != b[-2:] for step, a, b in changes)
    batch_axes = slice(-1 if is_by_row else -2)
    is_causal = not is_by_row and _is_causal(builder, problem, tensors, shapes[-1])

    def by_query(batch: Matrices) -> Matrices:
        return batch.row_by_row() if is_by_row else batch

    def by_key(batch: Matrices) -> Matrices:
        return replace(batch, starts=batch.starts[..., None]) if is_by_row else batch

    def spread(batches: Iterable[Matrices], shape: _Shape) -> list[Matrices]:
        return [replace(each, starts=np.broadcast_to(each.starts, shape[batch_axes])) for each in batches]

    q, k, v = (_in_vectors(builder, tensors[role], vector) for role in "qkv")
    batches = spread([by_query(q), by_key(k)], shapes[0])
    for step, _, shape in changes:
        if step.op_type == "Reshape":
            batches = [replace(each, starts=each.starts.reshape(shape[batch_axes])) for each in batches]
            continue
        for role in _roles(step):
            mask = tensors[role]
            if is_causal and step is problem.arithmetic[-1]:
                mask = mask.narrow(mask.rank - 2, 0, 1).narrow(mask.rank - 1, 0, 1)  # A key that is seen.
            batches.append(by_query(_as_mask(builder, mask, shape[-1], vector)))
        batches = spread(batches, shape)
    q, k, *masks, v = spread([*batches, by_key(v)], y.shape)

    def launch_into(place: Matrices) -> Launch:
        return schedule.launch(Operands(q, k, v, by_query(place), masks, is_causal))

    builder.launch(launch_into(result := Matrices.of(y)))
    builder.elision.note_writer(
        builder.steps[-1],
        result,
        lambda place: launch_into(place) if place.moves_in_vectors(vector) else None,
    )


def _in_vectors(builder: Builder, tensor: Tensor, vector: int) -> Matrices:
    """Where it lay before any copy, if the kernel can read it there."""
    places = [
        each for each in builder.elision.places_of(Matrices.of(tensor)) if each.moves_in_vectors(vector)
    ]
    return places[-1] if places else Matrices.of(builder.dense(tensor))


def _as_mask(builder: Builder, mask: Tensor, keys: int, vector: int) -> Matrices:
    if not mask.is_constant:
        return list(builder.elision.places_of(Matrices.of(mask)))[-1]
    # The host pads a constant's rows, so that they are read in vectors.
    rows = collapsed(mask)
    rows = rows.broadcast_to((*rows.shape[:-1], keys))
    return Matrices.of(builder.dense(rows, padded_to=ceil_div(keys, vector) * vector))


def _is_causal(builder: Builder, problem: AttentionProblem, tensors: Tensors, scores: _Shape) -> bool:
    """Whether the last step hides each query's later keys, and does nothing else."""
    if not problem.arithmetic or len(roles := _roles(step := problem.arithmetic[-1])) != 1:
        return False
    [role], hidden = roles, -np.inf
    mask = tensors[role]
    sides = {
        Step("Where", (role, SCORES, hidden)): (True, False),
        Step("Where", (role, hidden, SCORES)): (False, True),
        Step("Add", (SCORES, role)): (0, hidden),
        Step("Add", (role, SCORES)): (0, hidden),
    }.get(step)
    if sides is None or not mask.is_constant or mask.shape[-2:] != scores[-2:]:
        return False

    def compare() -> Tensor:
        triangle = np.where(np.tri(scores[-2], scores[-1], dtype=np.bool_), *np.array(sides, mask.dtype))
        return Tensor.constant((collapsed(mask).numpy() == triangle).all())

    return bool(builder.derived(mask, ("is causal", sides), compare).numpy())
