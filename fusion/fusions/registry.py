"""The kinds of fusion. Where two want a node, a saved kind has it, and then the earlier."""

import pkgutil

from fusion.fusions.protocol import AnyFusion

_KINDS = (
    "conv:Conv",
    "conv_transpose:ConvTranspose",
    "integer_mean:IntegerMean",  # Before the layers, whose tails would dequantize for it.
    "integer_blocks:IntegerSeparable",  # These two before the layers that they are made of.
    "integer_blocks:IntegerExtended",
    "integer_layers:IntegerConv",
    "integer_layers:IntegerMatMul",
    "attention:Attention",
    "matmul:MatMul",
    "norm:Norm",  # After the layers, whose epilogue adds a residual with less traffic.
    "excite:Excite",
    "separable:Separable",
    "pair:Pair",
    "extended:Extended",
    "pointwise:Pointwise",  # Last, since it takes whatever is left.
)
FUSIONS: dict[str, AnyFusion] = {
    each.kind: each() for each in (pkgutil.resolve_name(f"{__package__}.{name}") for name in _KINDS)
}
SAVED = [each for each in FUSIONS.values() if each.version is not None]
AT_LOAD = [each for each in FUSIONS.values() if each.version is None]
