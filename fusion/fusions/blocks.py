"""What the kinds of conv-block share: their layers as they are fused already, and the mean after one."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from fusion.algebra.blocks import ExtendedProblem, MaxPool
from fusion.algebra.problems import POINTWISE, ConvProblem, Window
from fusion.algebra.types import FLOATS
from fusion.errors import FusionError, UnsupportedError
from fusion.fusions import conv_nodes
from fusion.fusions.epilogues import write_epilogue
from fusion.fusions.protocol import Operation, Scope
from fusion.graph.domains import is_conv
from fusion.graph.editing import constant, input_at, is_op, sole_reader
from fusion.graph.eligibility import why_left_alone
from fusion.graph.emitter import Emitter
from fusion.graph.windows import read_pool
from fusion.kernels import conv, costs
from fusion.kernels.builder import Builder
from fusion.kernels.tensor import Tensor
from fusion.kernels.work import StreamWork
from fusion.targets import Target

Layer = Operation[ConvProblem]
E = TypeVar("E", bound=ExtendedProblem)
_LEAST_OPEN_GAIN = 0.1
"""Where the height or width is symbolic, a block needs up to three kernels that few layers share."""


def layer_at(node: ir.Node | None, scope: Scope) -> Layer | None:
    """If it is a free 2-D convolution of floats, which our kernels run as it is."""
    if node is None or not is_conv(node) or node in scope.taken:
        return None
    if node not in scope.layers:
        scope.layers[node] = _read(node)
    return scope.layers[node]


def _read(node: ir.Node) -> Layer | None:
    if not node.domain and why_left_alone(node):
        return None
    try:
        layer = conv_nodes.read_conv(node)
        conv_nodes.check_addends(layer)
        conv.check(layer.problem)
    except FusionError:
        return None
    return layer if layer.problem.window.rank == 2 and layer.problem.dtype in FLOATS else None


def is_pointwise(problem: ConvProblem, *, may_stride: bool = False) -> bool:
    strides = problem.window.strides if may_stride else (1, 1)
    return problem.groups == 1 and replace(problem.window, auto_pad="NOTSET") == replace(
        POINTWISE, strides=strides
    )


def mean_of(value: ir.Value, scope: Scope) -> ir.Node | None:
    free = (node for node in value.consumers() if node not in scope.taken and node.graph is value.graph)
    return next(filter(is_mean_of_planes, free), None)


def is_mean_of_planes(node: ir.Node) -> bool:
    """Whether it takes the mean of each, and keeps their axes."""
    if not is_op(node, "ReduceMean"):
        return is_op(node, "GlobalAveragePool")
    given = constant(input_at(node, 1))
    axes = node.attributes.get_ints("axes", ()) if given is None else given.reshape(-1).tolist()
    keeps_axes = node.attributes.get_int("keepdims") != 0
    return keeps_axes and sorted(axis + 4 * (axis < 0) for axis in axes) == [2, 3]


def result_of(operation: Operation[Any]) -> ir.Value:
    return operation.nodes[-1].outputs[0]


def with_pool(block: Operation[E], scope: Scope) -> Operation[E] | None:
    node = sole_reader(result_of(block))
    if block.problem.shortcut or not scope.is_free(node, "MaxPool") or node.graph is not block.anchor.graph:
        return None
    try:
        window = read_pool(node)
    except FusionError:
        return None
    if len(node.outputs) > 1 or window.rank != 2 or window.may_skip_start((None, None)):
        return None
    pool = MaxPool(window, bool(node.attributes.get_int("ceil_mode")))
    return replace(block, problem=replace(block.problem, pool=pool), nodes=(*block.nodes, node))


def write_pool(emitter: Emitter, y: ir.Value, pool: MaxPool) -> ir.Value:
    rounding = [ir.AttrInt64("ceil_mode", 1)] * pool.rounds_up
    return emitter.op("MaxPool", [y], [*window_attributes(pool.window), *rounding])


def results_of(builder: Builder, shape: tuple[int, ...], dtype: str, finds_means: bool) -> list[Tensor]:
    """Memory for the means, if there are any, and then for the result."""
    y = builder.result(shape, np.dtype(dtype), output=int(finds_means))
    return [Tensor.empty((*shape[:2], 1, 1), dtype), y] if finds_means else [y]


def with_means(emitter: Emitter, y: ir.Value, finds_means: bool) -> list[ir.Value]:
    return [emitter.op("GlobalAveragePool", [y]), y] if finds_means else [y]


def window_attributes(window: Window) -> list[ir.Attr]:
    sizes = {"kernel_shape": window.kernel, "strides": window.strides}
    sizes |= {"dilations": window.dilations} if window.extents != window.kernel else {}
    padding = {"pads": window.pads} if window.auto_pad == "NOTSET" else {"auto_pad": window.auto_pad}
    return list(ir.convenience.convert_attributes({**sizes, **padding}))


def layer_attributes(problem: ConvProblem) -> list[ir.Attr]:
    return [*window_attributes(problem.window), ir.AttrInt64("group", problem.groups)]


def write_layer(emitter: Emitter, problem: ConvProblem, operands: Mapping[str, ir.Value]) -> ir.Value:
    y = emitter.op("Conv", [operands["x"], operands["weights"]], layer_attributes(problem))
    return write_epilogue(emitter, y, problem.epilogue, operands, problem.dtype, 2)


@functools.lru_cache(maxsize=1024)
def least_cost(problem: ConvProblem, target: Target) -> float:
    """Of a static layer. Infinite if it has no kernel."""
    try:
        return min(each.cost for each in conv.schedules(problem, target))
    except UnsupportedError:
        return math.inf


def mean_cost(dtype: str, shape: tuple[int, ...], target: Target) -> float:
    """Of the mean of each plane, as a launch of its own."""
    return costs.cycles(StreamWork("reduce", dtype, math.prod(shape), math.prod(shape[2:])), target)


def why_no_gain(layer: ConvProblem, pairs: Iterable[tuple[float, float]]) -> str | None:
    """From the costs of one launch and of the best alternative, at each of the layer's typical sizes."""
    ratios = [together / apart for together, apart in pairs]
    ratio = math.prod(ratios) ** (1 / len(ratios))
    expected = f"on this chip it is expected to take {ratio:.2f} times as long as its parts"
    if ratio >= 1:
        return expected
    is_slight = None in layer.size and ratio * (1 + _LEAST_OPEN_GAIN) >= 1
    return f"{expected}, which is not worth kernels for each size" if is_slight else None
