import pytest
from click.testing import CliRunner

from fusion.commands import main
from fusion.miopen import grid
from fusion.tools import diagnosis, selftest
from tests.miopen.support import EmulatedGpu


def doctor(*arguments, status=0):
    result = CliRunner().invoke(main, ["doctor", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    """Also keeps hip-python from settling on the double for the rest of the run."""

    def refuse(_kind, _index):
        raise diagnosis.DeviceError("hip: there is no GPU")

    monkeypatch.setattr("fusion.runtime.devices._open_gpu", refuse)
    monkeypatch.setattr(diagnosis, "load_hip", lambda: None)


@pytest.fixture
def one_case(monkeypatch):
    monkeypatch.setattr(selftest, "cases", lambda _target: [next(selftest.epilogue_cases("float32"))])


def test_it_says_what_to_install(no_miopen):
    output = doctor()
    assert "MIOpen not found -> optional: install ROCm's miopen-hip" in output
    assert "HIP not found -> install" in output and "hipRTC not found -> install" in output
    assert "GPU none usable" in output


def test_it_says_what_was_found_and_where(compilations, rocm_6):
    output = doctor()
    assert f"MIOpen 3.4.0 at {rocm_6}/lib/libMIOpen.so.1" in output
    assert f"HIP {rocm_6}/lib/libdouble.so (ROCM_PATH)" in output


def test_a_library_that_does_not_load(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libMIOpen.so.1").touch()
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert "libMIOpen.so.1 does not load" in doctor()


@pytest.mark.parametrize(
    ("value", "says"), [("11.0.2", "target is gfx1102"), ("9.0.10", "target is gfx90a"), ("11", "no chip")]
)
def test_the_chip_and_its_override(tmp_path, monkeypatch, value, says):
    for node, version in enumerate((0, 110003)):
        (tmp_path / str(node)).mkdir()
        (tmp_path / f"{node}/properties").write_text(f"simd_count 24\ngfx_target_version {version}\n")
    monkeypatch.setattr(diagnosis, "KFD_NODES", tmp_path)
    monkeypatch.setattr(diagnosis, "KFD_DEVICE", tmp_path / "absent")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", value)
    output = doctor()
    assert says in output and "AMD driver gfx1103, but" in output and "group `render`" in output


def test_the_self_test(one_case, monkeypatch):
    output = doctor("--self-test", "--device", "emulator")
    assert "on emulated gfx1102" in output and "1 of 1 cases passed" in output
    right = selftest.convolve
    monkeypatch.setattr(selftest, "convolve", lambda *given: right(*given) * 1.001)
    assert "FAILED 1.0e-03" in doctor("--self-test", "--device", "emulator", status=1)


def test_the_self_test_needs_a_device():
    assert "no GPU found" in doctor("--self-test", status=2)


def test_the_self_test_reports_on_miopen(one_case, compilations, monkeypatch):
    monkeypatch.setenv("DOUBLE_GPU", "gfx1030")
    monkeypatch.setattr("fusion.runtime.devices.open_device", lambda _spec: EmulatedGpu())
    monkeypatch.setattr(grid, "LAYERS", {"miscomputed": (2, 3, 19, 1, 1, 1)})
    output = doctor("--self-test")
    assert "MIOpen 3.4.0, run on the GPU" in output and "wrong-result float32 x=1x2x3x3" in output
