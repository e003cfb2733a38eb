"""Reads what hipRTC makes of each of AMD's tiles, and writes the table that their costs come from.

    python benchmarks/amd_loops.py

It needs hipRTC and LLVM's tools, as amd_code.py does, and no GPU.
"""

import csv

import integer_tails
import machine_code

from fusion.algebra.epilogue import Epilogue
from fusion.algebra.integers import IntegerConvProblem
from fusion.algebra.problems import POINTWISE, ConvProblem, Window
from fusion.algebra.types import FLOATS
from fusion.kernels import amd_loops, gemm
from fusion.kernels.architectures import LDS_BYTES_PER_CYCLE
from fusion.targets import find_target

CHIPS = ("gfx900", "gfx906", "gfx908", "gfx90a", "gfx942", "gfx1010", "gfx1030", "gfx1102", "gfx1201")
"""One of each architecture."""
TYPES = (*FLOATS, "int8")


def loops(target):
    """Each tile's key and `Loop`."""
    windows, relu = (POINTWISE, Window((3, 3), (1, 1), (1, 1), (0, 0, 0, 0))), Epilogue(activation="Relu")
    for dtype in TYPES:
        problems = [ConvProblem(dtype, 1, 256, (64, 64), 64, window, 1, relu) for window in windows]
        if dtype == "int8":
            problems = [IntegerConvProblem.like(each, integer_tails.requantizing()) for each in problems]
        kernels = {
            each.tile: [each.kernel(problem, target) for problem in problems]
            for each in gemm.variants(problems[0], target)
        }
        functions = machine_code.compiled((kernel for pair in kernels.values() for kernel in pair), target)
        for tile, pair in kernels.items():
            both = [functions[kernel] for kernel in pair]
            pointwise, windowed = (each.issue(target, dtype) for each in both)
            loop = amd_loops.Loop(
                registers=max(each.registers for each in both),
                product_cycles=windowed.product_cycles,
                pointwise_cycles=pointwise.other_cycles,
                windowed_cycles=windowed.other_cycles,
                lds_cycles=windowed.lds_bytes // LDS_BYTES_PER_CYCLE,
                outer_cycles=both[0].issue(target, dtype, whole=True).other_cycles - pointwise.other_cycles,
            )
            yield amd_loops.key(tile, dtype, target), loop


def main():
    rows = [(*key, *loop) for chip in CHIPS for key, loop in loops(find_target(chip))]
    with amd_loops.TABLE.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [("architecture", "type", "tile", *amd_loops.Loop._fields), *rows]
        )
    print(f"{len(rows)} loops are in {amd_loops.TABLE}")


if __name__ == "__main__":
    main()
