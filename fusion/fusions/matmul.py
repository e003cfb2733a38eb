"""MatMul or Gemm, and its epilogue, on the implicit GEMM."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from fusion.algebra.epilogue import CHANNEL_OPERANDS, TENSOR_OPERANDS, Epilogue
from fusion.algebra.problems import POINTWISE, ConvProblem, Problem, spell_shape
from fusion.algebra.types import FLOATS
from fusion.errors import ModelError, UsageError
from fusion.fusions.epilogues import match_epilogue, write_epilogue
from fusion.fusions.protocol import Fusion, Match, Operation, Scope
from fusion.graph.affine import Channels
from fusion.graph.emitter import Emitter
from fusion.graph.reading import check_types, known_dims, read_inputs, shared_dtype
from fusion.graph.sizes import Lengths
from fusion.kernels import conv
from fusion.kernels.builder import Builder
from fusion.kernels.conv import ConvSchedule, Schedules
from fusion.kernels.tensor import Tensor, Tensors, broadcast_shape, ceil_div, stretched
from fusion.kernels.walk import vector_of
from fusion.targets import Target

_TYPICAL_LENGTHS = (33, 1025)
"""Stand for a short and a long unknown axis. They are odd, so their kernels write any width."""


@dataclass(frozen=True)
class MatMulProblem(Problem):
    kind = "matmul"
    dtype: str
    left: Lengths
    right: Lengths
    """Both as they are multiplied: transposed, and with a vector as a matrix."""
    transposes: tuple[bool, bool]
    is_batched: bool
    """Unless the right is one matrix whose size is known at load."""
    epilogue: Epilogue

    @property
    def chain(self) -> str:
        return self.epilogue.after("MatMul")

    @property
    def is_static(self) -> bool:
        return None not in (*self.left[:-1], *self.right)

    def sized(self, shapes: Mapping[str, tuple[int, ...]]) -> Self:
        left, right = _as_matrices(shapes["x"], shapes["weights"], self.transposes)
        if left[-1] != right[-2]:
            raise UsageError(f"matrices of shapes {left} and {right} cannot be multiplied")
        return replace(self, left=left, right=right)

    def as_convolution(self, unknown: int = 1) -> ConvProblem:
        """A pointwise one. A batch is its groups, with the depth padded to whole vectors."""
        rows, depth, columns = (dim or unknown for dim in (self.left[-2], *self.right[-2:]))
        if not self.is_batched:
            count = None if None in self.left[:-1] else math.prod(filter(None, self.left[:-1]))
            batch, width = (count, 1) if len(self.left) == 2 else (1, count)
            return ConvProblem(self.dtype, batch, depth, (1, width), columns, POINTWISE, 1, self.epilogue)
        batches = zip_longest(self.left[-3::-1], self.right[-3::-1])
        groups, vector = math.prod(max(a or 1, b or 1) for a, b in batches), vector_of(np.dtype(self.dtype))
        channels, filters = groups * ceil_div(depth, vector) * vector, groups * columns
        return ConvProblem(self.dtype, 1, channels, (1, rows), filters, POINTWISE, groups, self.epilogue)

    def __str__(self) -> str:
        return f"{self.dtype} {spell_shape(self.left)} by {spell_shape(self.right)}, {self.chain}"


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
    )

    def match(self, node: ir.Node, scope: Scope) -> Match[MatMulProblem]:
        layer = self.read(node)
        problem = layer.problem
        if problem.epilogue.is_weighted:
            return Match("its alpha or beta is not 1", alone=layer)
        if min(len(known_dims(each)) for each in node.inputs[:2]) < 2:
            return Match("it multiplies a vector", alone=layer)
        columns = Channels(problem.right[-1] or 1, max(len(problem.left), len(problem.right)), axis=-1)
        return match_epilogue(layer, columns, with_bias=True)

    def read(self, node: ir.Node) -> Operation[MatMulProblem]:
        """Gemm's alpha and beta are arguments of the epilogue, in float32."""
        check_types(node, FLOATS)
        operands = read_inputs(node, "x weights", "c" if node.op_type == "Gemm" else "")
        a, b = known_dims(operands["x"]), known_dims(operands["weights"])
        transposes = bool(node.attributes.get_int("transA")), bool(node.attributes.get_int("transB"))
        if not a or not b or (node.op_type == "Gemm" and len(b) != 2):
            raise ModelError(f"it multiplies tensors of ranks {len(a)} and {len(b)}")
        alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
        c = operands.pop("c", None)
        is_weighted = alpha != 1 or (c is not None and beta not in (0, 1))
        if c is not None and beta:
            per_column, whole = ("shift", "residual") if is_weighted else ("bias", "z")
            operands[per_column if set(known_dims(c)[:-1]) <= {1} else whole] = c
        steps: dict[str, Any] = dict.fromkeys(list(operands)[2:], True)
        epilogue = Epilogue(**steps, parameters=(alpha, beta) if is_weighted else (), is_weighted=is_weighted)
        left, right = _as_matrices(a, b, transposes)
        is_batched = len(right) > 2 or not all(right)
        problem = MatMulProblem(shared_dtype(node).name, left, right, transposes, is_batched, epilogue)
        return Operation(problem, operands, node, (node,))

    def reference(self, emitter: Emitter, operation: Operation[MatMulProblem]) -> list[ir.Value]:
        problem, operands = operation.problem, operation.operands
        a, b = operands["x"], operands["weights"]
        if problem.transposes[0]:
            a = emitter.op("Transpose", [a], [ir.AttrInt64s("perm", _swapped(range(len(known_dims(a)))))])
        y = emitter.op("MatMul", [a, emitter.op("Transpose", [b]) if problem.transposes[1] else b])
        return [write_epilogue(emitter, y, problem.epilogue, operands, problem.dtype, 0)]

    def schedules(self, problem: MatMulProblem, target: Target, among: Schedules = ()) -> Schedules:
        if problem.is_static or not problem.is_batched:
            return conv.schedules(problem.as_convolution(), target, among)
        return conv.shortlist(map(problem.as_convolution, _TYPICAL_LENGTHS), target)

    def emit(
        self, builder: Builder, problem: MatMulProblem, schedule: ConvSchedule, tensors: Tensors
    ) -> list[Tensor]:
        x, weights = tensors["x"], tensors["weights"]
        # The kernel wants the depth last in both.
        a, b = _depth_last(x, problem.transposes[0]), _depth_last(weights, not problem.transposes[1])
        batch, rows, columns = broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]
        y, operands = Tensor.empty((*batch, rows, columns), x.dtype), {"x": a, "weights": b}
        for name in problem.epilogue.operands:
            each = tensors[name] if name in TENSOR_OPERANDS else tensors[name].view((tensors[name].size,))
            operands[name] = stretched(each, y.shape if name in TENSOR_OPERANDS else [columns])
        if y.size and problem.is_batched:
            _emit_batched(builder, schedule, operands, y)
        elif y.size:
            for name, each in operands.items():
                if name in ("x", *TENSOR_OPERANDS):
                    operands[name] = builder.reshape(each, (y.size // columns, each.shape[-1]))
            schedule.emit(builder, operands, y.view((y.size // columns, columns)))
        return [y.view((*batch, *([rows] if x.rank > 1 else []), *([columns] if weights.rank > 1 else [])))]


def _emit_batched(builder: Builder, schedule: ConvSchedule, tensors: Tensors, y: Tensor) -> None:
    *batch, rows, columns = y.shape
    count, depth = schedule.problem.groups, tensors["x"].shape[-1]

    def arranged(name: str, tensor: Tensor) -> Tensor:
        if name in CHANNEL_OPERANDS:
            return builder.dense(tensor.broadcast_to((count, columns)))
        if name not in ("x", "weights"):
            return builder.dense(tensor).view((count, rows, columns)).permute((1, 0, 2))
        height, padded = tensor.shape[-2], schedule.problem.channels // count
        tensor = tensor.broadcast_to((*batch, height, depth))
        view = tensor.reshape((count, height, depth))
        if not (view and depth == padded and view.moves_in_vectors(2, vector_of(y.dtype))):
            view = builder.dense(tensor, padded_to=padded).view((count, height, padded))
        return view.permute((1, 0, 2)) if name == "x" else view

    operands = {name: arranged(name, each) for name, each in tensors.items()}
    builder.launch(schedule.launch(operands, arranged("y", y)))


def _as_matrices(a: Lengths, b: Lengths, transposes: tuple[bool, bool]) -> tuple[Lengths, Lengths]:
    a, b = (_swapped(each) if flips else each for each, flips in zip((a, b), transposes, strict=True))
    return a if len(a) > 1 else (1, *a), b if len(b) > 1 else (*b, 1)


def _swapped(axes: Sequence[Any]) -> tuple[Any, ...]:
    return (*axes[:-2], *axes[:-3:-1])


def _depth_last(tensor: Tensor, transposes: bool) -> Tensor:
    if tensor.rank == 1:
        return tensor.view((1, tensor.size))
    return tensor.permute(_swapped(range(tensor.rank))) if transposes else tensor
