"""The Python side of range.h, and the kernel that does nothing else."""

import numpy as np

from fusion.kernels.builder import Builder
from fusion.kernels.kernel import THREADS, Argument, Kernel, Launch
from fusion.kernels.reduce import BLOCKS_PER_UNIT
from fusion.kernels.tensor import Tensor, Tensors, ceil_div

LDS_BYTES = 8 * THREADS // 32
"""Two floats for each wave."""
KERNEL = Kernel("find_range", "", "float32", lds_bytes=LDS_BYTES)
_PER_THREAD = 16


def new_range(*, is_empty: bool) -> Tensors:
    """`y_scale` and `y_zero`. No kernel need find those of an empty tensor."""
    known = {
        "y_scale": Tensor.constant(np.array(1, np.float32)),
        "y_zero": Tensor.constant(np.array(0, np.uint8)),
    }
    return known if is_empty else {name: Tensor.empty((), each.dtype) for name, each in known.items()}


def range_arguments(tensors: Tensors, blocks: int) -> Argument:
    counters = Tensor.counters(3)
    return {"scale": tensors["y_scale"], "zero": tensors["y_zero"], "counters": counters, "blocks": blocks}


def emit_range(builder: Builder, x: Tensor) -> Tensors:
    found = new_range(is_empty=not x.size)
    blocks = min(ceil_div(x.size, THREADS * _PER_THREAD), BLOCKS_PER_UNIT * builder.target.compute_units)
    arguments = {"range": range_arguments(found, blocks), "x": builder.dense(x, x.order), "count": x.size}
    builder.launch(Launch(KERNEL, (blocks, 1), arguments))
    return found
