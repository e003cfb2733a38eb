"""MatMul or Gemm, and its epilogue, on the implicit GEMM."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.algebra.epilogue import Epilogue
from fusion.algebra.problems import ConvProblem
from fusion.errors import UsageError
from fusion.fusions.epilogues import write_epilogue
from fusion.fusions.matmul_nodes import MatMulProblem, Product, match_product, read_product
from fusion.fusions.matmul_siblings import joined
from fusion.fusions.protocol import Fusion, Match, Scope
from fusion.graph.emitter import Emitter
from fusion.graph.evaluation import reshaped
from fusion.graph.reading import known_dims
from fusion.kernels import conv
from fusion.kernels.builder import Builder
from fusion.kernels.conv import ConvSchedule, Schedules
from fusion.kernels.tensor import Tensor, Tensors, broadcast_shape, stretched, swapped, widest_vector
from fusion.targets import Target

_TYPICAL_LENGTHS = (33, 1025)
"""Stand for a short and a long unknown axis of a batch. They are odd, so their kernels write any width."""
_TYPICAL_BATCHES, _TYPICAL_TOKENS = (1, 8, 64), (64, 1024, 8192)
"""Stand for the unknown rows of a linear layer: where only the batch is unknown, and where more is."""


class MatMul(Fusion[MatMulProblem, ConvSchedule]):
    kind = MatMulProblem.kind
    anchors = ("MatMul", "Gemm")
    examples = (
        """(float[n, 5, 24] x, float[24, 24] W, float[24] B) => (y) <float k = {0.044715},
            float root = {0.79788456}, float half = {0.5}, float one = {1}, float three = {3}> {
            p = MatMul(x, W)  b = Add(B, p)  c = Pow(b, three)  d = Mul(c, k)  e = Add(b, d)  f = Mul(e, root)
            t = Tanh(f)  u = Add(t, one)  v = Mul(b, u)  g = Mul(v, half)  y = Add(g, x) }""",
        "(float[2, 3, 5, 7] q, float[2, 3, 7, 9] k, float S) => (y) { p = MatMul(q, k)  y = Mul(p, S) }",
        "(float[n, 9] x, float[20, 9] W, float[20] B) => (y) { p = Gemm<transB = 1>(x, W, B)  y = Relu(p) }",
        """(float[n, 5, 24] x, float[24, 16] Q, float[24, 8] K, float[24, 8] V, float[8] B) => (q, k, v) {
            q = MatMul(x, Q)  p = MatMul(x, K)  k = Add(p, B)  v = MatMul(x, V) }""",
        """(float[n, 24] x, float[n, 24] m, float[24, 8] Q, float[24, 8] V) => (q, v, s) {
            s = Add(x, m)  q = MatMul(s, Q)  v = MatMul(x, V) }""",
        """(float[n, 5, 24] x, float[24, 7] G, float[24, 7] U, float[7] B) => (y) {
            g = MatMul(x, G)  s = Sigmoid(g)  a = Mul(g, s)
            p = MatMul(x, U)  u = Add(p, B)  y = Mul(u, a) }""",
        """(float[6, 24] x, float[24, 32] W, float[32] B) => (y) <int64[3] shape = {2, 3, 32}> {
            p = Gemm(x, W, B)  r = Reshape(p, shape)  u, g = Split<axis = -1>(r)
            a = Tanh(g)  y = Mul(a, u) }""",
    )

    def match(self, node: ir.Node, scope: Scope) -> Match[MatMulProblem]:
        match = match_product(node)
        if (several := joined(node, scope)) is None:
            return match
        reason = "the gate ends there" if several.problem.epilogue.is_gated else match.reason
        return match._replace(reason=reason, candidates=[several, *match.candidates])

    def read(self, node: ir.Node) -> Product:
        return read_product(node)

    def protected(self, node: ir.Node, scope: Scope) -> Sequence[ir.Node]:
        return match_product(node).protected

    def reference(self, emitter: Emitter, operation: Product) -> list[ir.Value]:
        problem, operands = operation.problem, operation.operands
        epilogue, weights = problem.epilogue, operands["weights"]
        weights = emitter.op("Transpose", [weights]) if problem.transposes[1] else weights

        def shaped(y: ir.Value) -> ir.Value:
            if problem.reshape is None:
                return y
            attributes = [ir.AttrInt64("allowzero", 1)] * problem.reshape.allows_zero
            return emitter.op("Reshape", [y, operands["shape0"]], attributes)

        def product(x: ir.Value) -> ir.Value:
            if problem.transposes[0]:
                x = emitter.transpose(x, *swapped(range(len(known_dims(x)))))
            return emitter.op("MatMul", [x, weights])

        def finished(y: ir.Value, steps: Epilogue = epilogue) -> ir.Value:
            return write_epilogue(emitter, y, steps, operands, problem.dtype, 0)

        y, end = product(operands["x"]), problem.right[-1] or 0
        if not epilogue.is_gated:
            y = finished(shaped(y))
            other = finished(product(operands["other_x"])) if problem.other_parts else y
            return [
                emitter.slice(other if is_other else y, start, stop, axis=-1)
                for start, stop, is_other in _spans(problem)
            ] or [y]
        # The Reshape was of the gate and its partner together, or of each.
        is_whole = problem.reshape is not None and problem.reshape.columns == end
        y = shaped(y) if is_whole else y
        pair = finished(y), finished(y, Epilogue(bias=epilogue.bias))
        y = emitter.op(
            "Mul", [emitter.slice(each, start, end, 2, axis=-1) for start, each in enumerate(pair)]
        )
        return [y if is_whole else shaped(y)]

    def schedules(self, problem: MatMulProblem, target: Target, among: Schedules = ()) -> Schedules:
        return product_schedules(problem, target, among)

    def emit(
        self, builder: Builder, problem: MatMulProblem, schedule: ConvSchedule, tensors: Tensors
    ) -> list[Tensor]:
        return emit_product(builder, problem, schedule, tensors, tensors["x"].dtype)


def product_schedules(problem: MatMulProblem, target: Target, among: Schedules) -> Schedules:
    if problem.is_static:
        return conv.schedules(problem.as_convolution(), target, among)
    return conv.shortlist(typical_layers(problem), target)


def typical_layers(problem: MatMulProblem) -> list[ConvProblem]:
    """Static ones that stand for its sizes."""
    if problem.is_static:
        return [problem.as_convolution()]
    has_tokens = problem.left[:-1].count(None) > 1 or None in problem.left[1:-1]
    rows = _TYPICAL_TOKENS if has_tokens else _TYPICAL_BATCHES
    return [*map(problem.as_convolution, _TYPICAL_LENGTHS if problem.is_batched else rows)]


def emit_product(
    builder: Builder, problem: MatMulProblem, schedule: ConvSchedule, tensors: Tensors, dtype: np.dtype[Any]
) -> list[Tensor]:
    x, weights = tensors["x"], tensors["weights"]
    # The kernel wants the depth last in both.
    a, b = _depth_last(x, problem.transposes[0]), _depth_last(weights, not problem.transposes[1])
    if problem.other_parts:
        a = a.broadcast_to(broadcast_shape(a.shape, tensors["other_x"].shape))
    batch, rows, columns = broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]
    shape = _result_shape(problem, (*batch, rows, columns), tensors)
    whole, operands = schedule.problem.tensor_operands, {"x": a, "weights": b}
    for name, each in tensors.items():
        if name in whole:
            operands[name] = stretched(each, shape)
        elif name in schedule.problem.channel_operands:
            operands[name] = stretched(each.view((each.size,)), [columns])
        elif name not in ("x", "weights", "shape0", "other_x"):
            operands[name] = each
    keeps_order = not problem.is_batched and tensors.keys().isdisjoint(("shape0", "other_x", *whole))
    order = _order_of_rows(a) if keeps_order else None
    y = Tensor.empty(shape, dtype, order)
    if y.size and problem.is_batched:
        _emit_batched(builder, schedule, operands, y)
    elif y.size and problem.other_parts:
        _emit_groups(builder, schedule, operands, tensors["other_x"], problem.other_parts, y)
    elif y.size:
        for name, each in operands.items():
            if name in ("x", *whole):
                operands[name] = _as_rows(builder, each, order)
        schedule.emit(builder, operands, _as_rows(builder, y, order))
    if problem.parts:
        return [
            y.narrow(-1, start, stop - start).corner(
                (*tensors["other_x" if is_other else "x"].shape[:-1], stop - start)
            )
            for start, stop, is_other in _spans(problem)
        ]
    if min(x.rank, weights.rank) > 1:
        return [y]
    return [y.view((*batch, *([rows] if x.rank > 1 else []), *([columns] if weights.rank > 1 else [])))]


def _spans(problem: MatMulProblem) -> list[tuple[int, int, bool]]:
    """Where each part's columns start and stop, and whether it reads the other input."""
    ends = enumerate(itertools.pairwise(itertools.accumulate(problem.parts, initial=0)))
    return [(*span, index >= len(problem.parts) - problem.other_parts) for index, span in ends]


def _result_shape(problem: MatMulProblem, product: tuple[int, ...], tensors: Tensors) -> tuple[int, ...]:
    shape = product
    if problem.reshape:
        given, target = (*product[:-1], problem.reshape.columns), tensors["shape0"].numpy()
        try:
            shape = reshaped(given, target, problem.reshape.allows_zero)
        except (IndexError, ValueError):
            raise UsageError(f"a product of shape {given} cannot be reshaped to {target.tolist()}") from None
    return (*shape[:-1], product[-1] // (1 + problem.epilogue.is_gated))


def _order_of_rows(x: Tensor) -> tuple[int, ...]:
    """Its leading axes as they lie in memory, so that a Transpose of those is not copied."""
    return (*(axis for axis in x.order if axis != x.rank - 1), x.rank - 1)


def _as_rows(builder: Builder, tensor: Tensor, order: Sequence[int] | None) -> Tensor:
    rows = tensor.permute(order) if order else tensor
    return builder.reshape(rows, (math.prod(rows.shape[:-1]), rows.shape[-1]))


def _emit_groups(
    builder: Builder, schedule: ConvSchedule, tensors: Tensors, other_x: Tensor, others: int, y: Tensor
) -> None:
    """The parts are groups, of which the last `others` read `other_x`."""
    x, groups = tensors["x"], schedule.problem.groups
    rows, depth = math.prod(x.shape[:-1]), x.shape[-1]

    def repeated(tensor: Tensor, count: int) -> Tensor:
        return (
            builder.dense(tensor.broadcast_to(x.shape))
            .view((rows, 1, depth))
            .broadcast_to((rows, count, depth))
        )

    operands = {name: builder.dense(each) for name, each in tensors.items() if name != "x"}
    operands |= {"x": repeated(x, groups), "other_x": repeated(other_x, others)}
    operands["weights"] = operands["weights"].view((groups, y.shape[-1] // groups, depth))
    builder.launch(schedule.launch(operands, y.view((rows, groups, y.shape[-1] // groups))))


def _emit_batched(builder: Builder, schedule: ConvSchedule, tensors: Tensors, y: Tensor) -> None:
    *batch, rows, columns = y.shape
    count, depth = schedule.problem.groups, tensors["x"].shape[-1]

    def arranged(name: str, tensor: Tensor) -> Tensor:
        if name in schedule.problem.channel_operands:
            return builder.dense(tensor.broadcast_to((count, columns)))
        if name in ("y", *schedule.problem.tensor_operands):
            return builder.dense(tensor).view((count, rows, columns)).permute((1, 0, 2))
        if name not in ("x", "weights"):
            return tensor
        height, padded = tensor.shape[-2], schedule.problem.channels // count
        tensor = tensor.broadcast_to((*batch, height, depth))
        view = tensor.reshape((count, height, depth))
        if not (view and depth == padded and view.moves_in_vectors(2, widest_vector(padded, view.dtype))):
            view = builder.dense(tensor, padded_to=padded).view((count, height, padded))
        return view.permute((1, 0, 2)) if name == "x" else view

    operands = {name: arranged(name, each) for name, each in tensors.items()}
    builder.launch(schedule.launch(operands, arranged("y", y)))


def _depth_last(tensor: Tensor, transposes: bool) -> Tensor:
    if tensor.rank == 1:
        return tensor.view((1, tensor.size))
    return tensor.permute(swapped(range(tensor.rank))) if transposes else tensor
