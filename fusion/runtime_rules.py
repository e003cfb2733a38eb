"""All that we know of the runtimes that may execute a saved model.

Which of ONNX Runtime's own operators each has comes from the kernel registry of the ROCm provider (ONNX
Runtime 1.22) and the parser of MIGraphX (ROCm 7.1). That says nothing about limits on their attributes.
"""

from dataclasses import dataclass

from fusion.algebra.problems import ConvProblem, Problem
from fusion.algebra.types import FLOATS
from fusion.errors import UsageError

KERNELS = ("all", "miopen", "hip")
"""Whose kernels a user may ask for."""
NCHWC_DOMAIN = "com.microsoft.nchwc"
"""What ORT_ENABLE_ALL writes on x86. Its weights are reordered for the CPU that saved the file."""
MOST_UNKNOWN_NODES = 10
"""With more in the main graph, ONNX Runtime's MIGraphX provider takes no node at all."""
_ON_BOTH_GPU_RUNTIMES = frozenset(
    {"Attention", "BiasAdd", "BiasGelu", "BiasSplitGelu", "FastGelu", "Gelu", "GroupNorm"}
    | {"GroupQueryAttention", "LayerNormalization", "MatMulNBits", "MultiHeadAttention", "NhwcConv"}
    | {"QuickGelu", "SimplifiedLayerNormalization", "SkipLayerNormalization"}
    | {"SkipSimplifiedLayerNormalization"}
)
_ON_ROCM_PROVIDER = _ON_BOTH_GPU_RUNTIMES.union(
    {"BiasDropout", "BiasSoftmax", "EmbedLayerNormalization", "FusedMatMul", "GemmFastGelu", "SkipGroupNorm"}
)
_QUANTIZED = frozenset(
    {"MatMulIntegerToFloat", "QLinearAdd", "QLinearAveragePool", "QLinearConcat"}
    | {"QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearMul", "QLinearSigmoid"}
)
_NOT_ON_ROCM_PROVIDER = _QUANTIZED | {"DynamicQuantizeMatMul", "FusedGemm", "QGemm", NCHWC_DOMAIN}
_SPELLED_OUT = _QUANTIZED.union(
    {"DequantizeLinear", "DynamicQuantizeMatMul", "MatMulNBits", "QAttention", "QEmbedLayerNormalization"},
    {"QGemm", "QLinearSoftmax", "QLinearWhere", "QuantizeLinear"},
)
"""By `passes/quantized`, as one of our sessions loads."""
_NOT_ON_CPU = frozenset(
    {"BiasAdd", "BiasDropout", "BiasSoftmax", "BiasSplitGelu", "GroupNorm", "NhwcConv", "SkipGroupNorm"}
)
_ON_OTHER_HARDWARE = frozenset({"FusedMatMulActivation", "NhwcFusedConv"})
_STANDARD_NOT_ON_MIGRAPHX = (
    "AffineGrid Attention Bernoulli BitCast BitShift BitwiseNot BitwiseOr BitwiseXor BlackmanWindow "
    "CausalConvWithState CenterCropPad Col2Im Compress ConcatFromSequence CumProd DFT DeformConv "
    "DequantizePacked Det Expm1 GeGLU GroupedMatMul HammingWindow HannWindow ImageDecoder LinearAttention "
    "Log1p LogCumSumExp MaxRoiPool MaxUnpool MelWeightMatrix Mish Optional OptionalGetElement "
    "OptionalHasElement Pack RMSNormalization RegexFullMatch RotaryEmbedding STFT SequenceAt "
    "SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap "
    "SplitToSequence StringConcat StringNormalizer StringSplit SwiGLU Swish TensorScatter TfIdfVectorizer "
    "Unpack "
)
"""It has an Attention and a RotaryEmbedding, but reads them as ONNX Runtime's operators of those names."""


@dataclass(frozen=True)
class Runtime:
    name: str
    title: str
    """As it stands in a sentence."""
    providers: tuple[str, ...]
    """Whose kernels it can call for a fused node: `hip`, `miopen`. With none, it loads no fused node."""
    layouts: tuple[str, ...] = ()
    """In which it calls MIOpen, best first."""
    activations: tuple[str | None, ...] | None = None
    """Those with which it loads a FusedConv; None for all."""
    runs_own_nodes: bool = False
    """Whether a node of the domain `fusion` is one kernel to it, and not just a function to inline."""
    fuses_z: bool = False
    advice: str | None = None
    """What its users must do for our decisions to hold."""
    runs: frozenset[str] = frozenset()
    """This and the next two hold names of ONNX Runtime's own operators, or a whole domain."""
    runs_on_cpu: frozenset[str] = frozenset()
    lacks: frozenset[str] = _ON_OTHER_HARDWARE
    lacks_standard: frozenset[str] = frozenset()
    """Those of ONNX's own operators with which it loads no file."""
    lacks_domains: frozenset[str] = frozenset()
    """Of those that ONNX defines."""
    lacks_types: frozenset[str] = frozenset()
    """By their names in `TensorProto`."""
    newest: tuple[int, int] | None = None
    """The last IR version and opset that it loads, if it has ended."""
    is_complete: bool = False
    """Whether it has no other operator but ONNX's, and takes no plug-ins."""
    expands: bool = False
    """Whether it unfuses what it can on loading, before it resorts to the CPU."""

    @property
    def z_needs_bias(self) -> bool:
        return bool(self.providers) and not self.fuses_z

    def version_failure(self, ir_version: int, opset: int) -> str | None:
        for what, given, last in zip(
            ("IR version", "opset"), (ir_version, opset), self.newest or (), strict=False
        ):
            if given > last:
                return f"{self.title} ended at {what} {last}, and the model has {given}"
        return None

    def load_failure(self, problem: ConvProblem) -> str | None:
        """Why a model with `problem` as a FusedConv node does not load; None if it does."""
        if failure := self._activation_failure(problem):
            return failure
        if problem.dtype not in FLOATS:
            return f"FusedConv has no kernel for {problem.dtype}"
        if problem.epilogue.z and not problem.epilogue.bias and self.z_needs_bias:
            return f"{self.title} crashes on a FusedConv that has Z and no bias"
        return None

    def refusal(self, problem: Problem) -> str | None:
        """Why it would not hand `problem` to one kernel, even if there is one; None if it would."""
        if not isinstance(problem, ConvProblem):
            return None if "hip" in self.providers else f"{self.title} cannot call our kernels"
        epilogue = problem.epilogue
        if failure := self._activation_failure(problem):
            return failure
        if epilogue.z and not self.fuses_z:
            return f"{self.title} passes Z to MIOpen as a second bias, so it runs as separate kernels"
        if (epilogue.scale or epilogue.shift or epilogue.residual) and not self.runs_own_nodes:
            return f"{self.title} runs whatever follows the activation as separate kernels"
        return None

    def _activation_failure(self, problem: ConvProblem) -> str | None:
        activation = problem.epilogue.activation
        if not self.providers:
            return f"{self.title} loads no fused convolution"
        if self.activations is not None and activation not in self.activations:
            allowed = " or ".join(map(str, self.activations))
            return f"{self.title} loads a FusedConv only with {allowed}, not with {activation or 'none'}"
        return None


RUNTIMES = {
    runtime.name: runtime
    for runtime in (
        Runtime(
            "fusion",
            "the fusion runtime",
            providers=("hip", "miopen"),
            layouts=("NHWC", "NCHW"),
            runs_own_nodes=True,
            fuses_z=True,
            runs=_SPELLED_OUT,
            runs_on_cpu=(_ON_ROCM_PROVIDER | _NOT_ON_ROCM_PROVIDER | {"RotaryEmbedding"}) - _NOT_ON_CPU,
            expands=True,
        ),
        Runtime(
            "ort-rocm",
            "ONNX Runtime's ROCm provider",
            providers=("miopen",),
            layouts=("NCHW",),
            activations=("Relu",),
            advice="load it with ORT_ENABLE_BASIC: higher levels fuse every Conv+Relu, kernel or not",
            newest=(10, 22),
            runs=_ON_ROCM_PROVIDER,
            runs_on_cpu=_NOT_ON_ROCM_PROVIDER,
        ),
        Runtime(
            "migraphx",
            "MIGraphX",
            providers=(),
            runs=_ON_BOTH_GPU_RUNTIMES.union(
                _QUANTIZED, {"DequantizeLinear", "ImageScaler", "QuantizeLinear", "RotaryEmbedding"}
            ),
            lacks=frozenset({NCHWC_DOMAIN}),
            lacks_standard=frozenset(_STANDARD_NOT_ON_MIGRAPHX.split()),
            lacks_domains=frozenset({"ai.onnx.ml"}),
            lacks_types=frozenset({"STRING"}),
            is_complete=True,
        ),
    )
}


def find_runtime(name: str) -> Runtime:
    if name not in RUNTIMES:
        raise UsageError(f"unknown runtime {name!r}; expected one of {', '.join(RUNTIMES)}")
    return RUNTIMES[name]


def check_kernels(kernels: str) -> None:
    if kernels not in KERNELS:
        raise UsageError(f"unknown kernels {kernels!r}; expected one of {', '.join(KERNELS)}")
