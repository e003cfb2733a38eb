"""Times the schedules of one layer or block."""

import numpy as np

from fusion.algebra.blocks import ExtendedProblem, SeparableProblem
from fusion.fusions.registry import FUSIONS
from fusion.kernels import halo
from fusion.kernels.builder import Builder
from fusion.kernels.tensor import Tensor, channels_last
from fusion.runtime.execute.tuning import time_steps


def schedules(problem, target):
    return list(FUSIONS[problem.kind].schedules(problem, target))


def operand_shapes(problem):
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
        FUSIONS[self.problem.kind].emit(builder, self.problem, schedule, self.tensors)
        return 1000 * time_steps(self.engine, builder.steps[-1:])
