"""Reading the window of a convolution or a pool."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import onnx_ir as ir

from fusion.algebra.problems import Window
from fusion.errors import ModelError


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


# A large model repeats a few layers.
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
