"""The `hip` device's host code, through the real hip-python. test_hip.py runs these in their own process."""

import contextlib
import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fusion
from fusion.errors import DeviceError, UsageError
from fusion.runtime.devices import crew, open_device, present_target, staging
from fusion.runtime.devices.protocol import Call, Milestone
from fusion.runtime.execute import dlpack, slicing
from tests.devices import Logged
from tests.runtime.hip_double import plugged_in
from tests.runtime.hip_double.foreign import ExchangedTensor, ForeignTensor
from tests.runtime.models import assert_matches, branches, noise, parse, two_convs

X = noise(2, 8, 5, 6)


@pytest.fixture
def gpu():
    """Its streams work as late as they may. It fails a test that leaks."""
    with plugged_in("gfx1102", lazy=True) as bench:
        yield bench


@pytest.fixture
def session(gpu):
    with fusion.InferenceSession(two_convs(), "hip") as session:
        yield session


@pytest.fixture
def foreign(gpu):
    with contextlib.ExitStack() as stack:
        device = stack.enter_context(contextlib.closing(open_device("hip")))
        yield lambda *given, kind=ForeignTensor: stack.enter_context(contextlib.closing(kind(device, *given)))


def check(session, x=X):
    assert_matches(session.run(None, {"x": x}), two_convs(), {"x": x})


@pytest.mark.parametrize(
    ("reported", "multiprocessors", "units"), [("gfx1103", 4, 8), ("gfx90a:sramecc+:xnack-", 104, 104)]
)
def test_the_chip_and_its_size_come_from_the_device(reported, multiprocessors, units):
    with plugged_in(reported, multiprocessors=multiprocessors):
        target = present_target()
    assert (target.name, target.compute_units) == (reported.partition(":")[0], units)


def test_an_absent_gpu_is_named(gpu):
    with pytest.raises(DeviceError, match=r"no GPU 3 \(1 found\)"):
        open_device("hip:3")
    gpu.plug_in("gfx7777")
    with pytest.raises(DeviceError, match="gfx7777"):
        open_device("hip")
    gpu.plug_in()
    with pytest.raises(DeviceError, match="hipErrorNoDevice"):
        open_device("hip")


@pytest.mark.parametrize(
    ("chips", "integrated", "index"),
    [
        (["gfx1036", "gfx1102"], 0b00, 1),
        (["gfx1100", "gfx1100"], 0b01, 1),  # Under HSA_OVERRIDE_GFX_VERSION only the flag tells.
        (["gfx1102", "gfx1100", "gfx1103"], 0b100, 0),
        (["gfx7777", "gfx1103"], 0b10, 1),
        (["gfx1151"], 0b1, 0),
    ],
)
def test_a_card_is_taken_before_the_processors_own_gpu(gpu, chips, integrated, index):
    gpu.plug_in(*chips)
    gpu.integrated = integrated
    for spec, expected in (("auto", index), ("hip", index), (f"hip:{len(chips) - 1}", len(chips) - 1)):
        with contextlib.closing(open_device(spec)) as device:
            assert (device.location[1], device.target.name) == (expected, chips[expected])


def test_a_run_is_one_graph_and_weights_are_uploaded_once(gpu, session):
    check(session)
    before = gpu.graph_launches, gpu.uploaded_bytes
    check(session, -X)
    assert (gpu.graph_launches - before[0], gpu.uploaded_bytes - before[1]) == (1, X.nbytes)
    assert session.stats.device_bytes == gpu.used_bytes


def test_a_repeated_call_allocates_nothing_and_copies_through_pinned_memory(gpu, session):
    pageable = gpu.pageable_copies
    session.run_on_device(None, {"x": X})
    mallocs = gpu.mallocs
    for x in (-X, X):
        assert_matches([*map(peek, session.run_on_device(None, {"x": x}))], two_convs(), {"x": x})
        check(session, x)
    assert (gpu.mallocs, gpu.pageable_copies) == (mallocs, pageable)
    assert session.stats.device_bytes == gpu.used_bytes


def test_a_dropped_results_memory_serves_again_only_after_its_readers_work(gpu, session):
    [y] = session.run_on_device(["y"], {"x": X})
    expected, seen = y.numpy(), np.empty(y.shape, y.dtype)
    with contextlib.closing(open_device("hip")) as reader:
        capsule, address = y.__dlpack__(), reader.allocate(seen.nbytes)
        reader.copy(address, dlpack.description_in(capsule).data, seen.nbytes)
        del y, capsule
        session.run_on_device(["y"], {"x": -X})
        reader.download(seen, address)
        reader.free(address)
    np.testing.assert_array_equal(seen, expected)


def test_few_dropped_results_are_kept(gpu, session):
    check(session)
    held = gpu.used_bytes
    results = [session.run_on_device(None, {"x": X}) for _ in range(12)]
    results.clear()
    assert held < gpu.used_bytes < 2 * held


def test_a_graph_has_branches_only_if_they_shorten_it_much(gpu):
    little = two_convs()  # whose outputs change their layout side by side
    for model, has_forks in ((branches(), True), (little, False)):
        forks = gpu.forks
        with fusion.InferenceSession(model, "hip") as session:
            assert_matches(session.run(None, {"x": X}), model, {"x": X})
        assert (gpu.forks > forks) == has_forks


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(staging, "PIECE_BYTES", 2**10)
    monkeypatch.setattr(staging, "MAX_PINNED_BYTES", 2**19)
    monkeypatch.setattr(crew, "BYTES_PER_THREAD", 2**12)
    monkeypatch.setattr(slicing, "MIN_SLICE_BYTES", 2**10)
    monkeypatch.setattr(slicing, "MIN_BLOCKS_PER_UNIT", 0)


@pytest.fixture(params=["all", "one core", "no compiler", "little pinned memory", "no pinned memory"])
def host(request, gpu, small_pieces, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0} if request.param == "one core" else {*range(8)})
    gpu.pinned_limit = {"little pinned memory": 2**12, "no pinned memory": 0}.get(request.param, 2**30)
    if request.param == "no compiler":
        monkeypatch.setattr(staging, "new_crew", lambda: None)


def test_arrays_of_any_size_go_up_and_down(host):
    chance, sizes = np.random.default_rng(0), (1, 700, 700, 2049, 2**16, 200_001, 2**19, 1_300_007, 3)
    arrays = [chance.integers(0, 256, size, np.uint8) for size in sizes]
    with contextlib.closing(open_device("hip")) as device:
        addresses = [device.allocate(each.nbytes) for each in arrays]
        for address, array in zip(addresses, arrays, strict=True):
            device.upload(address, changed := array.copy())
            changed[:] = 0
        for address, array in zip(addresses, arrays, strict=True):
            device.download(back := np.empty_like(array), address)
            np.testing.assert_array_equal(back, array)
        for address in addresses:
            device.free(address)


def test_the_threads_that_copy_end_with_their_device(gpu, small_pieces, monkeypatch):
    def helpers():
        return sum(each.read_text() == "fuse-copy\n" for each in Path("/proc/self/task").glob("*/comm"))

    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2})
    with fusion.InferenceSession(two_convs(), "hip") as session:
        check(session, noise(1, 8, 20, 20))
        assert helpers() == 2
    assert not helpers()


def test_an_array_that_is_pinned_already_is_not_staged(gpu, small_pieces):
    expected = np.random.default_rng(0).integers(1, 256, 5000, np.uint8)
    with contextlib.closing(open_device("hip")) as device:
        address, host = device.allocate(expected.size), int(device.call("HostMalloc", expected.size, 0))
        array = np.ctypeslib.as_array((ctypes.c_uint8 * expected.size).from_address(host))
        array[:], pinned, pageable = expected, gpu.pinned_bytes, gpu.pageable_copies
        device.upload(address, array)
        array[:] = 0
        assert (gpu.pinned_bytes, gpu.pageable_copies) == (pinned, pageable)
        device.download(back := np.empty_like(expected), address)
        device.call("HostFree", host)
        device.free(address)
    np.testing.assert_array_equal(back, expected)


def test_work_at_a_milestone_finds_the_bytes_before_it(host):
    array, ends = (
        np.random.default_rng(0).integers(0, 255, 1_300_007, np.uint8),
        [5, 70_000, 600_000, 1_300_007],
    )
    with contextlib.closing(open_device("hip")) as device:
        address, *copies = map(device.allocate, [array.size, *ends])
        milestones = [
            Milestone(end, functools.partial(device.copy, copy, address, end))
            for copy, end in zip(copies, ends, strict=True)
        ]
        device.upload_in_slices(address, changed := array.copy(), milestones)
        changed[:] = 255
        for copy, end in zip(copies, ends, strict=True):
            device.download(back := np.empty(end, np.uint8), copy)
            np.testing.assert_array_equal(back, array[:end])
        for each in (address, *copies):
            device.free(each)


def test_a_large_batch_starts_before_it_is_all_uploaded(gpu, host, session):
    for seed in range(2):
        check(session, noise(9, 8, 5, 6, seed=seed))
    assert gpu.graph_launches >= 2 * slicing.MAX_SLICES
    assert session.stats.launches == 5


@pytest.mark.parametrize("images", [1, 4])
@pytest.mark.parametrize("method", ["reach", "finish"])
def test_a_copy_that_is_cut_short_spoils_no_later_run(small_pieces, session, monkeypatch, method, images):
    x, original = noise(images, 8, 8, 8), getattr(crew.Crew, method)

    def interrupt(*_):
        monkeypatch.setattr(crew.Crew, method, original)
        raise KeyboardInterrupt

    check(session, x)
    monkeypatch.setattr(crew.Crew, method, interrupt)
    with pytest.raises(KeyboardInterrupt):
        session.run(None, {"x": -x})
    check(session)
    check(session, x)


@pytest.mark.parametrize("chip", ["gfx1030", "gfx1102", "gfx90a"])
def test_half_precision_runs_on_each_kind_of_chip(chip):
    model = fusion.optimize(two_convs("2, 8, 5, 6"), target=chip, kernels="hip", fp16=True).model
    with plugged_in(chip, lazy=True), fusion.InferenceSession(model, cpu_fallback=False) as session:
        assert_matches(session.run(None, {"x": X}), two_convs(), {"x": X}, "float16")


def test_tuning_times_graphs_with_events(gpu, monkeypatch):
    monkeypatch.setattr("fusion.runtime.execute.tuning.CANDIDATES", 1)
    monkeypatch.setattr("fusion.runtime.execute.tuning.DiskCache", lambda _name: NoCache())
    before = gpu.graph_launches
    with fusion.InferenceSession(two_convs("2, 8, 5, 6"), "hip", tune=True) as session:
        assert gpu.graph_launches > before
        check(session)


class NoCache:
    def get(self, key):
        return None

    def put(self, key, value):
        return False

    def is_empty(self):
        return True


def test_it_survives_running_out_of_memory(gpu, session):
    check(session)
    gpu.memory_bytes = gpu.used_bytes + 100_000
    with pytest.raises(DeviceError, match="hipMalloc: the GPU is out of memory"):
        session.run(None, {"x": noise(1, 8, 200, 200)})
    check(session)
    gpu.memory_bytes = gpu.used_bytes
    with pytest.raises(DeviceError, match=r"hipGraphInstantiate.*out of memory"):
        session.run(None, {"x": X[:1]})
    gpu.memory_bytes *= 2
    check(session, X[:1])


def test_a_launch_that_is_refused_ends_its_recording(gpu):
    with (
        contextlib.closing(open_device("hip")) as device,
        fusion.InferenceSession(two_convs(), logged := Logged(device)) as session,
    ):
        kernel, function = next(iter(logged.loaded.items()))
        with pytest.raises(DeviceError, match="hipErrorInvalidConfiguration"):
            device.record([Call(kernel, function, (0, 1), bytes(8), ())])
        check(session)


def test_waiting_for_the_whole_gpu_spoils_no_recording(gpu, session, monkeypatch):
    device, hip = session._engine.device, pytest.importorskip("rocm.bindings.hip")
    call, before = device.call, gpu.graph_launches
    monkeypatch.setattr(device, "call", lambda *given: (hip.hipDeviceSynchronize(), call(*given))[1])
    check(session)
    assert gpu.graph_launches == before + 1


def test_a_faulted_gpu_is_reported_and_the_session_still_closes():
    with plugged_in() as gpu:
        session = fusion.InferenceSession(two_convs(), "hip")
        check(session)
        gpu.fault = 700
        with pytest.raises(DeviceError, match="hipErrorIllegalAddress"):
            check(session)
        session.close()


def test_a_closed_device_is_not_called(gpu):
    device = open_device("hip")
    session = fusion.InferenceSession(two_convs(), device)
    device.close()
    with pytest.raises(DeviceError, match="is closed"):
        check(session)


def test_sessions_on_one_device_share_its_modules(gpu):
    with contextlib.closing(open_device("hip")) as device:
        counts = []
        for _ in range(3):
            check(fusion.InferenceSession(two_convs(), device))
            counts.append(gpu.live_objects)
    assert len(set(counts)) == 1


def test_sessions_in_threads(gpu):
    sessions = [fusion.InferenceSession(two_convs(), "hip") for _ in range(2)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda index: check(sessions[index % 2], noise(1, 8, 3, 1 + index)), range(18)))
    sessions.clear()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.reshape(2, 5, 6, 8).transpose(0, 3, 1, 2),
        lambda x: x[:, :, 1:, 1:5],
        lambda x: x.reshape(-1)[1:241].reshape(1, 8, 5, 6),
        lambda x: x[:, ::-1, :, ::-2],
        lambda x: np.lib.stride_tricks.as_strided(x, (2, 8, 3, 4), (0, 16, 0, 4)),
        lambda x: x[:0],
    ],
    ids=["dense", "channels last", "cropped", "off by one", "reversed", "broadcast", "empty"],
)
@pytest.mark.parametrize("kind", [ForeignTensor, ExchangedTensor])
def test_gpu_tensors_go_in_and_out_with_no_copy_to_the_host(gpu, session, foreign, view, kind):
    session.run(None, {"x": np.zeros(view(X).shape, np.float32)})
    tensor = foreign(X, view, kind=kind)
    traffic, loaded = (gpu.uploaded_bytes, gpu.downloaded_bytes), len(session._engine.functions)
    results = session.run_on_device(None, {"x": tensor})
    assert (gpu.uploaded_bytes, gpu.downloaded_bytes) == traffic
    assert len(session._engine.functions) == loaded
    assert_matches([*map(peek, results)], two_convs(), {"x": np.ascontiguousarray(tensor.values)})


def peek(result):
    """What a consumer that waits for no stream would read."""
    capsule = result.__dlpack__(stream=-1, max_version=(1, 0))
    found = dlpack.description_in(capsule)
    assert (found.memory, found.index) == result.__dlpack_device__() == (10, 0)
    shape = found.shape[: found.rank]
    return np.frombuffer(ctypes.string_at(found.data, 4 * int(np.prod(shape))), np.float32).reshape(shape)


def test_a_result_feeds_another_session_after_its_own_is_closed(gpu, session):
    with fusion.InferenceSession(two_convs(), "hip") as first:
        [y] = first.run_on_device(["y"], {"x": X})
        first.run_on_device(None, {"x": -X})
    assert_matches(session.run(None, {"x": y}), two_convs(), {"x": session.run(None, {"x": X})[0]})


def test_a_gpu_tensor_reaches_the_cpu_and_the_shape_arithmetic(gpu, foreign):
    model = parse(
        """g (float[?, ?, ?, ?] x, int64[2] shape) => (float[?, ?, ?, ?] hard, float[?, ?] flat) {
            hard = Hardmax(x)  flat = Reshape(x, shape)
        }"""
    )
    feed = {"x": foreign(X, lambda x: x[:, ::-1, 1:]), "shape": foreign(np.array([-1, 12]))}
    with fusion.InferenceSession(model, "hip") as session:
        results = [each.numpy() for each in session.run_on_device(None, feed)]
    assert_matches(results, model, {name: np.ascontiguousarray(each.values) for name, each in feed.items()})


def test_a_wrong_gpu_tensor_is_refused(session, foreign):
    with pytest.raises(UsageError, match="must be float32, not float16"):
        session.run(None, {"x": foreign(X.astype(np.float16))})
    (learning := foreign(X, kind=ExchangedTensor)).requires_grad = True
    with pytest.raises(UsageError, match="does not hand it over: not by a capsule"):
        session.run(None, {"x": learning})
    with pytest.raises(UsageError, match="input 'x': it is on hip:0, and the session is on the host"):
        fusion.InferenceSession(two_convs(), "emulator").run(None, {"x": foreign(X)})
    check(session)


def test_the_double_is_as_strict_as_hip(gpu):
    with contextlib.closing(open_device("hip")) as device:
        address = device.allocate(16)
        with pytest.raises(DeviceError, match="hipErrorInvalidValue"):
            device.upload(address, np.zeros(17, np.uint8))
        with pytest.raises(DeviceError, match="hipErrorInvalidHandle"):
            device.call("GraphLaunch", device.stream, device.stream)
        device.free(address)
        with pytest.raises(DeviceError, match="hipErrorInvalidValue"):
            device.free(address)


def test_the_double_notices_a_leak():
    with pytest.raises(AssertionError, match="4 HIP objects leaked"), plugged_in():
        open_device("hip")
