"""Reading a Conv node, plain or fused, that anybody may have written.

Per-channel operands (bias, slope, scale, shift) are 1-D, one number per filter, in the node's type.
Z and the residual have exactly the output's shape; like any input, they may be initializers.
"""

import functools
from typing import Any

import onnx_ir as ir

from fusion.algebra.epilogue import ACTIVATIONS, CHANNEL_OPERANDS, TENSOR_OPERANDS, Epilogue
from fusion.algebra.problems import ConvProblem, Window
from fusion.errors import ModelError, UnsupportedError
from fusion.fusions.protocol import Operation
from fusion.graph.declarations import known_lengths, known_numbers
from fusion.graph.domains import OWN_DOMAIN
from fusion.graph.sizes import Lengths, dims_of, lengths, same_shape
from fusion.graph.windows import read_window

FUSED_CONV_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Clip", "HardSigmoid")
"""What every ONNX Runtime's FusedConv accepts. Recent ones add HardSwish, which we read but never write."""

_T = ir.AttributeType
WINDOW = {"auto_pad": _T.STRING, "dilations": _T.INTS, "group": _T.INT} | dict.fromkeys(
    ("kernel_shape", "pads", "strides"), _T.INTS
)
_TITLES = {"x": "input", "z": "Z"}
_NOTHING, _BIAS = Epilogue(), Epilogue(bias=True)


def read_conv(node: ir.Node) -> Operation[ConvProblem]:
    x, weights = (*node.inputs, None, None)[:2]
    if x is None or weights is None:
        raise ModelError("it lacks its input or its weights")
    epilogue, operands = _read_epilogue(node)
    problem = read_layer(node, weights.dtype or x.dtype, epilogue)
    conv = Operation(problem, {"x": x, "weights": weights, **operands}, node, (node,))
    if node.domain:
        _check_operands(conv)
    return conv


def read_layer(node: ir.Node, dtype: ir.DataType | None, epilogue: Epilogue) -> ConvProblem:
    """From its attributes and its first two inputs."""
    x, weights = filter(None, node.inputs[:2])
    if dtype is None or (shape := known_numbers(weights)) is None:
        raise UnsupportedError("the type or shape of its weights is unknown")
    if len(shape) < 3:
        raise ModelError(f"its weights have shape {ir.Shape(shape)}, with no spatial axis")
    groups, window = node.attributes.get_int("group", 1), read_window(node, shape[2:])
    return _problem(dtype, known_lengths(x), shape, groups, window, epilogue)


def window_attributes(node: ir.Node) -> list[ir.Attr]:
    return [each for name, each in node.attributes.data.items() if name in WINDOW]


def check_addends(conv: Operation[ConvProblem]) -> None:
    """No fused kernel broadcasts Z or the residual."""
    for name in filter(conv.operands.__contains__, TENSOR_OPERANDS):
        if misfit := _misfit(conv, name, may_broadcast=False):
            raise ModelError(f"{misfit}; the first run fails")
        if not same_shape(conv.operands[name], conv.anchor.outputs[0]):
            raise UnsupportedError(
                "nothing proves that what it adds has the output's shape; --input-shape may settle it"
            )


@functools.lru_cache(maxsize=1024)  # A large model repeats a few layers.
def _problem(
    dtype: ir.DataType,
    x: Lengths | None,
    weights: tuple[int, ...],
    groups: int,
    window: Window,
    epilogue: Epilogue,
) -> ConvProblem:
    filters, channels = weights[0], weights[1] * groups
    if groups < 1 or filters % groups:
        raise ModelError(f"its {filters} filters do not split into {groups} groups")
    dims = (None,) * len(weights) if x is None else x
    if len(dims) != len(weights) or dims[1] not in (None, channels):
        raise ModelError(f"its input of {ir.Shape(dims)} does not fit weights of {ir.Shape(weights)}")
    return ConvProblem(dtype.numpy().name, dims[0], channels, dims[2:], filters, window, groups, epilogue)


def _read_epilogue(node: ir.Node) -> tuple[Epilogue, dict[str, ir.Value]]:
    if not node.domain and len(node.inputs) <= 3:
        bias = node.inputs[2] if len(node.inputs) == 3 else None
        return (_NOTHING, {}) if bias is None else (_BIAS, {"bias": bias})
    own = node.domain == OWN_DOMAIN
    names = tuple(node.attributes.get_strings("operands") or ()) if own else ("bias", "z")
    if len(node.inputs) - 2 > (len(names) if node.domain else 1):
        raise ModelError(f"it has {len(node.inputs)} inputs, which is too many")
    operands = {name: value for name, value in zip(names, node.inputs[2:], strict=False) if value is not None}
    activation = node.attributes.get_string("activation")
    parameters: tuple[float, ...] = ()
    if activation is not None:
        if activation not in (ACTIVATIONS if own else (*FUSED_CONV_ACTIVATIONS, "HardSwish")):
            raise ModelError(f"its activation {activation!r} is unknown")
        expected = ACTIVATIONS[activation].parameters
        if expected:
            parameters = tuple(node.attributes.get_floats("activation_params") or ())
        if len(parameters) != len(expected):
            raise ModelError(f"{activation} needs activation_params [{', '.join(expected)}]")
    steps: dict[str, Any] = {name: name in operands for name in ("bias", "z", "scale", "shift", "residual")}
    epilogue = Epilogue(activation=activation, parameters=parameters, **steps)
    if own and not (names == tuple(operands) == epilogue.operands):
        raise ModelError(f"its operands {list(names)} do not fit its inputs and its activation")
    return epilogue, operands


def _check_operands(conv: Operation[ConvProblem]) -> None:
    """Refuses those of a fused node that no broadcasting makes sense of."""
    problem = conv.problem
    if len(conv.anchor.outputs) != 1:
        raise ModelError(f"it has {len(conv.anchor.outputs)} outputs instead of one")
    for name, operand in conv.operands.items():
        if operand.dtype and (dtype := operand.dtype.numpy().name) != problem.dtype:
            raise ModelError(f"its {_TITLES.get(name, name)} is {dtype}, unlike its weights")
        if name in CHANNEL_OPERANDS and lengths(dims_of(operand)) not in (None, (None,), (problem.filters,)):
            raise ModelError(f"its {name} has shape {operand.shape}, for {problem.filters} filters")
        if name in TENSOR_OPERANDS and (misfit := _misfit(conv, name, may_broadcast=True)):
            raise ModelError(misfit)


def _misfit(conv: Operation[ConvProblem], name: str, *, may_broadcast: bool) -> str | None:
    """The output's shape is computed, since the one that a file declares for a fused node may be anything."""
    problem, sizes = conv.problem, lengths(dims_of(conv.operands[name]))
    if sizes is None:
        return None
    size = problem.window.output_size(tuple(length or 1 for length in problem.size))
    spatial = (None if given is None else length for given, length in zip(problem.size, size, strict=True))
    output = (problem.batch, problem.filters, *spatial)
    pairs = zip(reversed(sizes), reversed(output), strict=False)
    has_rank = len(sizes) == len(output) or (may_broadcast and len(sizes) < len(output))
    if has_rank and all(
        None in (own, full) or own == full or (may_broadcast and own == 1) for own, full in pairs
    ):
        return None
    given, expected = (
        ", ".join("?" if size is None else str(size) for size in each) for each in (sizes, output)
    )
    return f"its {_TITLES.get(name, name)} has shape [{given}], but must have the output's, [{expected}]"
