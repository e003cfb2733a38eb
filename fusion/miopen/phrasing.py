"""Putting a `ConvProblem` into MIOpen's terms.

Nothing here says what MIOpen can fuse, only what its API can be asked.
"""

import ctypes
import math
from dataclasses import replace

from fusion.algebra.epilogue import Epilogue
from fusion.algebra.problems import ConvProblem
from fusion.errors import UnsupportedError
from fusion.miopen.portable.question import Question

_LARGEST_INT = 2**31 - 1
"""MIOpen's descriptors take sizes and strides as C ints."""


def check_expressible(problem: ConvProblem) -> None:
    """Raises `UnsupportedError` if MIOpen cannot be asked about `problem`, whatever its size."""
    if problem.dtype not in ("float32", "float16"):
        raise UnsupportedError(f"MIOpen is asked about float32 and float16 only, not {problem.dtype}")
    if problem.window.rank > 2:
        raise UnsupportedError("MIOpen is asked about 1-D and 2-D convolutions only")
    for step in ("scale", "shift", "residual"):
        if getattr(problem.epilogue, step):
            raise UnsupportedError(f"MIOpen's fusion API has no {step} after the activation")
    _activation(problem.epilogue)
    _symmetric(problem.window.pads)


def phrase(problem: ConvProblem, layout: str, *, bias_apart: bool = False) -> Question:
    """A static problem as a question; 1-D is lifted to 2-D. Raises `UnsupportedError` with the reason.

    With `bias_apart`, a convolution with nothing but a bias counts as plain, and may take two kernels.
    """
    check_expressible(problem)
    flat = problem.as_2d()
    shapes = (flat.input_shape, flat.weight_shape, flat.output_shape)
    if any(min(shape) < 1 or math.prod(shape) > _LARGEST_INT for shape in shapes):
        raise UnsupportedError("MIOpen cannot describe a tensor that is empty or has 2^31 elements or more")
    window, epilogue = flat.window, flat.epilogue
    activation, alpha, beta = _activation(epilogue)
    return Question(
        flat.dtype,
        layout,
        flat.input_shape,
        flat.weight_shape,
        _symmetric(window.pads),
        window.strides,
        window.dilations,
        bias=epilogue.bias or epilogue.z,  # The only call that takes Z demands a bias; it may be zero.
        z=epilogue.z,
        activation=activation,
        alpha=ctypes.c_float(alpha).value,
        beta=ctypes.c_float(beta).value,
        bias_apart=bias_apart and epilogue == Epilogue(bias=True),
    )


def synonym(question: Question) -> Question | None:
    """The same numbers in other words. Some solvers take a leaky Relu, even of slope 0, but no Relu."""
    if question.activation == "RELU" and not question.z:
        return replace(question, activation="LEAKYRELU")
    return None


def _symmetric(pads: tuple[int, ...]) -> tuple[int, ...]:
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if before != after:
        raise UnsupportedError(f"MIOpen pads both sides of an axis alike, and the pads are {list(pads)}")
    return before


def _activation(epilogue: Epilogue) -> tuple[str | None, float, float]:
    """MIOpen's mode, alpha and beta."""
    match epilogue.activation, epilogue.parameters:
        case None, _:
            return None, 0, 0
        case "Relu", _:
            return "RELU", 0, 0
        case "Sigmoid", _:
            return "LOGISTIC", 0, 0
        case "Tanh", _:
            return "TANH", 1, 1
        case "LeakyRelu", (slope,):
            return "LEAKYRELU", slope, 0
        case "Elu", (scale,):
            return "ELU", scale, 0
        case "Clip", (0, high) if high >= 0:
            return "CLIPPEDRELU", high, 0
        case "Clip", (low, high):
            return "CLAMP", min(low, high), high  # As in ONNX, crossed bounds give the upper one.
    raise UnsupportedError(f"MIOpen's fusion API has no {epilogue.activation}")
