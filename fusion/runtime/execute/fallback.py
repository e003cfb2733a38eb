"""The nodes that have no kernel, on ONNX Runtime's CPU provider."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.errors import ModelError, UsageError
from fusion.graph.editing import is_foreign, label
from fusion.graph.sizes import dims_of
from fusion.passes.inference.onnxruntime_inference import parse_type
from fusion.runtime.load.cpu_refusals import cutout_for_cpu
from fusion.runtime.load.partition import Partition
from fusion.support import extras
from fusion.support.cpu_sessions import gist, open_plainly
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
        extras.require("onnxruntime", f"running {part.nodes[0].op_type}, which has no kernel,")
        self._part = part
        content = cutout_for_cpu(part, model).with_weights()
        try:
            self._session = open_plainly(content, threads=0 if cpu_parts <= _MAX_THREAD_POOLS else 1)
        except Exception as error:
            raise ModelError(
                f"a node has no kernel, and ONNX Runtime refuses it too: {gist(error)}"
            ) from error
        for value, found in zip(part.outputs, self._session.get_outputs(), strict=True):
            value.type = value.type or parse_type(found.type)  # a later part must declare it

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        given = zip(self._part.inputs, inputs, strict=True)
        feed = {value.name: each for value, each in given if each is not None}
        try:
            results = list(self._session.run(None, feed))
        except Exception as error:
            raise UsageError(f"a node on the CPU failed on these inputs: {gist(error)}") from error
        for value, result in zip(self._part.outputs, results, strict=True):
            _check_rank(value, result)
        return results


def _check_rank(value: ir.Value, result: Any) -> None:
    """Of an operator that we do not know. Its readers were planned on the file's word, or ONNX Runtime's."""
    dims = dims_of(value) if is_foreign(value.producer()) and value.uses() else None
    if dims is not None and isinstance(result, np.ndarray) and result.ndim != len(dims):
        raise ModelError(f"{value.name!r} has {result.ndim} axes, and was declared to have {len(dims)}")
