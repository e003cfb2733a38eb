"""Times the schedules of one layer or block."""

import math
from typing import NamedTuple

import numpy as np
from seeded_layers import window

from fusion.algebra.blocks import ExtendedProblem, SeparableProblem
from fusion.fusions.registry import FUSIONS
from fusion.kernels import halo, reductions
from fusion.kernels.builder import Builder
from fusion.kernels.elementwise import ElementwiseKernel
from fusion.kernels.pool import Pool
from fusion.kernels.reduce import Reduce
from fusion.kernels.tensor import Tensor, channels_last
from fusion.kernels.work import StreamWork
from fusion.runtime.execute.tuning import time_steps
from fusion.targets import find_target

POOL = window(3, 2)


class Stream(NamedTuple):
    """What a block spares: a launch that does little but read and write. It is its own only schedule."""

    name: str
    dtype: str
    shape: tuple
    kind = "stream"
    cost = 0

    @property
    def work(self):
        run = math.prod(self.shape[2:]) if self.name == "reduce" else 1
        return StreamWork(self.name, self.dtype, sum(each.size for each in self.tensors()), run)

    @property
    def kernel(self):
        return self.launch(find_target("sm_90")).kernel

    def tensors(self):
        batch, channels, *size = self.shape
        size = {"elementwise": size, "pool": POOL.output_size(size), "reduce": ()}[self.name]
        shapes = self.shape, (batch, channels, *size)
        return [Tensor.empty(shape, self.dtype, channels_last(len(shape))) for shape in shapes]

    def launch(self, target):
        (x, y), dtype = self.tensors(), np.dtype(self.dtype)
        if self.name == "pool":
            return Pool(reductions.MAX, dtype, POOL).launch(x, y)
        if self.name == "reduce":
            return Reduce(reductions.MEAN, dtype, dtype).launch(
                target, x.view((*y.shape, x.size // y.size)), y
            )
        factors = [Tensor.empty((x.shape[1], 1, 1), np.float32) for _ in range(2)]
        steps = ((dtype, "relu(x0 * x1 + x2)"),)
        return ElementwiseKernel("", tuple(it.dtype for it in (x, *factors)), steps).launch([x, *factors], y)


def schedules(problem, target):
    if isinstance(problem, Stream):
        return [problem]
    return list(FUSIONS[problem.kind].schedules(problem, target))


def operand_shapes(problem):
    if isinstance(problem, Stream):
        return {}
    if isinstance(problem, SeparableProblem):
        layers = problem.layers.items()
        shapes = {f"{name}_{role}": it for name, layer in layers for role, it in layer.operand_shapes.items()}
        return {"x": problem.input_shape} | {role: it for role, it in shapes.items() if role[-2:] != "_x"}
    shapes = dict(problem.operand_shapes)
    if isinstance(problem, ExtendedProblem) and problem.prologue:
        shapes |= dict.fromkeys(("input_scale", "input_shift"), (problem.channels,))
    if isinstance(problem, ExtendedProblem) and problem.shortcut:
        shapes |= {f"shortcut_{role}": it for role, it in problem.shortcut_layer.operand_shapes.items()}
    return shapes


class Timer:
    """On random numbers. A picture comes channels first, as a model's input does."""

    def __init__(self, engine, problem):
        self.engine, self.problem, self.tensors = engine, problem, {}
        numbers = np.random.default_rng(0).standard_normal(65537, np.float32) / 4
        for role, shape in operand_shapes(problem).items():
            dtype = np.float32 if role.startswith("input_") else problem.dtype
            is_last = len(shape) == 4 and "weights" not in role and shape[1] >= halo.PICTURE_CHANNELS
            self.tensors[role] = tensor = Tensor.empty(shape, dtype, channels_last(4) if is_last else None)
            tensor.storage.contents = np.resize(numbers.astype(dtype), tensor.size)

    def microseconds(self, schedule):
        builder = Builder(self.engine.device.target)
        if isinstance(schedule, Stream):
            builder.launch(schedule.launch(builder.target))
        else:
            FUSIONS[self.problem.kind].emit(builder, self.problem, schedule, self.tensors)
        return 1000 * time_steps(self.engine, builder.steps[-1:])
