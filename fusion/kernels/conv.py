"""Which convolutions our kernels accept, and how each is best run. Other GEMMs come here too."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

from fusion.algebra.blocks import ExtendedProblem
from fusion.algebra.integers import IntegerConvProblem
from fusion.algebra.problems import POINTWISE, ConvProblem, PhasedProblem
from fusion.algebra.types import FLOATS
from fusion.errors import UnsupportedError
from fusion.kernels import costs, depthwise, epilogue, gemm, halo, integers, ranges, reference
from fusion.kernels.architectures import instruction_for
from fusion.kernels.arguments import INDEX_LIMIT
from fusion.kernels.builder import Builder
from fusion.kernels.halo_tiles import PICTURE_CHANNELS
from fusion.kernels.kernel import Kernel, Launch, Trial
from fusion.kernels.slices import Slice
from fusion.kernels.tensor import Tensor, Tensors, channels_last
from fusion.kernels.trials import trial_of
from fusion.kernels.work import StreamWork, Work
from fusion.targets import Family, Target

_TYPICAL_SIDES = (8, 32, 256)
"""Output sizes that stand for small, middling and large when the real one is not known yet."""
_PER_IMAGE = ("x", "other_x", "shortcut_x", "input_gates", "means")

P = TypeVar("P", bound=ConvProblem)
Division: TypeAlias = gemm.Tiling | halo.Halo | depthwise.Patch


@dataclass(frozen=True, eq=False)
class ConvSchedule:
    problem: ConvProblem
    """As its division computes it."""
    target: Target
    division: Division
    built: ConvSchedule | None = None
    """The one whose kernel it uses, which may be for another size."""

    @staticmethod
    def of(
        problem: ConvProblem, target: Target, division: Division, built: ConvSchedule | None = None
    ) -> ConvSchedule:
        """For a static problem."""
        return ConvSchedule(_computed(problem, isinstance(division, halo.Halo)), target, division, built)

    @functools.cached_property
    def kernel(self) -> Kernel:
        return (
            self.built.kernel
            if self.built
            else self._with_trial(self.division.kernel(self.problem, self.target))
        )

    @functools.cached_property
    def cost(self) -> float:
        problem, own = self.problem, costs.cycles(self.work, self.target)
        is_picture = problem.channels <= PICTURE_CHANNELS and problem.window.kernel != (1, 1)
        if is_picture and isinstance(self.division, gemm.Tiling):  # It comes in another layout.
            own += costs.cycles(
                StreamWork("elementwise", problem.input_type, 2 * math.prod(problem.input_shape)), self.target
            )
        return own

    @property
    def work(self) -> Work:
        return self.division.work(self.problem, self.target)

    def emit(self, builder: Builder, tensors: Tensors, y: Tensor) -> Tensor:
        """The tensors have ONNX's shapes, in any layout. `y` has its channels last, and is returned."""
        epilogue.check_types(self.problem.dtype, tensors)
        if y.size:
            builder.launch(self.launch(*self._laid_out(builder, tensors, y)))
        return y

    def launch(self, operands: Tensors, y: Tensor) -> Launch:
        """On tensors that lie as the division wants them."""
        kernel = self.kernel.reaching((*operands.values(), y))
        return self._launch(kernel if kernel is self.kernel else self._with_trial(kernel), operands, y)

    def on_constants(self, kernel: Kernel) -> Trial:
        problem, builder, arrays = self.problem, Builder(self.target), reference.random_operands(self.problem)

        def launch(tensors: Tensors, y: Tensor) -> Launch:
            if isinstance(problem, IntegerConvProblem) and problem.integers.finds_range:
                tensors = {**tensors, **ranges.new_range(is_empty=False)}
            return self._launch(kernel, *self._laid_out(builder, tensors, y))

        finds_means = isinstance(problem, ExtendedProblem) and problem.finds_means
        expected = reference.convolve(problem, arrays)
        others = reference.means(expected) if finds_means else {}
        return trial_of(launch, arrays, expected, reference.result_type(problem), others)

    def __str__(self) -> str:
        return str(self.division)

    def _launch(self, kernel: Kernel, operands: Tensors, y: Tensor) -> Launch:
        launch = self.division.launch(self.problem, kernel, operands, y)
        plain = functools.partial(self._plain_launch, operands, y)
        sliced = functools.partial(self._sliced_launch, kernel, operands, y)
        return replace(launch, plain=plain, sliced=sliced)

    def _sliced_launch(self, kernel: Kernel, operands: Tensors, y: Tensor, part: Slice) -> Launch:
        problem = replace(self.problem, batch=len(part.share(self.problem.input_shape[0])))
        operands = part.of_operands(operands, (*_PER_IMAGE, *problem.tensor_operands))
        return self.division.launch(problem, kernel, operands, part.of(y))

    def _plain_launch(self, operands: Tensors, y: Tensor) -> Launch:
        plain = self.division.plain(self.target)
        return plain.launch(self.problem, plain.kernel(self._built_for, self.target), operands, y)

    @property
    def _built_for(self) -> ConvProblem:
        return self.built._built_for if self.built else self.problem

    def _with_trial(self, kernel: Kernel) -> Kernel:
        if self.division.plain(self.target) == self.division:
            return kernel
        return replace(kernel, trial=functools.partial(self.trial, kernel))

    def trial(self, kernel: Kernel) -> Trial:
        division, problem = self.division.miniature(self._built_for)
        seeds = not problem.epilogue.is_weighted  # Gemm's form has neither
        problem = reference.tried(problem, bias=seeds, z=seeds)
        return ConvSchedule(problem, self.target, division).on_constants(kernel)

    def _laid_out(self, builder: Builder, tensors: Tensors, y: Tensor) -> tuple[Tensors, Tensor]:
        problem, operands = self.problem, dict(tensors)

        def grouped(tensor: Tensor, vector: int = 1) -> Tensor:
            rows = builder.pixels(tensor, vector)
            return rows.view((rows.shape[0], problem.groups, rows.shape[1] // problem.groups))

        x, weights = operands["x"], operands["weights"]
        are_patches = weights.shape[2:] != problem.window.kernel[4 - x.rank :]
        if isinstance(problem, IntegerConvProblem):
            picture = () if are_patches else self._filled_up(weights.shape[1:])
            wants_sums = not isinstance(self.division, depthwise.Patch)
            operands = integers.packed(builder, problem, operands, wants_sums=wants_sums, picture=picture)
            weights = operands["weights"]
        if are_patches:
            x, weights = _as_patches(builder, x, weights)
        elif problem.channels != x.shape[1]:
            order = channels_last(x.rank)
            x, weights = (builder.dense(each, order, padded_to=problem.channels) for each in (x, weights))
        factors = self.division.laid_out(builder, problem, operands | {"x": x, "weights": weights})
        others = {name: each for name, each in operands.items() if name not in (*factors, "shortcut_weights")}
        for name, each in others.items():
            if name in problem.tensor_operands:
                others[name] = grouped(each, self.division.vectors(problem)[1])
            elif name != "means":
                others[name] = builder.dense(each)
        return {**others, **factors}, grouped(y)

    def _filled_up(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a filter, if its kernel multiplies more than it holds."""
        if isinstance(self.division, halo.Halo) and halo.is_picture(self.problem):
            return PICTURE_CHANNELS, *shape[1:-1], self.division.step_depth(self.problem) // PICTURE_CHANNELS
        return (PICTURE_CHANNELS, *shape[1:]) if shape[0] != self.problem.weight_shape[1] else ()


Schedules: TypeAlias = Iterable[ConvSchedule]


def schedules(problem: ConvProblem, target: Target, among: Schedules = ()) -> Schedules:
    """As `Fusion.schedules`."""
    check(problem)
    if not problem.is_static:
        return _shortlist_for(problem, target)
    return _with_splits(problem, target, among)


def shortlist(samples: Iterable[ConvProblem], target: Target) -> Schedules:
    """The likely fastest schedule of each static problem, once for each kernel."""
    best = (min(_with_splits(each, target), key=lambda it: it.cost) for each in samples)
    return list({each.kernel: each for each in best}.values())


@functools.lru_cache(maxsize=256)
def _computed(problem: ConvProblem, reads_any_layout: bool) -> ConvProblem:
    """A static problem in 2-D, with a picture as the GEMM reads it best.

    Patches that lie side by side become pixels. Else it gains a fourth channel of zeros: a pixel is one load.
    """
    flat = problem.as_2d()
    can_be_padded = not isinstance(problem, IntegerConvProblem) or problem.integers.weights_are_known
    if (
        (flat.channels, flat.groups) != (3, 1)
        or not can_be_padded
        or reads_any_layout
        or _has_additions(flat)
    ):
        return flat
    window, depth = flat.window, math.prod(flat.weight_shape[1:])
    are_patches = window.kernel == window.strides == window.extents and not any(window.pads)
    if are_patches and depth % 8 == 0 and problem.window.rank == 2 and not isinstance(problem, PhasedProblem):
        return replace(flat, channels=depth, size=flat.output_shape[2:], window=POINTWISE)
    return replace(flat, channels=PICTURE_CHANNELS)


def _has_additions(problem: ConvProblem) -> bool:
    return isinstance(problem, ExtendedProblem) and problem.has_additions


def _as_patches(builder: Builder, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    (batch, channels, *size), (filters, _, height, width) = x.shape, weights.shape
    down, across, depth = size[0] // height, size[1] // width, channels * height * width
    cut = (
        x.narrow(2, 0, down * height)
        .narrow(3, 0, across * width)
        .view((batch, channels, down, height, across, width))
    )
    pixels = builder.dense(cut.permute((0, 2, 4, 1, 3, 5))).view((batch, down, across, depth))
    return pixels.permute((0, 3, 1, 2)), builder.dense(weights).view((filters, depth, 1, 1))


def check(problem: ConvProblem) -> None:
    """Raises `UnsupportedError` if no kernel takes it."""
    if problem.dtype not in FLOATS and not isinstance(problem, IntegerConvProblem):
        raise UnsupportedError(f"no kernel computes in {problem.dtype}")
    if problem.window.rank > 2:
        raise UnsupportedError(f"no kernel computes a {problem.window.rank}-D convolution")
    if 0 in problem.weight_shape:
        raise UnsupportedError("its weights are empty")
    if problem.window.may_skip_start(problem.size):
        raise UnsupportedError("runtimes disagree on auto_pad with a stride far beyond the window")
    shapes = [problem.weight_shape]
    if problem.is_static:
        shapes += [problem.input_shape, problem.output_shape]
        if min(problem.output_shape[2:]) < 1:
            raise UnsupportedError("its window is larger than its padded input")
    if max(map(math.prod, shapes)) >= INDEX_LIMIT:
        raise UnsupportedError("a tensor has 2^31 elements or more, beyond the kernels' 32-bit indices")


def _variants(problem: ConvProblem, target: Target) -> Sequence[Division]:
    """Those of one kernel, but that the GEMM has two."""
    flat, padded = problem.as_2d(), _computed(problem, False)
    if not _has_additions(flat) and depthwise.accepts(flat, target):
        return depthwise.variants(flat, target)
    tilings = gemm.variants(padded, target)
    # With FMAs the products take all the time, and a halo spares none of them.
    has_matrices = instruction_for(problem.dtype, target).family is not Family.FMA
    may_gain = (
        (has_matrices or halo.is_picture(flat))
        and flat.window.kernel != (1, 1)
        and padded.window.kernel != (1, 1)
    )
    halos = (
        halo.variants(flat, target)
        if not isinstance(flat, PhasedProblem) and (may_gain or not tilings)
        else []
    )
    if not tilings and not halos:
        raise UnsupportedError(halo.refusal(flat) or "no tile of it fits the chip's registers and LDS")
    return [*tilings, *halos]


def _with_splits(problem: ConvProblem, target: Target, among: Schedules = ()) -> Schedules:
    for variant in among or (ConvSchedule.of(problem, target, it) for it in _variants(problem, target)):
        computed = _computed(problem, isinstance(variant.division, halo.Halo))
        for each in variant.division.schedules(computed, target):
            yield ConvSchedule(computed, target, each, variant)


@functools.lru_cache(maxsize=1024)
def _shortlist_for(problem: ConvProblem, target: Target) -> Schedules:
    return shortlist(samples(problem), target)


def samples(problem: P) -> Iterator[P]:
    """Itself if it is static, and else typical ones that need the same kernels."""
    if problem.is_static:
        yield problem
    elif None not in problem.size:
        yield from (replace(problem, batch=batch) for batch in (1, 8, 64))
    else:
        window = problem.window.as_2d()
        axes = list(zip(window.strides, window.extents, strict=True))
        sizes = (tuple((side - 1) * stride + extent for stride, extent in axes) for side in _TYPICAL_SIDES)
        yield from (replace(problem, batch=1, size=size, window=window) for size in sizes)
