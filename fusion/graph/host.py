"""Shape arithmetic: the nodes that a session leaves to NumPy, once per input size."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from fusion.algebra.types import MAX_RANK
from fusion.graph import evaluation
from fusion.graph.editing import constant_tensor, input_at, is_op
from fusion.graph.sizes import dims_of

HOST_INPUTS = "fusion.host_inputs"
"""Under this key a fused node lists the positions of its host operands."""
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_HOST_OPERANDS: dict[str, Sequence[int]] = {
    **{f"Reduce{each}": [1] for each in _REDUCTIONS},
    **dict.fromkeys(("Expand", "Reshape", "Split", "Squeeze", "Tile", "TopK", "Unsqueeze"), (1,)),
    **dict.fromkeys(("Resize", "Upsample"), (1, 2, 3)),
    **dict.fromkeys(("CumSum", "OneHot"), (1,)),
    "ConstantOfShape": [0],
    "Pad": [1, 3],
    "Range": [0, 1, 2],
    "Slice": [1, 2, 3, 4],
}


def host_operands(node: ir.Node) -> list[ir.Value]:
    """The inputs whose values decide what is launched."""
    indices = _HOST_OPERANDS.get(node.op_type, ()) if node.domain == "" else node.meta.get(HOST_INPUTS, ())
    return [value for index in indices if (value := input_at(node, index)) is not None]


def values_read(node: ir.Node) -> list[ir.Value]:
    """The inputs whose elements matter, and not only their shape or type."""
    if is_op(node, "Shape", "Size"):
        return []
    return [value for value in node.inputs[: 1 if is_op(node, "CastLike") else None] if value is not None]


def host_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Those that follow from constants, from sizes, and from the inputs that host operands follow from."""
    able = list(filter(_is_possible, graph))
    # Never from an image: the graph is cut instead.
    small = {value for value in graph.inputs if value.shape is not None and len(value.shape) < 2}
    possible = _following_from(small, able)
    pending = [value for node in graph for value in host_operands(node)] if small else []
    needed: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value not in needed and (producer := value.producer()) is not None and producer in possible:
            pending += values_read(producer)
        needed.add(value)
    return _following_from(needed & small, able) if small else possible


def _following_from(inputs: Collection[ir.Value], nodes: Sequence[ir.Node]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    for node in nodes:
        if all(
            each in inputs or each.producer() in found or constant_tensor(each) for each in values_read(node)
        ):
            found.add(node)
    return found


def _is_possible(node: ir.Node) -> bool:
    if node.domain != "" or not node.outputs or node.outputs[0].dtype not in evaluation.NUMPY_TYPES:
        return False
    if node.op_type == "Split":  # A view, which NumPy need not compute.
        return len(dims_of(node.outputs[0]) or ()) <= MAX_RANK
    return len(node.outputs) == 1 and (node.op_type in evaluation.OPERATORS or is_op(node, "Shape", "Size"))
