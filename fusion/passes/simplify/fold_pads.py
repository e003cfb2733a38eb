"""Fold a Pad with zeros around the spatial axes into the Conv that reads it."""

import onnx_ir as ir

from fusion.errors import ModelError
from fusion.fusions.conv_nodes import read_conv
from fusion.graph.editing import input_at, is_op, remove, scalar, sole_reader, walk
from fusion.graph.eligibility import is_rewritable
from fusion.passes.inference.shape_rules import read_pads


def fold_pads(model: ir.Model) -> bool:
    changed = False
    for node in walk(model.graph):
        while _reads_a_pad(node) and is_rewritable(node, "Conv") and _fold(node):
            changed = True
    return changed


def _reads_a_pad(node: ir.Node) -> bool:
    x = input_at(node, 0)
    return x is not None and is_op(x.producer(), "Pad")


def _fold(conv: ir.Node) -> bool:
    padded = conv.inputs[0]
    assert padded is not None
    pad, own = padded.producer(), _explicit_pads(conv)
    if pad is None or own is None or not _fills_with_zeros(pad):
        return False
    rank = len(own) // 2 + 2
    pads = read_pads(pad, rank)
    if pads is None or min(pads) < 0 or any(pads[:2] + pads[rank : rank + 2]) or not sole_reader(padded):
        return False
    spatial = pads[2:rank] + pads[rank + 2 :]
    conv.attributes.pop("auto_pad", None)
    conv.attributes.add(ir.AttrInt64s("pads", [a + b for a, b in zip(own, spatial, strict=True)]))
    conv.replace_input_with(0, pad.inputs[0])
    remove(pad)
    return True


def _fills_with_zeros(pad: ir.Node) -> bool:
    fill = pad.attributes.get_float("value", 0.0) if input_at(pad, 2) is None else scalar(pad.inputs[2])
    return fill == 0 and pad.attributes.get_string("mode", "constant") == "constant"


def _explicit_pads(conv: ir.Node) -> tuple[int, ...] | None:
    """The Conv's own pads. None if `auto_pad` makes them depend on an unknown size, or on the runtime."""
    try:
        problem = read_conv(conv).problem
    except ModelError:
        return None
    window = problem.window
    axes = zip(problem.size, window.strides, strict=True)
    if window.auto_pad != "NOTSET" and any(length is None and stride > 1 for length, stride in axes):
        return None
    if window.may_skip_start(problem.size):
        return None
    return window.at(tuple(length or 1 for length in problem.size)).pads
