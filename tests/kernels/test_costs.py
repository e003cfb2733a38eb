"""The tables of AMD's chips, and what the costs make of them."""

import math
from dataclasses import replace

import pytest

from fusion.algebra.problems import ConvProblem, Window
from fusion.algebra.types import FLOATS
from fusion.kernels import conv
from fusion.kernels.architectures import architecture_of, instruction_for
from fusion.targets import TARGETS, find_target
from fusion.tools.selftest import Case, trace


def layer(batch, channels, side, filters, kernel=1, groups=1, dtype="float16"):
    window = Window((kernel, kernel), (1, 1), (1, 1), (kernel // 2,) * 4)
    return ConvProblem(dtype, batch, channels, (side, side), filters, window, groups)


def best(problem, chip):
    target = find_target(chip) if isinstance(chip, str) else chip
    return min(conv.schedules(problem, target), key=lambda it: it.cost)


@pytest.mark.parametrize("chip", TARGETS)
def test_every_chip_has_its_own_rows_and_a_cost_for_each_schedule(chip):
    target = find_target(chip)
    assert instruction_for("float16", target).family is target.family
    assert bool(architecture_of(target).buffer_flags) == target.is_amd
    for dtype in FLOATS:
        for channels, groups in ((1, 1), (6, 1), (64, 1), (64, 64)):
            costs = [
                each.cost for each in conv.schedules(layer(2, channels, 30, 64, 3, groups, dtype), target)
            ]
            assert costs and min(costs) > 0


def test_a_chip_with_no_row_gets_no_descriptor_guessed_for_it():
    target = replace(find_target("gfx1201"), name="gfx1300")
    assert not best(layer(1, 64, 30, 64), target).kernel.uses_buffers


def test_a_small_layer_is_spread_over_a_large_chip_and_not_over_a_small_one():
    def blocks(chip):
        return math.prod(trace(Case(problem), find_target(chip)).steps[-2].work.grid)

    problem = layer(1, 512, 7, 512, 3)
    assert blocks("gfx1103") < blocks("gfx1100") < blocks("gfx942")


def test_an_integrated_chip_pays_for_its_slow_memory():
    """It has the same compute units here."""
    integrated = find_target("gfx1103")
    card = replace(find_target("gfx1102"), compute_units=integrated.compute_units)
    streaming, computing = (
        best(problem, integrated).cost / best(problem, card).cost
        for problem in (layer(8, 16, 224, 32), layer(8, 512, 28, 512, 3))
    )
    assert streaming > 1.5 * computing > 1.5
