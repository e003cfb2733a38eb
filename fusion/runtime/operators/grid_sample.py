"""GridSample, with which deformable attention reads its features and optical flow warps a picture."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from fusion.algebra.types import FLOATS
from fusion.errors import UnsupportedError, UsageError
from fusion.graph.reading import dtype_of, known_dims, read_inputs
from fusion.graph.sizes import dims_of
from fusion.kernels.builder import Builder, order_like
from fusion.kernels.grid_sample import PADDINGS, TAPS, Sampler
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor
from fusion.runtime.operators.base import Operator, required
from fusion.targets import Target


class GridSample(Operator):
    def __init__(self, node: ir.Node, opset: int) -> None:
        super().__init__(node, opset)
        x, grid = read_inputs(node, "X grid").values()
        sides = len(dims_of(x) or known_dims(grid)) - 2
        mode = node.attributes.get_string("mode", "linear").removeprefix("bi")  # up to opset 19
        padding = node.attributes.get_string("padding_mode", "zeros")
        aligns_corners = bool(node.attributes.get_int("align_corners"))
        if mode not in TAPS or padding not in PADDINGS:
            raise UnsupportedError(f"its mode is {mode!r} and its padding {padding!r}")
        if sides != 2 and (sides != 3 or mode == "cubic"):
            raise UnsupportedError(f"it is {mode} in {sides}-D")
        if dtype_of(grid).name not in FLOATS:
            raise UnsupportedError(f"it has no kernel for {dtype_of(grid).name}")
        self._sampler = Sampler(dtype_of(x), dtype_of(grid), sides, mode, padding, aligns_corners)

    def kernels(self, target: Target) -> Iterable[Kernel]:
        return [self._sampler.kernel]

    def emit(self, builder: Builder, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        (x, grid), sides = required(inputs, 2), self._sampler.sides
        if not x.rank == grid.rank == sides + 2 or (grid.shape[0], grid.shape[-1]) != (x.shape[0], sides):
            raise UsageError(f"a grid of shape {grid.shape} does not fit an input of shape {x.shape}")
        y = builder.result((*x.shape[:2], *grid.shape[1:-1]), x.dtype, order_like([x], x.rank))
        if y.size and not x.size:
            raise UsageError(f"an input of shape {x.shape} has nothing to sample")
        builder.launch(self._sampler.launch(x, grid, y))
        return [y]
