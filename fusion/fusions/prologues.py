"""Follow a layer's input back through an activation, and the scale and shift before it."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fusion.algebra.epilogue import Epilogue
from fusion.fusions import chains
from fusion.fusions.activations import match_activation
from fusion.graph.affine import Channels, affine_run, narrowed, vanishes
from fusion.graph.editing import Array, constant_tensor
from fusion.graph.sizes import same_shape

_MOST_NODES = 12


class Prologue(NamedTuple):
    """activation(x * scale + shift)"""

    x: ir.Value
    scale: Array
    shift: Array
    activation: Epilogue
    nodes: tuple[ir.Node, ...]


def match_prologue(result: ir.Value, channels: Channels) -> Prologue | None:
    """The longest whose inner values nothing else reads. Its first input may have other readers."""
    way, value = list[tuple[ir.Value, ir.Node]](), result
    while len(way) < _MOST_NODES and (node := value.producer()) and chains.is_link(node):
        if (source := next((it for it in node.inputs if it and not constant_tensor(it)), None)) is None:
            break
        way.append((value := source, node))
    found = (_starting_at(x, node, result, channels) for x, node in reversed(way))
    return next(filter(None, found), None)


def _starting_at(x: ir.Value, first: ir.Node, result: ir.Value, channels: Channels) -> Prologue | None:
    if x.dtype != result.dtype or result.dtype is None or not same_shape(x, result):
        return None
    if not (run := affine_run(x, channels, first)):
        return None
    (last, affine), nodes, activation = run[-1], [node for node, _ in run], Epilogue()
    if last.outputs[0] is not result:
        found = match_activation(last.outputs[0], channels, result.dtype)
        if found is None or found.slope is not None or found.nodes[-1].outputs[0] is not result:
            return None
        nodes += found.nodes
        activation = Epilogue(activation=found.name, parameters=found.parameters)
    single = ir.DataType.FLOAT
    with np.errstate(over="ignore"):
        scale, shift = narrowed(affine.scale, single), narrowed(affine.shift, single)
    if scale is None or shift is None or vanishes(affine.scale, single):
        return None
    return Prologue(x, scale, shift, activation, tuple(nodes))
