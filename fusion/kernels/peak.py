"""The kernel that measures a chip's ceiling of arithmetic."""

import numpy as np

from fusion.kernels.architectures import instruction_for
from fusion.kernels.kernel import THREADS, Kernel, Launch, define
from fusion.kernels.tensor import VECTOR_BYTES, Tensor
from fusion.targets import Target

_BLOCKS = 2
"""Independent products of 16 pixels by 32 filters that a wave keeps under way. More would spill."""


def launch(dtype: str, target: Target, blocks: int, rounds: int) -> Launch:
    family, element = instruction_for(dtype, target).family, np.dtype(dtype)
    kernel = Kernel("peak", define(Element=element, BLOCKS=_BLOCKS), dtype, family=family)
    depth = family.chunks * VECTOR_BYTES // element.itemsize
    products = blocks * THREADS // target.wave_size * rounds * _BLOCKS
    arguments = {"result": Tensor.empty((blocks, THREADS), np.float32)}
    return Launch(kernel, (blocks, 1), {**arguments, "rounds": rounds}, products * 2 * 16 * 32 * depth)
