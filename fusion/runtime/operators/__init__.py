"""The catalog of the operators that we run: what makes each, its types and its limits."""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from fusion.algebra.elementwise import ELEMENTWISE, VARIADIC
from fusion.algebra.integers import LEVELS
from fusion.algebra.types import ANY, FLOATS, NUMBERS
from fusion.errors import UnsupportedError
from fusion.fusions import chains
from fusion.fusions.registry import FUSIONS
from fusion.graph.domains import fused_kind
from fusion.graph.reading import check_types, checking_attributes
from fusion.runtime.operators import indexing, masks, movement, normalizations, views
from fusion.runtime.operators.base import Operator
from fusion.runtime.operators.einsum import Einsum
from fusion.runtime.operators.fused import Fused
from fusion.runtime.operators.grid_sample import GridSample
from fusion.runtime.operators.host import OnHost
from fusion.runtime.operators.pools import WindowedPool
from fusion.runtime.operators.ranges import FindRange
from fusion.runtime.operators.reductions import AxisReduction, CumSum
from fusion.runtime.operators.resize import Resize
from fusion.runtime.operators.top_k import TopK


@dataclass(frozen=True)
class Entry:
    operator: type[Operator] | str
    """Or the kind of fusion that runs it."""
    types: tuple[str, ...] = FLOATS
    """Of the first input. Whatever else the schema allows for the others must be among `ANY`."""
    limits: str = ""
    is_view: bool = False
    """Whether constants in give constants out."""


def _each(names: str | Iterable[str], entry: Entry) -> dict[str, Entry]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, entry)


_GATHER_LIMITS = "an index out of range is an error if it is a constant, and otherwise gives zeros"
_SCATTER_LIMITS = "an index out of range is an error if it is a constant, and otherwise writes nothing"
_RESIZE_LIMITS = (
    "integers only by `nearest`; no `tf_crop_and_resize`; `align_corners` with sizes or constant whole "
    "scales; `keep_aspect_ratio_policy` with no negative axis"
)

CATALOG: dict[str, Entry] = {
    "Conv": Entry("conv", limits="1-D and 2-D; the shape of the weights is known at load"),
    "ConvTranspose": Entry(
        "conv-transpose", limits="as Conv; with `auto_pad`, strides no longer than the window"
    ),
    **_each("Gemm MatMul", Entry("matmul", limits="the ranks are known at load")),
    "Einsum": Entry(
        Einsum,
        (*FLOATS, "float64", "int32", "int64"),
        "the ranks are known at load; over two operands only in floats",
    ),
    **{
        name: Entry("pointwise", row.types, "up to 8 inputs" * (name in VARIADIC))
        for name, row in ELEMENTWISE.items()
        if name in FUSIONS["pointwise"].anchors
    },
    "BatchNormalization": Entry("pointwise", limits="inference, per channel; the rank is known at load"),
    "ConvInteger": Entry("integer-conv", LEVELS, "as Conv"),
    "MatMulInteger": Entry("integer-matmul", LEVELS, "as MatMul; the first factor has one zero point"),
    **{
        name: Entry("pointwise", chains.TYPES[name], "levels of 8 or 16 bits; of fewer only as constants")
        for name in ("QuantizeLinear", "DequantizeLinear")
    },
    "DynamicQuantizeLinear": Entry(FindRange, ("float32",)),
    "AveragePool": Entry(
        WindowedPool, limits="1-D to 3-D; not dilations, `ceil_mode` and `count_include_pad` at once"
    ),
    "LpPool": Entry(WindowedPool, limits="1-D to 3-D"),
    "MaxPool": Entry(WindowedPool, (*FLOATS, *LEVELS), "1-D to 3-D; no Indices"),
    **_each("GlobalAveragePool GlobalMaxPool", Entry(AxisReduction)),
    **_each("ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean", Entry(AxisReduction)),
    **_each(
        "ReduceL1 ReduceProd ReduceSum ReduceSumSquare",
        Entry(AxisReduction, (*FLOATS, "int32", "int64")),
    ),
    **_each("ReduceMax ReduceMin", Entry(AxisReduction, (*NUMBERS, "bool"))),
    **_each("ArgMax ArgMin", Entry(AxisReduction, NUMBERS)),
    "CumSum": Entry(CumSum, (*FLOATS, "float64", "int32", "int64", "uint32", "uint64")),
    "TopK": Entry(TopK, NUMBERS, "always sorted; a NaN is the largest"),
    **_each("Softmax LogSoftmax", Entry(normalizations.RowNormalization)),
    **_each(
        "LayerNormalization RMSNormalization",
        Entry(normalizations.RowNormalization, limits="statistics in float32; all inputs of one type"),
    ),
    **_each("GroupNormalization InstanceNormalization", Entry(normalizations.GroupNormalization)),
    "LpNormalization": Entry(normalizations.LpNormalization),
    "LRN": Entry(normalizations.LocalResponseNormalization),
    **_each("Resize Upsample", Entry(Resize, NUMBERS, _RESIZE_LIMITS)),
    "GridSample": Entry(GridSample, limits="2-D, and 3-D but for `cubic`; the rank is known at load"),
    "Concat": Entry(movement.Concat, ANY),
    **_each("DepthToSpace SpaceToDepth", Entry(movement.PixelShuffle, ANY)),
    **_each("Gather GatherElements", Entry(indexing.Gather, ANY, _GATHER_LIMITS)),
    "GatherND": Entry(indexing.GatherND, ANY, "as Gather"),
    "ScatterElements": Entry(indexing.ScatterElements, ANY, _SCATTER_LIMITS),
    "ScatterND": Entry(indexing.ScatterND, ANY, "as ScatterElements"),
    "OneHot": Entry(masks.OneHot, ANY),
    "Trilu": Entry(masks.Trilu, ANY),
    "Pad": Entry(movement.Pad, ANY),
    "Slice": Entry(movement.Slice, ANY, is_view=True),
    "Tile": Entry(movement.Tile, ANY),
    **_each("Flatten Identity Reshape Squeeze Unsqueeze", Entry(views.Reshape, ANY, is_view=True)),
    "Dropout": Entry(views.Dropout, limits="inference; no mask"),
    "Expand": Entry(views.Expand, ANY, is_view=True),
    "Split": Entry(views.Split, ANY, is_view=True),
    "Transpose": Entry(views.Transpose, ANY, is_view=True),
    **_each("Shape Size", Entry(OnHost, ANY)),
    "ConstantOfShape": Entry(OnHost, ("int64",)),
    "Range": Entry(OnHost, ANY),
}


def operator_for(node: ir.Node, opset: int) -> Operator | Fused:
    """Raises `UnsupportedError`, with the reason, if we cannot run `node`."""
    kind = fused_kind(node)
    entry = Entry(kind, ANY) if kind else CATALOG.get(node.op_type) if node.domain == "" else None
    if entry is None:
        raise UnsupportedError("the operator has no kernel")
    check_types(node, entry.types)
    with checking_attributes():
        return Fused(entry.operator, node) if isinstance(entry.operator, str) else entry.operator(node, opset)


def is_view(node: ir.Node) -> bool:
    return node.domain == "" and node.op_type in CATALOG and CATALOG[node.op_type].is_view
