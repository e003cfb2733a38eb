"""Layers share variants, and lose little by it."""

import pytest

import fusion
from fusion.runtime.execute import tuning
from fusion.runtime.load import variants
from fusion.runtime.operators.fused import Task
from tests.devices import Dry, Logged, zeros_for
from tests.runtime.models import assert_matches, noise, parse

CHANNELS = (32, 64, 256, 64, 128, 512, 128, 256, 1024, 256, 32)


def funnel(batch, side=56, channels=CHANNELS):
    """Pointwise layers, on a picture that halves after every third."""
    lines, weights = ["v0 = Relu(x)"], {}
    for index, shape in enumerate(zip(channels[1:], channels, strict=False)):
        weights[f"W{index}"] = noise(*shape, 1, 1) / shape[1] ** 0.5
        pool = "MaxPool<kernel_shape = [2, 2], strides = [2, 2]>" if index % 3 == 2 else "Identity"
        lines.append(f"c{index} = Conv(v{index}, W{index}) v{index + 1} = {pool}(c{index})")
    body = f"{' '.join(lines)} y = Neg(v{len(weights)})"
    return parse(f"g (float[{batch}, {channels[0]}, {side}, {side}] x) => (y) {{ {body} }}", **weights)


@pytest.fixture
def emitted(monkeypatch):
    """The schedules of the convolutions that are traced."""
    schedules, emit = [], Task.emit

    def watch(task, builder, schedule):
        schedules.extend([schedule] * (schedule.kernel.name == "gemm"))
        return emit(task, builder, schedule)

    monkeypatch.setattr(Task, "emit", watch)
    return schedules


def run(session, batch):
    session.run(None, zeros_for(session, [(batch, CHANNELS[0], 56, 56)]))


@pytest.mark.parametrize("chip", ["gfx1102", "sm_90"])
@pytest.mark.parametrize(("declared", "batch"), [(1, 1), ("n", 1), ("n", 64)])
def test_fewer_kernels_lose_no_more_than_the_margin(emitted, monkeypatch, chip, declared, batch):
    margin, kernels, costs = variants.MARGIN, [], []
    for share in (variants.share_variants, lambda *_: {}):
        monkeypatch.setattr("fusion.runtime.load.lowering.share_variants", share)
        emitted.clear()
        run(fusion.InferenceSession(funnel(declared), device := Dry(chip)), batch)
        kernels.append(set(device.loaded))
        costs.append(sum(each.cost for each in emitted))
    assert kernels[0] < kernels[1]
    assert costs[1] <= costs[0] <= costs[1] * (1 + margin)


@pytest.mark.parametrize("chip", ["gfx1102", "sm_90"])
def test_where_the_height_is_open_each_layer_loses_no_more_than_its_margin(emitted, monkeypatch, chip):
    widths = (32, 48, 64, 96, 128, 192, 256, 384)
    weights = {f"W{it}": noise(it, 64, 1, 1) for it in widths}
    outputs, body = ", ".join(f"y{it}" for it in widths), " ".join(f"y{it} = Conv(x, W{it})" for it in widths)
    model, kernels, costs = parse(f"g (float[1, 64, h, w] x) => ({outputs}) {{ {body} }}", **weights), [], []
    for share in (variants.share_variants, lambda *_: {}):
        monkeypatch.setattr("fusion.runtime.load.lowering.share_variants", share)
        emitted.clear()
        session = fusion.InferenceSession(model, device := Dry(chip))
        kernels.append(set(device.loaded))
        for side in (8, 32, 256):
            session.run(None, zeros_for(session, [(1, 64, side, side)]))
        assert set(device.loaded) == kernels[-1]
        costs.append([each.cost for each in emitted])
    assert kernels[0] < kernels[1]
    assert 1 < max(shared / own for shared, own in zip(*costs, strict=True)) <= 1 + variants.LAYER_MARGIN


def test_a_new_batch_compiles_nothing():
    session = fusion.InferenceSession(funnel("n"), device := Dry())
    built = set(device.loaded)
    for batch in (1, 2, 5, 32, 200):
        run(session, batch)
    assert set(device.loaded) == built


def test_a_batch_that_could_not_be_large_still_loads():
    model = parse("g (float[n, 8, 4096, 4096] x) => (y) { y = Conv(x, W) }", W=noise(8, 8, 1, 1))
    assert not fusion.InferenceSession(model, Dry()).stats.cpu_nodes


@pytest.mark.parametrize("declared", [1, "n"])
def test_a_tuned_choice_stands(tuning_folder, monkeypatch, declared):
    """Timing agrees with the estimates, so each layer gets its own best."""
    monkeypatch.setattr(tuning, "time_schedule", lambda _engine, _task, schedule: schedule.cost)
    launched = []
    for tune in (False, True, False):
        run(fusion.InferenceSession(funnel(declared), device := Dry(), tune=tune), 1)
        launched.append([(call.kernel, call.grid) for call in device.launched])
    assert launched[0] != launched[1] == launched[2]


@pytest.mark.parametrize("side", [8, "side"])
def test_layers_are_right_on_one_anothers_kernel(monkeypatch, side):
    monkeypatch.setattr(variants, "MARGIN", 100)
    monkeypatch.setattr(variants, "LAYER_MARGIN", 100)
    model, feed = funnel("n", side, (32, 64, 32, 32, 96)), {"x": noise(3, 32, 8, 8)}
    with fusion.InferenceSession(model, device := Logged()) as session:
        assert_matches(session.run(None, feed), model, feed)
    assert [each.name for each in device.loaded].count("gemm") == 1
