"""What only a real GPU can show. `pytest -m gpu` runs these; they need PyTorch for that GPU."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusion
from fusion.errors import DeviceError, UsageError
from fusion.runtime.devices import open_device
from tests.runtime.models import assert_matches, branches, noise, two_convs

pytestmark = pytest.mark.gpu

X = noise(2, 8, 33, 20)
MIB = 2**20
BUSY_CYCLES = 200_000_000
"""About a tenth of a second: long enough for a run that waits for nothing to overtake it."""


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def device():
    with contextlib.closing(open_device("auto")) as device:
        yield device


@pytest.fixture
def session(device):
    with fusion.InferenceSession(two_convs(), device, cpu_fallback=False) as session:
        yield session


def check(session, x=X):
    assert_matches(session.run(None, {"x": x}), two_convs(), {"x": x})


def free_bytes(device):
    return device.call("MemGetInfo")


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
        lambda x: x[:, :, 1::2, 3:],
        lambda x: x.flatten()[1:241].view(1, 8, 5, 6),
        lambda x: x[:1, :, :1].expand(3, 8, 7, 20),
        lambda x: x[:0],
    ],
    ids=["dense", "channels last", "cropped", "off by one", "broadcast", "empty"],
)
def test_torch_tensors_go_in_and_out_with_no_copy_to_the_host(torch, session, device, monkeypatch, view):
    x = view(torch.from_numpy(X).cuda())
    feed = {"x": np.ascontiguousarray(x.cpu().numpy())}
    session.run(None, feed)
    with monkeypatch.context() as patch:
        patch.setattr(device, "upload", None)
        patch.setattr(device, "download", None)
        results = [torch.from_dlpack(each) for each in session.run_on_device(None, {"x": x})]
    assert all(each.is_cuda for each in results)
    assert_matches([each.cpu().numpy() for each in results], two_convs(), feed)


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_run_waits_for_the_stream_that_makes_its_input(torch, session, on_side_stream):
    check(session)
    values, x = torch.from_numpy(X).cuda(), torch.zeros(X.shape, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        torch.cuda._sleep(BUSY_CYCLES)
        x.copy_(values)
        assert_matches(session.run(None, {"x": x}), two_convs(), {"x": X})


def test_a_dropped_result_is_not_overwritten_while_torch_still_reads_it(torch, session):
    results = [torch.from_dlpack(each) for each in session.run_on_device(None, {"x": X})]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        results = [each.clone() for each in results]
    session.run_on_device(None, {"x": -X})
    torch.cuda.synchronize()
    assert_matches([each.cpu().numpy() for each in results], two_convs(), {"x": X})


def test_branches_and_large_copies_repeat_bit_for_bit(device):
    feed = {"x": noise(2, 8, 200, 200)}
    with fusion.InferenceSession(branches(), device) as session:
        assert_matches(first := session.run(None, feed), branches(), feed)
        for _ in range(20):
            session.run(None, {"x": -feed["x"]})
            np.testing.assert_array_equal(session.run(None, feed), first)


def test_outputs_outlive_later_runs_and_the_session(torch):
    with fusion.InferenceSession(two_convs()) as session:
        results = [torch.from_dlpack(each) for each in session.run_on_device(None, {"x": X})]
        session.run_on_device(None, {"x": -X})
    gc.collect()
    assert_matches([each.cpu().numpy() for each in results], two_convs(), {"x": X})


def test_wrong_torch_tensors_are_refused_and_host_ones_taken(torch, session):
    x = torch.from_numpy(X)
    for wrong in (x.cuda().half(), x.cuda().bfloat16(), x.cuda()[0], x.cuda().requires_grad_()):
        with pytest.raises(UsageError, match="input 'x'"):
            session.run(None, {"x": wrong})
    for on_host in (x, x.pin_memory()):
        assert_matches(session.run(None, {"x": on_host}), two_convs(), {"x": X})


def test_it_survives_running_out_of_memory(session, device):
    check(session)
    large, hoard = np.zeros((1, 8, 4096, 4096), np.float32), []
    try:
        while free_bytes(device) > 512 * MIB:
            hoard.append(device.allocate(free_bytes(device) // 2))
        with pytest.raises(DeviceError, match="out of memory"):
            session.run(None, {"x": large})
        check(session)
    finally:
        for address in hoard:
            device.free(address)
    [y] = session.run(["y"], {"x": large})
    [corner] = session.run(["y"], {"x": large[..., :8, :8]})
    np.testing.assert_allclose(y[..., -4:, -4:], corner[..., -4:, -4:], atol=1e-5)


def test_memory_returns_on_close_and_on_collection(device):
    feed = {"x": np.zeros((1, 8, 2048, 2048), np.float32)}
    for end in (fusion.InferenceSession.close, lambda _session: None):
        before, session = free_bytes(device), fusion.InferenceSession(two_convs())
        session.run_on_device(None, feed)
        assert free_bytes(device) < before - 256 * MIB
        end(session)
        del session
        assert free_bytes(device) > before - 32 * MIB


def test_sessions_in_threads_with_their_own_device_and_a_shared_one(device):
    models = [two_convs(seed=seed) for seed in range(4)]
    sessions = [
        fusion.InferenceSession(model, device if at < 2 else "auto") for at, model in enumerate(models)
    ]

    def request(index):
        feed = {"x": noise(1 + index % 3, 8, 5 + index % 41, 3 + index % 37, seed=index)}
        results = [each.numpy() for each in sessions[index % 4].run_on_device(None, feed)]
        assert_matches(results, models[index % 4], feed)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(request, range(400)))
    for each in sessions:
        each.close()


def test_new_sizes_are_right_while_torch_works_in_another_thread(torch, session):
    done = threading.Event()

    def work():
        while not done.is_set():
            assert torch.ones(1000, device="cuda").sum().item() == 1000
            torch.cuda.synchronize()  # Which would fail during a stream capture, and spoil that.

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(work)
        try:
            for width in range(1, 60):
                check(session, noise(1, 8, 9, width))
        finally:
            done.set()
        worker.result()


def test_a_batch_in_slices_gives_the_bits_of_the_whole(torch, session):
    for seed in range(10):
        x = noise(19, 8, 160, 160, seed=seed)
        pinned, on_gpu = torch.from_numpy(x).pin_memory().numpy(), torch.from_numpy(x).cuda()
        whole, *sliced = (session.run(None, {"x": each}) for each in (on_gpu, x, pinned))
        for results in sliced:
            np.testing.assert_array_equal(results, whole)
