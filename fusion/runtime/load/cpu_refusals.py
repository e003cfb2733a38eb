"""Which nodes ONNX Runtime's CPU provider will not load. It is asked, and is given no large weight."""

from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir

from fusion.errors import ModelError
from fusion.files.cutout import Cutout
from fusion.graph.editing import opset, walk
from fusion.graph.evaluation import NUMPY_TYPES
from fusion.graph.parts import Part, alike, part_of, with_sources
from fusion.support import cpu_sessions

NOT_INSTALLED = "ONNX Runtime is not installed, so it could not be asked"
_USUAL_TYPES = frozenset({"FLOAT", "FLOAT16", "INT64", "INT32", "INT8", "UINT8", "BOOL", "STRING"})


def cpu_refusals(nodes: Iterable[ir.Node], model: ir.Model) -> dict[ir.Node, str]:
    """Of these nodes of the main graph, with its reasons. Needs inferred shapes, and ONNX Runtime."""
    groups = alike(nodes)
    if not groups or not (general := _refusal([first for first, *_ in groups], model)):
        return {}
    found: dict[ir.Node, str] = {}
    for group in groups:
        # A node that follows a refused one, and has no type for that reason, is not at fault.
        if found.keys().isdisjoint(_with_types(group[:1])) and (reason := _refusal(group[:1], model)):
            found |= dict.fromkeys(group, reason)
    return found or {groups[0][0]: general}


def cutout_for_cpu(part: Part, model: ir.Model) -> Cutout:
    """Raises `ModelError` if its values or its weights cannot be handed to ONNX Runtime."""
    # Results of under 16 bits come back as their bytes.
    for value in (*part.inputs, *(each for each in part.outputs if each.dtype == ir.DataType.BFLOAT16)):
        if (dtype := value.dtype) and dtype not in NUMPY_TYPES and dtype != ir.DataType.STRING:
            raise ModelError(
                f"{value.name!r} is {dtype.name.lower()}, which cannot pass to or from the nodes on the CPU"
            )
    cutout = Cutout(part, model)
    cutout.check_size()
    return cutout


def doubts(nodes: Iterable[ir.Node], model: ir.Model) -> dict[ir.Node, str]:
    """Where it cannot be asked: the nodes that it may well refuse, with the grounds."""
    if opset(model) > onnx.defs.onnx_opset_version():
        return dict.fromkeys(nodes, f"opset {opset(model)} is newer than we know")
    return {
        node: f"the CPU has few kernels for {dtype.name.lower()}"
        for node in nodes
        for each in walk([node])
        for value in each.inputs
        if value is not None and (dtype := value.dtype) is not None and dtype.name not in _USUAL_TYPES
    }


def _refusal(nodes: Sequence[ir.Node], model: ir.Model) -> str | None:
    nodes = _with_types(nodes)
    part = part_of(nodes, {value for node in nodes for value in node.outputs if value.name})
    return cpu_sessions.refusal(Cutout(part, model).without_weights())


def _with_types(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """A value whose type we do not know cannot be an input, so its producer comes along."""
    return with_sources(nodes, lambda value: value.type is None)
