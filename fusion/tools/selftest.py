"""Every path through our kernels of convolution and attention, against float64 NumPy."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fusion.algebra.attention import SCORES, AttentionProblem, Step
from fusion.algebra.epilogue import ACTIVATIONS, Epilogue
from fusion.algebra.integers import IntegerConvProblem, Integers
from fusion.algebra.problems import ConvProblem, Problem, Window
from fusion.algebra.types import FLOATS
from fusion.errors import DeviceError
from fusion.graph.editing import Array
from fusion.kernels import attention, conv, depthwise, gemm, steps
from fusion.kernels.attention import AttentionSchedule
from fusion.kernels.builder import Builder
from fusion.kernels.conv import ConvSchedule
from fusion.kernels.kernel import Launch
from fusion.kernels.reference import (
    PARAMETERS,
    TOLERANCES,
    convolve,
    random_operands,
    relative_error,
    result_shape,
    result_type,
)
from fusion.kernels.steps import Trace
from fusion.kernels.tensor import Tensor
from fusion.runtime.execute.engine import Engine
from fusion.runtime.execute.plan import Plan
from fusion.targets import Target
from fusion.tools.block_cases import BlockSchedule, block_schedules

INTEGERS = (
    Integers("uint8"),
    Integers("int8", "uint8", has_weight_zeros=True),
    Integers("uint8", "uint8", quantizes_input=True, has_weight_zeros=True),
    Integers("uint8", "uint8", weights_are_known=False, has_weight_zeros=True),
    Integers("int8", weights_are_known=False),
)
"""The ways in which a layer of integers takes its operands."""


@dataclass(frozen=True)
class Case:
    problem: ConvProblem
    division: conv.Division | None = None
    """The likely fastest, if none is given."""

    def __str__(self) -> str:
        return f"{self.problem}; {self.division or 'default'}"


@dataclass(frozen=True)
class TrialCase:
    """A variant, on the job that a session tries it with."""

    schedule: AttentionSchedule | BlockSchedule

    @property
    def problem(self) -> Problem:
        return self.schedule.problem

    def __str__(self) -> str:
        return str(self.schedule.kernel)


@dataclass(frozen=True)
class Trial:
    case: Case | TrialCase
    error: float
    fault: str | None = None
    """What the device reported, if the case did not run."""

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCES[self.case.problem.dtype]


def run_all(engine: Engine) -> Iterator[Trial]:
    target = engine.device.target
    traced = {case: trace(case, target) for case in cases(target)}
    works = (step.work for each in traced.values() for step in each.steps)
    engine.load(each.kernel for each in works if isinstance(each, Launch))
    for case in traced:
        try:
            yield Trial(case, error_of(case, engine))
        except DeviceError as fault:
            yield Trial(case, np.nan, str(fault))


def cases(target: Target) -> list[Case | TrialCase]:
    found: list[Case | TrialCase] = []
    for dtype in FLOATS:
        found += [*variant_cases(dtype, target), *shape_cases(dtype), *epilogue_cases(dtype)]
        found += [*map(TrialCase, block_schedules(dtype, target)), *attention_cases(dtype, target)]
    return [*found, *integer_cases(target), *map(TrialCase, block_schedules("int8", target))]


def integer_cases(target: Target) -> Iterator[Case]:
    """Each variant, by turns for each way to take operands, and then the shapes."""
    for turn, integers in enumerate(INTEGERS):
        yield from itertools.islice(variant_cases("int8", target, integers), turn, None, len(INTEGERS))
    kinds = itertools.cycle(INTEGERS)
    for case in shape_cases("int8"):
        yield Case(IntegerConvProblem.like(case.problem, next(kinds)))


def attention_cases(dtype: str, target: Target) -> Iterator[TrialCase]:
    """Each tile; then masks, heads that fill no block, the largest head, and the plain path."""
    usual = AttentionProblem(dtype, 64, 64, 1, 1, 1)
    yield from map(TrialCase, attention.schedules(usual, target))
    formula = Step("Add", (SCORES, "mask0")), Step("Where", ("mask1", SCORES, -np.inf))
    masked = replace(usual, depth=40, width=72, steps=formula, masks=("float32", "bool"))
    for problem in (replace(usual, depth=8, width=24), replace(usual, depth=128, width=128), masked):
        yield TrialCase(schedule := attention.schedules(problem, target)[-1])
    yield TrialCase(schedule.plain)


def variant_cases(dtype: str, target: Target, integers: Integers | None = None) -> Iterator[Case]:
    """Each tile and patch, on sizes that fill none, with and without a split depth; and the plain path."""
    epilogue = Epilogue(bias=True, z=True, activation="Relu")
    windowed = ConvProblem(dtype, 2, 40, (13, 11), 136, _window((3, 3), pads=(1, 0, 1, 2)), 1, epilogue)
    if integers:
        windowed = IntegerConvProblem.like(replace(windowed, channels=80), integers)
    pointwise = replace(windowed, channels=656 if integers else 328, window=_window((1, 1)))
    for variant in gemm.variants(windowed, target):
        yield Case(windowed, replace(variant, splits=2))
        yield Case(pointwise, variant)
        yield Case(replace(windowed, channels=variant.step_depth(windowed), size=(7, 11)), variant)
    plain = variant.plain(target)
    yield from (Case(windowed, plain), Case(pointwise, plain))
    for kernel, strides in (((3, 3), (1, 1)), ((5, 5), (2, 2))):
        window = _window(kernel, strides, pads=(1, 2, 2, 1))
        problem = replace(windowed, channels=24, filters=24, groups=24, window=window)
        yield from (Case(problem, variant) for variant in depthwise.variants(problem, target))
    yield Case(problem, depthwise.variants(problem, target)[0].plain(target))


def shape_cases(dtype: str) -> Iterator[Case]:
    """Windows, groups and channel counts that take other branches."""
    same_upper = replace(_window((3, 3), (2, 2)), auto_pad="SAME_UPPER")
    for channels, size, filters, window, groups in (
        (3, (21, 18), 16, _window((7, 7), (2, 2), pads=(3, 3, 3, 3)), 1),
        (3, (12, 10), 8, _window((7, 3), (2, 2), pads=(3, 0, 2, 0)), 1),
        (3, (13, 9), 16, _window((4, 2), (4, 2)), 1),
        (5, (9, 7), 7, _window((2, 3), (1, 2), (2, 1), (0, 1, 2, 0)), 1),
        (1, (6, 5), 1, _window((3, 3), pads=(4, 4, 4, 4)), 1),
        (6, (10, 10), 10, same_upper, 1),
        (16, (7, 9), 24, _window((1, 1), (2, 2)), 1),
        (24, (1, 1), 40, _window((1, 1)), 1),
        (32, (6, 7), 48, _window((3, 3), pads=(1, 1, 1, 1)), 2),
        (7, (8, 9), 14, _window((3, 3), pads=(1, 1, 1, 1)), 7),
        (7, (10, 9), 7, replace(same_upper, dilations=(2, 1)), 7),
        (16, (33,), 8, _window((5,), (2,), (3,), (4, 1)), 1),
        (12, (33,), 12, _window((7,), pads=(3, 3)), 12),
    ):
        epilogue = Epilogue(bias=True, z=True, activation="Relu")
        yield Case(ConvProblem(dtype, 3, channels, size, filters, window, groups, epilogue))


def epilogue_cases(dtype: str) -> Iterator[Case]:
    """Each activation, and in turn each step around it, in both kernels."""
    extras = itertools.cycle(({"bias": True}, {"z": True, "scale": True, "shift": True}, {"residual": True}))
    for index, (name, extra) in enumerate(zip((None, *ACTIVATIONS), extras, strict=False)):
        epilogue = Epilogue(activation=name, parameters=PARAMETERS.get(name or "", ()), **extra)
        groups = 16 if index % 2 else 1
        yield Case(ConvProblem(dtype, 1, 16, (5, 6), 16, _window((3, 3)), groups, epilogue))
    gate = Epilogue(bias=True, activation="Gelu", is_gated=True)
    yield Case(ConvProblem(dtype, 1, 16, (5, 6), 48, _window((1, 1)), 1, gate))


def trace(case: Case | TrialCase, target: Target) -> Trace:
    """The case's steps. A convolution has every operand given at run time, but for known weights."""
    if isinstance(case, TrialCase):
        launch, result, _ = case.schedule.trial(case.schedule.kernel)
        return Trace([steps.Step.of(launch)], [], [result])
    if isinstance(case.problem, IntegerConvProblem):
        arrays = random_operands(case.problem)
        tensors = {name: Tensor.constant(array) for name, array in arrays.items()}
        fed = {name: Tensor.empty(it.shape, it.dtype) for name, it in _fed(case.problem, arrays).items()}
    else:
        shapes = case.problem.operand_shapes
        tensors = fed = {name: Tensor.empty(shape, case.problem.dtype) for name, shape in shapes.items()}
    builder, schedule = Builder(target), min(conv.schedules(case.problem, target), key=lambda it: it.cost)
    schedule = ConvSchedule.of(case.problem, target, case.division or schedule.division)
    y = schedule.emit(
        builder, tensors | fed, builder.result(result_shape(case.problem), result_type(case.problem))
    )
    return Trace(builder.steps, list(fed.values()), [builder.dense(y)])


def _fed(problem: ConvProblem, arrays: dict[str, Array]) -> dict[str, Array]:
    known: tuple[str, ...] = ()
    if isinstance(problem, IntegerConvProblem):
        known = ("bias", *("weights", "weight_zeros") * problem.integers.weights_are_known)
        known += ("x_zero",) * (problem.integers.weights_are_known and not problem.integers.quantizes_input)
    return {name: array for name, array in arrays.items() if name not in known}


def error_of(case: Case | TrialCase, engine: Engine) -> float:
    if isinstance(case, TrialCase):
        arrays, expected = {}, case.schedule.trial(case.schedule.kernel).expected
    else:
        expected = convolve(case.problem, arrays := random_operands(case.problem))
        arrays = _fed(case.problem, arrays)
    plan = Plan(trace(case, engine.device.target), engine)
    try:
        plan.run(list(arrays.values()))  # the second run shows that the first left its counters at zero
        (actual,) = plan.run(list(arrays.values()))
    finally:
        plan.close()
    return relative_error(actual, expected)


def _window(
    kernel: tuple[int, ...],
    strides: tuple[int, ...] = (),
    dilations: tuple[int, ...] = (),
    pads: tuple[int, ...] = (),
) -> Window:
    ones = (1,) * len(kernel)
    return Window(kernel, strides or ones, dilations or ones, pads or (0,) * 2 * len(kernel))
