"""Makes a Concat along the channels free, by giving its inputs their places in its output beforehand.

A slot is only a wish. Whatever does not end up in its place, the Concat copies there.
"""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from fusion.graph.editing import is_op
from fusion.graph.sizes import dims_of
from fusion.kernels.builder import Joined, Slot
from fusion.kernels.tensor import VECTOR_BYTES


def assign_slots(nodes: Sequence[ir.Node]) -> dict[ir.Value, Slot]:
    """Last nodes first: a DenseNet's widest Concat then holds all the narrower ones before it."""
    slots: dict[ir.Value, Slot] = {}
    for node in reversed(nodes):
        if is_op(node, "Concat") and (parts := _parts(node, node.inputs)):
            total = sum(channels for _, channels in parts)
            whole = slots.setdefault(node.outputs[0], _span(parts, slots) or Slot(Joined(total), 0, total))
            start = whole.start
            for value, channels in parts:
                slots.setdefault(value, Slot(whole.joined, start, channels))
                start += channels
        elif is_op(node, "Split") and (parts := _parts(node, node.outputs)):
            source, span = node.inputs[0], _span(parts, slots)
            if source is not None and span is not None:
                slots.setdefault(source, span)
    return slots


def _parts(node: ir.Node, values: Sequence[ir.Value | None]) -> list[tuple[ir.Value, int]] | None:
    """Each value with its channels, if the node works along them and each is made of whole vectors."""
    axis, parts = node.attributes.get_int("axis", 0), []
    for value in values:
        dims = dims_of(value) or ()
        if value is None or value.dtype is None or len(dims) < 2 or axis % len(dims) != 1:
            return None
        channels = dims[1]
        if not isinstance(channels, int) or channels < 1 or channels * value.dtype.itemsize % VECTOR_BYTES:
            return None
        parts.append((value, channels))
    return parts


def _span(parts: Sequence[tuple[ir.Value, int]], slots: dict[ir.Value, Slot]) -> Slot | None:
    """The slot that the parts fill together, if they lie side by side already."""
    if any(value not in slots for value, _ in parts):
        return None
    found = [slots[value] for value, _ in parts]
    for left, right in itertools.pairwise(found):
        if right.joined is not left.joined or right.start != left.start + left.channels:
            return None
    return Slot(found[0].joined, found[0].start, sum(each.channels for each in found))
