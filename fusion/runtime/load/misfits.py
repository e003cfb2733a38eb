"""Sizes that do not fit a node, or the kernels' indices."""

import math
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from fusion.errors import UsageError
from fusion.files.tensors import is_large
from fusion.graph.contents import numbers_of
from fusion.graph.editing import constant_tensor
from fusion.graph.parts import alike
from fusion.graph.reading import dtype_of
from fusion.graph.sizes import dims_of, static
from fusion.kernels.arguments import INDEX_LIMIT
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Launch
from fusion.kernels.steps import Trace
from fusion.kernels.tensor import Tensor
from fusion.runtime.load.placement import Placement
from fusion.runtime.operators.fused import Task

MAX_GRID_THREADS = 2**32
"""HIP's limit along one axis of the grid."""
_MOST_ON_HOST = 1 << 16
"""Elements. To trace a node of the host computes it."""


def misfits(nodes: Iterable[ir.Node], placement: Placement) -> dict[ir.Node, str]:
    """Those that fail at their fixed sizes, with the errors. Each is traced alone, without its weights."""
    groups = alike(node for node in nodes if node not in placement.on_host or not _gives_much(node))
    return {node: error for group in groups if (error := _error(group[0], placement)) for node in group}


def check_sizes(trace: Trace) -> None:
    for step in trace.steps:
        tensors = step.reads + step.writes
        threads = step.work.grid[0] * step.work.kernel.threads if isinstance(step.work, Launch) else 0
        if threads >= MAX_GRID_THREADS or any(map(_is_beyond_indices, tensors)):
            largest = max(tensors, key=lambda tensor: max(tensor.size, tensor.span))
            raise UsageError(
                f"node {step.node!r} has a tensor of shape {largest.shape}, too large for the kernels' "
                f"32-bit indices; use a smaller batch or size"
            )


def _is_beyond_indices(tensor: Tensor) -> bool:
    return tensor.size >= INDEX_LIMIT or (tensor.storage.nbytes >= INDEX_LIMIT and tensor.span >= INDEX_LIMIT)


def _gives_much(node: ir.Node) -> bool:
    return math.prod(static(dims_of(node.outputs[0])) or ()) > _MOST_ON_HOST


def _error(node: ir.Node, placement: Placement) -> str | None:
    inputs = [value for value in dict.fromkeys(node.inputs) if value is not None]
    tensors = [tensor for value in inputs if (tensor := _stand_in(value))]
    if len(tensors) < len(inputs):
        return None
    try:
        check_sizes(placement.lower([node], inputs, []).trace(tensors, _likeliest)[0])
    except UsageError as error:
        return str(error)
    except AssertionError:  # It wants the elements of a stand-in that has none.
        return None
    return None


def _stand_in(value: ir.Value) -> Tensor | None:
    weight = constant_tensor(value)
    if (numbers := weight.numpy() if weight and not is_large(weight) else numbers_of(value)) is not None:
        return Tensor.constant(numbers)
    shape = static(dims_of(value))
    return None if shape is None else Tensor.empty(shape, dtype_of(value))


def _likeliest(builder: Builder, task: Task) -> Sequence[Tensor]:
    return task.emit(builder, task.schedules(builder.target, task.built)[0])
