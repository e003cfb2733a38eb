"""The kernels of conv-blocks and narrow groups, as the real hipRTC builds them for AMD."""

import os
from dataclasses import replace

import integer_tails
import machine_code
import pytest
from seeded_layers import RELU, SILU, window

from fusion.algebra.blocks import ExtendedProblem, MaxPool, PairProblem, SeparableProblem, Shortcut
from fusion.algebra.epilogue import Epilogue
from fusion.algebra.problems import ConvProblem
from fusion.algebra.types import FLOATS
from fusion.errors import UnsupportedError
from fusion.fusions.registry import FUSIONS
from fusion.kernels import gemm, halo
from fusion.kernels.architectures import instruction_for
from fusion.targets import find_target
from fusion.tools.integer_cases import in_integers
from tests.kernels.test_amd_code import CHIPS, MOST_OPERANDS, faults, loop_faults, rocm  # noqa: F401

pytestmark = pytest.mark.ci

SCALED = Epilogue(activation="HardSwish", scale=True, shift=True)
EVERY = 1 if os.environ.get("FUSE_TEST_EVERY_PAIR") else 4


def problems(dtype):
    def layer(channels, filters, taps, stride=1, groups=1, epilogue=RELU, **additions):
        problem = ConvProblem(dtype, 2, channels, (64, 64), filters, window(taps, stride), groups, epilogue)
        return replace(ExtendedProblem.of(problem), **additions) if additions else problem

    def separable(inputs, taps, stride, filters, epilogue, finds_means=False):
        expansion = inputs and layer(inputs, 192, 1, epilogue=epilogue)
        projection = filters and layer(192, filters, 1, epilogue=MOST_OPERANDS)
        depthwise = layer(192, 192, taps, stride, 192, epilogue)
        return SeparableProblem(dtype, depthwise, expansion or None, projection or None, finds_means).at(
            2, (64, 64)
        )

    def pair(inputs, filters, first, second):
        layers = layer(inputs, 512, 1, **first), layer(512, filters, 1, **second)
        return PairProblem(dtype, *map(ExtendedProblem.of, layers))

    prologue = Epilogue(activation="Relu")
    return (
        layer(256, 64, 3, epilogue=MOST_OPERANDS),
        layer(256, 64, 3, 2, prologue=prologue),
        layer(256, 64, 1, prologue=prologue),
        layer(256, 64, 1, has_gates=True),
        layer(256, 64, 1, shortcut=Shortcut(64, (2, 2))),
        layer(256, 64, 3, shortcut=Shortcut(64, (2, 2))),
        layer(256, 64, 1, epilogue=SILU, finds_means=True),
        layer(128, 128, 3, groups=32),
        layer(144, 144, 3, 2, groups=6, finds_means=True),
        layer(3, 32, 3, 2, epilogue=SILU),
        layer(3, 64, 7, 2, pool=MaxPool(window(3, 2), rounds_up=False)),
        pair(64, 64, {"shortcut": Shortcut(64, (2, 2))}, {}),
        pair(64, 128, {}, {"prologue": prologue}),
        pair(128, 128, {"epilogue": SCALED}, {}),
        pair(32, 32, {"epilogue": MOST_OPERANDS}, {"epilogue": SILU}),
        separable(16, 3, 2, 0, RELU),
        separable(96, 5, 1, 0, SILU, finds_means=True),
        separable(32, 3, 1, 32, SCALED),
        separable(0, 5, 1, 128, SCALED),
        separable(0, 7, 2, 0, SILU, finds_means=True),
    )


def integer_problems():
    """With the longest of the quantizer's tails and weights with zero points, and quantized dynamically."""
    plain, silu, adding = integer_tails.requantizing(), integer_tails.silu(), integer_tails.residual()
    dynamic = replace(integer_tails.dynamic(adds=False), finds_range=False), integer_tails.dynamic()
    with_zeros = silu, replace(adding, weights="uint8", has_weight_zeros=True)
    for problem in (each for each in problems("int8") if each.kind != "pair"):
        if isinstance(problem, SeparableProblem):
            yield from (in_integers(problem, *each) for each in ((plain, adding), with_zeros))
        elif problem.channels == 3:
            yield in_integers(problem, replace(silu, quantizes_input=True), adding)
        elif problem.groups == 1 and (
            problem.window.kernel != (1, 1) or ExtendedProblem.of(problem).shortcut
        ):
            yield from (in_integers(problem, *each) for each in ((plain, adding), with_zeros, dynamic))


def variants(target, turn):
    """Some of each problem's, in turn. All of them would take minutes."""
    floats = [each for dtype in FLOATS for each in problems(dtype)]
    for index, problem in enumerate([*floats, *integer_problems()]):
        try:
            ranked = sorted(FUSIONS[problem.kind].schedules(problem, target), key=lambda it: it.cost)
        except UnsupportedError:
            continue
        is_known = problem.kind in ("conv", "integer-conv")  # The other tests have its GEMMs.
        new = (each.kernel for each in ranked if not is_known or not each.kernel.name.endswith("gemm"))
        every = EVERY if index < len(floats) else EVERY**2
        kernels = list(dict.fromkeys(new))
        for kernel in kernels[(index + turn * every // 2) % min(every, len(kernels) or 1) :: every]:
            yield kernel, problem


@pytest.mark.parametrize("name", CHIPS)
def test_every_variant_of_a_block_is_fit_for_the_chip(name, rocm):  # noqa: F811
    target, report = find_target(name), []
    cases = dict(variants(target, rocm == "ROCm 7.2"))
    for kernel, function in machine_code.compiled(cases, target).items():
        dtype, found = cases[kernel].dtype, [*faults(function, target)]
        mnemonic = instruction_for(dtype, target).mnemonic
        is_deep = kernel.name.endswith("gemm") or (
            " dense " in kernel.label and mnemonic.startswith(("v_wmma", "v_mfma"))
        )
        if is_deep:
            found += loop_faults(function, dtype, True, target)
        elif kernel.name.endswith("halo") or len(getattr(cases[kernel], "layers", ())) > 1:
            found += [f"no {mnemonic}"] * (not any(mnemonic in text for _, text in function.instructions))
        if any(text.startswith("flat_") for _, text in function.instructions):
            found.append("the compiler has lost track of which memory a pointer is into")
        report += [f"{kernel}: {fault}" for fault in found]
    assert {kernel.name for kernel in cases} >= {
        prefix + name for prefix in ("", "integer_") for name in ("gemm", "halo", "separable")
    }
    assert not report, "\n".join(report)


def test_no_variant_spills_where_the_compiler_would_load_all_operands_first(rocm):  # noqa: F811
    """gfx11's are the widest. A halo of one step has no loop to hold its products in place."""
    target = find_target("gfx1151")
    shallow, deep, pointwise = (
        ConvProblem("float16", 2, channels, (64, 64), 64, window(taps), 1, RELU)
        for channels, taps in ((16, 3), (256, 3), (256, 1))
    )
    joined = replace(ExtendedProblem.of(pointwise), shortcut=Shortcut(64, (2, 2)))
    kernels = [it.kernel(each, target) for each in (shallow, deep) for it in halo.variants(each, target)]
    kernels += [each.kernel(joined, target) for each in gemm.variants(joined, target)]
    functions = machine_code.compiled(kernels, target)
    assert len(functions) > 15
    assert not [kernel.label for kernel, function in functions.items() if function.scratch_bytes]
