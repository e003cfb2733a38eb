"""The self-test's schedules of conv-blocks and narrow groups."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from fusion.algebra.blocks import ExtendedProblem, MaxPool, PairProblem, SeparableProblem, Shortcut
from fusion.algebra.epilogue import Epilogue
from fusion.algebra.integers import Integers
from fusion.algebra.problems import ConvProblem, Problem, Window
from fusion.errors import UnsupportedError
from fusion.fusions.registry import FUSIONS
from fusion.kernels.conv import ConvSchedule
from fusion.kernels.pair import PairSchedule
from fusion.kernels.separable import SeparableSchedule
from fusion.targets import Target
from fusion.tools.integer_cases import in_integers, requantized

BlockSchedule: TypeAlias = ConvSchedule | PairSchedule | SeparableSchedule

_RELU, _SCALED = Epilogue(activation="Relu"), Epilogue(activation="HardSwish", scale=True, shift=True)
_PROLOGUE = Epilogue(activation="LeakyRelu", parameters=(0.1,))
_TILE_OF: dict[str, Callable[[Any], Hashable]] = {
    "halo": operator.attrgetter(*(f"division.tile.{each}" for each in ("pixels", "filters", "waves"))),
    "gemm": operator.attrgetter("division.tile"),
    "depthwise": operator.attrgetter("division"),
    "pair": operator.attrgetter(*(f"layout.first.{each}" for each in ("pixels", "filters", "waves"))),
    "separable": operator.attrgetter("layout.tile"),
}
"""What tells a kernel's tiles apart. A problem decides the rest."""


def block_schedules(dtype: str, target: Target) -> Iterator[BlockSchedule]:
    """Each tile of each kernel, with each kind of problem in turn."""

    def layer(
        channels: int, filters: int, taps: int, stride: int = 1, groups: int = 1, **rest: Any
    ) -> ExtendedProblem:
        window = Window((taps, taps), (stride, stride), (1, 1), (0, 0, 0, 0))
        return ExtendedProblem(
            dtype, 1, channels, (32, 32), filters, window, groups, **{"epilogue": _RELU, **rest}
        )

    def separable(
        inputs: int, taps: int, stride: int, filters: int, finds_means: bool = False
    ) -> SeparableProblem:
        expansion = layer(inputs, 96, 1, epilogue=_SCALED if filters else _RELU) if inputs else None
        projection = layer(96, filters, 1, epilogue=Epilogue(z=True)) if filters else None
        depthwise = layer(96, 96, taps, stride, 96, epilogue=_SCALED)
        return SeparableProblem(dtype, depthwise, expansion, projection, finds_means).at(1, (32, 32))

    pool = MaxPool(Window((3, 3), (2, 2), (1, 1), (1, 1, 1, 1)), rounds_up=True)
    halos = (
        layer(160, 64, 3, prologue=_PROLOGUE),
        layer(3, 64, 7, 2, pool=pool),
        layer(128, 128, 3, groups=32),
        layer(160, 64, 3, 2, epilogue=replace(_SCALED, z=True, residual=True)),
        layer(144, 144, 3, groups=6, finds_means=True),
        layer(3, 24, 3),
    )
    gemms = (
        layer(64, 64, 1, prologue=_PROLOGUE),
        layer(72, 24, 1, has_gates=True),
        *(layer(64, 64, taps, shortcut=Shortcut(16, (2, 2))) for taps in (1, 3)),
    )
    blocks = (
        separable(16, 3, 2, 0),
        separable(72, 5, 1, 0, finds_means=True),
        separable(24, 3, 1, 24),
        separable(0, 3, 1, 72),
        separable(0, 5, 2, 0, finds_means=True),
    )
    problems: dict[str, Sequence[ConvProblem | SeparableProblem]] = {
        "halo": halos,
        "gemm": gemms,
        "depthwise": [layer(64, 64, 3, groups=16)],
        "separable": blocks,
    }
    for kernel, own in problems.items():
        if dtype == "int8":
            yield from _in_turn([*_of_integers(own)], f"integer_{kernel}", _TILE_OF[kernel], target)
        else:
            yield from _in_turn(own, kernel, _TILE_OF[kernel], target)
    if dtype != "int8":
        shortcut, scaled = Shortcut(8, (2, 1)), replace(_SCALED, residual=True)
        pairs = (
            PairProblem(dtype, layer(64, 256, 1), layer(256, 40, 1, prologue=_PROLOGUE)),
            PairProblem(dtype, layer(24, 96, 1, shortcut=shortcut), layer(96, 12, 1, epilogue=_SCALED)),
            PairProblem(dtype, layer(16, 96, 1, epilogue=scaled), layer(96, 32, 1), keeps_first=False),
        )
        yield from _in_turn(pairs, "pair", _TILE_OF["pair"], target)


def _of_integers(problems: Sequence[ConvProblem | SeparableProblem]) -> Iterator[Problem]:
    """By turns signed, and unsigned with zero points. A pooled picture comes as floats."""
    kinds = itertools.cycle((Integers("int8"), Integers("uint8", "uint8", has_weight_zeros=True)))
    for problem, kind in zip(problems, kinds, strict=False):
        own = replace(kind, quantizes_input=isinstance(problem, ExtendedProblem) and bool(problem.pool))
        if isinstance(problem, SeparableProblem) or problem.groups == 1:
            yield in_integers(problem, requantized(own), requantized(own, adds=True))


def _in_turn(
    problems: Sequence[Problem], kernel: str, tile_of: Callable[[Any], Hashable], target: Target
) -> Iterator[BlockSchedule]:
    """Until each problem and each tile has had a turn."""
    offers: list[dict[Hashable, BlockSchedule]] = []
    for problem in problems:
        with contextlib.suppress(UnsupportedError):
            found = FUSIONS[problem.kind].schedules(problem, target)
            offers += filter(None, [{tile_of(each): each for each in found if each.kernel.name == kernel}])
    left = dict.fromkeys(tile for own in offers for tile in own)
    for turn, own in enumerate(itertools.cycle(offers)):
        if (tile := next((each for each in left if each in own), None)) is not None:
            yield own[tile]
            del left[tile]
        elif turn < len(offers):
            yield next(iter(own.values()))
        elif not left:
            return
