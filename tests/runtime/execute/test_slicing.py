"""A batch that starts in slices gives the bits of the whole, and reads no slice before it has arrived."""

import numpy as np
import pytest

import fusion
from fusion.fusions.registry import FUSIONS
from fusion.runtime.execute import slicing
from tests.devices import Dry, Logged
from tests.fusions import contract
from tests.fusions.test_contract import EXAMPLES
from tests.quantized.support import levels, model_of
from tests.quantized.test_blocks import Net, bottleneck, inverted_residual, stem
from tests.runtime.models import branches, noise, parse, weights

KINDS = ("conv", "conv-transpose", "extended-conv", "separable", "pair")
CONV = "Conv<pads = [1, 1, 1, 1]>"


class Sliced(Logged):
    """What has not arrived is NaN. `head` is the kernels of the last run's first slice, but for copies."""

    head = ()

    def upload_in_slices(self, address, array, milestones):
        flat = array.reshape(-1).view(np.uint8)
        self.upload(address, np.full_like(flat, 255))
        self.launched.clear()
        for each in milestones:
            self.upload(address, flat[: each.nbytes])
            each.enqueue()
            if each is milestones[0]:
                self.head = [call.kernel.name for call in self.launched if call.kernel.name != "copy"]


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(slicing, "MIN_SLICE_BYTES", 1)
    monkeypatch.setattr(slicing, "MIN_BLOCKS_PER_UNIT", 0)
    monkeypatch.setattr(slicing, "_UPLOAD_GB_PER_S", 1e-3)
    monkeypatch.setattr("fusion.fusions.blocks.why_no_gain", lambda *_: None)


def head_of(model, feed):
    results, launches = [], set()
    for device in (Logged(), Sliced()):
        with fusion.InferenceSession(model, device, kernels="hip") as session:
            session.run(None, {name: each[::-1] if each.ndim else each for name, each in feed.items()})
            results.append([each.tobytes() for each in session.run(None, feed)])
            launches.add(session.stats.launches)
    assert results[0] == results[1]
    assert len(launches) == 1
    return list(device.head)


@pytest.mark.parametrize(("kind", "index"), [each for each in EXAMPLES if each[0] in KINDS])
def test_every_kind_of_layer_gives_the_same_bits(any_size, kind, index):
    assert head_of(*contract.parse(contract.with_batch(FUSIONS[kind].examples[index], 16)))


@pytest.mark.parametrize(
    ("build", "x", "kernel"),
    [
        (inverted_residual, levels(2, 24, 9, 10), "integer_separable"),
        (bottleneck, levels(2, 32, 9, 10), "integer_gemm"),
        (stem, noise(2, 3, 22, 26), "integer_halo"),
    ],
)
def test_blocks_of_integers_are_sliced(any_size, build, x, kernel):
    net = build(Net())
    assert head_of(model_of(net.body, {"x": x}, net.constants), {"x": x})[-1] == kernel


@pytest.mark.parametrize("batch", [2, 7])
def test_branches_fill_their_slice_of_a_concat(any_size, batch):
    assert len(head_of(branches(), {"x": noise(batch, 8, 5, 6)})) == 6


@pytest.mark.parametrize(
    ("middle", "sliced"),
    [
        ("b = AveragePool<kernel_shape = [2, 2], pads = [1, 1, 0, 0]>(a)", 3),
        ("b = Add(a, K)", 2),
        ("b = Add(a, other)", 2),
        ("b = Transpose<perm = [1, 0, 2, 3]>(a)", 1),
        ("b = Transpose<perm = [2, 1, 0, 3]>(a)", 1),
        ("first = Slice(a, zero, one, zero)  b = Max(a, first)", 1),
        ("mean = ReduceMean<axes = [0]>(a)  b = Sub(a, mean)", 1),
        ("flat = Reshape(a, pairs)  c = Tanh(flat)  b = Reshape(c, whole)", 1),
    ],
)
def test_the_head_ends_where_images_meet(any_size, middle, sliced):
    model = parse(
        f"""g (float[8, 8, 8, 8] x, float[8, 8, 8, 8] other) => (float[8, 8, 8, 8] y)
            <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[2] pairs = {{4, -1}},
             int64[4] whole = {{8, 8, 8, 8}}>
            {{ a = {CONV}(x, W, B)  {middle}  y = {CONV}(b, V) }}""",
        K=noise(8, 8, 8, 8, seed=3),
        **weights(),
    )
    assert len(head_of(model, {"x": noise(8, 8, 8, 8), "other": noise(8, 8, 8, 8, seed=4)})) == sliced


def test_weights_that_come_from_the_batch_wait_for_all_of_it(any_size):
    model = parse("g (float[8, 8, 3, 3] x) => (float[8, 8, 3, 3] y) { y = " + CONV + "(x, x) }")
    assert head_of(model, {"x": noise(8, 8, 3, 3)}) == []


@pytest.mark.parametrize(("shape", "is_sliced"), [((1, 512, 512), 0), ((16, 16, 16), 0), ((16, 128, 128), 1)])
def test_only_a_large_batch_is_sliced(shape, is_sliced):
    device = Sliced(Dry())
    with fusion.InferenceSession(branches(), device, kernels="hip") as session:
        session.run(None, {"x": np.zeros((shape[0], 8, *shape[1:]), np.float32)})
    assert bool(device.head) == is_sliced


def test_a_wrapper_that_knows_no_slices_sees_each_upload(any_size):
    inner = Sliced()
    with fusion.InferenceSession(branches(), Logged(inner), kernels="hip") as session:
        session.run(None, {"x": noise(4, 8, 5, 6)})
    assert not inner.head
