"""Telling fused nodes from others."""

import onnx_ir as ir

MICROSOFT_DOMAIN = "com.microsoft"
OWN_DOMAIN = "fusion"


def fused_kind(node: ir.Node) -> str | None:
    """The kind of fusion that a node is; None for any other node. Version 1 has only convolutions."""
    if node.domain == OWN_DOMAIN:
        kind = node.attributes.data.get("kind")
        return "conv" if kind is None else str(kind.value)
    return "conv" if node.op_type == "FusedConv" and node.domain == MICROSOFT_DOMAIN else None


def is_fused_conv(node: ir.Node) -> bool:
    return fused_kind(node) == "conv"


def is_conv(node: ir.Node) -> bool:
    """Plain or fused."""
    return (node.op_type == "Conv" and node.domain == "") or is_fused_conv(node)
