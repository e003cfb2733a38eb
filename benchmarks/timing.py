"""Times the schedules of one layer or block."""

import math
from typing import NamedTuple

import numpy as np
from seeded_layers import window

from fusion.algebra.blocks import ExtendedProblem, PairProblem, SeparableProblem, named
from fusion.algebra.integers import IntegerConvProblem
from fusion.fusions.registry import FUSIONS
from fusion.kernels import reductions
from fusion.kernels.builder import Builder
from fusion.kernels.elementwise import ElementwiseKernel
from fusion.kernels.halo_tiles import PICTURE_CHANNELS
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


def operands_of(problem):
    """The shape and the type of each."""
    if isinstance(problem, Stream):
        return {}
    if isinstance(problem, SeparableProblem | PairProblem):
        found = {
            role: it
            for name, layer in problem.layers.items()
            for role, it in named(name, operands_of(layer)).items()
        }
        return {
            "x": (
                problem.input_shape,
                problem.dtype if isinstance(problem, PairProblem) else problem.depthwise.input_type,
            )
        } | {role: it for role, it in found.items() if role.partition("_")[2] != "x"}
    found = {role: (shape, problem.dtype) for role, shape in problem.operand_shapes.items()}
    if isinstance(problem, IntegerConvProblem):
        found |= integer_operands(problem)
    if isinstance(problem, ExtendedProblem) and problem.prologue:
        found |= dict.fromkeys(("input_scale", "input_shift"), ((problem.channels,), "float32"))
    if isinstance(problem, ExtendedProblem) and problem.shortcut:
        found |= named("shortcut", operands_of(problem.shortcut_layer))
        found.pop(problem.shortcut.role, None)
    return found


def integer_operands(problem):
    integers, number = problem.integers, ((), "float32")
    found = {"x": (problem.input_shape, integers.stored), "weights": (problem.weight_shape, integers.weights)}
    found |= {"x_zero": ((), integers.levels), "x_scale": number, "bias": ((problem.filters,), "int32")}
    found["weight_zeros"] = (), integers.weights
    shapes = dict.fromkeys(integers.per_channel, (problem.filters,)) | dict.fromkeys(
        integers.per_element, problem.output_shape
    )
    found |= {
        f"x{at}": (shapes.get(f"x{at}", ()), dtype)
        for at, (dtype, _) in enumerate(integers.tail.tensors)
        if at
    }
    inputs = {name for step in integers.tail.steps for name in step.inputs if name and name[0] == "p"}
    return found | {f"p[{at}]": number for at in range(len(inputs))}


class Timer:
    """On random numbers. A picture comes channels first, as a model's input does."""

    def __init__(self, engine, problem):
        self.engine, self.problem, self.tensors = engine, problem, {}
        numbers = np.random.default_rng(0).standard_normal(65537, np.float32) / 4
        for role, (shape, dtype) in operands_of(problem).items():
            is_last = len(shape) == 4 and "weights" not in role and shape[1] >= PICTURE_CHANNELS
            self.tensors[role] = tensor = Tensor.empty(shape, dtype, channels_last(4) if is_last else None)
            own = numbers if tensor.dtype.kind == "f" else (numbers * 100).astype(np.int32)
            tensor.storage.contents = np.resize(own.astype(dtype), tensor.size)

    def microseconds(self, schedule):
        builder = Builder(self.engine.device.target)
        if isinstance(schedule, Stream):
            builder.launch(schedule.launch(builder.target))
        else:
            FUSIONS[self.problem.kind].emit(builder, self.problem, schedule, self.tensors)
        return 1000 * time_steps(self.engine, builder.steps[-1:])
