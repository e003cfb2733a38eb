"""What ONNX Runtime's MIGraphX provider does with a file that MIGraphX's own parser refuses.

From `GetCapability` in its source, migraphx_execution_provider.cc. It has not been run.
"""

from collections.abc import Mapping

import onnx_ir as ir

from fusion.passes.unfuse.acceptance import Judgement, Status
from fusion.runtime_rules import MOST_UNKNOWN_NODES


class MigraphxProvider:
    def __init__(self, judgements: Mapping[ir.Node, Judgement], model: ir.Model) -> None:
        """`judgements` are MIGraphX's, of a model whose calls have been inlined as ONNX Runtime does."""
        self._model = model
        unknown = [
            node
            for node, judgement in judgements.items()
            if judgement.on_cpu and node.op_identifier() not in model.functions
        ]
        self._count = sum(node.graph is model.graph for node in unknown)
        self._nested = {node.op_type for node in unknown if node.graph is not model.graph}

    def explain(self, node: ir.Node, judgement: Judgement) -> Judgement:
        """`judgement`, with the provider's part in its cause if the provider loads the node."""
        if judgement.on_cpu in (None, Status.WILL_NOT_LOAD):
            return judgement
        if node.op_identifier() in self._model.functions:
            return self.explain_call(judgement)
        doubt = ", if the CPU can execute it" if judgement.on_cpu is Status.CANNOT_TELL else ""
        if node.op_type in self._nested:
            doubt += "; from a subgraph it may reach the parser all the same"
        return self._extend(judgement, "runs the node on the CPU", doubt)

    def explain_call(self, judgement: Judgement) -> Judgement:
        return self._extend(judgement, "inlines it, and leaves to the CPU only what MIGraphX lacks")

    def _extend(self, judgement: Judgement, fate: str, doubt: str = "") -> Judgement:
        if self._count > MOST_UNKNOWN_NODES:
            fate = (
                "runs the whole graph on the CPU "
                f"({self._count:,} unknown nodes, past its limit of {MOST_UNKNOWN_NODES})"
            )
        provider = f"ONNX Runtime's MIGraphX provider {fate}{doubt}"
        return Judgement(judgement.status, f"{judgement.cause}, so its parser refuses the file; {provider}")
