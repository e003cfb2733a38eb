"""The catalog of the operators that we run: what makes each, its types and its limits."""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from fusion.errors import ModelError, UnsupportedError
from fusion.graph import ops
from fusion.graph.editing import input_at
from fusion.graph.sizes import dims_of
from fusion.kernels.copy import MAX_RANK
from fusion.kernels.kernel import DEVICE_TYPES
from fusion.runtime.operators import expressions, movement, normalizations, views
from fusion.runtime.operators.base import Operator
from fusion.runtime.operators.conv_transpose import ConvTranspose
from fusion.runtime.operators.convolution import Convolution
from fusion.runtime.operators.elementwise import Elementwise
from fusion.runtime.operators.host import OnHost
from fusion.runtime.operators.pools import WindowedPool
from fusion.runtime.operators.products import Gemm, MatMul
from fusion.runtime.operators.reductions import Reduction
from fusion.runtime.operators.resize import Resize
from fusion.runtime.operators.top_k import TopK

FLOATS = ("float32", "float16")
NUMBERS = (*FLOATS, "int8", "uint8", "int32", "int64")
ANY = tuple(DEVICE_TYPES)


@dataclass(frozen=True)
class Claim:
    operator: type[Operator]
    types: tuple[str, ...] = FLOATS
    """Of the first input. Whatever else the schema allows for the others must be among `ANY`."""
    limits: str = ""
    host_operands: tuple[int, ...] = ()
    """The inputs whose values `emit` reads."""
    is_view: bool = False
    """Whether constants in give constants out."""


def _each(names: str | Iterable[str], claim: Claim) -> dict[str, Claim]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, claim)


_GATHER_LIMITS = "an index out of range is an error if it is a constant, and otherwise gives zeros"
_RESIZE_LIMITS = (
    "integers only by `nearest`; no `tf_crop_and_resize`; `align_corners` with sizes or constant whole "
    "scales; `keep_aspect_ratio_policy` with no negative axis"
)

CATALOG: dict[str, Claim] = {
    "Conv": Claim(Convolution, limits="1-D and 2-D; the shape of the weights is known at load"),
    "ConvTranspose": Claim(
        ConvTranspose, limits="as Conv; with `auto_pad`, strides no longer than the window"
    ),
    "Gemm": Claim(Gemm),
    "MatMul": Claim(MatMul, limits="the ranks are known at load"),
    **_each(expressions.ON_FLOATS, Claim(Elementwise)),
    **_each(expressions.ON_NUMBERS, Claim(Elementwise, NUMBERS)),
    **_each(expressions.ON_BOOLEANS, Claim(Elementwise, ("bool",))),
    **_each(expressions.ON_ANY_TYPE, Claim(Elementwise, ANY)),
    **_each("Mean Sum", Claim(Elementwise, limits="up to 8 inputs")),
    **_each("Max Min", Claim(Elementwise, NUMBERS, "up to 8 inputs")),
    "BatchNormalization": Claim(Elementwise, limits="inference, per channel; the rank is known at load"),
    "AveragePool": Claim(
        WindowedPool, limits="1-D to 3-D; not dilations, `ceil_mode` and `count_include_pad` at once"
    ),
    "LpPool": Claim(WindowedPool, limits="1-D to 3-D"),
    "MaxPool": Claim(WindowedPool, limits="1-D to 3-D; no Indices"),
    **_each("ArgMax ArgMin GlobalAveragePool GlobalMaxPool", Claim(Reduction)),
    **_each("ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean", Claim(Reduction, host_operands=(1,))),
    **_each(
        "ReduceL1 ReduceProd ReduceSum ReduceSumSquare",
        Claim(Reduction, (*FLOATS, "int32", "int64"), host_operands=(1,)),
    ),
    **_each("ReduceMax ReduceMin", Claim(Reduction, (*NUMBERS, "bool"), host_operands=(1,))),
    "TopK": Claim(TopK, NUMBERS, "always sorted; a NaN is the largest", host_operands=(1,)),
    **_each("Softmax LogSoftmax", Claim(normalizations.RowNormalization)),
    **_each(
        "LayerNormalization RMSNormalization",
        Claim(normalizations.RowNormalization, limits="statistics in float32; all inputs of one type"),
    ),
    **_each("GroupNormalization InstanceNormalization", Claim(normalizations.GroupNormalization)),
    "LpNormalization": Claim(normalizations.LpNormalization),
    "LRN": Claim(normalizations.LocalResponseNormalization),
    **_each("Resize Upsample", Claim(Resize, NUMBERS, _RESIZE_LIMITS, host_operands=(1, 2, 3))),
    "Concat": Claim(movement.Concat, ANY),
    **_each("DepthToSpace SpaceToDepth", Claim(movement.PixelShuffle, ANY)),
    **_each("Gather GatherElements", Claim(movement.Gather, ANY, _GATHER_LIMITS)),
    "Pad": Claim(movement.Pad, ANY, host_operands=(1, 3)),
    "Slice": Claim(movement.Slice, ANY, host_operands=(1, 2, 3, 4), is_view=True),
    "Tile": Claim(movement.Tile, ANY, host_operands=(1,)),
    **_each("Flatten Identity", Claim(views.Reshape, ANY, is_view=True)),
    **_each("Reshape Squeeze Unsqueeze", Claim(views.Reshape, ANY, host_operands=(1,), is_view=True)),
    "Dropout": Claim(views.Dropout, limits="inference; no mask"),
    "Expand": Claim(views.Expand, ANY, host_operands=(1,), is_view=True),
    "Split": Claim(views.Split, ANY, host_operands=(1,), is_view=True),
    "Transpose": Claim(views.Transpose, ANY, is_view=True),
    **_each("Shape Size", Claim(OnHost, ANY)),
    "ConstantOfShape": Claim(OnHost, ("int64",), host_operands=(0,)),
    "Range": Claim(OnHost, ANY, host_operands=(0, 1, 2)),
}


def operator_for(node: ir.Node, opset: int) -> Operator:
    """Raises `UnsupportedError`, with the reason, if we cannot run `node`."""
    claim = _claim(node)
    if claim is None:
        raise UnsupportedError("the operator has no kernel")
    if input_at(node, 0) is None or not node.outputs:
        raise ModelError("it lacks its input or its output")
    used = [each for each in node.outputs[1:] if each.uses() or each.is_graph_output()]
    for index, value in enumerate((*node.inputs, node.outputs[0], *used)):
        if value is not None:
            _check(value, ANY if index else claim.types)
    return claim.operator(node, opset)


def host_operands(node: ir.Node) -> list[ir.Value]:
    """The inputs whose values must be known on the host."""
    claim = _claim(node)
    found = (input_at(node, index) for index in (claim.host_operands if claim else ()))
    return [value for value in found if value is not None]


def is_view(node: ir.Node) -> bool:
    claim = _claim(node)
    return claim is not None and claim.is_view


def _claim(node: ir.Node) -> Claim | None:
    if ops.is_fused_conv(node):
        return CATALOG["Conv"]
    return CATALOG.get(node.op_type) if node.domain == "" else None


def _check(value: ir.Value, types: tuple[str, ...]) -> None:
    if value.type is None or value.dtype is None:
        raise UnsupportedError(f"the type of {value.name!r} is unknown")
    if not isinstance(value.type, ir.TensorType):
        raise UnsupportedError(f"{value.name!r} is not a dense tensor")
    name = (
        value.dtype.name.lower()
        if value.dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED)
        else value.dtype.numpy().name
    )
    if name not in types:
        raise UnsupportedError(f"it has no kernel for {name}")
    if len(dims_of(value) or ()) > MAX_RANK:
        raise UnsupportedError(f"{value.name!r} has more than {MAX_RANK} axes")
