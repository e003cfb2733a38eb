"""The order in which quantized nodes are rewritten."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import onnx_ir as ir

from fusion.errors import ModelError, UnsupportedError
from fusion.graph.editing import is_op, label, opset
from fusion.graph.emitter import Emitter
from fusion.graph.reading import checking_attributes
from fusion.graph.splicing import Splicer
from fusion.passes.inference.shapes import infer_shapes
from fusion.passes.quantized import layers, motion, operators, weights
from fusion.passes.simplify.dead_code import remove_dead_code
from fusion.passes.simplify.no_ops import remove_no_op
from fusion.passes.unfuse.expansions import discard

Rule: TypeAlias = Callable[[ir.Node, Emitter], Mapping[ir.Value, ir.Value] | None]
"""Gives what is to replace the node's results, or None to leave it. It may raise `UnsupportedError` too."""

_STANDARD = ("ConvInteger", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "QuantizeLinear")
_OURS = {*operators.RULES, *weights.OPERATORS, *(("", each) for each in _STANDARD)}


def is_quantized(model: ir.Model) -> bool:
    return any((node.domain, node.op_type) in _OURS for node in model.graph)


def lower_quantized(model: ir.Model) -> bool:
    """In the main graph, since bodies run on the CPU."""
    if not is_quantized(model):
        return False
    splicer = Splicer(model)
    early = weights.Folder(splicer.names, "QuantizeLinear", "MatMulNBits")
    _walk(model, splicer, early, operators.spell_out, motion.move, layers.on_integers)
    # Only now is it known which weights are wanted as floats, and who reads what.
    late = weights.Folder(splicer.names, "DequantizeLinear")
    _walk(model, splicer, late, operators.spread_blocks, motion.copy_for_each_reader)
    return True


def _walk(model: ir.Model, splicer: Splicer, *rules: Rule) -> None:
    def rewrite(node: ir.Node) -> bool:
        if is_op(node, "Identity"):  # What a fold leaves must not hide its constant from the next.
            return remove_no_op(node)
        for rule in rules if node.graph is model.graph and node.outputs else ():
            emit = Emitter(opset(model))
            try:
                with checking_attributes():
                    results = rule(node, emit)
            except UnsupportedError:
                results = None
            except ModelError as error:
                raise ModelError(f"{node.op_type} {label(node)!r} is malformed: {error}") from error
            if results:
                splicer.replace(node, emit.nodes, results)
                return True
            discard(emit.nodes)
        return False

    infer_shapes(model, rewrite)
    remove_dead_code(model)
