"""What can be checked of the AMD builds without the hardware: the real hipRTC's code objects."""

import itertools
import re
import subprocess
from dataclasses import dataclass, replace

import numpy as np
import pytest

from fusion.algebra.epilogue import Epilogue
from fusion.algebra.problems import ConvProblem, ExciteProblem, PhasedProblem, Window
from fusion.algebra.types import FLOATS
from fusion.errors import DeviceError
from fusion.kernels import copy, depthwise, gemm, peak, reductions
from fusion.kernels.excite import ExciteKernel
from fusion.kernels.pool import Pool
from fusion.kernels.reduce import Reduce
from fusion.runtime.compilers import hiprtc
from fusion.runtime.compilers.code_cache import build_all
from fusion.targets import find_target
from tests.support import installed, prefix_of

pytestmark = pytest.mark.ci


@dataclass(frozen=True)
class Chip:
    simds: int
    """Per compute unit."""
    registers: int
    """Per lane of one SIMD."""
    granule: int
    fp16_instruction: str | None


CHIPS = {
    "gfx900": Chip(4, 256, 4, None),
    "gfx1030": Chip(2, 1024, 16, "v_dot2"),
    "gfx1102": Chip(2, 1024, 16, "v_wmma"),
    "gfx1201": Chip(2, 1536, 24, "v_wmma"),
    "gfx90a": Chip(4, 512, 8, "v_mfma"),
    "gfx942": Chip(4, 512, 8, "v_mfma"),
}
LDS_PER_UNIT = 64 * 1024

RELU = Epilogue(activation="Relu")
MOST_OPERANDS = Epilogue(activation="PRelu", scale=True, shift=True, residual=True)
MOST_ARITHMETIC = Epilogue(activation="Mish", scale=True, shift=True, residual=True)


def window(kernel, stride=1, dilation=1):
    return Window(kernel, (stride, stride), (dilation, dilation), (0, 0, 0, 0))


def variants(target):
    """Each tile and patch, in the settings hardest on its registers, and whether it is aligned."""
    for dtype in FLOATS:
        base = ConvProblem(dtype, 1, 64, (64, 64), 64, window((3, 3)))
        for channels, filters, kernel, epilogue in (
            (64, 64, (1, 1), MOST_OPERANDS),
            (64, 64, (3, 3), RELU),
            (2, 4, (3, 3), RELU),
            (1, 1, (3, 3), MOST_ARITHMETIC),
        ):
            problem = replace(
                base, channels=channels, filters=filters, window=window(kernel), epilogue=epilogue
            )
            yield from (
                (each.kernel(problem, target), channels == 64) for each in gemm.variants(problem, target)
            )
        for filters in (256, 4):
            problem = PhasedProblem(dtype, 1, 64, (64, 64), filters, window((2, 2)), 1, MOST_OPERANDS, (2, 2))
            yield from ((each.kernel(problem, target), True) for each in gemm.variants(problem, target))
        windows = (
            window((3, 3)),
            window((3, 3), 2),
            window((5, 5), 1, 2),
            window((7, 7), 4),
            window((1, 31)),
        )
        for each_window, epilogue in zip(windows, itertools.cycle((MOST_OPERANDS, MOST_ARITHMETIC))):
            problem = replace(base, groups=64, window=each_window, epilogue=epilogue)
            yield from ((each.kernel(problem, target), False) for each in depthwise.variants(problem, target))


def companions(target):
    """The other kernels that a classifier runs, and the one that measures the ceiling."""
    for dtype in FLOATS:
        element = np.dtype(dtype)
        layer = ConvProblem(dtype, 1, 64, (1, 1), 64, window((1, 1)), epilogue=Epilogue(activation="SiLU"))
        yield from (ExciteKernel(ExciteProblem(each, layer, layer)).kernel for each in FLOATS)
        yield Pool(reductions.MAX, element, window((3, 3), 2)).kernel
        yield Reduce(reductions.MEAN, element, element).kernel
        yield peak.launch(dtype, target, 1, 1).kernel
        yield copy.kernels(element, element)[0]


def main_loop(listing):
    """The instructions of the loops that hold a barrier."""
    lines = [(int(address, 16), text) for text, address in re.findall(r"\t(.*?)\s*// ([0-9A-F]+):", listing)]
    inside = set()
    for address, text in lines:
        if (jump := re.match(r"s_c?branch\w* (\d+)", text)) and int(jump[1]) >= 2**15:
            start = address + 4 + 4 * (int(jump[1]) - 2**16)
            body = {line for line in lines if start <= line[0] <= address}
            if any(text.startswith("s_barrier") for _, text in body):
                inside |= body
    return "\n".join(text for _, text in inside)


def faults(kernel, is_aligned, notes, listing, target):
    chip = CHIPS[target.name]
    scratch, lds, registers = (
        int(re.search(rf"\.{field}:\s+(\d+)", notes)[1])
        for field in ("private_segment_fixed_size", "group_segment_fixed_size", "vgpr_count")
    )
    waves_per_simd = -(-2 * kernel.threads // target.wave_size // chip.simds)
    if scratch:
        yield f"{scratch} bytes of scratch"
    if (
        2 * lds > LDS_PER_UNIT
        or waves_per_simd * -(-registers // chip.granule) * chip.granule > chip.registers
    ):
        yield f"two blocks do not fit a compute unit: {lds} bytes of LDS, {registers} registers"
    if kernel.name == "gemm":
        loop = main_loop(listing)
        if is_aligned and set(re.findall(r"global_load_(\w+)", loop)) not in ({"b128"}, {"dwordx4"}):
            yield "the main loop's global loads are not all 128 bits wide"
        if "float16" in kernel.label and chip.fp16_instruction and chip.fp16_instruction not in loop:
            yield f"no {chip.fp16_instruction} in the main loop"


@pytest.fixture(params=["ROCm 6.3", "ROCm 7.2"])
def build(request, monkeypatch, tmp_path):
    """A function that yields each kernel with its code object's notes and disassembly."""
    rocm, path = installed("FUSE_TEST_ROCM", "hipRTC and LLVM's tools"), tmp_path / "kernel.hsaco"
    monkeypatch.setenv("ROCM_PATH", str(rocm))
    if request.param == "ROCm 7.2":
        worker = [prefix_of(request.param), "python3", "-c", hiprtc.WORKER.read_text(), "libhiprtc.so.7"]
        monkeypatch.setattr(hiprtc.HipCompiler, "_command", worker)

    def inspect(tool, option):
        return subprocess.run(
            [rocm / "bin" / tool, option, path], capture_output=True, text=True, check=True
        ).stdout

    def build(kernels, target):
        for kernel, code, _ in build_all(hiprtc.HipCompiler(target), kernels):
            path.write_bytes(code)
            notes = inspect("llvm-readelf", "--notes")
            assert f"amdgcn-amd-amdhsa--{target.name}" in notes
            yield kernel, notes, inspect("llvm-objdump", "--disassemble")

    return build


@pytest.mark.parametrize("name", CHIPS)
def test_every_variant_is_fit_for_the_chip(name, build):
    target = find_target(name)
    aligned, found = dict(variants(target)) | dict.fromkeys(companions(target), False), {}
    for kernel, notes, listing in build(aligned, target):
        found[str(kernel)] = list(faults(kernel, aligned[kernel], notes, listing, target))
    assert len(found) > 40
    report = "\n".join(f"{kernel}: {'; '.join(each)}" for kernel, each in found.items() if each)
    assert not report, report


def splitting_kernels(target):
    """Those whose blocks hand partial results to the last of them."""
    for dtype in FLOATS:
        problem = ConvProblem(dtype, 1, 512, (9, 9), 512, window((3, 3)), epilogue=RELU)
        yield from (each.kernel(problem, target) for each in gemm.variants(problem, target))
        yield Reduce(reductions.MEAN, np.dtype(dtype), np.dtype(dtype)).kernel


def unawaited_stores(listing):
    """For each arrival that is counted, the store that a wave may have under way at the barrier before it."""
    store = at_barrier = None
    for text in re.findall(r"\t(.*?)\s*//", listing):
        if text.startswith("global_store"):
            store = text
        elif re.match(r"s_waitcnt .*vmcnt\(0\)", text):
            store = None
        elif text.startswith("s_barrier"):
            at_barrier = store
        elif text.startswith("global_atomic_add"):
            yield at_barrier


@pytest.mark.parametrize("name", ["gfx90a", "gfx942"])
def test_each_wave_waits_for_its_partial_sums_before_the_block_arrives(name, build):
    """On these chips a barrier waits for no store, and the wave that counts waits only for its own."""
    target = find_target(name)
    for kernel, _, listing in build(splitting_kernels(target), target):
        assert set(unawaited_stores(listing)) == {None}, kernel


@pytest.mark.parametrize("build", ["ROCm 7.2"], indirect=True)
def test_a_missing_device_library_is_not_blamed_on_our_kernel(build):
    """This hipRTC takes the generic targets, and then looks for their libraries under other names."""
    target = find_target("gfx11-generic")
    with pytest.raises(DeviceError, match=r"does not know gfx11-generic \(.*cannot find ROCm device library"):
        list(build([peak.launch("float16", target, 1, 1).kernel], target))
