"""Which runtime has which of ONNX Runtime's own operators, fused convolutions aside.

From the kernel registry of the ROCm provider (ONNX Runtime 1.22) and the parser of MIGraphX (ROCm 7.1).
That an operator is registered says nothing about limits on its attributes.
"""

from dataclasses import dataclass

NCHWC_DOMAIN = "com.microsoft.nchwc"
"""What ORT_ENABLE_ALL writes on x86. Its weights are reordered for the CPU that saved the file."""


@dataclass(frozen=True)
class Support:
    """Each set holds names of operators, or a whole domain."""

    runs: frozenset[str] = frozenset()
    runs_on_cpu: frozenset[str] = frozenset()
    lacks: frozenset[str] = frozenset()
    is_complete: bool = False
    """Whether it has no other operator but ONNX's, and takes no plug-ins."""
    expands: bool = False
    """Whether it unfuses what it can on loading, before it resorts to the CPU."""


_ON_BOTH_GPU_RUNTIMES = frozenset(
    {
        "Attention",
        "BiasAdd",
        "BiasGelu",
        "BiasSplitGelu",
        "FastGelu",
        "Gelu",
        "GroupNorm",
        "GroupQueryAttention",
        "LayerNormalization",
        "MatMulNBits",
        "MultiHeadAttention",
        "NhwcConv",
        "QuickGelu",
        "SimplifiedLayerNormalization",
        "SkipLayerNormalization",
        "SkipSimplifiedLayerNormalization",
    }
)
_ON_ROCM_PROVIDER = _ON_BOTH_GPU_RUNTIMES | {
    "BiasDropout",
    "BiasSoftmax",
    "EmbedLayerNormalization",
    "FusedMatMul",
    "GemmFastGelu",
    "SkipGroupNorm",
}
_QUANTIZED = frozenset(
    {
        "MatMulIntegerToFloat",
        "QLinearAdd",
        "QLinearAveragePool",
        "QLinearConcat",
        "QLinearGlobalAveragePool",
        "QLinearLeakyRelu",
        "QLinearMul",
        "QLinearSigmoid",
    }
)
_NOT_ON_ROCM_PROVIDER = _QUANTIZED | {"DynamicQuantizeMatMul", "FusedGemm", "QGemm", NCHWC_DOMAIN}
_NOT_ON_CPU = frozenset(
    {"BiasAdd", "BiasDropout", "BiasSoftmax", "BiasSplitGelu", "GroupNorm", "NhwcConv", "SkipGroupNorm"}
)
_ON_OTHER_HARDWARE = frozenset({"FusedMatMulActivation", "NhwcFusedConv"})

SUPPORT = {
    "fusion": Support(
        runs_on_cpu=(_ON_ROCM_PROVIDER | _NOT_ON_ROCM_PROVIDER | {"RotaryEmbedding"}) - _NOT_ON_CPU,
        lacks=_ON_OTHER_HARDWARE,
        expands=True,
    ),
    "ort-rocm": Support(runs=_ON_ROCM_PROVIDER, runs_on_cpu=_NOT_ON_ROCM_PROVIDER, lacks=_ON_OTHER_HARDWARE),
    "migraphx": Support(
        runs=_ON_BOTH_GPU_RUNTIMES
        | _QUANTIZED
        | {"DequantizeLinear", "ImageScaler", "QuantizeLinear", "RotaryEmbedding"},
        lacks=frozenset({NCHWC_DOMAIN}),
        is_complete=True,
    ),
}
