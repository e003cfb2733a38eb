"""Putting the expansions of fused nodes in their place."""

import logging
from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from fusion.capability import CapabilityTable
from fusion.errors import ModelError, UnsupportedError
from fusion.graph.domains import OWN_DOMAIN, fused_kind
from fusion.graph.editing import input_at, is_op, label, walk
from fusion.graph.eligibility import FLOAT_TYPES
from fusion.graph.splicing import Splicer
from fusion.passes.inference.shapes import infer_shapes
from fusion.passes.inputs import separate_weights_from_inputs
from fusion.passes.simplify.inline_functions import remove_uncalled
from fusion.passes.unfuse.acceptance import Status, judge
from fusion.passes.unfuse.einsum import is_arithmetic
from fusion.passes.unfuse.expansions import DEFAULT_OPSET, expand
from fusion.passes.unfuse.nonstandard import OTHER_OPSET, expose, nonstandard_nodes, still_hidden
from fusion.runtime_rules import NCHWC_DOMAIN

_logger = logging.getLogger(__name__)

_OF_TRANSFORMERS = ("Attention", "RMSNormalization", "RotaryEmbedding")
"""Fused operators that became standard in opset 23."""

NCHWC_REMEDY = (
    "its weights are reordered for one CPU; take the original model, or save it again with ORT_ENABLE_BASIC"
)


def unfuse(model: ir.Model) -> Counter[str]:
    """Undo, in place, the fused and non-standard nodes. Returns their count by operator.

    A node with no standard form stays, with a warning; a malformed one raises `ModelError`.
    """
    expose(model, _OF_TRANSFORMERS)
    nodes = nonstandard_nodes(model.graph, model, _OF_TRANSFORMERS)
    if nodes:
        infer_shapes(model)
    undone = _undo(nodes, model, hidden=still_hidden(model, _OF_TRANSFORMERS))
    if undone:
        infer_shapes(model)
    return undone


def unfuse_for(model: ir.Model, table: CapabilityTable | None, *, to_fp16: bool = False) -> bool:
    """Undo what would not pass `fuse check` under `table`, so that later passes can fuse it anew.

    With no table, or for a runtime that loads no fused convolution, undo all. Needs inferred shapes.
    """
    loads_none = table is not None and not table.providers
    lacking = table.runtime.lacks_standard if table else ()
    if inlined := expose(model, lacking, inline_all=loads_none):
        infer_shapes(model)
    nodes = nonstandard_nodes(model.graph, model, lacking)
    fine = set() if table is None or loads_none else _fine_among(nodes, model, table, to_fp16)
    undone = _undo([node for node in nodes if node not in fine], model, hidden=still_hidden(model, lacking))
    return inlined or bool(undone)


def composites(model: ir.Model) -> list[ir.Node]:
    """The standard nodes that run on our kernels as their expansions."""
    nodes = (
        node for node in model.graph if is_op(node, "Attention", "RotaryEmbedding") or is_arithmetic(node)
    )
    return [node for node in nodes if (x := input_at(node, 0)) and x.dtype in FLOAT_TYPES]


def expand_composites(model: ir.Model, nodes: Iterable[ir.Node]) -> bool:
    """Needs inferred shapes."""
    return bool(_undo(nodes, model, hidden=()))


def _fine_among(nodes: list[ir.Node], model: ir.Model, table: CapabilityTable, to_fp16: bool) -> set[ir.Node]:
    # What the table says of a float32 node does not hold once it is float16.
    settled = [node for node in nodes if not (to_fp16 and _is_fused_in_float32(node))]
    judgements = zip(settled, judge(settled, model, table), strict=True)
    return {node for node, judgement in judgements if judgement.status is Status.FINE}


def _is_fused_in_float32(node: ir.Node) -> bool:
    return bool(fused_kind(node)) and any(each and each.dtype == ir.DataType.FLOAT for each in node.inputs)


def _undo(nodes: Iterable[ir.Node], model: ir.Model, *, hidden: Iterable[ir.Node]) -> Counter[str]:
    undone: Counter[str] = Counter()
    left: dict[tuple[str, str], list[str]] = {}
    for node in hidden:
        left.setdefault((node.op_type, OTHER_OPSET), []).append(label(node))
    splicer = Splicer(model)
    for node in nodes:
        if node.domain == NCHWC_DOMAIN:
            raise ModelError(f"cannot unfuse {NCHWC_DOMAIN}::{node.op_type} {label(node)!r}: {NCHWC_REMEDY}")
        try:
            splicer.replace(node, *expand(node, model))
            undone[node.op_type] += 1
        except UnsupportedError as reason:
            left.setdefault((node.op_type, str(reason)), []).append(label(node))
        except ModelError as error:
            raise ModelError(f"{node.op_type} {label(node)!r} is malformed: {error}") from error
    for (op_type, cause), (first, *others) in left.items():
        more = f" and {len(others)} more" if others else ""
        _logger.warning("%s %r%s cannot be unfused: %s", op_type, first, more, cause)
    if undone:
        model.opset_imports.setdefault("", DEFAULT_OPSET)
        separate_weights_from_inputs(model)
        _drop_unused_definitions(model)
    return undone


def _drop_unused_definitions(model: ir.Model) -> None:
    """Our functions that nothing calls, and the imports of domains that nothing is in."""
    remove_uncalled(model, {key for key in model.functions if key[0] == OWN_DOMAIN})
    bodies = [model.graph, *model.functions.values()]
    used = {
        "",
        *(key[0] for key in model.functions),
        *(node.domain for body in bodies for node in walk(body)),
    }
    for domain in model.opset_imports.keys() - used:
        del model.opset_imports[domain]
