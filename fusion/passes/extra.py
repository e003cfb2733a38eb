"""A caller's own passes: onnx-ir passes, and onnxscript's rewrite rules and rule sets."""

import sys
from typing import Any

import onnx_ir as ir

from fusion.errors import UsageError


def as_ir_pass(extra: Any) -> tuple[str, ir.passes.PassBase]:
    """Its name, and it as an onnx-ir pass."""
    if isinstance(extra, ir.passes.PassBase):
        return type(extra).__name__, extra
    # Whoever has a rule has imported onnxscript, which is slow to import.
    rewriter = sys.modules.get("onnxscript.rewriter")
    if rewriter is not None and isinstance(extra, rewriter.RewriteRule):
        return extra.name or "RewriteRule", rewriter.RewritePass([extra])
    if rewriter is not None and isinstance(extra, rewriter.RewriteRuleSet):
        return "RewriteRuleSet", rewriter.RewritePass(extra)
    raise UsageError(f"an extra pass must be an onnx-ir pass or an onnxscript rewrite rule, not {extra!r}")


def run_in_place(extra: ir.passes.PassBase, model: ir.Model) -> None:
    result = extra(model).model
    if result is not model:
        for name in ("graph", "ir_version", "producer_name", "producer_version", "domain", "doc_string"):
            setattr(model, name, getattr(result, name))
        functions = dict(result.functions)
        model.functions.clear()
        model.functions.update(functions)
        model.metadata_props.update(result.metadata_props)
    model.graph.sort()
