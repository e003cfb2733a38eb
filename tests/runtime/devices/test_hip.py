"""The `hip` device on the double of libamdhip64, and `fuse compile` with the real hipRTC."""

import importlib.util
import re
import shutil

import numpy as np
import onnx
import pytest

from fusion.runtime.compilers import hiprtc
from fusion.targets import find_target
from tests.runtime.hip_double import build_rocm, run_python
from tests.runtime.models import assert_matches, noise, two_convs
from tests.support import installed

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("rocm"), reason="hip-python has no wheel here")


@pytest.fixture(scope="module")
def rocm(tmp_path_factory):
    """The real hipRTC beside the double."""
    return build_rocm(tmp_path_factory.mktemp("rocm"), installed("FUSE_TEST_ROCM", "hipRTC"))


@pytest.fixture
def model(tmp_path):
    onnx.save(two_convs(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def assert_passes_on(rocm):
    tests = run_python(rocm, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/runtime/on_the_double.py")
    assert tests.returncode == 0, tests.stdout + tests.stderr


def test_the_host_code(tmp_path):
    assert_passes_on(build_rocm(tmp_path))


@pytest.mark.ci
def test_the_host_code_with_hiprtcs_code_objects(rocm):
    assert_passes_on(rocm)


@pytest.mark.ci
def test_fuse_run(rocm, model, tmp_path):
    feed = {"x": noise(1, 8, 7, 4)}
    np.save(tmp_path / "x.npy", feed["x"])
    arguments = ("run", model, "--input", f"x={tmp_path / 'x.npy'}", "-o", tmp_path / "out.npz")
    run = run_python(rocm, "-m", "tests.runtime.hip_double", "gfx1102", *arguments)
    assert run.returncode == 0, run.stderr
    assert_matches(list(np.load(tmp_path / "out.npz").values()), two_convs(), feed)


SERVE = """
import sys
import fusion
from tests.runtime.hip_double import plugged_in
from tests.runtime.models import assert_matches, noise, two_convs
from fusion.runtime.compilers.hiprtc import HipCompiler

del HipCompiler.compile
_, path, chip = sys.argv
for units in (1, 6, 20, 64):
    with plugged_in(chip, multiprocessors=units), fusion.InferenceSession(path) as session:
        for shape in ((1, 8, 3, 3), (2, 8, 40, 33)):
            assert_matches(session.run(None, {"x": noise(*shape)}), two_convs(), {"x": noise(*shape)})
        assert session.stats.compiles == 0
"""


@pytest.mark.ci
@pytest.mark.parametrize("chip", ["gfx1031", "gfx1103"])
def test_after_fuse_compile_no_product_of_the_chip_compiles(rocm, model, tmp_path, chip):
    cache, dump = {"FUSE_CACHE_DIR": str(tmp_path / "cache")}, tmp_path / "dump"
    built = run_python(rocm, "cli.py", "compile", model, "--target", chip, "--dump", dump, **cache)
    assert built.returncode == 0, built.stderr
    total, compiled = map(int, re.search(r"(\d+) kernels, (\d+) compiled", built.stdout).groups())
    objects = [path.read_bytes() for path in dump.glob("*.hsaco")]
    assert total == compiled == len(objects) == len(list(dump.glob("*.hip"))) > 0
    assert all(code.startswith(b"\x7fELF") and chip.encode() in code for code in objects)
    served = run_python(rocm, "-c", SERVE, model, chip, **cache)
    assert served.returncode == 0, served.stderr


@pytest.mark.ci
def test_a_chip_that_hiprtc_does_not_know_is_one_line(rocm, model):
    built = run_python(rocm, "cli.py", "compile", model, "--target", "gfx950")
    assert built.returncode == 2
    assert re.fullmatch(r"fuse: error: .*does not know gfx950.*newer ROCm", built.stderr.splitlines()[-1])
    assert "Traceback" not in built.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("run", "--device", "hip"), "libamdhip64"), (("compile", "--target", "gfx1102"), "libhiprtc")],
)
def test_a_missing_rocm_is_one_line(model, tmp_path, arguments, cause):
    (tmp_path / "lib").mkdir()
    for name in ("libamdhip64.so", "libhiprtc.so"):  # so that no other installation is found
        (tmp_path / "lib" / name).touch()
    run = run_python(tmp_path, "cli.py", *arguments, model)
    assert run.returncode == 2
    assert re.fullmatch(rf"fuse: error: .*{cause}.*", run.stderr.splitlines()[-1])


@pytest.mark.ci
def test_the_code_caches_key_follows_the_code_generator(rocm, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(shutil.copytree(rocm, tmp_path / "rocm", symlinks=True)))
    comgr = next((tmp_path / "rocm/lib").glob("libamd_comgr.so.?"))
    content = comgr.read_bytes()
    comgr.unlink()
    identities = []
    for build in (content, content + b"\0", content):
        comgr.write_bytes(build)
        identities.append(hiprtc.HipCompiler(find_target("gfx1102")).identity)
    assert identities[0] == identities[2] != identities[1]
