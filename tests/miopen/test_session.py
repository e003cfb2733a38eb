"""Sessions that run convolutions on MIOpen."""

import contextlib
import logging

import numpy as np
import onnx
import pytest

import fusion
from fusion.kernels.steps import LibraryCall
from fusion.runtime.session import loaded_plan
from tests.miopen.support import EmulatedGpu, Filters, build_rocm
from tests.runtime import hip_double
from tests.support import MODEL_TOLERANCE, relative_error, run_on_onnxruntime

pytestmark = pytest.mark.usefixtures("compilations", "gpu")


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """One that has not been tuned for, though its kernels' code may be cached."""
    for module in ("execute.tuning", "miopen.choice"):
        monkeypatch.setattr(f"fusion.runtime.{module}.FOLDER", str(tmp_path / "tuning"))
    monkeypatch.setenv("DOUBLE_GPU", "gfx1030")


def make_model(body, shape="1,8,6,7", **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g (float[{shape}] x) => (float y) {{ {body} }}'
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    random = np.random.default_rng(0)
    for name, sizes in weights.items():
        values = random.standard_normal(sizes, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def conv_relu(filters=8, shape="1,8,6,7"):
    return make_model("c = Conv(x, w) y = Relu(c)", shape, w=(int(filters), 8, 3, 3))


def miopen_steps(session, model, shape=(1, 8, 6, 7)):
    """Checks the session's numbers, and returns the chain and layout of each call to MIOpen."""
    feed = {"x": np.random.default_rng(1).standard_normal(shape, np.float32)}
    (actual,), (expected,) = session.run(None, feed), run_on_onnxruntime(model, feed)
    assert relative_error(actual, expected) < MODEL_TOLERANCE["float32"]
    _, plan = loaded_plan(session, feed)
    works = [step.work for step in plan.trace.steps]
    return [" ".join(work.label.split()[-2:]) for work in works if isinstance(work, LibraryCall)]


def load_and_run(model, shape=(1, 8, 6, 7), **options):
    with contextlib.closing(fusion.InferenceSession(model, EmulatedGpu(), **options)) as session:
        return miopen_steps(session, model, shape)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("size", [(6, 7), (9,)], ids=["2-D", "1-D"])
def test_a_residual_block(monkeypatch, caplog, layout, size):
    monkeypatch.setenv("DOUBLE_LAYOUT", layout)
    pads, filter_shape = [1, 1] * len(size), (8, 8, *(3 for _ in size))
    model = make_model(
        f"""c1 = Conv<pads={pads}>(x, w1, b1)  r1 = Relu(c1)
            c2 = Conv<pads={pads}>(r1, w2, b2)  r2 = Relu(c2)
            c3 = Conv<pads={pads}>(r2, w3)  s = Add(c3, x)  r3 = Relu(s)
            y = Conv(r3, w4, b4)""",
        ",".join(map(str, (2, 8, *size))),
        **{f"w{index}": filter_shape for index in (1, 2, 3, 4)},
        **{f"b{index}": (8,) for index in (1, 2, 4)},
    )
    chains = ["conv+bias+RELU", "conv+bias+RELU", "conv+bias+z+RELU", "conv,bias"]
    assert load_and_run(model, (2, 8, *size), kernels="miopen") == [f"{each} {layout}" for each in chains]
    assert not caplog.records


def test_shapes_seen_before_are_not_compiled_again(compilations):
    model = make_model("y = Conv(x, w, b)", "N,8,6,7", w=(8, 8, 3, 3), b=(8,))
    session = fusion.InferenceSession(model, EmulatedGpu(), kernels="miopen")
    counts = []
    for batch in (1, 3, 1, 3):
        assert miopen_steps(session, model, (batch, 8, 6, 7))
        counts.append(len(compilations()))
    assert counts[0] < counts[1] == counts[3]


def test_a_plan_that_fails_at_load_falls_back_with_one_warning(monkeypatch, caplog):
    monkeypatch.setenv("DOUBLE_FAILS_OUTSIDE_THE_PROBE", "1")
    model = make_model("c = Conv(x, w) r = Relu(c) d = Conv(r, w) y = Relu(d)", w=(8, 8, 3, 3))
    assert load_and_run(model, kernels="miopen") == []
    (warning,) = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "its plan failed at load" in warning.getMessage()


def test_what_miopen_cannot_take_runs_on_our_kernel(caplog):
    model = make_model("y = Conv<pads=[0,0,1,1]>(x, w)", w=(8, 8, 3, 3))
    assert load_and_run(model, kernels="miopen") == []
    assert "pads both sides" in caplog.text


@pytest.mark.parametrize(("filters", "expected"), [(8, ["conv+RELU NHWC"]), (Filters.WRONG, [])])
def test_a_node_that_came_fused_stays_fused_at_any_size(caplog, filters, expected):
    model = fusion.optimize(conv_relu(filters, "N,8,6,7"), target="gfx1030", kernels="hip").model
    assert load_and_run(model, kernels="miopen") == expected
    assert caplog.text.count("our kernels run what MIOpen cannot") == (not expected)


def test_by_default_ours_run_and_miopen_is_not_asked(compilations):
    assert load_and_run(conv_relu()) == []
    assert not compilations()


@pytest.mark.parametrize(("call_time", "expected"), [(0.5, ["conv+RELU NCHW"]), (2.5, [])])
def test_tuning_counts_the_changes_of_layout(monkeypatch, call_time, expected):
    """Our kernel takes 3 and a copy 1, so MIOpen between two copies must take under 1."""

    def time_steps(_engine, steps):
        if len(steps) == 1:
            return 3
        return sum(call_time if isinstance(step.work, LibraryCall) else 1 for step in steps)

    monkeypatch.setenv("DOUBLE_LAYOUT", "NCHW")
    monkeypatch.setattr("fusion.runtime.execute.tuning.CANDIDATES", 1)
    monkeypatch.setattr("fusion.runtime.miopen.choice.time_steps", time_steps)
    assert load_and_run(conv_relu(), tune=True) == expected
    assert load_and_run(conv_relu()) == expected
    assert load_and_run(conv_relu(), kernels="hip") == []


def test_tuning_times_both_for_real(monkeypatch, compilations):
    monkeypatch.setattr("fusion.runtime.execute.tuning.CANDIDATES", 1)
    assert load_and_run(conv_relu(), tune=True) in ([], ["conv+RELU NHWC"])
    assert len(compilations()) == 3  # Two layouts in the probe, and one here.


def test_tuning_survives_a_broken_miopen(monkeypatch, caplog):
    monkeypatch.setenv("DOUBLE_DIES_AT_START", "1")
    monkeypatch.setattr("fusion.runtime.execute.tuning.CANDIDATES", 1)
    assert load_and_run(conv_relu(), tune=True) == []
    assert caplog.text.count("going on without MIOpen") == 1


def test_a_broken_miopen_that_was_asked_for_fails_every_run(monkeypatch):
    model = make_model("y = Conv(x, w)", "N,8,6,7", w=(8, 8, 3, 3))
    session = fusion.InferenceSession(model, EmulatedGpu(), kernels="miopen")
    monkeypatch.setenv("DOUBLE_DIES_AT_START", "1")
    for _ in range(2):
        with pytest.raises(fusion.DeviceError, match="does not start"):
            miopen_steps(session, model)


def test_what_kernels_miopen_needs(no_miopen):
    with pytest.raises(fusion.UsageError, match="need an AMD GPU, and the device is emulated"):
        fusion.InferenceSession(conv_relu(), "emulator", kernels="miopen")
    with pytest.raises(fusion.DeviceError, match="no MIOpen was found"):
        fusion.InferenceSession(conv_relu(), EmulatedGpu(), kernels="miopen")
    with pytest.raises(fusion.UsageError, match="unknown kernels"):
        fusion.InferenceSession(conv_relu(), "emulator", kernels="MIOpen")


@pytest.mark.ci
@pytest.mark.parametrize("shares_our_hip", [True, False])
def test_fuse_run_on_the_hip_device(tmp_path, compilations, shares_our_hip):
    rocm = hip_double.build_rocm(tmp_path / "rocm")
    build_rocm(rocm, hip=rocm / "lib" / hip_double.LIBRARY if shares_our_hip else None)
    model, x = conv_relu(), np.random.default_rng(0).standard_normal((1, 8, 6, 7), np.float32)
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", x)
    arguments = [tmp_path / "model.onnx", "--input", f"x={tmp_path}/x.npy", "-o", tmp_path / "y.npy"]
    ran = hip_double.run_python(
        rocm, "-m", hip_double.__name__, "gfx1030", "run", *arguments, "--kernels", "miopen"
    )
    if not shares_our_hip:
        assert ran.returncode and "uses another libamdhip64" in ran.stderr
        return
    assert ran.returncode == 0 and "warning" not in ran.stderr, ran.stderr
    assert any("fuse-probe-" not in line for line in compilations())
    assert relative_error(np.load(tmp_path / "y.npy"), run_on_onnxruntime(model, {"x": x})[0]) < 1e-5
