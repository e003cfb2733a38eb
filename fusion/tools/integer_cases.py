"""Problems of integers with the shapes of those of floats."""

from dataclasses import replace

import numpy as np

from fusion.algebra.blocks import ExtendedProblem, IntegerSeparableProblem, SeparableProblem
from fusion.algebra.chain import Chain, Scale, Step
from fusion.algebra.integers import IntegerConvProblem, Integers
from fusion.algebra.problems import ConvProblem

_SINGLE = np.dtype(np.float32)


def requantized(integers: Integers, *, adds: bool = False) -> Integers:
    """With the tail of a QLinearConv, and if it `adds`, that of a QLinearAdd after it."""
    level, tensors = np.dtype(integers.levels), [(np.dtype(np.int32), 0)]
    steps = [
        Step("Cast", ("x0",), (("to", 1),), _SINGLE),
        Step("Mul", ("v0", "p[0]"), (), _SINGLE),
        Step("QuantizeLinear", ("v1", "p[1]", "p[2]"), (), level, Scale.ONE),
    ]
    if adds:
        tensors.append((level, 0))
        steps += [
            Step("DequantizeLinear", ("v2", "p[3]", "p[2]"), (), _SINGLE),
            Step("DequantizeLinear", ("x1", "p[4]", "p[5]"), (), _SINGLE),
            Step("Add", ("v3", "v4"), (), _SINGLE),
            Step("QuantizeLinear", ("v5", "p[6]", "p[7]"), (), level, Scale.OF_SUM),
        ]
    return replace(integers, tail=Chain(tuple(tensors), tuple(steps)), per_element=("x1",) * adds)


def in_integers(
    problem: ConvProblem | SeparableProblem, plain: Integers, adding: Integers
) -> ConvProblem | SeparableProblem:
    """A layer with an addend or a shortcut gets `adding`. There is no prologue and no mean."""

    def layer(own: ConvProblem) -> ConvProblem:
        whole = ExtendedProblem.of(own)
        adds = (own.addends or whole.shortcut) and not whole.pool
        found = IntegerConvProblem.like(own, adding if adds else plain)
        shortcut = whole.shortcut and whole.shortcut._replace(integers=plain, role=adding.per_element[0])
        return (
            replace(ExtendedProblem.of(found), shortcut=shortcut, pool=whole.pool)
            if shortcut or whole.pool
            else found
        )

    if isinstance(problem, ConvProblem):
        return layer(problem)
    before, after = (each and layer(each) for each in (problem.expansion, problem.projection))
    return IntegerSeparableProblem("int8", layer(problem.depthwise), before, after)
