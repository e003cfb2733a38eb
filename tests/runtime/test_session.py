"""`InferenceSession` on the emulator."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import fusion
from fusion.errors import DeviceError, ModelError, UsageError
from fusion.runtime.devices.emulator import Emulator
from fusion.runtime.execute import program
from fusion.targets import find_target
from fusion.tools.benchmark import benchmark
from tests.devices import Logged
from tests.runtime.models import assert_matches, noise, parse, two_convs, weights

X = noise(1, 8, 5, 6)


class WatchedEmulator(Emulator):
    """Has little memory, and notices two threads at once."""

    def __init__(self):
        super().__init__(find_target("gfx1102"))
        self.memory_bytes, self.recordings, self.is_closed = 2**24, 0, False
        self._in_use = threading.Lock()

    def allocate(self, nbytes):
        if nbytes + sum(block.nbytes for block in self.allocations.values()) > self.memory_bytes:
            raise DeviceError("out of memory")
        return super().allocate(nbytes)

    def launch(self, call):
        assert self._in_use.acquire(blocking=False), "two threads use the device"
        try:
            super().launch(call)
        finally:
            self._in_use.release()

    def record(self, calls):
        self.recordings += 1
        return super().record(calls)

    def close(self):
        self.is_closed = True


@pytest.fixture
def device():
    return WatchedEmulator()


@pytest.fixture
def session(device):
    with fusion.InferenceSession(two_convs(), device) as session:
        yield session


def check(session, x=X, model=None):
    assert_matches(session.run(None, {"x": x}), model or two_convs(), {"x": np.ascontiguousarray(x)})


def test_it_describes_a_model_as_onnx_runtime_does():
    model = parse(
        """named (float[n, 8, ?, 7] x, seq(int64[2]) list, bool flag, float[8, 8, 3, 3] W)
        => (float[n, 8, ?, 5] y, int64 count) { y = Conv(x, W)  count = SequenceLength(list) }""",
        W=weights()["W"],
    )
    model.producer_name, model.doc_string, model.domain, model.model_version = "maker", "about", "org", 3
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    ours = fusion.InferenceSession(model, "emulator")
    theirs = onnxruntime.InferenceSession(model.SerializeToString())
    for getter in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        described = [
            [(each.name, each.type, each.shape) for each in getattr(one, getter)()] for one in (ours, theirs)
        ]
        assert described[0] == described[1]
    for field, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), field)


@pytest.mark.parametrize(
    ("skip", "kernels"),
    [((), ["gemm"] * 2), ("fuse-convs", ["gemm", "elementwise"] * 2)],
)
def test_a_model_is_fused_on_load_unless_that_is_skipped(skip, kernels):
    device = Logged()
    check(fusion.InferenceSession(two_convs(), device, cpu_fallback=False, skip=skip))
    assert [call.kernel.name for call in device.launched if call.kernel.name != "copy"] == kernels


def test_an_unknown_pass_is_refused():
    with pytest.raises(UsageError, match="there is no pass 'fuse'"):
        fusion.InferenceSession(two_convs(), "emulator", skip=["fuse"])


def test_onnx_runtimes_fused_operators_are_taken_apart(device):
    model = parse(
        """g (float[1, 8, h, w] x) => (float[1, 8, h, w] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, W, B)
            y = com.microsoft.QuickGelu<alpha = 1.0>(a)
        }""",
        '"": 17, "com.microsoft": 1',
        **weights(),
    )
    check(fusion.InferenceSession(model, device, cpu_fallback=False), model=model)


def test_outputs_come_in_the_order_asked_for(session):
    y, hidden = session.run([], {"x": X})
    again = session.run(["hidden", "y", "hidden"], {"x": X})
    np.testing.assert_array_equal(again, [hidden, y, hidden])


def test_an_output_that_is_an_input_or_a_weight_is_a_copy():
    model = parse("g (float[2] x) => (float[2] x, float[8] B) {}", B=weights()["B"])
    session, x = fusion.InferenceSession(model, "emulator"), noise(2)
    for result in session.run(None, {"x": x}):
        result[:] = 0
    assert_matches(session.run(None, {"x": x}), model, {"x": noise(2)})


def test_new_sizes_compile_and_load_nothing(device):
    session = fusion.InferenceSession(two_convs(), logged := Logged(device))
    loaded = len(logged.loaded)
    for shape in ((1, 8, 1, 1), (3, 8, 2, 9), (1, 8, 70, 61), (1, 8, 1, 1), (3, 8, 2, 9)):
        check(session, noise(*shape))
    assert len(logged.loaded) == loaded
    recordings = device.recordings
    check(session, noise(1, 8, 1, 1))
    check(session, noise(3, 8, 2, 9))
    assert device.recordings == recordings


def test_plans_and_memory_are_bounded(session, device, monkeypatch):
    monkeypatch.setattr(program, "MAX_PLANS", 3)
    check(session, noise(1, 8, 64, 64))
    peak = session.stats.device_bytes
    for width in range(1, 8):
        check(session, noise(1, 8, 2, width))
    assert session.stats.device_bytes < peak / 10
    for width, is_kept in ((5, True), (4, False)):
        recordings = device.recordings
        check(session, noise(1, 8, 2, width))
        assert (device.recordings == recordings) == is_kept


def test_many_sizes_stay_right_when_the_arena_moves(session):
    for width in (*range(1, 9), 50, *range(1, 9), 200, 7):
        check(session, noise(1, 8, 3, width))
    assert len(benchmark(session, {"x": noise(1, 8, 3, 7)}, 1, by_step=True).steps) == session.stats.launches


def test_an_initializer_that_is_an_input_can_be_overridden(device):
    model = two_convs(extra_inputs=", float[8] B, float[8, 8, 3, 3] V")
    session = fusion.InferenceSession(model, device)
    for overrides in ({}, {"B": noise(8, seed=5)}, {"V": noise(8, 8, 3, 3, seed=6)}, {}):
        feed = {"x": X, **overrides}
        assert_matches(session.run(None, feed), model, feed)


def test_weights_of_an_ir_3_model_are_no_inputs(device):
    model = two_convs(extra_inputs=", float[8, 8, 3, 3] W, float[8] B, float[8, 8, 3, 3] V")
    model.ir_version, model.opset_import[0].version = 3, 8
    session = fusion.InferenceSession(model, device)
    assert session.get_overridable_initializers() == []
    check(session)


def test_dimensions_that_share_a_name_may_differ_as_in_onnx_runtime(device):
    model = parse(
        """g (float[1, 8, s, s] x, float[1, 8, s, s] z) => (float[1, 8, ?, ?] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, W, B)  b = Add(a, z)  y = Relu(b)
        }""",
        **weights(),
    )
    session = fusion.InferenceSession(model, device)
    for shape in ((1, 8, 4, 4), (1, 8, 1, 4)):
        feed = {"x": noise(1, 8, 4, 4), "z": noise(*shape, seed=3)}
        assert_matches(session.run(None, feed), model, feed)


class OnlyDlpack:
    def __dlpack__(self, **options):
        return X.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(X),
        np.repeat(X, 2, 3)[..., ::2],
        X[:, ::-1].copy()[:, ::-1],
        X.astype(">f4"),
        X.tolist(),
        OnlyDlpack(),
    ],
    ids=["column-major", "sliced", "reversed", "big-endian", "lists", "dlpack"],
)
def test_any_kind_of_array_is_taken(session, x):
    assert_matches(session.run(None, {"x": x}), two_convs(), {"x": X})


def test_an_empty_batch_gives_empty_outputs(session):
    assert [each.shape for each in session.run(None, {"x": noise(0, 8, 5, 6)})] == [(0, 8, 5, 6)] * 2


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {"image": X}, "no input 'image'; its inputs are 'x'"),
        (None, {"x": X, "W": X}, "no input 'W'"),
        (None, {}, "input 'x' is missing"),
        (None, [X], "must be a dict of arrays by name, not list"),
        (["z"], {"x": X}, "no output 'z'; its outputs are 'y', 'hidden'"),
        ("y", {"x": X}, "must be a list or None, not str"),
        (None, {"x": X.astype(np.float64)}, "input 'x': it must be float32, not float64"),
        (None, {"x": None}, "must be an array, not NoneType"),
        (None, {"x": [[1], [2, 3]]}, "not an array of float32"),
        (None, {"x": X[0]}, r"shape must be \[n, 8, h, w\], not \[8, 5, 6\]"),
        (None, {"x": X[:, :3]}, r"not \[1, 3, 5, 6\]"),
        (None, {"x": X[:, :, :0]}, "node 'first'.*smaller than the window"),
        (None, {"x": np.broadcast_to(np.float32(0), (1, 8, 2**14, 2**14))}, "32-bit indices"),
        (None, {"x": np.broadcast_to(np.float32(0), (2**40, 8, 2, 2))}, "32-bit indices"),
    ],
)
def test_a_bad_call_gets_one_line_and_the_session_stays_usable(session, names, feed, message):
    with pytest.raises(UsageError, match=message) as caught:
        session.run(names, feed)
    assert "\n" not in str(caught.value)
    check(session)


def test_it_stays_usable_whichever_allocation_fails(device):
    failures = 0
    fusion.InferenceSession(two_convs(), device).close()  # The first one needs memory for its trials.
    for device.memory_bytes in range(0, 12_000, 500):
        with fusion.InferenceSession(two_convs(), device) as session:
            try:
                session.run(None, {"x": X})
            except DeviceError:
                failures += 1
            device.memory_bytes = 2**20
            check(session)
        assert not device.allocations
    assert 3 < failures < 24


def test_it_stays_usable_after_an_input_too_large_for_the_memory(session):
    check(session)
    with pytest.raises(DeviceError, match="out of memory"):
        session.run(None, {"x": np.zeros((1, 8, 1000, 1000), np.float32)})
    check(session)


def test_threads_and_sessions_share_a_device(device):
    models = [two_convs(seed=seed) for seed in (1, 5)]
    sessions = [fusion.InferenceSession(model, device) for model in models]

    def request(index):
        check(sessions[index % 2], noise(1, 8, 3 + index % 7, 4 + index % 5, seed=index), models[index % 2])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(request, range(48)))


def test_closing_under_way_fails_the_later_runs_cleanly(session, device):
    def request(index):
        if index == 10:
            session.close()
        with contextlib.suppress(UsageError):
            check(session, noise(1, 8, 4, 1 + index))
            return True

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(request, range(24)))
    assert outcomes[0] and not outcomes[-1]
    assert not device.allocations


def test_close_releases_the_memory_and_leaves_the_callers_device_open(session, device):
    check(session)
    assert session.stats.device_bytes == sum(block.nbytes for block in device.allocations.values()) > 0
    session.close()
    session.close()
    assert not device.allocations and not device.is_closed
    with pytest.raises(UsageError, match="closed"):
        session.run(None, {"x": X})


def test_a_collected_session_releases_its_memory(device):
    gc.disable()
    try:
        check(fusion.InferenceSession(two_convs(), device))
        assert not device.allocations
    finally:
        gc.enable()


def test_a_session_collected_during_anothers_run_waits_for_its_end(session, device, monkeypatch):
    others = [fusion.InferenceSession(two_convs(), device)]
    check(others[0])
    held, record = set(device.allocations), device.record

    def collect_while_recording(calls):
        others.clear()
        assert held <= set(device.allocations)
        return record(calls)

    monkeypatch.setattr(device, "record", collect_while_recording)
    check(session)
    assert not held & set(device.allocations)


def test_a_load_that_fails_closes_the_device_it_opened(device, monkeypatch):
    monkeypatch.setattr("fusion.runtime.session.open_device", lambda _spec: device)
    model = parse("g (float[4] x) => (float[?] y) { y = Unique(x) }")
    with pytest.raises(ModelError):
        fusion.InferenceSession(model, "emulator", cpu_fallback=False)
    assert device.is_closed


def test_fixed_sizes_that_do_not_fit_a_node_are_the_models_fault():
    model = parse("g (float[2, 3] x) => (float[?, ?] y) { y = Reshape(x, to) }", to=np.array([4, 4]))
    with pytest.raises(ModelError, match="cannot be reshaped"):
        fusion.InferenceSession(model, "emulator")


def test_it_does_not_read_the_models_file_again(tmp_path):
    onnx.save(two_convs(), tmp_path / "model.onnx")
    with fusion.InferenceSession(tmp_path / "model.onnx", "emulator") as session:
        onnx.save(two_convs(seed=9), tmp_path / "model.onnx")
        check(session)


def test_it_takes_onnx_runtimes_arguments_by_position_or_keyword():
    model, options, names = two_convs(), onnxruntime.SessionOptions(), ["FusionExecutionProvider", "Other"]
    ours = {"device": "emulator:gfx1030"}
    sessions = (
        fusion.InferenceSession(model, options, names, [ours, {"device_id": 3}]),
        fusion.InferenceSession(path_or_bytes=model, sess_options=None, providers=[(names[0], ours)]),
        fusion.InferenceSession(model, options, names[1:], disabled_optimizers=["Any"], **ours),
        fusion.InferenceSession(model, "emulator:gfx1030"),
    )
    assert {each.stats.device for each in sessions} == {"emulated gfx1030"}


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "cause"),
    [
        ((3,), {}, UsageError, "the device must be auto.*not int"),
        (("emulator",), {"device": "hip"}, UsageError, "must be SessionOptions"),
        ((), {"providers": "CPUExecutionProvider"}, UsageError, "providers must be a list"),
        ((None, ["a", "b"], [{}]), {}, UsageError, "one dict for each provider"),
        ((), {"fp61": True}, TypeError, "fp61"),
    ],
)
def test_a_wrong_argument_is_named(arguments, keywords, error, cause):
    with pytest.raises(error, match=cause):
        fusion.InferenceSession(two_convs(), *arguments, **keywords)


def test_fp16_computes_what_the_converted_file_does_and_keeps_the_types():
    converted = fusion.optimize(two_convs(), target="gfx1102", kernels="hip", fp16=True).model
    expected = fusion.InferenceSession(converted, "emulator").run(None, {"x": X})
    results = fusion.InferenceSession(two_convs(), "emulator", fp16=True).run(None, {"x": X})
    assert all(map(np.array_equal, results, expected))
    assert_matches(results, two_convs(), {"x": X}, "float16")


def test_device_outputs_outlive_later_runs_and_the_session(session, device):
    results = session.run_on_device(None, {"x": X})
    session.run_on_device(None, {"x": -X})
    fed_back = session.run(None, {"x": results[0]})
    session.close()
    views = [np.from_dlpack(each) for each in results]
    del results
    assert_matches(views, two_convs(), {"x": X})
    assert_matches(fed_back, two_convs(), {"x": views[0]})
    assert len(device.allocations) == 2
    del views
    assert not device.allocations
