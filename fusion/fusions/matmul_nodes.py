"""Reading a MatMul or a Gemm, and following its result."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import onnx_ir as ir

from fusion.algebra.epilogue import Epilogue
from fusion.algebra.problems import POINTWISE, ConvProblem, Problem, spell_shape
from fusion.algebra.types import FLOATS
from fusion.errors import ModelError, UsageError
from fusion.fusions.epilogues import match_epilogue
from fusion.fusions.protocol import Match, Operation
from fusion.graph.affine import Channels
from fusion.graph.editing import is_op, sole_reader
from fusion.graph.reading import check_types, known_dims, read_inputs, shared_dtype
from fusion.graph.sizes import Lengths, dims_of
from fusion.kernels.tensor import broadcast_shape, ceil_div, swapped
from fusion.kernels.walk import vector_of


class Reshape(NamedTuple):
    """One within the epilogue, to the operand `shape0`."""

    columns: int
    """Before and after it."""
    allows_zero: bool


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
    reshape: Reshape | None = None
    parts: tuple[int, ...] = ()
    """If it stands for several products: the columns of each."""
    other_parts: int = 0
    """How many of those, at the end, read `other_x` and not `x`."""

    @property
    def chain(self) -> str:
        return f"{len(self.parts)} x " * bool(self.parts) + self.epilogue.after("MatMul")

    @property
    def is_static(self) -> bool:
        return None not in (*self.left[:-1], *self.right)

    def sized(self, shapes: Mapping[str, tuple[int, ...]]) -> Self:
        x = broadcast_shape(shapes["x"], shapes["other_x"]) if self.other_parts else shapes["x"]
        left, right = _as_matrices(x, shapes["weights"], self.transposes)
        if left[-1] != right[-2]:
            raise UsageError(f"matrices of shapes {left} and {right} cannot be multiplied")
        return replace(self, left=left, right=right)

    def as_convolution(self, unknown: int = 1) -> ConvProblem:
        """A pointwise one. A batch is its groups, with the depth padded to whole vectors."""
        rows, depth, columns = (dim or unknown for dim in (self.left[-2], *self.right[-2:]))
        if not self.is_batched:
            rows = math.prod(filter(None, self.left[:-1])) * (1 if self.is_static else unknown)
            groups = len(self.parts) if self.other_parts else 1
            return ConvProblem(
                self.dtype, 1, groups * depth, (1, rows), columns, POINTWISE, groups, self.epilogue
            )
        batches = zip_longest(self.left[-3::-1], self.right[-3::-1])
        groups, vector = math.prod(max(a or 1, b or 1) for a, b in batches), vector_of(np.dtype(self.dtype))
        channels, filters = groups * ceil_div(depth, vector) * vector, groups * columns
        return ConvProblem(self.dtype, 1, channels, (1, rows), filters, POINTWISE, groups, self.epilogue)

    def __str__(self) -> str:
        return f"{self.dtype} {spell_shape(self.left)} by {spell_shape(self.right)}, {self.chain}"


Product: TypeAlias = Operation[MatMulProblem]


def read_product(node: ir.Node) -> Product:
    """Gemm's alpha and beta are arguments of the epilogue, in float32."""
    check_types(node, FLOATS)
    operands = read_inputs(node, "x weights", "c" if node.op_type == "Gemm" else "")
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    c = operands.pop("c", None)
    is_weighted = alpha != 1 or (c is not None and beta not in (0, 1))
    if c is not None and beta:
        per_column, whole = ("shift", "residual") if is_weighted else ("bias", "z")
        operands[per_column if set(known_dims(c)[:-1]) <= {1} else whole] = c
    steps: dict[str, Any] = dict.fromkeys(list(operands)[2:], True)
    epilogue = Epilogue(**steps, parameters=(alpha, beta) if is_weighted else (), is_weighted=is_weighted)
    problem = replace(plain_product(node, shared_dtype(node).name), epilogue=epilogue)
    return Operation(problem, operands, node, (node,))


def plain_product(node: ir.Node, dtype: str) -> MatMulProblem:
    """Of its first two inputs."""
    a, b = map(known_dims, node.inputs[:2])
    transposes = bool(node.attributes.get_int("transA")), bool(node.attributes.get_int("transB"))
    if not a or not b or (node.op_type == "Gemm" and len(b) != 2):
        raise ModelError(f"it multiplies tensors of ranks {len(a)} and {len(b)}")
    left, right = _as_matrices(a, b, transposes)
    return MatMulProblem(dtype, left, right, transposes, len(right) > 2 or not all(right), Epilogue())


def match_product(node: ir.Node) -> Match[MatMulProblem]:
    """With its own epilogue, which goes on behind a Reshape that keeps the columns."""
    layer = read_product(node)
    problem = layer.problem
    if problem.epilogue.is_weighted:
        return Match("its alpha or beta is not 1", alone=layer)
    if min(len(known_dims(each)) for each in node.inputs[:2]) < 2:
        return Match("it multiplies a vector", alone=layer)
    columns = problem.right[-1] or 1
    rank = max(len(problem.left), len(problem.right))
    match = match_epilogue(layer, Channels(columns, rank, axis=-1), with_bias=True)
    if reshaped := through_reshape([*match.candidates, layer][0]):
        rank = len(known_dims(reshaped.nodes[-1].outputs[0]))
        further = match_epilogue(reshaped, Channels(columns, rank, axis=-1), with_bias=True)
        if further.candidates:
            return further._replace(candidates=[*further.candidates, *match.candidates], alone=layer)
    return match


def through_reshape(product: Product) -> Product | None:
    problem, reshape = product.problem, sole_reader(product.nodes[-1].outputs[0])
    if reshape is None or not is_op(reshape, "Reshape") or problem.reshape or problem.is_batched:
        return None
    if (
        set(problem.epilogue.steps) - {"bias"}
        or (dims_of(reshape.outputs[0]) or ())[-1:] != problem.right[-1:]
    ):
        return None
    operands = {**product.operands, "shape0": read_inputs(reshape, "x shape")["shape"]}
    how = Reshape(problem.right[-1] or 0, bool(reshape.attributes.get_int("allowzero")))
    problem = replace(problem, reshape=how)
    return Operation(problem, operands, product.anchor, (*product.nodes, reshape))


def _as_matrices(a: Lengths, b: Lengths, transposes: tuple[bool, bool]) -> tuple[Lengths, Lengths]:
    a, b = (swapped(each) if flips else each for each, flips in zip((a, b), transposes, strict=True))
    return a if len(a) > 1 else (1, *a), b if len(b) > 1 else (*b, 1)
