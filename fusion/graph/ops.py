"""Reading a Conv node, plain or fused, as a `ConvProblem` and its operands.

A fused node has two spellings, both with Conv's attributes, `activation` and `activation_params`:

- `com.microsoft::FusedConv(X, W, B?, Z?)`, wherever its schema can say the epilogue;
- otherwise a node in our own domain, which a model-local function defines. Its inputs are X, W
  and the operands that its attribute `operands` names, in that order.

Per-channel operands (bias, slope, scale, shift) are 1-D, one number per filter, in the node's type.
Z and the residual have exactly the output's shape; like any input, they may be initializers.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import onnx_ir as ir

from fusion.algebra.epilogue import ACTIVATIONS, Epilogue
from fusion.algebra.problems import ConvProblem, Window
from fusion.errors import ModelError, UnsupportedError
from fusion.graph.declarations import known_lengths
from fusion.graph.sizes import Lengths

MICROSOFT_DOMAIN = "com.microsoft"
OWN_DOMAIN = "fusion"
OWN_VERSION = 1
"""The format of our own nodes, recorded as the domain's opset version."""

FUSED_CONV_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Clip", "HardSigmoid")
"""What every ONNX Runtime's FusedConv accepts. Recent ones add HardSwish, which we read but never write."""

_NOTHING, _BIAS = Epilogue(), Epilogue(bias=True)


@dataclass(frozen=True)
class Convolution:
    problem: ConvProblem
    x: ir.Value
    weights: ir.Value
    operands: Mapping[str, ir.Value]
    """By the names in `Epilogue.operands`."""


def is_plain_conv(node: ir.Node) -> bool:
    return node.domain == "" and node.op_type == "Conv"


def is_fused_conv(node: ir.Node) -> bool:
    return node.domain == OWN_DOMAIN or (node.domain, node.op_type) == (MICROSOFT_DOMAIN, "FusedConv")


def read_conv(node: ir.Node) -> Convolution:
    """Raises `ModelError` if the node is malformed, `UnsupportedError` if too little is known of it."""
    x, weights = (*node.inputs, None, None)[:2]
    if x is None or weights is None:
        raise ModelError("it lacks its input or its weights")
    epilogue, operands = read_epilogue(node)
    problem = _problem(
        weights.dtype or x.dtype,
        known_lengths(x),
        known_lengths(weights),
        node.attributes.get_int("group", 1),
        _WindowAttributes.of(node),
        epilogue,
    )
    return Convolution(problem, x, weights, operands)


def read_window(node: ir.Node, kernel: tuple[int, ...]) -> Window:
    """The window of a convolution."""
    return _window(_WindowAttributes.of(node), kernel)


def read_pool(node: ir.Node) -> Window:
    """ONNX Runtime takes a pool that has both `auto_pad` and `pads`, and ignores the second."""
    attributes = _WindowAttributes.of(node)
    kernel = tuple(attributes.kernel_shape or ())
    if min(kernel, default=0) < 1:
        raise ModelError(f"its kernel_shape is {list(kernel)}")
    is_explicit = attributes.auto_pad in (None, "", "NOTSET")
    return _window(attributes if is_explicit else attributes._replace(pads=None), kernel)


class _WindowAttributes(NamedTuple):
    auto_pad: str | None = None
    dilations: Sequence[int] | None = None
    kernel_shape: Sequence[int] | None = None
    pads: Sequence[int] | None = None
    strides: Sequence[int] | None = None

    @classmethod
    def of(cls, node: ir.Node) -> Self:
        given: dict[str, Any] = {}
        for name, attribute in node.attributes.data.items():
            if name in cls._fields:
                given[name] = attribute.as_string() if name == "auto_pad" else attribute.as_ints()
        return cls(**given)


# A large model repeats a few layers, so these two work each out once.
@functools.lru_cache(maxsize=1024)
def _problem(
    dtype: ir.DataType | None,
    x: Lengths | None,
    weights: Lengths | None,
    groups: int,
    attributes: _WindowAttributes,
    epilogue: Epilogue,
) -> ConvProblem:
    if dtype is None or weights is None or not (shape := ir.Shape(weights)).is_static():
        raise UnsupportedError("the type or shape of its weights is unknown")
    if len(weights) < 3:
        raise ModelError(f"its weights have shape {shape}, with no spatial axis")
    filters, channels_per_group, *kernel = shape.numpy()
    if groups < 1 or filters % groups:
        raise ModelError(f"its {filters} filters do not split into {groups} groups")
    dims = (None,) * len(weights) if x is None else x
    channels = channels_per_group * groups
    if x is not None and (len(x) != len(weights) or dims[1] not in (None, channels)):
        raise ModelError(f"its input has shape {ir.Shape(x)}, which does not fit weights of {shape}")
    window = _window(attributes, tuple(kernel))
    return ConvProblem(
        dtype.numpy().name, dims[0], channels, tuple(dims[2:]), filters, window, groups, epilogue
    )


@functools.lru_cache(maxsize=1024)
def _window(attributes: _WindowAttributes, kernel: tuple[int, ...]) -> Window:
    def per_axis(name: str, default: int, count: int) -> tuple[int, ...]:
        given = tuple(getattr(attributes, name) or (default,) * count)
        if len(given) != count or min(given) < default:
            raise ModelError(f"its {name} are {list(given)}; expected {count} of at least {default}")
        return given

    rank = len(kernel)
    if tuple(attributes.kernel_shape or kernel) != kernel:
        raise ModelError(f"its kernel_shape is not that of its weights, {list(kernel)}")
    auto_pad = attributes.auto_pad or "NOTSET"
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ModelError(f"its auto_pad is {auto_pad!r}")
    pads = per_axis("pads", 0, 2 * rank)
    if auto_pad != "NOTSET" and any(pads):
        raise ModelError("it has both pads and auto_pad")
    strides, dilations = per_axis("strides", 1, rank), per_axis("dilations", 1, rank)
    return Window(kernel, strides, dilations, pads, "NOTSET" if auto_pad == "VALID" else auto_pad)


def read_epilogue(node: ir.Node) -> tuple[Epilogue, dict[str, ir.Value]]:
    """The epilogue of a plain or fused Conv, and its operands by name."""
    if is_plain_conv(node) and len(node.inputs) <= 3:
        bias = node.inputs[2] if len(node.inputs) == 3 else None
        return (_NOTHING, {}) if bias is None else (_BIAS, {"bias": bias})
    own = node.domain == OWN_DOMAIN
    names = tuple(node.attributes.get_strings("operands") or ()) if own else ("bias", "z")
    if len(node.inputs) - 2 > (1 if is_plain_conv(node) else len(names)):
        raise ModelError(f"it has {len(node.inputs)} inputs, which is too many")
    operands = {name: value for name, value in zip(names, node.inputs[2:], strict=False) if value is not None}
    activation = node.attributes.get_string("activation") if is_fused_conv(node) else None
    parameters: tuple[float, ...] = ()
    if activation is not None:
        if activation not in (ACTIVATIONS if own else (*FUSED_CONV_ACTIVATIONS, "HardSwish")):
            raise ModelError(f"its activation {activation!r} is unknown")
        expected = ACTIVATIONS[activation].parameters
        if expected:
            parameters = tuple(node.attributes.get_floats("activation_params") or ())
        if len(parameters) != len(expected):
            raise ModelError(f"{activation} needs activation_params [{', '.join(expected)}]")
    epilogue = Epilogue(
        bias="bias" in operands,
        z="z" in operands,
        activation=activation,
        parameters=parameters,
        scale="scale" in operands,
        shift="shift" in operands,
        residual="residual" in operands,
    )
    if own and not (names == tuple(operands) == epilogue.operands):
        raise ModelError(f"its operands {list(names)} do not fit its inputs and its activation")
    return epilogue, operands
