"""What the convolution kernels share: how they end, for floats or integers, and the image's arguments."""

from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from fusion.algebra.elementwise import device_code
from fusion.algebra.epilogue import TENSOR_OPERANDS, Epilogue
from fusion.algebra.formula import Variable
from fusion.algebra.integers import IntegerConvProblem
from fusion.algebra.problems import ConvProblem
from fusion.kernels import integers
from fusion.kernels.kernel import Argument, define
from fusion.kernels.tensor import Tensor, Tensors
from fusion.targets import Target

_QUICK: dict[tuple[str | None, str], str] = {
    ("Gelu", "float16"): "quick_gelu",
    ("GeluTanh", "float16"): "quick_gelu_tanh",
}
"""Functions of kernel.h that are exact enough for the type."""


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
        variant, operands = self.variant, ("slope", "scale", "shift", "residual")
        flags = {f"HAS_{name.upper()}": name in variant.operands for name in operands}
        constants = define(Element=np.dtype(self.dtype), **flags, IS_GATED=variant.is_gated)
        return f"{constants}\n{function('finished', variant, operands, self.dtype)}"


Ending: TypeAlias = FloatEnding | integers.IntegerEnding
"""What a variant has compiled in, but for its shapes."""


def ending_of(problem: ConvProblem, target: Target) -> Ending:
    if isinstance(problem, IntegerConvProblem):
        return integers.ending_of(problem.integers, target)
    return FloatEnding(variant_of(problem.epilogue), problem.dtype)


def variant_of(epilogue: Epilogue) -> Epilogue:
    """What is compiled in. Bias, Z and the parameters are arguments, so that more nodes share a variant."""
    return replace(epilogue, bias=False, z=False, parameters=(0.0,) * len(epilogue.parameters))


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
        return integers.arguments(problem, tensors, y, blocks)
    epilogue = problem.epilogue
    operands = {name: tensors[name] for name in epilogue.operands}
    pitches = {f"{name}_pitch": operands[name].strides[0] for name in TENSOR_OPERANDS if name in operands}
    return {"y": y, "y_pitch": y.strides[0], "parameters": epilogue.parameters, **operands, **pitches}


def image_arguments(problem: ConvProblem) -> dict[str, Argument]:
    """Where the window lies in its image."""
    names = ("height", "width", "output_height", "output_width", "pad_top", "pad_left")
    values = (*problem.input_shape[2:], *problem.output_shape[2:], *problem.window.pads[:2])
    return dict(zip(names, values, strict=True))
