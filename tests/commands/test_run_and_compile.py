"""`fuse run` and `fuse compile`, with no GPU and no ROCm."""

import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import fusion
from fusion.commands import main
from fusion.errors import DeviceError, MissingDependencyError
from fusion.runtime.devices import open_device
from fusion.targets import find_target
from fusion.tools import precompile
from tests.devices import Dry, zeros_for
from tests.runtime.models import assert_matches, noise, parse, two_convs

X = noise(1, 8, 5, 6)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(two_convs(), "model.onnx")
    np.save("x.npy", X)


def fuse(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_run_saves_the_outputs_by_name():
    result = fuse("run model.onnx --input x=x.npy -o out.npz --device emulator")
    assert "y: float32 [1, 8, 5, 6]" in result.stdout and "on emulated gfx1102" in result.stdout
    saved = np.load("out.npz")
    assert_matches([saved["y"], saved["hidden"]], two_convs(), {"x": X})


def test_run_says_when_it_makes_an_input_up_and_when_the_cpu_helps():
    onnx.save(parse('g (float[2, 3] x) => (float[2, 3] "file") { "file" = Hardmax(x) }'), "model.onnx")
    for output, read in (("out.npz", lambda saved: saved["file"]), ("out.npy", lambda saved: saved)):
        result = fuse(f"run model.onnx -o {output} --device emulator")
        assert read(np.load(output)).sum() == 2
    made_up, fallback = result.stderr.splitlines()
    assert "random values" in made_up and "Hardmax" in fallback
    assert fuse("run model.onnx --device emulator --no-cpu-fallback").exit_code == 2


def test_run_takes_an_initializer_in_place_of_the_models():
    model, bias = two_convs(extra_inputs=", float[8] B"), noise(8, seed=7)
    onnx.save(model, "model.onnx")
    np.save("bias.npy", bias)
    fuse("run model.onnx --input x.npy --input B=bias.npy -o out.npz --device emulator")
    assert_matches(list(np.load("out.npz").values()), model, {"x": X, "B": bias})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--input image=x.npy", "no input 'image'"),
        ("--input x=absent.npy", "cannot read absent.npy"),
        ("--input x=wide.npy", "must be float32"),
        ("--input x.npy -o out.npy", "2 outputs"),
        ("--input x.npy -o absent/out.npz", "no folder"),
        ("--input x.npy --device tpu", "unknown device 'tpu'; choose auto"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(tmp_path, arguments, message):
    np.save("wide.npy", X.astype(np.float64))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = fuse(f"run model.onnx --device emulator {arguments}")
    [line] = result.stderr.splitlines()
    assert result.exit_code == 2 and message in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_nvidia_gpu_that_is_not_there_is_one_line():
    with pytest.raises((DeviceError, MissingDependencyError), match=r"driver|no GPU|pip install") as caught:
        open_device("cuda:99")
    assert "\n" not in str(caught.value)


class Echo:
    """A compiler that takes no time."""

    identity = "echo"

    def __init__(self, target):
        self.source = lambda kernel: kernel.source(target)

    def compile(self, source):
        return source.encode()


@pytest.fixture
def echo(tmp_path, monkeypatch):
    monkeypatch.setattr(precompile, "compiler_for", Echo)
    monkeypatch.setenv("FUSE_CACHE_DIR", str(tmp_path / "cache"))


STATIC_BESIDE_DYNAMIC = parse(
    """g (float[3, 64, 20, 20] x, float[n] other) => (float[3, 96, 18, 18] y, float[n] z) {
        y = Conv(x, W)  z = Relu(other)
    }""",
    W=noise(96, 64, 3, 3),
)


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (two_convs(), [(9, 8, 100, 77)]),
        (two_convs("4, 8, 48, 48"), [(4, 8, 48, 48)]),
        (two_convs("n, 8, 48, 48"), [(5, 8, 48, 48)]),
        (STATIC_BESIDE_DYNAMIC, [(3, 64, 20, 20), (5,)]),
    ],
    ids=["dynamic", "static", "dynamic batch", "static beside dynamic"],
)
def test_what_is_compiled_serves_any_count_of_compute_units(echo, model, shapes):
    onnx.save(model, "model.onnx")
    assert fuse("compile model.onnx --target gfx1100").exit_code == 0
    for units in (2, 12, 48, 84, 96):
        target = replace(find_target("gfx1100"), compute_units=units)
        session = fusion.InferenceSession(model, Dry(target, precompile.compiler_for(target)))
        session.run(None, zeros_for(session, shapes))
        assert session.stats.compiles == 0


def test_compile_takes_several_chips_and_reports_the_cache(echo, tmp_path):
    fuse("compile model.onnx --target gfx1031 --target gfx90a --dump dump")
    assert {path.parent.name for path in tmp_path.glob("dump/*/*.hsaco")} == {"gfx1031", "gfx90a"}
    assert ", 0 compiled" in fuse("compile model.onnx --target gfx1031").stdout


def test_compile_needs_no_onnx_runtime_and_says_if_that_refuses_a_model(echo, monkeypatch):
    model = two_convs()
    model.opset_import.add(domain="ai.onnx.ml", version=999)
    onnx.save(model, "model.onnx")
    result = fuse("compile model.onnx --target gfx1031")
    assert result.exit_code == 0 and "model.onnx is not compiled for `fuse exec`: " in result.stderr
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = fuse("compile model.onnx --target gfx1031")
    assert result.exit_code == 0 and "fuse exec" not in result.stderr


def test_compile_fails_if_it_cannot_fill_the_cache(echo, tmp_path):
    (tmp_path / "cache").touch()
    result = fuse("compile model.onnx --target gfx1031")
    assert result.exit_code == 2 and "set FUSE_CACHE_DIR" in result.stderr
