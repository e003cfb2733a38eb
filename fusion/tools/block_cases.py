"""The self-test's schedules of conv-blocks and narrow groups."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from fusion.algebra.blocks import ExtendedProblem, MaxPool, SeparableProblem, Shortcut
from fusion.algebra.epilogue import Epilogue
from fusion.algebra.problems import ConvProblem, Problem, Window
from fusion.errors import UnsupportedError
from fusion.fusions.registry import FUSIONS
from fusion.kernels.conv import ConvSchedule
from fusion.kernels.separable import SeparableSchedule
from fusion.targets import Target

BlockSchedule: TypeAlias = ConvSchedule | SeparableSchedule

_RELU, _SCALED = Epilogue(activation="Relu"), Epilogue(activation="HardSwish", scale=True, shift=True)
_PROLOGUE = Epilogue(activation="LeakyRelu", parameters=(0.1,))


def block_schedules(dtype: str, target: Target) -> Iterator[BlockSchedule]:
    """Each tile of each kernel, with each kind of problem in turn."""

    def layer(
        channels: int, filters: int, taps: int, stride: int = 1, groups: int = 1, **rest: Any
    ) -> ConvProblem:
        window = Window((taps, taps), (stride, stride), (1, 1), (0, 0, 0, 0))
        return ExtendedProblem(
            dtype, 1, channels, (32, 32), filters, window, groups, **{"epilogue": _RELU, **rest}
        )

    def separable(inputs: int, taps: int, stride: int, filters: int, finds_means: bool = False) -> Problem:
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
        *(layer(64, 64, taps, shortcut=Shortcut(8, (2, 2))) for taps in (1, 3)),
    )
    blocks = (
        separable(16, 3, 2, 0),
        separable(72, 5, 1, 0, finds_means=True),
        separable(24, 3, 1, 24),
        separable(0, 3, 1, 72),
        separable(0, 5, 2, 0, finds_means=True),
    )
    yield from _in_turn(halos, "halo", lambda it: _size_of(it.division.tile), target)
    yield from _in_turn(gemms, "gemm", lambda it: it.division.tile, target)
    yield from _in_turn([layer(64, 64, 3, groups=16)], "depthwise", lambda it: it.division, target)
    yield from _in_turn(blocks, "separable", lambda it: it.layout.tile, target)


def _size_of(tile: Any) -> Hashable:
    """A problem decides the rest."""
    return tile.pixels, tile.filters, tile.waves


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
