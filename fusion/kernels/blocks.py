"""What the schedules of several layers in one kernel have in common."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Generic, TypeVar, cast

import numpy as np
import numpy.typing as npt

from fusion.algebra.blocks import PairProblem, SeparableProblem
from fusion.kernels import costs, epilogue, reference
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Kernel, Launch, Trial
from fusion.kernels.slices import Slice
from fusion.kernels.tensor import Tensor, Tensors
from fusion.kernels.trials import trial_of
from fusion.kernels.work import BlockWork
from fusion.targets import Target

P = TypeVar("P", bound=PairProblem | SeparableProblem)
Result = npt.NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class LayersSchedule(ABC, Generic[P]):
    problem: P
    target: Target

    @functools.cached_property
    def kernel(self) -> Kernel:
        return self._with_trial(self._kernel())

    @functools.cached_property
    def cost(self) -> float:
        return costs.cycles(self.work, self.target)

    def emit(self, builder: Builder, tensors: Tensors, y: Tensor) -> None:
        """The operands have ONNX's shapes, in any layout. The results have their channels last."""
        epilogue.check_types(self.problem.dtype, tensors)
        if y.size:
            operands = self._laid_out(builder, tensors)
            rows = builder.pixels(y)
            kernel = self.kernel.reaching((*operands.values(), rows))
            launch = self._launch(
                kernel if kernel is self.kernel else self._with_trial(kernel), operands, rows
            )
            sliced = functools.partial(self._sliced_launch, launch.kernel, operands, rows)
            builder.launch(replace(launch, sliced=sliced))

    def on_constants(self, kernel: Kernel) -> Trial:
        builder, arrays = Builder(self.target), reference.random_block(self.problem.layers)

        def launch(tensors: Tensors, y: Tensor) -> Launch:
            return self._launch(kernel, self._laid_out(builder, tensors), builder.pixels(y))

        results = list(reference.in_turn(self.problem.layers, arrays))
        *_, last = self.problem.layers.values()
        return trial_of(launch, arrays, results[-1], np.dtype(last.result_type), self._other_results(results))

    def _sliced_launch(self, kernel: Kernel, operands: Tensors, y: Tensor, part: Slice) -> Launch:
        batch, _, *size = self.problem.input_shape
        per_image = {"x", "means"}
        for name, layer in self.problem.layers.items():
            per_image.update(f"{name}_{role}" for role in ("y", "shortcut_x", *layer.tensor_operands))
        fewer = replace(self, problem=cast(P, self.problem.at(len(part.share(batch)), tuple(size))))
        return fewer._launch(kernel, part.of_operands(operands, per_image), part.of(y))

    def _with_trial(self, kernel: Kernel) -> Kernel:
        return kernel if kernel.is_plain else replace(kernel, trial=functools.partial(self.trial, kernel))

    @property
    @abstractmethod
    def work(self) -> BlockWork: ...

    @abstractmethod
    def trial(self, kernel: Kernel) -> Trial: ...

    @abstractmethod
    def _kernel(self) -> Kernel: ...

    @abstractmethod
    def _laid_out(self, builder: Builder, tensors: Tensors) -> Tensors: ...

    @abstractmethod
    def _launch(self, kernel: Kernel, tensors: Tensors, y: Tensor) -> Launch: ...

    @abstractmethod
    def _other_results(self, results: list[Result]) -> Mapping[str, Result]:
        """What it stores besides y, given the result of each layer."""
