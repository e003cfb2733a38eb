"""ONNX's operators, by what they do to the range of their data. One that is not named stays in float32."""

import onnx_ir as ir

from fusion.graph.domains import is_fused_conv
from fusion.graph.editing import is_op

LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})

RESHAPES = frozenset(
    {"Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
    | {"DepthToSpace", "SpaceToDepth"}
)
MAXIMA = frozenset({"GlobalMaxPool", "MaxPool", "ReduceMax"})
SELECTIONS = frozenset(
    {"Compress", "Gather", "GatherElements", "GatherND", "ReduceMin", "ReverseSequence", "Slice", "Split"}
    | {"TopK"}
)
LOSSLESS = RESHAPES | MAXIMA | SELECTIONS | {"Abs", "Neg", "Relu"}
"""They round nothing."""

MERGES = frozenset(
    {"CenterCropPad", "Clip", "Concat", "Dropout", "Max", "Min", "Pad", "Trilu", "Where"}
    | {"ScatterElements", "ScatterND"}
)
AVERAGES = frozenset({"AveragePool", "GlobalAveragePool", "ReduceMean"})
RESAMPLINGS = frozenset({"Resize", "Upsample"})
ADDITIONS = frozenset({"Add", "Mean", "Sub", "Sum"})
ARITHMETIC = ADDITIONS | {"Div", "Mul", "Sqrt"}
ROUNDINGS = frozenset({"Ceil", "Floor", "Round"})
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})

RECTIFIERS = frozenset(
    {"Celu", "Elu", "Gelu", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Relu", "Selu", "Softplus", "Swish"}
    | {"ThresholdedRelu"}
)
"""Activations that pass large numbers."""
PROBABILITIES = frozenset({"HardSigmoid", "Hardmax", "Sigmoid", "Softmax"})
"""From 0 to 1."""
SQUASHES = frozenset({"Cos", "Erf", "Sign", "Sin", "Softsign", "Tanh"})
"""From -1 to 1."""
NORMS = frozenset(
    {"GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization"}
    | {"RMSNormalization"}
)

SUMS = frozenset(
    {"CumSum", "GlobalLpPool", "LpPool", "ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare"}
    | {"Col2Im", "DFT", "STFT"}
)
"""Of any number of terms. They stay in float32."""

CONVERTIBLE = frozenset().union(
    *(LAYERS, LOSSLESS, MERGES, AVERAGES, RESAMPLINGS, ARITHMETIC, ROUNDINGS, COMPARISONS),
    *(RECTIFIERS, PROBABILITIES, SQUASHES, NORMS),
    {"ArgMax", "ArgMin", "IsInf", "IsNaN", "NonZero", "Shape", "Size"},
    {"Atan", "Attention", "BatchNormalization", "GeGLU", "LRN", "LogSoftmax", "RotaryEmbedding", "SwiGLU"},
)


def standard_type(node: ir.Node) -> str:
    """Its operator, or nothing if that is of another domain."""
    return node.op_type if node.domain == "" else ""


def is_layer(node: ir.Node) -> bool:
    return standard_type(node) in LAYERS or is_fused_conv(node)


def is_square(node: ir.Node) -> bool:
    return is_op(node, "Pow", "ReduceL2", "ReduceSumSquare") or (
        is_op(node, "Mul") and len(set(node.inputs)) == 1
    )
