"""The nodes that have no kernel, on ONNX Runtime's CPU provider."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from fusion.errors import ModelError, UsageError
from fusion.files import limits, skeleton
from fusion.graph.declarations import known_lengths
from fusion.graph.editing import label
from fusion.runtime.load.partition import Partition
from fusion.support import extras
from fusion.support.cpu_sessions import gist, open_on_cpu
from fusion.support.text import counted

_MAX_THREAD_POOLS = 8
"""Each partition has its own. A model in more partitions than this runs them on the calling thread."""
_EXAMPLES = 3


def summarize(refusals: Mapping[ir.Node, str]) -> str:
    """Such as `2 nodes: NonZero 'a' (the operator has no kernel), ...`."""
    return f"{counted(len(refusals), 'node')}: {examples_of(refusals)}"


def examples_of(refusals: Mapping[ir.Node, str]) -> str:
    """One of each cause."""
    causes: dict[tuple[str, str], ir.Node] = {}
    for node, reason in refusals.items():
        causes.setdefault((node.op_type, reason), node)
    examples = [f"{op_type} {label(node)!r} ({reason})" for (op_type, reason), node in causes.items()][
        :_EXAMPLES
    ]
    more = f" and {len(refusals) - len(examples)} more" if len(refusals) > len(examples) else ""
    return ", ".join(examples) + more


class CpuProgram:
    """One partition. Safe to run from several threads."""

    def __init__(self, part: Partition, model: ir.Model, cpu_parts: int) -> None:
        onnxruntime = extras.require("onnxruntime", f"running {part.nodes[0].op_type}, which has no kernel,")
        options = onnxruntime.SessionOptions()
        # Its folds would take ONNX's word for sizes on which its own kernels disagree.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Both would keep memory for every size that has been seen.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.intra_op_num_threads = 0 if cpu_parts <= _MAX_THREAD_POOLS else 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._inputs = [str(value.name) for value in part.inputs]
        content = _serialize(part, model)
        try:
            self._session = open_on_cpu(content, options)
        except Exception as error:
            raise ModelError(
                f"a node has no kernel, and ONNX Runtime refuses it too: {gist(error)}"
            ) from error
        for value, found in zip(part.outputs, self._session.get_outputs(), strict=True):
            value.type = value.type or _parse_type(found.type)  # a later part must declare it

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        feed = {name: each for name, each in zip(self._inputs, inputs, strict=True) if each is not None}
        try:
            return list(self._session.run(None, feed))
        except Exception as error:
            raise UsageError(f"a node on the CPU failed on these inputs: {gist(error)}") from error


def _serialize(part: Partition, model: ir.Model) -> bytes:
    if (
        sum(value.const_value.nbytes for value in part.weights if value.const_value)
        > limits.MAX_MESSAGE_BYTES
    ):
        raise ModelError("the nodes that have no kernel hold over 2 GiB of weights, which is the limit")
    view: Any = ir.GraphView(
        part.inputs,
        part.outputs,
        nodes=part.nodes,
        initializers=part.weights,
        opset_imports=model.opset_imports,
        name="fallback",
    )
    proto = skeleton.serialize(
        ir.Model(view, ir_version=model.ir_version, functions=[*model.functions.values()])
    )
    # ONNX Runtime infers the lengths for itself, from the proven numbers of the inputs.
    del proto.graph.value_info[:]
    for value, described in zip(part.inputs, proto.graph.input, strict=True):
        if isinstance(value.type, ir.TensorType):
            described.type.CopyFrom(
                onnx.helper.make_tensor_type_proto(value.type.dtype, known_lengths(value))
            )
    for value in proto.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    return bytes(proto.SerializeToString())


def _parse_type(text: str) -> ir.TypeProtocol | None:
    """From `tensor(float)` or `seq(tensor(float))`."""
    if not (match := re.fullmatch(r"(seq\()?tensor\((\w+)\)\)?", text)):
        return None
    tensor = ir.TensorType(ir.DataType(onnx.TensorProto.DataType.Value(match[2].upper())))
    return ir.SequenceType(tensor) if match[1] else tensor
