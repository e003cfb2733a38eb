"""An `Epilogue` as epilogue.h wants it: generated definitions, and arguments."""

from collections.abc import Mapping
from dataclasses import replace

from fusion.algebra.elementwise import device_code
from fusion.algebra.epilogue import TENSOR_OPERANDS, Epilogue
from fusion.algebra.formula import Variable
from fusion.kernels.kernel import Argument, define
from fusion.kernels.tensor import Tensor


def variant_of(epilogue: Epilogue) -> Epilogue:
    """What is compiled in. Bias, Z and the parameters are arguments, so that more nodes share a variant."""
    return replace(epilogue, bias=False, z=False, parameters=(0.0,) * len(epilogue.parameters))


def label(variant: Epilogue) -> str:
    return "+".join(["Conv", *variant.steps])


def definitions(variant: Epilogue) -> str:
    flags = define(
        HAS_SLOPE=variant.slope,
        HAS_SCALE=variant.scale,
        HAS_SHIFT=variant.shift,
        HAS_RESIDUAL=variant.residual,
    )
    return f"{flags}\n{function('finished', variant, ('slope', 'scale', 'shift', 'residual'))}"


def function(name: str, variant: Epilogue, operands: tuple[str, ...]) -> str:
    """The formula as a C++ function of x, the `operands`, and two parameters."""
    parameters = ("parameter0", "parameter1")
    formula = variant.formula(tuple(map(Variable, parameters[: len(variant.parameters)])))
    signature = ", ".join(f"float {each}" for each in ("x", *operands, *parameters))
    return f"DEVICE float {name}({signature}) {{ return {device_code(formula)}; }}"


def arguments(epilogue: Epilogue, operands: Mapping[str, Tensor], y: Tensor) -> dict[str, Argument]:
    """`y`, Z and the residual have the pixels as their first axis."""
    pitches = {f"{name}_pitch": operands[name].strides[0] for name in TENSOR_OPERANDS if name in operands}
    return {"y": y, "y_pitch": y.strides[0], "parameters": epilogue.parameters, **operands, **pitches}
