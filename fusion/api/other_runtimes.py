"""What keeps a file from loading on a runtime that we cannot ask, other than its non-standard nodes."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from fusion.graph.editing import opset, walk
from fusion.passes.unfuse.acceptance import Judgement, Status
from fusion.passes.unfuse.nonstandard import nonstandard_nodes
from fusion.runtime_rules import Runtime


def obstacles(
    model: ir.Model, runtime: Runtime, refused_on_cpu: Mapping[ir.Node, str]
) -> Iterator[tuple[ir.Node | None, Judgement]]:
    """With the node at fault, if there is one. `refused_on_cpu` is what ONNX Runtime's CPU does not load."""
    if failure := runtime.version_failure(model.ir_version, opset(model)):
        yield None, Judgement(Status.WILL_NOT_LOAD, failure)
        return
    lacking = {node: lack for node in walk(model.graph) if (lack := _lack(node, runtime))}
    for node, lack in lacking.items():
        yield node, Judgement(Status.WILL_NOT_LOAD, f"{runtime.title} does not have {lack}")
    for node, reason in refused_on_cpu.items():
        # Its lists decide on the non-standard operators that it does not leave to the CPU.
        is_listed = any(each.op_type not in runtime.runs_on_cpu for each in nonstandard_nodes([node], model))
        if node not in lacking and not is_listed:
            doubt = f"{runtime.title} may not load it, since ONNX Runtime's CPU does not: {reason}"
            yield node, Judgement(Status.CANNOT_TELL, doubt)


def _lack(node: ir.Node, runtime: Runtime) -> str | None:
    if node.domain in runtime.lacks_domains:
        return f"the operators of {node.domain}"
    for value in (*node.inputs, *node.outputs) if runtime.lacks_types else ():
        if value is not None and (dtype := value.dtype) is not None and dtype.name in runtime.lacks_types:
            return f"the type {dtype.name.lower()}"
    return None
