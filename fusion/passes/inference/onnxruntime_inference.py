"""ONNX Runtime's inference, for the operators that ONNX does not define. It is asked one node at a time.

Only types and ranks are taken: its kernels are not held to the lengths that it infers.
"""

import functools
import re
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from fusion.graph.sizes import Size
from fusion.passes.inference.onnx_inference import Inferred, Question
from fusion.support import cpu_sessions

_IR_VERSION = 10
_SHAPE_OPSET = 21


def ask_onnxruntime(node: ir.Node, opsets: Mapping[str, int]) -> Sequence[Inferred]:
    """Empty if it is not installed, or has no kernel for the node."""
    if node.domain not in opsets or (question := Question.of(node)) is None:
        return ()
    if not cpu_sessions.is_installed():
        return ()
    inputs = [
        onnx.ValueInfoProto(name=name, type=kind)
        for name, kind in question.types.items()
        if name not in question.data
    ]
    # An absent output keeps its place, and has no name.
    question.node.output[:] = [
        name if value.name != "" else ""
        for name, value in zip(question.node.output, node.outputs, strict=True)
    ]
    graph = onnx.helper.make_graph([question.node], "node", inputs, [], [*question.data.values()])
    versions = {"": _SHAPE_OPSET, node.domain: opsets[node.domain]}
    imports = [onnx.helper.make_opsetid(*each) for each in versions.items()]
    model = onnx.helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=imports)
    return [
        (parse_type(kind), None if rank is None else tuple(Size() for _ in range(rank)))
        for kind, rank in _types_and_ranks(model.SerializeToString())
    ]


def parse_type(text: str) -> ir.TypeProtocol | None:
    """From `tensor(float)` or `seq(tensor(float))`."""
    if not (match := re.fullmatch(r"(seq\()?tensor\((\w+)\)\)?", text)):
        return None
    tensor = ir.TensorType(ir.DataType(onnx.TensorProto.DataType.Value(match[2].upper())))
    return ir.SequenceType(tensor) if match[1] else tensor


@functools.lru_cache(maxsize=256)
def _types_and_ranks(content: bytes) -> list[tuple[str, int | None]]:
    model = onnx.ModelProto.FromString(content)
    names = list(model.graph.node[0].output)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name)
    if not (found := _outputs(model)):
        return []
    ranks = {name: len(shape) for name, (_, shape) in found.items() if shape}
    # It shows an unknown rank as it does a scalar's. The length of a Shape tells them apart.
    for name, (kind, shape) in found.items():
        if not shape and kind.startswith("tensor"):
            model.graph.node.append(onnx.helper.make_node("Shape", [name], [f"{name}_shape"]))
            model.graph.output.add(name=f"{name}_shape")
    if len(model.graph.node) > 1:
        measured = _outputs(model)
        ranks |= {name: 0 for name in found if measured.get(f"{name}_shape") == ("tensor(int64)", [0])}
    return [(found[name][0] if name else "", ranks.get(name)) for name in names]


def _outputs(model: onnx.ModelProto) -> dict[str, tuple[str, list[int | str | None]]]:
    try:
        session = cpu_sessions.open_plainly(model.SerializeToString())
    except Exception:
        return {}
    return {each.name: (each.type, each.shape) for each in session.get_outputs()}
