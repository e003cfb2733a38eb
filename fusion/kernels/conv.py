"""The kernel chooser: which convolutions our kernels accept, and how each is best run.

The capability table and the runtime both come here, so they cannot disagree.
"""

import functools
import math
from collections.abc import Collection
from dataclasses import replace
from typing import TypeAlias

from fusion.algebra.problems import ConvProblem
from fusion.errors import UnsupportedError
from fusion.kernels import depthwise, gemm
from fusion.kernels.arguments import INDEX_LIMIT
from fusion.kernels.tiles import matrix_family
from fusion.targets import Target

Schedule: TypeAlias = gemm.Gemm | depthwise.Depthwise

DTYPES = ("float32", "float16")
_TYPICAL_SIDES = (8, 32, 256)
"""Output sizes that stand for small, middling and large when the real one is not known yet."""


def check(problem: ConvProblem) -> None:
    """Raises `UnsupportedError`, with the reason, unless one launch of ours computes `problem`."""
    if problem.dtype not in DTYPES:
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


def kernel_name(problem: ConvProblem, target: Target) -> str:
    """The kernel that executes `problem` in one launch. Raises as `check` does."""
    check(problem)
    if depthwise.accepts(problem):
        return "depthwise"
    return f"implicit GEMM on {matrix_family(problem.dtype, target).value}"


@functools.lru_cache(maxsize=1024)
def ranked(problem: ConvProblem, target: Target) -> tuple[Schedule, ...]:
    """Every way to run a static 2-D problem, the likely fastest first."""
    variants = (depthwise if depthwise.accepts(problem) else gemm).variants(problem, target)
    found = (each for variant in variants for each in variant.schedules(problem, target))
    return tuple(sorted(found, key=lambda schedule: schedule.cost(problem, target)))


def best(problem: ConvProblem, target: Target, built: Collection[Schedule] | None = None) -> Schedule:
    """The likely fastest way to run a static 2-D problem, among the `built` variants if those are given."""
    if built is None:
        return ranked(problem, target)[0]
    candidates = (each for variant in built for each in variant.schedules(problem, target))
    return min(candidates, key=lambda schedule: schedule.cost(problem, target))


def typical(problem: ConvProblem) -> list[ConvProblem]:
    """Static 2-D problems that need the same variants as `problem`, whatever its batch and size."""
    window = problem.window.as_2d()
    sizes = [
        tuple(
            (side - 1) * stride + extent
            for stride, extent in zip(window.strides, window.extents, strict=True)
        )
        for side in _TYPICAL_SIDES
    ]
    return [replace(problem, batch=1, size=size, window=window).as_2d() for size in sizes]


@functools.lru_cache(maxsize=1024)
def shortlist(problem: ConvProblem, target: Target) -> tuple[Schedule, ...]:
    """The few variants that a node with symbolic sizes is built with."""
    known = [length for length in problem.size if length is not None]
    if problem.is_static:  # in a model whose other sizes are not
        samples = [problem.as_2d()]
    elif len(known) < problem.window.rank:
        samples = typical(problem)
    else:
        samples = [replace(problem, batch=batch).as_2d() for batch in (1, 8, 64)]
    return tuple(dict.fromkeys(best(sample, target).variant for sample in samples))
