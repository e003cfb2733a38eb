"""The capability table over MIOpen's rows, our kernels and the runtimes."""

import subprocess
import sys
from dataclasses import replace

import pytest

from fusion.algebra.epilogue import Epilogue
from fusion.capability import CapabilityTable
from fusion.errors import DeviceError, UsageError
from fusion.targets import find_target
from tests.miopen.support import RELU, Filters, problem
from tests.support import REPOSITORY

pytestmark = pytest.mark.usefixtures("compilations")


def table(target="gfx1030", **options):
    return CapabilityTable(find_target(target), **options)


def test_ours_runs_and_miopens_answer_stands_apart():
    both, ours = map(table().ask, (problem(), problem(Filters.NO_SOLVER)))
    assert (both.provider, both.miopen.supported, both.miopen.layout) == ("hip", True, "NHWC")
    assert (ours.provider, ours.miopen.supported) == ("hip", False)


def test_kernels_miopen_takes_only_what_was_built():
    built, unbuilt = map(table(kernels="miopen").ask, (problem(), problem(Filters.NOT_BUILT)))
    assert (built.provider, built.kernel) == ("miopen", "DoubleFused")
    assert not unbuilt.supported and unbuilt.certain and "Winograd.s" in unbuilt.reason


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        (problem(8, Epilogue(activation="SiLU")), "has no SiLU"),
        (problem(8, replace(RELU, residual=True)), "no residual after"),
        (problem(pads=(0, 0, 1, 1)), "pads both sides"),
        (problem(strides=(2, 2), pads=(0,) * 4, auto_pad="SAME_UPPER"), "pads both sides"),
        (problem(size=(4, 4, 4)), "1-D and 2-D"),
        (problem(dtype="float64"), "not float64"),
        (problem(size=(2**16, 2**16)), "2^31"),
        (problem(batch=0), "empty"),
    ],
)
def test_what_the_api_cannot_say_is_refused_unasked(compilations, asked, reason):
    verdict = table(kernels="miopen").ask(asked)
    assert not verdict.supported and verdict.certain and reason in verdict.reason
    assert not compilations()


def test_a_symbolic_size_is_unknown_to_miopen_but_not_to_us():
    verdict = table(kernels="miopen").ask(problem(batch=None))
    assert not verdict.supported and not verdict.certain and "--input-shape" in verdict.reason
    assert table().ask(problem(batch=None)).provider == "hip"


def test_one_dimension_is_lifted():
    question = table(kernels="miopen").ask(problem(size=(9,), strides=(2,))).miopen.question
    assert (question.x_shape, question.pads, question.strides) == ((1, 4, 1, 9), (0, 1), (1, 2))


def test_a_relu_may_be_put_as_a_leaky_one_but_only_by_our_runtime():
    question = table(kernels="miopen").ask(problem(Filters.LEAKY_ONLY)).miopen.question
    assert (question.activation, question.alpha) == ("LEAKYRELU", 0)
    assert not table(runtime="ort-rocm").ask(problem(Filters.LEAKY_ONLY)).supported


def test_the_direct_solver_is_trusted_with_groups_only_once_it_has_run(monkeypatch):
    grouped = problem(Filters.DIRECT, groups=4)
    assert table(kernels="miopen").ask(problem(Filters.DIRECT)).supported
    assert "ignores groups" in table(kernels="miopen").ask(grouped).reason
    monkeypatch.setenv("DOUBLE_GPU", "gfx1030")
    assert table(kernels="miopen").ask(grouped).supported


def test_ort_rocm_narrows_miopen(monkeypatch):
    narrow = table(runtime="ort-rocm")
    assert (narrow.ask(problem()).provider, narrow.ask(problem()).miopen.layout) == ("miopen", "NCHW")
    assert "only with Relu" in narrow.ask(problem(8, Epilogue(activation="Sigmoid"))).reason
    assert "only with Relu" in narrow.ask(problem(8, Epilogue(bias=True))).reason
    assert "second bias" in narrow.ask(problem(8, replace(RELU, z=True))).reason
    monkeypatch.setenv("DOUBLE_LAYOUT", "NHWC")
    assert table(kernels="miopen").ask(problem(2)).supported
    assert not table(runtime="ort-rocm").ask(problem(2)).supported


def test_migraphx_takes_nothing(compilations):
    assert "MIGraphX" in table(runtime="migraphx").ask(problem()).reason
    assert not compilations()


@pytest.mark.parametrize("options", [{"kernels": "miopen"}, {"runtime": "ort-rocm"}])
def test_without_miopen(no_miopen, options):
    assert table().miopen_source is None and table().ask(problem()).provider == "hip"
    with pytest.raises(DeviceError, match=r"no MIOpen was found.*--via.*--table"):
        table(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernels": "cuda"}, "unknown kernels"),
        ({"runtime": "tensorrt"}, "unknown runtime"),
        ({"runtime": "ort-rocm", "kernels": "hip"}, "cannot call our kernels"),
        ({"target": "sm_90", "kernels": "miopen"}, "AMD GPUs only"),
        ({"table": "table.json", "via": "env"}, "give one"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UsageError, match=message):
        table(**options)


def test_our_kernels_alone_load_nothing_of_the_probe():
    program = (
        "import sys; from fusion.capability import CapabilityTable; from fusion.targets import TARGETS;"
        "CapabilityTable(TARGETS['gfx1030'], kernels='hip');"
        "assert 'fusion.miopen.probe' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY, check=True)
