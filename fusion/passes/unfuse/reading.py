"""Reading a node that anybody may have written.

`ModelError` means that the node is malformed; `UnsupportedError`, that too little is known of it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.algebra.epilogue import CHANNEL_OPERANDS
from fusion.errors import ModelError, UnsupportedError
from fusion.fusions.saved import function_name
from fusion.graph.editing import input_at
from fusion.graph.ops import OWN_DOMAIN, OWN_VERSION, Convolution, read_conv
from fusion.graph.sizes import dims_of, lengths


@contextlib.contextmanager
def checking_attributes() -> Iterator[None]:
    """onnx-ir raises TypeError for an attribute of another type than the one asked for."""
    try:
        yield
    except TypeError as error:
        raise ModelError(f"an attribute has the wrong type: {error}") from error


def read_inputs(node: ir.Node, required: str, optional: str = "") -> dict[str, ir.Value]:
    """The inputs that are present, by the names given with spaces between them."""
    names = [*required.split(), *optional.split()]
    if len(node.inputs) > len(names):
        raise ModelError(f"it has {len(node.inputs)} inputs, which is too many")
    found = {name: value for index, name in enumerate(names) if (value := input_at(node, index)) is not None}
    for name in required.split():
        if name not in found:
            raise ModelError(f"it lacks its input {name}")
    return found


def dtype_of(*values: ir.Value | None) -> np.dtype[Any]:
    """The type that all of `values` share."""
    for value in values:
        if value is not None and value.dtype:
            if not value.dtype.is_floating_point():
                raise ModelError(
                    f"it computes in {value.dtype.name.lower()}, which is no floating-point type"
                )
            return value.dtype.numpy()
    raise UnsupportedError("the type of its input is unknown")


def rank_of(value: ir.Value) -> int:
    if (dims := dims_of(value)) is None:
        raise UnsupportedError("the rank of its input is unknown")
    return len(dims)


def check_own_version(node: ir.Node, model: ir.Model) -> None:
    version = model.opset_imports.get(OWN_DOMAIN, OWN_VERSION)
    if node.domain == OWN_DOMAIN and version != OWN_VERSION:
        raise UnsupportedError(f"it is in format {version}, which needs a newer release of fuse")


def read_fused_conv(node: ir.Node) -> Convolution:
    """Refuses operands that no broadcasting makes sense of."""
    if len(node.outputs) != 1:
        raise ModelError(f"it has {len(node.outputs)} outputs instead of one")
    with checking_attributes():
        conv = read_conv(node)
    # Other runtimes execute the function, and ours the attributes. The function's name ties the two.
    if node.domain == OWN_DOMAIN and node.op_type != function_name(conv.problem):
        raise ModelError(f"its attributes describe {function_name(conv.problem)}, which is another function")
    for name, operand in {"input": conv.x, **conv.operands}.items():
        if operand.dtype and operand.dtype.numpy().name != conv.problem.dtype:
            raise ModelError(f"its {_title(name)} is {operand.dtype.numpy().name}, unlike its weights")
    output = output_sizes(conv)
    for name, operand in conv.operands.items():
        sizes = known_sizes(operand)
        if sizes is None:
            continue
        if name in CHANNEL_OPERANDS and sizes not in ([None], [conv.problem.filters]):
            raise ModelError(f"its {name} has shape {operand.shape}, for {conv.problem.filters} filters")
        if name not in CHANNEL_OPERANDS and not _may_broadcast(sizes, output):
            raise ModelError(describe_misfit(conv, name))
    return conv


def output_sizes(conv: Convolution) -> list[int | None]:
    """Computed, since the shape that a file declares for a fused node may be anything."""
    problem = conv.problem
    size = problem.window.output_size(tuple(length or 1 for length in problem.size))
    spatial = [None if given is None else length for given, length in zip(problem.size, size, strict=True)]
    return [problem.batch, problem.filters, *spatial]


def known_sizes(value: ir.Value) -> list[int | None] | None:
    sizes = lengths(dims_of(value))
    return None if sizes is None else list(sizes)


def describe_misfit(conv: Convolution, name: str) -> str:
    def spell(sizes: list[int | None] | None) -> str:
        return f"[{', '.join('?' if size is None else str(size) for size in sizes or ())}]"

    given, expected = spell(known_sizes(conv.operands[name])), spell(output_sizes(conv))
    return f"its {_title(name)} has shape {given}, but must have the output's, {expected}"


def _may_broadcast(sizes: list[int | None], output: list[int | None]) -> bool:
    pairs = zip(reversed(sizes), reversed(output), strict=False)
    return len(sizes) <= len(output) and all(full is None or size in (1, None, full) for size, full in pairs)


def _title(name: str) -> str:
    return "Z" if name == "z" else name
