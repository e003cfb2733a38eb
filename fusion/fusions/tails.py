"""Follow the sums of a layer of integers through any elementwise nodes, as one generated chain."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from fusion.algebra.chain import Chain
from fusion.errors import FusionError, UnsupportedError
from fusion.fusions import chains
from fusion.fusions.protocol import Scope
from fusion.graph.affine import Channels
from fusion.graph.editing import escapee, sole_reader
from fusion.graph.sizes import dims_of, same_shape

_MOST_WHOLE_TENSORS = 2
"""Each is loaded for all of a lane's sums at once."""


class Tail(NamedTuple):
    nodes: tuple[ir.Node, ...]
    """The last gives the result."""
    chain: Chain
    operands: dict[str, ir.Value]
    """But for the sums."""
    per_channel: tuple[str, ...]
    per_element: tuple[str, ...]


def match_tails(sums: ir.Value, channels: Channels, scope: Scope) -> Iterator[Tail]:
    """Shortest first."""
    nodes: list[ir.Node] = []
    steps: chains.Steps = {}
    readers = set(sums.consumers())
    # The earliest reader has all that it reads of the tail. If that one stays outside, so must the others.
    while readers and not sums.is_graph_output() and len(nodes) + len(readers) <= chains.MAX_NODES:
        node = scope.in_order(readers)[0]
        if node.graph is not sums.graph or node in scope.taken or not chains.is_link(node):
            return
        try:
            _take(node, nodes, steps, sums, channels, scope)
            tail = _as_tail(nodes, chains.checked(steps), sums, channels)
        except FusionError:
            return
        readers.remove(node)
        if not readers and not escapee(nodes, node.outputs):
            yield tail
        readers.update(node.outputs[0].consumers())


def _take(
    node: ir.Node, nodes: list[ir.Node], steps: chains.Steps, sums: ir.Value, channels: Channels, scope: Scope
) -> None:
    """With what only prepares its other inputs: a DequantizeLinear, or a product of scales."""
    own = chains.read(node)
    for each in chains.leaves(own):
        source = each.value.producer()
        if source is None or each.value is sums or each.value in steps or each.trailing_axes:
            continue
        is_small = _is_one(each, channels) or _is_per_channel(each, channels)
        is_wanted = scope.is_free(source, "DequantizeLinear") or (is_small and scope.is_free(source, "Mul"))
        if is_wanted and sole_reader(each.value) is node:
            own = chains.read(source) | own
            nodes.append(source)
    nodes.append(node)
    steps.update(own)


def _as_tail(nodes: list[ir.Node], steps: chains.Steps, sums: ir.Value, channels: Channels) -> Tail:
    chain, inputs = chains.as_chain(steps, first=[chains.Input(sums)])
    del inputs["x0"]
    varying = {name: each for name, each in inputs.items() if not _is_one(each, channels)}
    per_channel = tuple(name for name, each in varying.items() if _is_per_channel(each, channels))
    others = {name: each for name, each in varying.items() if name not in per_channel}
    are_whole = all(same_shape(each.value, sums) and not each.trailing_axes for each in others.values())
    if not are_whole or len(others) > _MOST_WHOLE_TENSORS:
        raise UnsupportedError("an operand is neither per channel nor of the result's shape")
    operands = {name: each.value for name, each in inputs.items()}
    return Tail(tuple(nodes), chain, operands, per_channel, tuple(others))


def _is_one(operand: chains.Input, channels: Channels) -> bool:
    return _aligned(operand, channels) == [1] * channels.rank


def _is_per_channel(operand: chains.Input, channels: Channels) -> bool:
    shape = [1] * channels.rank
    shape[channels.axis] = channels.count
    return _aligned(operand, channels) == shape


def _aligned(operand: chains.Input, channels: Channels) -> list[object] | None:
    dims = dims_of(operand.value)
    return (
        None
        if dims is None
        else [*[1] * (channels.rank - len(dims) - operand.trailing_axes), *dims, *[1] * operand.trailing_axes]
    )
