"""`fusion.ort.prefer`: sessions as applications open them. These also run on ONNX Runtime 1.24."""

import onnx
import onnxruntime
import pytest

import fusion
from fusion.errors import DeviceError
from tests.ort.support import CPU, US, WHOLLY_OURS, WITH_NONZERO, X, load, options_with
from tests.runtime.models import assert_matches, noise, parse, two_convs


def check(session, model=None):
    assert_matches(session.run(None, {"x": X}), model or two_convs(), {"x": X})


def refuse(*_):
    raise DeviceError("the GPU is on fire")


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"providers": []},
        {"providers": (CPU,)},
        {"providers": ["MIGraphXExecutionProvider", CPU], "provider_options": [{"device_id": "0"}, {}]},
        {"providers": [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]},
        {"providers": [CPU, US]},
    ],
    ids=str,
)
def test_we_come_first_whatever_the_application_chooses(preferred, lines, keywords):
    session = load(two_convs(), **keywords)
    assert session.get_providers()[0] == US
    assert lines() == [f"a model in memory {WHOLLY_OURS}"]
    check(session)
    assert preferred.launched


def test_one_set_of_options_serves_several_sessions_and_a_subclass(preferred):
    class Picklable(onnxruntime.InferenceSession):
        pass

    options = options_with(enable_cpu_mem_arena=False)
    for kind in (onnxruntime.InferenceSession, Picklable):
        session = kind(two_convs().SerializeToString(), options, [CPU])
        assert session.get_providers() == [US, CPU]
        assert not session.get_session_options().enable_cpu_mem_arena


def test_set_providers_does_not_dislodge_us(preferred):
    session = load(two_convs())
    session.set_providers([CPU])
    check(session)
    assert preferred.launched


def test_the_line_names_the_file_and_what_stays_on_the_cpu(preferred, lines, tmp_path):
    onnx.save(WITH_NONZERO, path := tmp_path / "\x1b[2Jm.onnx")
    session = onnxruntime.InferenceSession(path)
    [line] = lines()
    assert line.startswith(r"\x1b[2Jm.onnx runs on emulated gfx1102, with 1 node on the CPU: ")
    assert "NonZero" in line and "where" in line
    check(session, WITH_NONZERO)


def test_a_model_that_we_cannot_load_runs_where_it_would_have(preferred, lines):
    preferred.load = refuse
    session = load(two_convs(), providers=[CPU])
    assert lines() == ["a model in memory runs without our kernels: the GPU is on fire"]
    assert session.get_providers() == [CPU]
    check(session)


def test_a_gpu_that_fails_later_leaves_the_runs_to_the_cpu_with_one_warning(preferred, lines):
    session = load(two_convs())
    lines()
    preferred.upload = refuse
    check(session)
    check(session)
    assert lines() == ["a model in memory had to run on the CPU: the GPU is on fire"]


def test_the_cpu_can_be_forbidden(preferred):
    def forbidding():
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        return options

    session = load(two_convs(), forbidding())
    check(session)
    preferred.upload = refuse
    with pytest.raises(Exception, match="the GPU is on fire"):
        session.run(None, {"x": X})
    with pytest.raises(Exception, match="CPU"):
        load(WITH_NONZERO, forbidding())


def test_a_session_that_saves_its_optimized_model_is_left_alone(preferred, lines, tmp_path):
    options = options_with(optimized_model_filepath=str(tmp_path / "saved.onnx"), log_severity_level=3)
    assert load(two_convs(), options).get_providers() == [CPU]
    assert "without our kernels: it is to be saved optimized" in lines()[0]
    assert onnx.load(tmp_path / "saved.onnx").graph.node


def test_the_callers_faults_are_raised_as_onnx_runtime_raises_them(preferred, lines):
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    with pytest.raises(errors.InvalidProtobuf):
        onnxruntime.InferenceSession(b"no model")
    with pytest.raises(ValueError, match="same length"):
        load(two_convs(), providers=[CPU], provider_options=[{}, {}], enable_fallback=False)
    assert not lines()
    model = parse("g (float[n, 8, h, w] x) => (float[n, 8, a, b] y) { y = Conv(x, W) }", W=noise(8, 8, 3, 3))
    session = load(model, options_with(log_severity_level=4))
    with pytest.raises(errors.InvalidArgument, match="Invalid input shape"):
        session.run(None, {"x": noise(1, 8, 1, 1)})
    assert lines() == [f"a model in memory {WHOLLY_OURS}"]
    check(session, model)


def test_our_own_cpu_sessions_are_left_alone(preferred, lines):
    fusion.optimize(two_convs(), target="gfx1102", kernels="hip", verify=True)
    assert not preferred.loaded and not lines()


def test_our_class_in_the_place_of_onnx_runtimes_does_not_recurse(monkeypatch):
    expected = load(WITH_NONZERO).run(None, {"x": X})
    monkeypatch.setattr(onnxruntime, "InferenceSession", fusion.InferenceSession)
    session = load(WITH_NONZERO, options_with(), providers=[(US, {"device": "emulator"}), CPU])
    assert (session.run(None, {"x": X})[0] == expected[0]).all()
    assert session.stats.cpu_nodes == ["where"]
