"""What can be checked of the AMD builds without the hardware: the real hipRTC's code objects."""

import itertools
import os
import re
from dataclasses import replace

import amd_code
import amd_loops
import integer_tails
import machine_code
import numpy as np
import pytest

from fusion.algebra.attention import AttentionProblem, Step
from fusion.algebra.epilogue import Epilogue
from fusion.algebra.integers import IntegerConvProblem
from fusion.algebra.problems import ConvProblem, ExciteProblem, PhasedProblem, Window
from fusion.algebra.types import FLOATS
from fusion.errors import DeviceError
from fusion.kernels import attention, conv, copy, depthwise, gemm, peak, ranges, reductions
from fusion.kernels.amd_loops import loop_of
from fusion.kernels.architectures import architecture_of, instruction_for
from fusion.kernels.elementwise import ElementwiseKernel
from fusion.kernels.excite import ExciteKernel
from fusion.kernels.pool import Pool
from fusion.kernels.reduce import Reduce
from fusion.kernels.row_norm import RowNorm
from fusion.kernels.tiles import tiles_for
from fusion.runtime.compilers import hiprtc
from fusion.targets import find_target
from tests.runtime.models import noise, parse
from tests.support import installed, prefix_of

pytestmark = pytest.mark.ci

CHIPS = ("gfx900", "gfx1030", "gfx1102", "gfx1201", "gfx90a", "gfx942")
RELU = Epilogue(activation="Relu")
MOST_OPERANDS = Epilogue(activation="PRelu", scale=True, shift=True, residual=True)
MOST_ARITHMETIC = Epilogue(activation="Mish", scale=True, shift=True, residual=True)


def window(kernel, stride=1, dilation=1):
    return Window(kernel, (stride, stride), (dilation, dilation), (0, 0, 0, 0))


def products(target):
    """Each tile, in the settings hardest on its registers, with its type and whether it is aligned."""
    for dtype in FLOATS:
        problems = [
            ConvProblem(dtype, 1, channels, (64, 64), filters, window(kernel), 1, epilogue)
            for channels, filters, kernel, epilogue in (
                (256, 64, (1, 1), MOST_OPERANDS),
                (256, 64, (3, 3), RELU),
                (2, 4, (3, 3), RELU),
                (1, 1, (3, 3), MOST_ARITHMETIC),
            )
        ]
        problems += [
            PhasedProblem(dtype, 1, channels, (64, 64), filters, window((2, 2)), 1, MOST_OPERANDS, (2, 2))
            for channels, filters in ((40, 256), (256, 4))
        ]
        for problem in problems:
            for each in gemm.variants(problem, target):
                yield each.kernel(problem, target), (dtype, problem.channels % 8 == 0)


def patches(target):
    windows = (window((3, 3)), window((3, 3), 2), window((5, 5), 1, 2), window((7, 7), 4), window((1, 31)))
    for dtype in FLOATS:
        for each_window, epilogue in zip(windows, itertools.cycle((MOST_OPERANDS, MOST_ARITHMETIC))):
            problem = ConvProblem(dtype, 1, 64, (64, 64), 64, each_window, 64, epilogue)
            yield from (each.kernel(problem, target) for each in depthwise.variants(problem, target))


def integer_layers():
    """As the quantizer's forms come, and then with loads of one byte."""
    of_activations = replace(
        integer_tails.requantizing(), weights="uint8", weights_are_known=False, has_weight_zeros=True
    )
    for channels, filters, kernel, integers in (
        (256, 64, (3, 3), integer_tails.residual()),
        (48, 64, (3, 3), integer_tails.silu()),
        (256, 64, (3, 3), integer_tails.dynamic()),
        (256, 64, (1, 1), of_activations),
        (1, 1, (3, 3), integer_tails.silu()),
    ):
        layer = ConvProblem("int8", 1, channels, (64, 64), filters, window(kernel))
        yield IntegerConvProblem.like(layer, integers)


def integer_patches():
    for each_window, integers in (
        (window((3, 3), 2), integer_tails.dynamic()),
        (window((5, 5)), integer_tails.residual()),
    ):
        yield IntegerConvProblem.like(ConvProblem("int8", 1, 64, (64, 64), 64, each_window, 64), integers)


def dealt(kernels, problems, target, turn):
    """Each variant for one of the problems, in turn, and the first for all. Every pair would take minutes."""
    for index, problem in enumerate(problems):
        first, *others = kernels.variants(problem, target)
        own = others[(index + turn) % len(problems) :: len(problems)]
        for each in (first, *(others if os.environ.get("FUSE_TEST_EVERY_PAIR") else own)):
            yield each.kernel(problem, target), problem


def stand_ins(target):
    """What runs on tensors of 2 GiB, and in the place of a variant that a GPU gets wrong."""
    for dtype, groups in itertools.product(FLOATS, (1, 256)):
        problem = ConvProblem(dtype, 24, 256, (512, 512), 256, window((3, 3)), groups, RELU)
        best = min(conv.schedules(problem, target), key=lambda it: it.cost)
        yield replace(best.kernel, uses_buffers=False)
        yield best.division.plain(target).kernel(replace(problem, epilogue=MOST_OPERANDS), target)


def companions(target):
    """The other kernels that a classifier runs, and the one that measures the ceiling."""
    for dtype in FLOATS:
        element = np.dtype(dtype)
        layer = ConvProblem(dtype, 1, 64, (1, 1), 64, window((1, 1)), epilogue=Epilogue(activation="SiLU"))
        for scaled, channels, hidden in (("float16", 512, 128), ("float32", 2048, 16), (dtype, 2048, 8)):
            layers = (
                replace(layer, channels=a, filters=b) for a, b in ((channels, hidden), (hidden, channels))
            )
            yield ExciteKernel(ExciteProblem(scaled, *layers), target).kernel
        yield Pool(reductions.MAX, element, window((3, 3), 2)).kernel
        yield Reduce(reductions.MEAN, element, element).kernel
        yield peak.launch(dtype, target, 1, 1).kernel
        yield copy.kernels(element, element)[0]


def attentions(target):
    """Each tile at the usual head; flags; and a bias at the heads that are hardest on the registers."""
    for dtype in FLOATS:
        usual = AttentionProblem(dtype, 64, 64, 1, 1, 1)
        masked = replace(usual, steps=(Step("Add", ("x", "mask0")),), masks=("float32",))
        flagged = replace(usual, steps=(Step("Where", ("mask0", "x", -np.inf)),), masks=("bool",))
        yield from (*attention.schedules(usual, target), attention.schedules(flagged, target)[0])
        yield from (attention.schedules(replace(masked, depth=n, width=n), target)[0] for n in (32, 128))


def norms():
    """With the most operands: for one length, and for any."""
    roles = ("x", "addend", "scale", "bias", "offset", "sum")
    types = (*((role, "float32") for role in roles), ("y", "float16"))
    yield from (RowNorm("LayerNormalization", types, length=length).kernel for length in (1024, None))


def faults(function, target):
    architecture, held = architecture_of(target), (function.threads, function.registers, function.lds_bytes)
    if function.scratch_bytes:
        yield f"{function.scratch_bytes} bytes of scratch"
    # While one block waits at a barrier another must run. RDNA's processors have two units to keep busy.
    fewest_waves = 4 if architecture.units == 2 else 1
    if architecture.resident_blocks(*held) < 2 or function.waves_per_simd(target) < fewest_waves:
        yield f"too few blocks fit a processor: threads, registers and LDS are {held}"
    if store := next(unawaited_lds_stores(function), None):
        yield f"{store} may be under way at a barrier"


def loop_faults(function, dtype, is_aligned, target, least_overlap=0.5):
    issue, mnemonic = function.issue(target, dtype), instruction_for(dtype, target).mnemonic
    loop = "\n".join(each.text for each in function.main_loop)
    if mnemonic not in loop:
        yield f"no {mnemonic} in the main loop"
    if issue.overlapped < issue.products * least_overlap:
        yield f"only {issue.overlapped} of {issue.products} products are issued while a load is in flight"
    # Where the LDS sets the pace, the compiler rightly starts an FMA as soon as its operands arrive.
    all_paired = replace(issue, product_cycles=issue.products // 2)
    matters = machine_code.ceiling(all_paired, target, dtype) > machine_code.ceiling(issue, target, dtype)
    if "dual" in mnemonic and issue.dual < issue.products * (0.9 if is_aligned and matters else 0.5):
        yield f"only {issue.dual} of {issue.products} FMAs are issued in pairs"
    if "buffer_gl0_inv" in loop or "global_inv" in loop:
        yield "a barrier in the main loop empties the first cache"
    loads = set(re.findall(r"(?:global|buffer|flat)_load_\w+", loop))
    if is_aligned and loads not in ({"buffer_load_b128"}, {"buffer_load_dwordx4"}):
        yield f"the main loop's loads are {loads}"


def unawaited_lds_stores(function):
    """The loop is followed twice, for the barrier at its top."""
    store = None
    for _, text in (function.main_loop or []) * 2:
        if re.match(r"ds_(write|store)", text):
            store = text
        elif re.match(r"s_waitcnt .*lgkmcnt\(0\)|s_wait_dscnt 0x0|s_wait_\w+_dscnt 0x(0|\w*00)$", text):
            store = None
        elif text.startswith("s_barrier") and store:
            yield store


@pytest.fixture(params=["ROCm 6.3", "ROCm 7.2"])
def rocm(request, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(installed("FUSE_TEST_ROCM", "hipRTC and LLVM's tools")))
    if request.param == "ROCm 7.2":
        worker = [prefix_of(request.param), "python3", "-c", hiprtc.WORKER.read_text(), "libhiprtc.so.7"]
        monkeypatch.setattr(hiprtc.HipCompiler, "_command", worker)
    return request.param


@pytest.mark.parametrize("name", CHIPS)
def test_every_variant_is_fit_for_the_chip(name, rocm):
    target = find_target(name)
    settings, report = dict(products(target)), []
    kernels = [*settings, *patches(target), *stand_ins(target), *companions(target)]
    functions = machine_code.compiled(kernels, target)
    for kernel, function in functions.items():
        found = [*faults(function, target)]
        if kernel in settings:
            found += loop_faults(function, *settings[kernel], target)
        report += [f"{kernel}: {fault}" for fault in found]
    assert len(functions) > 40
    assert not report, "\n".join(report)


@pytest.mark.parametrize("name", CHIPS)
def test_every_integer_variant_is_fit_for_the_chip(name, rocm):
    target, report, layers = find_target(name), [], [*integer_layers()]
    turn = rocm == "ROCm 7.2"
    products = dict(dealt(gemm, layers[:-1], target, turn)) | dict(dealt(gemm, layers[-1:], target, turn))
    kernels = [*products, *dict(dealt(depthwise, [*integer_patches()], target, turn)), ranges.KERNEL]
    kernels.append(gemm.variants(layers[2], target)[0].plain(target).kernel(layers[2], target))
    kernels.append(Pool(reductions.MAX, np.dtype("uint8"), window((3, 3), 2)).kernel)
    for kernel, function in machine_code.compiled(
        [*kernels, peak.launch("int8", target, 1, 1).kernel], target
    ).items():
        found = [*faults(function, target)]
        if kernel in products:
            found += loop_faults(function, "int8", products[kernel].channels > 1, target)
        report += [f"{kernel}: {fault}" for fault in found]
    assert not report, "\n".join(report)


@pytest.mark.parametrize("name", ["gfx1102", "gfx942"])
def test_a_product_that_is_to_be_quantized_joins_no_fma(name, rocm):
    single = np.dtype(np.float32)
    fused, apart = (
        ElementwiseKernel("", (single,) * 3, ((single, f"{product} + x2"),)).kernel
        for product in ("x0 * x1", "rounded_product(x0, x1)")
    )
    functions = machine_code.compiled([fused, apart], find_target(name))
    has_fma = {kernel: any("fma" in text for _, text in it.instructions) for kernel, it in functions.items()}
    assert has_fma == {fused: True, apart: False}


@pytest.mark.parametrize("name", CHIPS)
def test_attention_and_norms_are_fit_for_the_chip(name, rocm):
    target = find_target(name)
    schedules, report = {each.kernel: each for each in attentions(target)}, []
    plain = schedules[next(reversed(schedules))].plain.kernel
    for kernel, function in machine_code.compiled([*schedules, plain, *norms()], target).items():
        found = [*faults(function, target)]
        if problem := kernel in schedules and schedules[kernel].problem:
            # Loads arrive in order, so a mask's wait is also that for the next keys. The first product hides
            # it, and is a little under half where the softmax's FMAs count as products.
            settings = (False, target, 0.48) if problem.masks else (True, target)
            found += loop_faults(function, problem.dtype, *settings)
        report += [f"{kernel}: {fault}" for fault in found]
    assert not report, "\n".join(report)


@pytest.mark.parametrize("rocm", ["ROCm 6.3"], indirect=True)
@pytest.mark.parametrize("name", ["gfx1030", "gfx1102", "gfx942"])
def test_the_table_of_loops_is_of_the_present_kernels(name, rocm):
    """If not, run benchmarks/amd_loops.py."""
    target = find_target(name)
    stored = [
        loop_of(tile, dtype, target) for dtype in amd_loops.TYPES for tile in tiles_for(dtype, 16, target)
    ]
    assert stored == [loop for _, loop in amd_loops.loops(target)]


def test_the_benchmark_weighs_each_kernel_by_its_work(rocm):
    model = parse(
        "g (float[2, 64, 30, 30] x) => (y) { a = Conv(x, W)  y = Conv<group = 32>(a, D) }",
        W=noise(32, 64, 3, 3),
        D=noise(32, 1, 3, 3),
    )
    rows = amd_code.ours(model, find_target("gfx1102"))
    (product,), (patch,) = rows["gemm"], rows["depthwise"]
    assert (product.work, patch.work) == (2 * 2 * 28 * 28 * 32 * 64 * 9, 2 * 2 * 26 * 26 * 32 * 9)
    assert amd_code.summary("", [product])["Ceiling"] == f"{product.ceiling:.0%}"
    assert 0 < patch.ceiling < product.ceiling < 1


def splitting_kernels(target):
    """Those whose blocks hand partial results to the last of them."""
    for dtype in FLOATS:
        problem = ConvProblem(dtype, 1, 512, (9, 9), 512, window((3, 3)), epilogue=RELU)
        yield from (each.kernel(problem, target) for each in gemm.variants(problem, target))
        yield Reduce(reductions.MEAN, np.dtype(dtype), np.dtype(dtype)).kernel


def unawaited_stores(function):
    """For each arrival that is counted, the store that a wave may have under way at the barrier before it."""
    store = at_barrier = None
    for _, text in function.instructions:
        if text.startswith("global_store"):
            store = text
        elif re.match(r"s_waitcnt .*vmcnt\(0\)", text):
            store = None
        elif text.startswith("s_barrier"):
            at_barrier = store
        elif text.startswith("global_atomic_add"):
            yield at_barrier


@pytest.mark.parametrize("name", ["gfx90a", "gfx942"])
def test_each_wave_waits_for_its_partial_sums_before_the_block_arrives(name, rocm):
    """On these chips a barrier waits for no store, and the wave that counts waits only for its own."""
    target = find_target(name)
    for kernel, function in machine_code.compiled(splitting_kernels(target), target).items():
        assert set(unawaited_stores(function)) == {None}, kernel


@pytest.mark.parametrize("rocm", ["ROCm 7.2"], indirect=True)
def test_a_missing_device_library_is_not_blamed_on_our_kernel(rocm):
    """This hipRTC takes the generic targets, and then looks for their libraries under other names."""
    single = np.dtype(np.float32)
    calls_one = ElementwiseKernel("", (single,), ((single, "erff(x0)"),)).kernel
    with pytest.raises(DeviceError, match=r"does not know gfx11-generic \(.*cannot find ROCm device library"):
        machine_code.compiled([calls_one], find_target("gfx11-generic"))
