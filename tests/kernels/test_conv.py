"""The convolution kernels on the emulator, against float64 NumPy."""

import random

import numpy as np
import pytest
from onnx import helper, numpy_helper

from fusion.algebra.problems import POINTWISE, ConvProblem
from fusion.kernels.reference import convolve
from fusion.runtime.compilers import compiler_for
from fusion.runtime.compilers.code_cache import build_all
from fusion.runtime.devices import open_device
from fusion.runtime.disk_cache import DiskCache
from fusion.runtime.execute.engine import Engine
from fusion.runtime.execute.self_check import FOLDER as VERDICTS
from fusion.runtime.execute.self_check import SelfCheck
from fusion.targets import find_target
from fusion.tools import selftest
from tests.support import KERNEL_TOLERANCE, relative_error, run_on_onnxruntime

FAMILIES = ("gfx900", "gfx906", "gfx1030", "gfx1102", "gfx1201", "gfx90a", "sm_90")


def failures(chip, cases):
    engine = Engine(open_device(f"emulator:{chip}"))
    errors = {case: selftest.error_of(case, engine) for case in cases}
    assert errors
    return {
        str(case): error
        for case, error in errors.items()
        if not error <= KERNEL_TOLERANCE[case.problem.dtype]
    }


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("chip", FAMILIES)
def test_every_variant_matches_numpy(chip, dtype):
    assert not failures(chip, selftest.variant_cases(dtype, find_target(chip)))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("chip", FAMILIES)
def test_any_window_and_channel_count_matches_numpy(chip, dtype):
    assert not failures(chip, selftest.shape_cases(dtype))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_every_epilogue_matches_numpy(dtype):
    assert not failures("gfx1102", selftest.epilogue_cases(dtype))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("chip", FAMILIES)
def test_every_variant_passes_its_own_trial(chip, dtype, tuning_folder, caplog):
    """A trial that failed a sound kernel would stop models from loading."""
    target = find_target(chip)
    cases = [*selftest.variant_cases(dtype, target), *selftest.shape_cases(dtype)]
    cases += selftest.epilogue_cases(dtype) if chip == "gfx1102" else []
    launches = (step.work for case in cases for step in selftest.trace(case, target).steps)
    kernels = {each.kernel for each in launches if each.kernel.trial}
    SelfCheck(Engine(open_device(f"emulator:{chip}"))).load(kernels)
    assert len([*DiskCache(VERDICTS).folder.iterdir()]) == len(kernels) > 20
    assert not caplog.records


@pytest.mark.parametrize("chip", [*FAMILIES, "gfx942"])
def test_integer_sums_are_exact(chip):
    """One case for each tile and patch. The shapes take the same code on every chip of a vendor."""
    engine, cases = Engine(open_device(f"emulator:{chip}")), [*selftest.integer_cases(find_target(chip))]
    random.Random(0).shuffle(cases)
    chosen = [*{getattr(it.division, "tile", it.division): it for it in cases if it.division}.values()]
    chosen += [each for each in cases if not each.division and chip in ("gfx1102", "sm_90")]
    errors = {str(case): selftest.error_of(case, engine) for case in chosen}
    assert len({case.problem.integers for case in chosen}) >= 4
    assert not {case: error for case, error in errors.items() if error != 0}


@pytest.mark.parametrize("chip", ["gfx1102", "gfx90a"])
def test_the_path_for_large_tensors_matches_numpy(chip, monkeypatch):
    monkeypatch.setattr("fusion.kernels.kernel.BUFFER_BYTES", 0)
    cases = list(selftest.shape_cases("float16"))
    steps = [step for case in cases for step in selftest.trace(case, find_target(chip)).steps]
    assert not any(step.work.kernel.uses_buffers for step in steps)
    assert not failures(chip, cases)


@pytest.mark.parametrize(("channels", "filters", "groups"), [(64, 16, 1), (16, 64, 1), (64, 64, 64)])
def test_a_tensor_of_2_gib_is_not_read_as_a_buffer(groups, channels, filters):
    def uses_buffers(height):
        case = selftest.Case(ConvProblem("float16", 1, channels, (height, 4096), filters, POINTWISE, groups))
        return any(
            step.work.kernel.uses_buffers for step in selftest.trace(case, find_target("gfx1102")).steps
        )

    assert uses_buffers(4095) and not uses_buffers(4096)


@pytest.mark.parametrize("case", list(selftest.shape_cases("float32")), ids=str)
def test_the_reference_agrees_with_onnx_runtime(case):
    problem, window = case.problem, case.problem.window
    generator = np.random.default_rng(1)
    arrays = {
        name: generator.standard_normal(shape, np.float32) for name, shape in problem.operand_shapes.items()
    }
    padding = {"pads": window.pads} if window.auto_pad == "NOTSET" else {"auto_pad": window.auto_pad}
    if set(window.dilations) != {1}:  # ONNX Runtime has no dilation under auto_pad
        padding = {"pads": window.at(problem.size).pads}
    attributes = {
        "strides": window.strides,
        "dilations": window.dilations,
        "group": problem.groups,
        **padding,
    }
    nodes = [
        helper.make_node("Conv", ["x", "weights", "bias"], ["conv"], **attributes),
        helper.make_node("Add", ["conv", "z"], ["sum"]),
        helper.make_node("Relu", ["sum"], ["y"]),
    ]
    constants = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "conv", [], [helper.make_tensor_value_info("y", 1, None)], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    assert relative_error(run_on_onnxruntime(model, {})[0], convolve(problem, arrays)) < 1e-6


@pytest.mark.ci
def test_nvrtc_builds_the_kernels():
    pytest.importorskip("cuda.bindings")
    target = find_target("sm_90")
    steps = (step for case in selftest.shape_cases("float16") for step in selftest.trace(case, target).steps)
    built = list(build_all(compiler_for(target), (step.work.kernel for step in steps)))
    assert {kernel.name for kernel, _, _ in built} == {"copy", "depthwise", "gemm", "halo"}
    assert all(code.startswith(b"\x7fELF") for _, code, _ in built)
