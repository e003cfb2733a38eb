"""What the convolution kernels share: how they begin and end, and the image's arguments."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from fusion.algebra.blocks import ExtendedProblem, Shortcut
from fusion.algebra.elementwise import device_code
from fusion.algebra.epilogue import TENSOR_OPERANDS, Epilogue
from fusion.algebra.formula import Variable
from fusion.algebra.integers import IntegerConvProblem
from fusion.algebra.problems import ConvProblem
from fusion.algebra.types import FLOATS
from fusion.errors import UsageError
from fusion.kernels import integers
from fusion.kernels.kernel import Argument, define
from fusion.kernels.tensor import Tensor, Tensors
from fusion.targets import Family, Target

_QUICK: dict[tuple[str | None, str], str] = {
    ("Gelu", "float16"): "quick_gelu",
    ("GeluTanh", "float16"): "quick_gelu_tanh",
}
"""Functions of kernel.h that are exact enough for the type."""
_LINEAR = (None, "Relu", "LeakyRelu", "PRelu", "Clip", "HardSigmoid", "HardSwish")
"""The activations that need no exponential."""


@dataclass(frozen=True)
class FloatEnding:
    """An `Epilogue` as epilogue.h wants it."""

    variant: Epilogue
    dtype: str
    prefix = ""
    """Of the kernel's name."""

    @property
    def label(self) -> str:
        return "+".join(["Conv", *self.variant.steps])

    @property
    def definitions(self) -> str:
        return f"{define(Element=np.dtype(self.dtype))}\n{form('Ending', self.variant, self.dtype)}"


Ending: TypeAlias = FloatEnding | integers.IntegerEnding
"""What a variant has compiled in, but for its shapes."""


def ending_of(problem: ConvProblem, target: Target) -> Ending:
    if isinstance(problem, IntegerConvProblem):
        return integers.ending_of(problem, target)
    return FloatEnding(variant_of(problem.epilogue), problem.dtype)


def variant_of(epilogue: Epilogue) -> Epilogue:
    """What is compiled in. Bias, Z and the parameters are arguments, so that more nodes share a variant."""
    return replace(epilogue, bias=False, z=False, parameters=(0.0,) * len(epilogue.parameters))


def label_of(problem: ConvProblem, ending: Ending) -> str:
    if not isinstance(problem, ExtendedProblem):
        return ending.label
    if isinstance(problem, IntegerConvProblem):
        return ending.label + " with its shortcut" * bool(problem.shortcut) + "+MaxPool" * bool(problem.pool)
    prologue = problem.prologue and replace(problem.prologue, parameters=())
    return replace(
        problem, prologue=prologue, epilogue=replace(variant_of(problem.epilogue), parameters=())
    ).chain


def title_of(kernel: str, family: Family, ending: Ending) -> str:
    if not ending.prefix:
        return f"{kernel} on {family.value}"
    return f"integer {kernel} on {'plain integers' if family is Family.FMA else family.value}"


def effort(problem: ConvProblem) -> float:
    """Roughly the instructions that it takes to finish one result, over those of the plainest."""
    if isinstance(problem, IntegerConvProblem):
        shortcut = integers.shortcut_of(problem)
        return len(problem.integers.tail.steps) / 2 + (effort(shortcut) if shortcut else 0)
    own = problem.epilogue
    return 1 + (own.activation not in _LINEAR) * 1.5 + 0.25 * (bool(own.activation) + own.scale)


def item_sizes(problem: ConvProblem) -> tuple[int, ...]:
    """Of x, the weights and the result."""
    return tuple(np.dtype(each).itemsize for each in (problem.input_type, problem.dtype, problem.result_type))


@functools.lru_cache(maxsize=256)
def bytes_moved(problem: ConvProblem) -> tuple[int, int, int]:
    """Of the inputs, the weights, and the result with its addends."""
    x, weights = math.prod(problem.input_shape), math.prod(problem.weight_shape)
    results = math.prod(problem.output_shape)
    if isinstance(problem, ExtendedProblem) and problem.shortcut:
        x += results // problem.filters * problem.shortcut.channels
        weights += problem.filters * problem.shortcut.channels
    y, sizes = math.prod(problem.result_shape) + results * problem.addends, item_sizes(problem)
    return x * sizes[0], weights * sizes[1], y * sizes[2]


def cell_of(problem: ConvProblem) -> np.dtype[Any]:
    """The type in which results wait in the LDS."""
    return np.dtype(integers.cell_of(problem) if isinstance(problem, IntegerConvProblem) else problem.dtype)


def form(name: str, variant: Epilogue, dtype: str) -> str:
    """The struct from which epilogue.h learns a layer's formula."""
    operands = ("slope", "scale", "shift", "residual")
    flags = define(
        **{f"HAS_{each.upper()}": each in variant.operands for each in operands}, IS_GATED=variant.is_gated
    )
    members = (*flags.splitlines(), function("of", variant, operands, dtype))
    return "\n".join((f"struct {name} {{", *(f"    static {each}" for each in members), "};"))


def prologue_of(problem: ConvProblem) -> str:
    """What prologue.h wants."""
    prologue = problem.prologue if isinstance(problem, ExtendedProblem) else None
    prepared = function("prepared", variant_of(prologue or Epilogue()), (), problem.dtype)
    return f"{define(HAS_PROLOGUE=prologue is not None, HAS_GATES=has_gates(problem))}\n{prepared}"


def has_weight_zeros(problem: ConvProblem) -> bool:
    return isinstance(problem, IntegerConvProblem) and problem.integers.has_weight_zeros


def has_gates(problem: ConvProblem) -> bool:
    return isinstance(problem, ExtendedProblem) and problem.has_gates


def function(name: str, variant: Epilogue, operands: tuple[str, ...], dtype: str = "float32") -> str:
    """The formula as a C++ function of x, the `operands`, and two parameters, for a result in `dtype`."""
    parameters, quick = ("parameter0", "parameter1"), _QUICK.get((variant.activation, dtype))
    activate = (lambda x: Variable(f"{quick}({device_code(x)})")) if quick else None
    formula = variant.formula(tuple(map(Variable, parameters[: len(variant.parameters)])), activate)
    signature = ", ".join(f"float {each}" for each in ("x", *operands, *parameters))
    return f"DEVICE float {name}({signature}) {{ return {device_code(formula)}; }}"


def arguments(problem: ConvProblem, tensors: Tensors, y: Tensor, blocks: int) -> dict[str, Argument]:
    """`y`, Z and the residual have the pixels as their first axis. `blocks` get as far as storing."""
    if isinstance(problem, IntegerConvProblem):
        is_pooled = isinstance(problem, ExtendedProblem) and problem.pool is not None
        return integers.arguments(problem, tensors, y, blocks, is_inner=is_pooled)
    return float_arguments(problem.epilogue, tensors, y)


def float_arguments(epilogue: Epilogue, tensors: Tensors, y: Tensor | None) -> dict[str, Argument]:
    whole = {name: tensors[name] for name in TENSOR_OPERANDS if name in epilogue.operands} | (
        {"y": y} if y else {}
    )
    pitches = {f"{name}_pitch": each.strides[0] for name, each in whole.items()}
    operands = {name: tensors[name] for name in epilogue.operands}
    return {"parameters": epilogue.parameters, **operands, **whole, **pitches}


def changes_input(problem: ConvProblem) -> bool:
    """Whether each number of x is worked on, on its way to the LDS."""
    if isinstance(problem, IntegerConvProblem):
        return problem.integers.quantizes_input
    return isinstance(problem, ExtendedProblem) and bool(problem.prologue or problem.has_gates)


def prologue_arguments(problem: ConvProblem, tensors: Tensors) -> Argument:
    if not isinstance(problem, ExtendedProblem) or problem.prologue is None:
        return {"gates": tensors.get("input_gates")}
    return {
        "scale": tensors["input_scale"],
        "shift": tensors["input_shift"],
        "parameters": problem.prologue.parameters,
    }


def strides_of(shortcut: Shortcut, x: Tensor) -> dict[str, Argument]:
    """From one result to the next, in the shortcut's input, which is [image, line, column, channel]."""
    down, across = shortcut.strides
    return {
        "image_stride": x.strides[0],
        "line_stride": x.strides[1] * down,
        "pixel_stride": x.strides[2] * across,
    }


def check_types(dtype: str, tensors: Tensors) -> None:
    """A layer of floats has one type, but for its prologue."""
    others = {each.dtype.name for role, each in tensors.items() if "input_" not in role} - {dtype}
    if others and dtype in FLOATS:
        raise UsageError(f"it mixes {dtype} with {', '.join(sorted(others))}")


def image_arguments(problem: ConvProblem) -> dict[str, Argument]:
    """Where the window lies in its image."""
    names = ("height", "width", "output_height", "output_width", "pad_top", "pad_left")
    values = (*problem.input_shape[2:], *problem.output_shape[2:], *problem.window.pads[:2])
    return dict(zip(names, values, strict=True))
