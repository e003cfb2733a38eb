"""The Python side of integers.h: how a layer of integers takes its operands, and ends."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fusion.algebra.blocks import IntegerExtendedProblem, named, operands_of
from fusion.algebra.integers import IntegerConvProblem, Integers
from fusion.kernels import chains
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Argument, define
from fusion.kernels.ranges import range_arguments
from fusion.kernels.tensor import Tensor, Tensors, stretched
from fusion.targets import Target

_SIGN_BIT = 128


@dataclass(frozen=True)
class IntegerEnding:
    integers: Integers
    """Of the last layer. The others take their operands as it does."""
    element: str
    """The type in which x is multiplied."""
    others: tuple[tuple[str, Integers], ...]
    """By the names of their structs."""
    early: int
    """The tail's operand that waits in registers, or 0."""
    cell: str
    prefix = "integer_"

    @property
    def label(self) -> str:
        return f"{self.operands} {self.integers.after('Conv')}"

    @property
    def operands(self) -> str:
        integers = self.integers
        return (
            f"of {integers}"
            + " with zeros" * integers.has_weight_zeros
            + " unsummed" * (not integers.weights_are_known)
        )

    @property
    def definitions(self) -> str:
        integers, tail = self.integers, self.integers.tail
        types = {
            "Element": self.element,
            "Level": integers.levels,
            "Stored": integers.stored,
            "Cell": self.cell,
        }
        constants = define(
            **{name: np.dtype(each) for name, each in types.items()},
            Weight=np.dtype(integers.weights),
            Result=tail.result,
            Early=tail.tensors[self.early][0] if self.early else np.dtype(np.int8),
            EARLY=self.early,
            WEIGHTS_ARE_SUMMED=integers.weights_are_known,
            HAS_WEIGHT_ZEROS=integers.has_weight_zeros,
            FINDS_RANGE=integers.finds_range,
        )
        forms = (_form(*each) for each in (("Ending", integers), *self.others))
        return "\n".join((constants, *forms))


def ending_of(
    problem: IntegerConvProblem, target: Target, others: Mapping[str, Integers] = {}
) -> IntegerEnding:
    integers, tensors = problem.integers, problem.integers.tail.tensors
    shortcut = problem.shortcut if isinstance(problem, IntegerExtendedProblem) else None
    residuals = (int(name[1:]) for name in integers.per_element if tensors[int(name[1:])][0].itemsize == 1)
    early = int(shortcut.role[1:]) if shortcut else next(residuals, 0)
    forms = {"ShortcutEnding": shortcut.integers} if shortcut and shortcut.integers else others
    variants = tuple((name, _variant_of(each)) for name, each in forms.items())
    return IntegerEnding(
        _variant_of(integers), _multiplied_as(integers, target), variants, early, cell_of(problem)
    )


def cell_of(problem: IntegerConvProblem) -> str:
    """The type in which results wait in the LDS."""
    pools_floats = (
        isinstance(problem, IntegerExtendedProblem) and problem.pool and problem.result_type == "float32"
    )
    return "float32" if pools_floats else "float16"


def _variant_of(integers: Integers) -> Integers:
    """The bias is an argument, and so are the tail's shapes."""
    tail = replace(integers.tail, tensors=tuple((dtype, 0) for dtype, _ in integers.tail.tensors))
    return replace(integers.packed, has_bias=False, tail=tail)


def _form(name: str, integers: Integers) -> str:
    """The struct from which integers.h learns a layer's tail."""
    tail = integers.tail
    masks = define(
        PER_CHANNEL=sum(1 << int(each[1:]) for each in integers.per_channel),
        PER_ELEMENT=sum(1 << int(each[1:]) for each in integers.per_element),
    )
    operands, code = [dtype for dtype, _ in tail.tensors], chains.code_of(tail, is_quantized=True)
    function = chains.function(
        operands, code.expressions, ends_rounding=tail.steps[-1].op_type == "QuantizeLinear"
    )
    members = "\n".join((define(Result=tail.result), textwrap.indent(masks, "static "), function))
    return f"struct {name} {{\n{textwrap.indent(members, '    ')}\n}};"


def arguments(
    problem: IntegerConvProblem,
    tensors: Tensors,
    y: Tensor | None,
    blocks: int = 0,
    *,
    is_inner: bool = False,
) -> dict[str, Argument]:
    """`y` and what has its shape have the pixels as their first axis. An inner layer stores no sums."""
    found: dict[str, Argument] = {"y_pitch": y and y.strides[0], "padding": problem.padding}
    found |= {name: tensors.get(name) for name in ("x_scale", "weight_zeros", "bias", "weight_sums")}
    if zero := tensors.get("x_zero"):
        found |= {"known_x_zero": zero.numpy().item()} if zero.is_constant else {"x_zero": zero}
    if problem.skips_tail:
        found |= {"y": y, "is_scrambled": 1} if is_inner else {"sums": y}
    else:
        operands = [tensors.get(f"x{index}") for index in range(len(problem.integers.tail.tensors))]
        found |= {
            "y": y,
            "operands": operands,
            "pitches": [each and (*each.strides, 0)[0] for each in operands],
        }
        numbers = [each.numpy().item() for name, each in tensors.items() if name.startswith("p[")]
        found["parameters"] = chains.code_of(problem.integers.tail, is_quantized=True).numbers(numbers)
    if problem.integers.finds_range:
        found["range"] = range_arguments(tensors, blocks)
    return found


def spread(problem: IntegerConvProblem, tensors: Tensors) -> dict[str, Tensor]:
    """With one number for each filter, or for each result, where the node's operands broadcast."""
    operands = dict(tensors)
    for name, each in tensors.items():
        if name in problem.channel_operands:
            operands[name] = stretched(each.view((each.size,)), [problem.filters])
        elif name in problem.tensor_operands:
            operands[name] = stretched(each, problem.output_shape)
    if shortcut := shortcut_of(problem):
        operands |= named("shortcut", spread(shortcut, dict(operands_of("shortcut", tensors))))
    return operands


def shortcut_of(problem: IntegerConvProblem) -> IntegerConvProblem | None:
    if not isinstance(problem, IntegerExtendedProblem) or not problem.shortcut:
        return None
    layer = problem.shortcut_layer
    assert isinstance(layer, IntegerConvProblem)
    return replace(layer, skips_tail=problem.skips_tail)


def packed(
    builder: Builder,
    problem: IntegerConvProblem,
    tensors: Tensors,
    *,
    wants_sums: bool,
    picture: tuple[int, ...] = (),
) -> dict[str, Tensor]:
    """With a zero point for each filter, or none. Known weights become signed, and may gain their sums.

    A filter of a `picture` is filled up to that shape.
    """
    integers, operands = problem.integers, dict(tensors)
    zeros = operands.pop("weight_zeros", None) or Tensor.constant(np.zeros(1, integers.weights))
    weights, zeros = operands["weights"], zeros.view((zeros.size,))
    if integers.weights_are_known:
        if integers.weights == "uint8":
            weights, zeros = _signed(builder, weights), _signed(builder, zeros)
        operands["weights"] = _padded(builder, weights, zeros, picture) if picture else weights
        operands |= _sums(builder, integers, operands) if wants_sums else {}
    if integers.has_weight_zeros:
        operands["weight_zeros"] = stretched(zeros, [problem.filters])
    if shortcut := shortcut_of(problem):
        own = packed(builder, shortcut, dict(operands_of("shortcut", tensors)), wants_sums=True)
        operands |= named("shortcut", own)
    return operands


def _padded(builder: Builder, weights: Tensor, zeros: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Zero points fill them up, and so add nothing."""

    def pad() -> Tensor:
        padded = np.empty((weights.shape[0], *shape), np.int8)
        padded.T[...] = zeros.numpy()
        padded[tuple(map(slice, weights.shape))] = weights.numpy()
        return Tensor.constant(padded)

    return builder.derived(weights, (shape, zeros.numpy().tobytes()), pad)


def _sums(builder: Builder, integers: Integers, operands: Tensors) -> Tensors:
    """Those of the weights; or if x's zero point is known, a bias that takes off their product with it."""
    weights, zero, bias = operands["weights"], operands.get("x_zero"), operands.get("bias")
    axes = tuple(range(1, weights.rank))
    sums = builder.derived(weights, "sums", lambda: Tensor.constant(weights.numpy().sum(axes, np.int32)))
    if zero and not zero.is_constant:
        return {"weight_sums": sums}
    shift = _SIGN_BIT * (_multiplied_as(integers, builder.target) != integers.levels)
    starts = sums.numpy() * (shift - (zero.numpy().item() if zero else 0)) + (bias.numpy() if bias else 0)
    return {"bias": builder.derived(sums, starts.tobytes(), lambda: Tensor.constant(starts))}


def _multiplied_as(integers: Integers, target: Target) -> str:
    """MFMA and v_dot4 take no mix of signs, and on AMD x passes through registers, where a flip is cheap."""
    return "int8" if target.is_amd else integers.levels


def _signed(builder: Builder, levels: Tensor) -> Tensor:
    """Each less by 128."""
    return builder.derived(
        levels, "signed", lambda: Tensor.constant((levels.numpy() ^ _SIGN_BIT).view(np.int8))
    )
