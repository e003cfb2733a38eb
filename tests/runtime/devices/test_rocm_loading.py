"""Which HIP runtime a process ends up with. Each test has a process of its own."""

import importlib.util
import json
import shutil

import pytest

from tests.runtime.hip_double import LIBRARY, build_rocm, run_python
from tests.support import installed

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("rocm"), reason="hip-python has no wheel here")

SESSION = """
import ctypes, json, sys
from pathlib import Path
{before}
import fusion
from tests.runtime.hip_double import plugged_in
from tests.runtime.models import assert_matches, noise, two_convs

feed = dict(x=noise(1, 8, 5, 6))
with plugged_in(), fusion.InferenceSession(two_convs(), "hip") as session:
    assert_matches(session.run(None, feed), two_convs(), feed)
    {after}
lines = Path("/proc/self/maps").read_text().splitlines()
print(json.dumps(sorted(set(line.split()[-1] for line in lines if "libamdhip64" in line))))
"""


@pytest.fixture(params=["the host's compiler", pytest.param("hipRTC", marks=pytest.mark.ci)])
def rocm(request, tmp_path):
    real = installed("FUSE_TEST_ROCM", "hipRTC") if request.param == "hipRTC" else None
    return build_rocm(tmp_path / "rocm", real)


@pytest.fixture
def bundled(rocm, tmp_path):
    """A copy of the HIP runtime, named as in PyTorch's wheel."""
    (tmp_path / "site/torch/lib").mkdir(parents=True)
    return str(shutil.copy(rocm / "lib" / LIBRARY, tmp_path / "site/torch/lib/libamdhip64.so"))


def copies_mapped(rocm, before="", after="", **variables):
    ran = run_python(rocm, "-c", SESSION.format(before=before, after=after), **variables)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


def test_versioned_names_are_enough(rocm):
    assert not list(rocm.glob("lib/*.so"))
    assert copies_mapped(rocm) == [str(rocm / "lib" / LIBRARY)]


def test_a_copy_that_is_loaded_already_stays_the_only_one(rocm, bundled):
    (rocm / "lib/libamdhip64.so").symlink_to(LIBRARY)  # Which hip-python's own search would open.
    assert copies_mapped(rocm, before=f"ctypes.CDLL({bundled!r})") == [bundled]


@pytest.mark.parametrize("rocm", ["the host's compiler"], indirect=True)
def test_so_does_the_copy_of_a_pytorch_that_is_imported_later(rocm, bundled, tmp_path):
    variables = {"PYTHONPATH": str(tmp_path / "site"), "LD_LIBRARY_PATH": str(rocm / "lib")}
    assert copies_mapped("", after=f"ctypes.CDLL({bundled!r})", **variables) == [bundled]


@pytest.mark.parametrize("rocm", ["the host's compiler"], indirect=True)
def test_gpu_tensors_are_refused_once_a_second_copy_is_loaded(rocm, bundled):
    after = f"ctypes.CDLL({bundled!r}); session.run(None, dict(x=session.run_on_device(None, feed)[0]))"
    ran = run_python(rocm, "-c", SESSION.format(before="", after=after))
    assert f"{bundled}, which cannot share GPU tensors" in ran.stderr.splitlines()[-1]


@pytest.mark.ci
def test_the_real_hip_loads_though_it_needs_its_own_libstdcxx():
    real = installed("FUSE_TEST_ROCM", "conda's HIP runtime")
    program = "{}import fusion, onnx; from fusion.runtime.devices.hip import load_hip; print(load_hip()[1])"
    first = run_python(real, "-c", program.format(""))
    assert first.stdout.startswith(f"{real}/lib/libamdhip64"), first.stderr
    late = run_python(real, "-c", program.format("import onnx;"))
    if late.returncode:  # Unless the system's libstdc++ is new enough.
        name, value = late.stderr.split()[-1].split("=")
        late = run_python(real, "-c", program.format("import onnx;"), **{name: value})
    assert late.stdout == first.stdout, late.stderr


@pytest.mark.ci
def test_the_doctor_agrees_with_itself_about_versioned_libraries(tmp_path):
    real = installed("FUSE_TEST_ROCM", "conda's HIP runtime")
    (tmp_path / "lib").mkdir()
    for library in real.glob("lib/*.so.*"):
        (tmp_path / "lib" / library.name).symlink_to(library)
    report = run_python(tmp_path, "cli.py", "doctor").stdout
    lines = {line[:14].strip(): line[14:] for line in report.splitlines()}
    assert lines["HIP"] == f"{(real / 'lib/libamdhip64.so').resolve()} (ROCM_PATH)"
    assert lines["hipRTC"] == str((real / "lib/libhiprtc.so").resolve())
    assert "was not found" not in report and "was found" not in report
