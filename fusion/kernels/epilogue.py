"""What the convolution kernels share: an `Epilogue` as epilogue.h wants it, and the image's arguments."""

from dataclasses import replace

from fusion.algebra.elementwise import device_code
from fusion.algebra.epilogue import TENSOR_OPERANDS, Epilogue
from fusion.algebra.formula import Variable
from fusion.algebra.problems import ConvProblem
from fusion.kernels.kernel import Argument, define
from fusion.kernels.tensor import Tensor, Tensors

_QUICK: dict[tuple[str | None, str], str] = {
    ("Gelu", "float16"): "quick_gelu",
    ("GeluTanh", "float16"): "quick_gelu_tanh",
}
"""Functions of kernel.h that are exact enough for the type."""


def variant_of(epilogue: Epilogue) -> Epilogue:
    """What is compiled in. Bias, Z and the parameters are arguments, so that more nodes share a variant."""
    return replace(epilogue, bias=False, z=False, parameters=(0.0,) * len(epilogue.parameters))


def label(variant: Epilogue) -> str:
    return "+".join(["Conv", *variant.steps])


def definitions(variant: Epilogue, dtype: str) -> str:
    operands = ("slope", "scale", "shift", "residual")
    flags = {f"HAS_{name.upper()}": name in variant.operands for name in operands}
    return f"{define(**flags, IS_GATED=variant.is_gated)}\n{function('finished', variant, operands, dtype)}"


def function(name: str, variant: Epilogue, operands: tuple[str, ...], dtype: str = "float32") -> str:
    """The formula as a C++ function of x, the `operands`, and two parameters, for a result in `dtype`."""
    parameters, quick = ("parameter0", "parameter1"), _QUICK.get((variant.activation, dtype))
    activate = (lambda x: Variable(f"{quick}({device_code(x)})")) if quick else None
    formula = variant.formula(tuple(map(Variable, parameters[: len(variant.parameters)])), activate)
    signature = ", ".join(f"float {each}" for each in ("x", *operands, *parameters))
    return f"DEVICE float {name}({signature}) {{ return {device_code(formula)}; }}"


def arguments(epilogue: Epilogue, tensors: Tensors, y: Tensor) -> dict[str, Argument]:
    """`y`, Z and the residual have the pixels as their first axis."""
    operands = {name: tensors[name] for name in epilogue.operands}
    pitches = {f"{name}_pitch": operands[name].strides[0] for name in TENSOR_OPERANDS if name in operands}
    return {"y": y, "y_pitch": y.strides[0], "parameters": epilogue.parameters, **operands, **pitches}


def image_arguments(problem: ConvProblem) -> dict[str, Argument]:
    """Where the window lies in its image."""
    names = ("height", "width", "output_height", "output_width", "pad_top", "pad_left")
    values = (*problem.input_shape[2:], *problem.output_shape[2:], *problem.window.pads[:2])
    return dict(zip(names, values, strict=True))
