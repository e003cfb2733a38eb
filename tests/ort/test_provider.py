"""`fusion.ort.register`, and the provider by name, under ONNX Runtime's own interface."""

import gc
import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import quantizing

import fusion
from fusion.errors import MissingDependencyError, UsageError
from fusion.runtime.options import Options
from tests.ort.support import CPU, US, WHOLLY_OURS, X, load, options_with, program, run
from tests.runtime.hip_double import build_rocm
from tests.runtime.models import assert_matches, noise, two_convs
from tests.support import relative_error, run_on_onnxruntime


def check(results, x=X, **precision):
    assert_matches(results, two_convs(), {"x": x}, **precision)


def test_it_is_listed_and_works_by_name(device, lines):
    assert US in onnxruntime.get_available_providers()
    session = load(two_convs(), providers=[US, CPU])
    assert session.get_providers() == [US, CPU]
    check(session.run(None, {"x": X}))
    assert len(device.launched) >= 2
    assert lines() == [f"a model in memory {WHOLLY_OURS}"]


def test_registering_moves_no_session(device):
    assert load(two_convs()).get_providers() == [CPU]
    assert not device.loaded


def test_io_binding(device):
    session, y = load(two_convs(), providers=[US]), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    binding.bind_output("hidden")
    session.run_with_iobinding(binding)
    check([y, binding.get_outputs()[1].numpy()])
    assert device.launched


def test_run_async(device):
    session, done = load(two_convs(), options_with(intra_op_num_threads=2), providers=[US]), queue.Queue()
    session.run_async(None, {"x": X}, lambda results, _, error: done.put((results, error)), None)
    results, error = done.get(timeout=60)
    assert not error and device.launched
    check(results)


def test_many_threads_load_and_run_at_many_sizes(device):
    shared = load(
        two_convs(), options_with(execution_mode=onnxruntime.ExecutionMode.ORT_PARALLEL), providers=[US]
    )

    def serve(seed):
        session, x = (
            load(two_convs(), providers=[US]) if seed % 8 == 0 else shared,
            noise(1, 8, 2 + seed % 5, 3, seed=seed),
        )
        check(session.run(None, {"x": x}), x)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(serve, range(64)))


def test_collecting_the_session_frees_the_gpus_memory(device):
    held = set()
    device.allocate = lambda size: (held.add(address := device.device.allocate(size)), address)[1]
    device.free = lambda address: (held.remove(address), device.device.free(address))
    session = load(two_convs(), providers=[US])
    session.run(None, {"x": X})
    assert held
    del session
    gc.collect()
    assert not held


def test_a_sessions_options_override_the_defaults(device, lines):
    session = load(
        two_convs(), providers=[(US, {"device": "emulator:gfx1030", "fp16": "1", "kernels": "hip"})]
    )
    results = session.run(None, {"x": X})
    check(results, precision="float16")
    assert relative_error(results[0], load(two_convs()).run(["y"], {"x": X})[0]) > 1e-5
    assert "emulated gfx1030" in lines()[0] and not device.loaded


@pytest.mark.parametrize(
    ("default", "given", "expected"),
    [
        ("auto", {"device_id": 1}, Options("auto:1")),
        ("hip:2", {"device_id": "0", "tune": "True"}, Options("hip:0", tune=True)),
        ("auto", {"device": "hip:2", "device_id": 0, "fp16": False}, Options("hip:2")),
        ("emulator", {"device_id": 3, "kernels": "hip"}, Options("emulator", kernels="hip")),
    ],
)
def test_options_as_callers_write_them(default, given, expected):
    assert Options(default).updated(given) == expected


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"fp61": "1"}, "no option 'fp61'; its options are device, device_id"),
        ({"fp16": "perhaps"}, "fp16 must be true or false"),
        ({"device": "radeon"}, "unknown device 'radeon'"),
        ({"kernels": "fast"}, "kernels"),
    ],
)
def test_a_wrong_option_is_named(device, given, cause):
    with pytest.raises(Exception, match=cause):
        load(two_convs(), providers=[(US, given)], enable_fallback=False)


def test_a_wrong_default_is_refused():
    with pytest.raises(UsageError, match="unknown device"):
        fusion.ort.register("radeon")


def test_too_old_a_release_is_named(monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.23.2")
    with pytest.raises(MissingDependencyError, match=r"1\.24 or later, and this is 1\.23\.2"):
        fusion.ort.register("emulator")


def test_without_a_gpu_it_is_not_listed_and_the_log_says_why():
    text = f"""
        import fusion
        assert not fusion.ort.register("hip:99")
        onnxruntime.register_execution_provider_library("any", fusion.ort.get_library_path())
        assert {US!r} not in onnxruntime.get_available_providers()
        check(load(providers=[{US!r}, {CPU!r}]))
    """
    assert f"{US} is not available: " in run(sys.executable, "-c", program(text)).stderr


def test_the_convention_for_plug_in_packages_on_two_radeons(tmp_path):
    text = """
        import fusion.ort as package
        from tests.runtime.hip_double import plugged_in
        from fusion.ort.provider import watching

        with plugged_in() as bench, watching() as providers:
            bench.plug_in("gfx1102", "gfx1030")
            onnxruntime.register_execution_provider_library("any", package.get_library_path())
            gpus = [each for each in onnxruntime.get_ep_devices() if each.ep_name in package.get_ep_names()]
            assert [(each.device.vendor, each.device.device_id) for each in gpus] == [("AMD", 0), ("AMD", 1)]
            options = onnxruntime.SessionOptions()
            options.add_provider_for_devices(gpus[:1], {})
            check(load(sess_options=options))
            assert bench.graph_launches
            load(providers=[(package.get_ep_name(), {"device_id": 1})])
            print(*(each._options.device for each in providers))
    """
    result = run(sys.executable, "-c", program(text), ROCM_PATH=build_rocm(tmp_path))
    assert result.stdout.split() == ["auto", "auto:1"]


@pytest.mark.parametrize("way", ["QDQ", "QOperator, per channel", "dynamic"])
def test_a_quantized_model_runs_on_integers(way, preferred, lines):
    model = quantizing.quantized(two_convs("1, 8, 5, 6"), way, [{"x": X}])
    pairs = zip(load(model).run(None, {"x": X}), run_on_onnxruntime(model, {"x": X}), strict=True)
    assert all(relative_error(*pair) <= 2e-2 for pair in pairs)
    assert [call.kernel.name for call in preferred.launched].count("integer_gemm") == 2
    assert f"a model in memory {WHOLLY_OURS}" in lines()
