"""The probe, against a library that misbehaves on request."""

import ast
import os
import shlex
import shutil
import sys
import threading
from pathlib import Path

import pytest

from fusion.algebra.epilogue import Epilogue
from fusion.capability import CapabilityTable
from fusion.errors import DeviceError, UsageError
from fusion.miopen import portable
from fusion.miopen.phrasing import phrase
from fusion.miopen.portable.question import Outcome
from fusion.miopen.probe import Probe
from fusion.miopen.standin import build_stand_in
from fusion.targets import find_target
from tests.miopen.support import Filters, problem

pytestmark = pytest.mark.usefixtures("compilations")
GFX1030 = find_target("gfx1030")
CLAMP = Epilogue(bias=True, activation="Clip", parameters=(-1.0, 2.0))


def probe_rows(*problems, target=GFX1030, layout="NCHW", **options):
    questions = [phrase(each, layout) for each in problems]
    probe = Probe(target, **options)
    probe.learn(questions)
    return [probe.rows[question.key] for question in questions]


def test_a_row_holds_the_cause():
    built, unsolved, unbuilt, double = probe_rows(
        *map(problem, (8, Filters.NO_SOLVER, Filters.NOT_BUILT, Filters.TWO_LAUNCHES))
    )
    assert (built.outcome, built.solver, built.evidence) == (Outcome.SUPPORTED, "DoubleFused", "compiled")
    assert unsolved.outcome is Outcome.NO_SOLVER
    assert (unbuilt.outcome, unbuilt.message) == (
        Outcome.NOT_BUILT,
        "Failed to load kernel source: Winograd.s",
    )
    assert (double.outcome, double.message) == (Outcome.SEVERAL_KERNELS, "it makes 2 launches")


def test_a_crash_or_a_hang_costs_one_row(caplog):
    rows = probe_rows(*map(problem, (2, Filters.CRASHES, 3, Filters.HANGS, 4)), time_limit=2)
    assert [row.outcome.value for row in rows] == [
        "supported",
        "crashed",
        "supported",
        "interrupted",
        "supported",
    ]
    assert "MIOpen crashed: it died of Segmentation fault" in caplog.text
    assert "MIOpen gave no answer: it was stopped after 2 s" in caplog.text
    cached = Probe(GFX1030).rows.values()
    assert {row.outcome for row in cached} == {Outcome.SUPPORTED, Outcome.CRASHED}


def test_a_library_that_cannot_start_is_an_error_only_if_it_was_asked_for(monkeypatch, caplog):
    monkeypatch.setenv("DOUBLE_DIES_AT_START", "1")
    with pytest.raises(DeviceError, match=r"libMIOpen\.so\.1 does not start: it died of Abort"):
        CapabilityTable(GFX1030, kernels="miopen").ask(problem())
    table = CapabilityTable(GFX1030)
    verdicts = [table.ask(problem(filters)) for filters in (2, 3)]
    assert [(each.provider, each.miopen) for each in verdicts] == [("hip", None)] * 2
    assert caplog.text.count("going on without MIOpen") == 1


@pytest.mark.parametrize("gpu", ["gfx1030", "gfx1100"], ids=["on the GPU", "on the stand-in"])
@pytest.mark.parametrize(
    ("fault", "cause"), [("fails", "cannot find ROCm device library"), ("crashes", "it died of Abort")]
)
def test_a_broken_compiler_is_an_error_and_leaves_nothing_in_the_cache(monkeypatch, gpu, fault, cause):
    monkeypatch.setenv("DOUBLE_GPU", gpu)
    monkeypatch.setenv("DOUBLE_COMPILER", fault)
    with pytest.raises(DeviceError, match=f"compiles nothing: {cause}"):
        probe_rows(problem(Filters.NO_SOLVER), problem())
    assert not Probe(GFX1030).rows
    monkeypatch.delenv("DOUBLE_COMPILER")
    assert probe_rows(problem())[0].supported


def test_a_kernel_that_is_absent_is_cached_and_one_that_fails_to_compile_is_not():
    rows = probe_rows(problem(Filters.NOT_BUILT), problem(Filters.MISCOMPILED))
    assert [row.outcome for row in rows] == [Outcome.NOT_BUILT] * 2
    assert "Code object build failed" in rows[1].message
    assert list(Probe(GFX1030).rows.values()) == rows[:1]


def test_a_generation_of_chips_is_not_probed(caplog):
    generic = find_target("gfx11-generic")
    with pytest.raises(DeviceError, match="MIOpen answers for one chip"):
        CapabilityTable(generic, kernels="miopen").ask(problem())
    assert CapabilityTable(generic).ask(problem()).provider == "hip"


def test_a_file_that_is_no_library(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libMIOpen.so").write_text("not a library")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with pytest.raises(DeviceError, match=r"does not start: .*file too short"):
        probe_rows(problem())


def test_with_the_gpu_numbers_are_compared(monkeypatch):
    monkeypatch.setenv("DOUBLE_GPU", "gfx1030")
    right, wrong, holed = probe_rows(*map(problem, (8, Filters.WRONG, Filters.SKIPS_ONE)))
    assert (right.outcome, right.evidence) == (Outcome.SUPPORTED, "run")
    assert wrong.outcome is holed.outcome is Outcome.WRONG_RESULT
    assert "1.0e-02" in wrong.message and "never written" in holed.message


def test_a_full_gpu_settles_nothing(monkeypatch):
    monkeypatch.setenv("DOUBLE_GPU", "gfx1030")
    verdict = CapabilityTable(GFX1030, kernels="miopen").ask(problem(size=(4096, 4096)))
    assert not verdict.certain and "out of memory" in verdict.reason
    assert not Probe(GFX1030).rows


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_comparison_accepts_right_numbers(monkeypatch, rocm_7, layout, dtype):
    monkeypatch.setenv("DOUBLE_GPU", "gfx1030")
    monkeypatch.setenv("ROCM_PATH", str(rocm_7))
    epilogues = [
        Epilogue(),
        Epilogue(z=True, activation="Relu"),
        Epilogue(activation="Sigmoid"),
        Epilogue(bias=True, activation="Tanh"),
        Epilogue(bias=True, activation="Elu", parameters=(0.7,)),
        Epilogue(bias=True, activation="LeakyRelu", parameters=(0.1,)),
        Epilogue(bias=True, activation="Clip", parameters=(0.0, float("inf"))),
        CLAMP,
    ]
    shape = {"batch": 2, "groups": 2, "strides": (2, 1), "dilations": (1, 2), "pads": (0, 2, 0, 2)}
    rows = probe_rows(*(problem(6, each, dtype=dtype, **shape) for each in epilogues), layout=layout)
    assert [(row.outcome, row.evidence) for row in rows] == [(Outcome.SUPPORTED, "run")] * len(epilogues)


def test_rows_from_the_stand_in_do_not_answer_for_the_gpu(monkeypatch):
    monkeypatch.setenv("DOUBLE_GPU", "gfx1100")
    assert probe_rows(problem(Filters.WRONG))[0].supported
    monkeypatch.setenv("DOUBLE_GPU", "gfx1030:xnack-")
    assert not probe_rows(problem(Filters.WRONG))[0].supported


def test_a_solver_that_builds_any_activation_proves_nothing_about_a_new_one(monkeypatch, rocm_7):
    (row,) = probe_rows(problem(8, CLAMP))
    assert not row.supported and "any activation code" in row.message
    monkeypatch.setenv("ROCM_PATH", str(rocm_7))
    assert probe_rows(problem(8, CLAMP))[0].supported


@pytest.mark.parametrize("gpu", ["gfx1030", "gfx1100"], ids=["on the GPU", "on the stand-in"])
def test_only_a_plan_that_cannot_do_without_its_workspace_is_several_kernels(monkeypatch, rocm_7, gpu):
    monkeypatch.setenv("DOUBLE_GPU", gpu)
    monkeypatch.setenv("ROCM_PATH", str(rocm_7))
    rows = probe_rows(problem(), problem(Filters.TWO_LAUNCHES))
    assert [row.outcome for row in rows] == [Outcome.SUPPORTED, Outcome.SEVERAL_KERNELS]


def test_a_second_probe_compiles_nothing(compilations):
    first = probe_rows(problem(2), problem(3))
    assert probe_rows(problem(2), problem(3)) == first
    assert len(compilations()) == 2
    probe_rows(problem(2), refresh=True)
    probe_rows(problem(2), target=find_target("gfx1102"))
    assert len(compilations()) == 4


def test_another_build_of_one_version_is_asked_again(compilations, rocm_6, rocm_7, tmp_path, monkeypatch):
    installation = shutil.copytree(rocm_6, tmp_path / "rocm")
    monkeypatch.setenv("ROCM_PATH", str(installation))
    probe_rows(problem())
    shutil.copy(rocm_7 / "lib/libMIOpen.so.1", installation / "lib")
    probe_rows(problem())
    monkeypatch.setenv("MIOPEN_DEBUG_CONV_WINOGRAD", "0")
    probe_rows(problem())
    assert len(compilations()) == 3


def test_parallel_runs_share_the_cache():
    probes = [Probe(GFX1030) for _ in range(4)]
    threads = [
        threading.Thread(target=probe.learn, args=([phrase(problem(filters), "NCHW")],))
        for filters, probe in enumerate(probes, 1)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(Probe(GFX1030).rows) == 4


@pytest.mark.parametrize("damage", [lambda text: text[:-20], lambda text: text.replace("no-solver", "yes")])
def test_a_damaged_cache_is_reported_and_replaced(tmp_path, caplog, damage):
    probe_rows(problem(Filters.NO_SOLVER))
    (path,) = tmp_path.glob("cache/*/*.json")
    path.write_text(damage(path.read_text()))
    for _ in range(2):
        assert probe_rows(problem(Filters.NO_SOLVER))[0].outcome is Outcome.NO_SOLVER
    assert caplog.text.count("the cache is damaged") == 1


def test_a_cache_that_cannot_be_written_is_skipped(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    assert probe_rows(problem())[0].supported
    assert "cannot be cached" in caplog.text


def test_the_users_database_is_not_touched(compilations, tmp_path, monkeypatch):
    monkeypatch.setenv("MIOPEN_USER_DB_PATH", str(tmp_path / "mine"))
    probe_rows(problem())
    database = Path(compilations()[0].split()[-1])
    assert database.parent.name.startswith("fuse-probe-") and not database.parent.exists()


def test_progress_is_shown():
    steps = []
    probe_rows(problem(2), problem(3), progress=lambda *step: steps.append(step))
    assert steps[0] == ("Asking MIOpen about gfx1030", 0, 2) and steps[-1][1:] == (2, 2)


def test_via_needs_only_python_and_its_standard_library(tmp_path, rocm_6):
    """The "image" has no compiler and no packages, prints a banner, and starts beside a json.py."""
    (tmp_path / "json.py").write_text("raise SystemExit('the wrong json')")
    python = tmp_path / "python3"
    python.write_text(f'#!/bin/sh\nprintf Welcome\nexec {shlex.quote(sys.executable)} -S "$@"\n')
    python.chmod(0o755)
    via = shlex.join(["env", "-i", "-C", str(tmp_path), f"PATH={tmp_path}", f"ROCM_PATH={rocm_6}"])
    assert probe_rows(problem(), via=via)[0].supported


@pytest.mark.parametrize(
    ("via", "error", "message"),
    [
        ("no-such-command", UsageError, "cannot run no-such-command"),
        ("sh -c 'unclosed", UsageError, "cannot read --via"),
        ("sh -c 'echo no such image >&2; exit 125'", DeviceError, "no such image"),
        ("""sh -c '"$0" "$1" </dev/null'""", DeviceError, "docker run -i"),
    ],
)
def test_a_prefix_that_fails(via, error, message):
    with pytest.raises(error, match=message):
        Probe(GFX1030, via=via)


def test_a_prefix_that_hangs(monkeypatch):
    monkeypatch.setattr("fusion.miopen.remote._GRACE_SECONDS", 0)
    with pytest.raises(DeviceError, match="said nothing for"):
        Probe(GFX1030, via="sh -c 'exec sleep 60'", time_limit=0.2)


def test_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CC", os.devnull)
    with pytest.raises(DeviceError, match="needs a C compiler"):
        build_stand_in.__wrapped__()


def test_the_worker_parses_as_python_3_8():
    for path in Path(portable.__file__).parent.glob("*.py"):
        assert ast.parse(path.read_text(), feature_version=(3, 8)).body
