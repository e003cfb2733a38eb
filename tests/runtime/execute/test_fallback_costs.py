"""A node on the CPU costs only itself: not its constants, its neighbours or their traffic."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusion
from fusion.passes import fold_at_load
from fusion.runtime.devices import open_device
from fusion.support import cpu_sessions
from tests.runtime.models import assert_matches, noise, parse

OPSETS = '"": 17, "com.microsoft": 1, "ai.onnx.ml": 3'
X = noise(4, 8)


def model_of(body, inputs="", outputs="float[] y", **weights):
    return parse(f"g (float[4, 8] x {inputs}) => ({outputs}) {{ {body} }}", OPSETS, M=noise(8, 8), **weights)


def load(model, **options):
    return fusion.InferenceSession(model, "emulator", **options)


def second_run(model, feed=None, **options):
    """The session's stats, and the bytes that go up and come down."""
    device, feed, moved = open_device("emulator"), feed or {"x": X}, {"upload": 0, "download": 0}
    session = fusion.InferenceSession(model, device, **options)
    assert_matches(session.run(None, feed), model, feed)

    def count(name, real):
        def counting(*arguments):
            moved[name] += sum(each.nbytes for each in arguments if isinstance(each, np.ndarray))
            real(*arguments)

        setattr(device, name, counting)

    for name in moved:
        count(name, getattr(device, name))
    assert_matches(session.run(None, feed), model, feed)
    return session.stats, moved["upload"], moved["download"]


LOOP = """Loop(turns, , M) <body = b (int64 i, bool go, float[8, 8] s) => (bool on, float[8, 8] n) {
    on = Identity(go)  n = Add(s, M) }>"""


@pytest.mark.parametrize(
    "work",
    [
        "w = Hardmax(M)",
        "w = com.microsoft.Inverse(M)",
        "p = MatMul(M, M)  w = Softmax(p)",
        "p = MatMul(A, B)  w = Tanh(p)",
        "n = NonZero(M)  f = Cast<to = 1>(n)  t = Transpose(f)  g = MatMul(f, t)"
        "  m = ReduceMin(g)  w = Div(M, m)",
        "s = SequenceConstruct(M, M)  w = SequenceAt(s, one)",
        "h = Cast<to = 16>(M)  w = Cast<to = 1>(h)",
        f"w = {LOOP}",
    ],
)
def test_work_on_constants_leaves_only_weights(work, monkeypatch):
    constants = {
        "A": noise(8, 4096) / 64,
        "B": noise(4096, 8, seed=1),
        "turns": np.array(3),
        "one": np.array(1),
    }
    model, computed, real = model_of(f"{work}  y = MatMul(x, w)", **constants), [], cpu_sessions.run_once
    monkeypatch.setattr(cpu_sessions, "run_once", lambda *given: computed.append(1) or real(*given))
    stats, up, down = second_run(model, cpu_fallback=False)
    assert (stats.cpu_nodes, stats.launches, up, down, len(computed)) == ([], 1, X.nbytes, X.nbytes, 1)
    report = fusion.optimize(model, target="gfx1102", kernels="hip").report
    assert sum(each.fused for each in report.fusions) <= 1 and not report.fallback.cpu_nodes


def test_the_results_fold_and_convert_as_other_weights_do():
    text = """g (float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) {
        w = Hardmax<axis = 1>(W)  g = Softmax(G)  c = Conv(x, w)
        n = BatchNormalization(c, g, G, G, g)  y = Relu(n)
    }"""
    model, feed = parse(text, W=noise(8, 8, 1, 1), G=noise(8)), {"x": noise(1, 8, 4, 4)}
    direct = parse(
        "g (float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) { c = Conv(x, W, G)  y = Relu(c) }",
        W=noise(8, 8, 1, 1),
        G=noise(8),
    )
    assert second_run(model, feed)[0].launches == second_run(direct, feed)[0].launches
    assert_matches(load(model, fp16=True).run(None, feed), model, feed, "float16")


def test_a_constant_output_is_the_callers_to_change():
    session = load(model_of("y = Hardmax(M)"))
    session.run(None, {"x": X})[0][:] = 7
    assert session.run(None, {"x": X})[0].sum() == 8 and not session.stats.cpu_nodes


@pytest.mark.parametrize(
    "work",
    [
        "r = RandomUniform<shape = [4, 8]>()",
        "r = RandomNormalLike(K)",
        "r = Dropout(K, half, yes)",
        "r = Loop(one, , K) <body = b (int64 i, bool go, float[4, 8] s) => (bool on, float[4, 8] n) {"
        " on = Identity(go)  n = RandomNormalLike(s) }>",
    ],
)
def test_what_is_random_is_drawn_in_each_run(work):
    constants = {"K": X, "half": np.float32(0.5), "yes": np.array(True), "one": np.array(1)}
    session = load(model_of(f"{work}  y = Add(x, r)", **constants))
    assert not np.array_equal(*(session.run(None, {"x": X})[0] for _ in range(2)))


def test_a_default_that_is_overridden_is_no_constant():
    model = model_of("w = Hardmax(M)  y = MatMul(x, w)", inputs=", float[8, 8] M")
    session = load(model)
    assert not session.stats.cpu_nodes
    for feed in ({"x": X, "M": noise(8, 8, seed=4)}, {"x": X}):
        assert_matches(session.run(None, feed), model, feed)
    assert session.stats.cpu_nodes == ["w"]


def test_work_that_fails_or_never_ends_stays_for_the_run(monkeypatch):
    monkeypatch.setattr(fold_at_load, "_PATIENCE_SECONDS", 0.05)
    endless = model_of(f"w = {LOOP}  y = MatMul(x, w)", turns=np.array(2**62))
    assert load(endless).stats.cpu_nodes == ["w"]
    failing = model_of("s = SequenceConstruct(M)  w = SequenceAt(s, at)  y = MatMul(x, w)", at=np.array(5))
    with pytest.raises(fusion.UsageError, match="on the CPU failed"):
        load(failing).run(None, {"x": X})


def test_the_device_does_the_work_if_onnx_runtime_is_not_there(monkeypatch):
    model = model_of("w = MatMul(M, M)  y = MatMul(x, w)")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", None)
        results = load(model).run(None, {"x": X})
    assert_matches(results, model, {"x": X})


def test_what_is_over_the_folders_budget_does_not_cross_to_a_later_piece():
    body = """wide = Expand(M, shape)  h = Hardmax(x)  p = MatMul(h, wide)
        y = ReduceMax<axes = [0], keepdims = 0>(p)"""
    stats, up, down = second_run(model_of(body, shape=np.array([4200, 8, 8])))
    assert (stats.cpu_nodes, up, down) == (["h"], X.nbytes, X.nbytes)


@pytest.mark.parametrize(
    "unknown",
    [
        "u = com.microsoft.Inverse(square)",
        'u = com.microsoft.CDist<metric = "sqeuclidean">(x, M)',
        "u = ai.onnx.ml.Scaler<scale = [2.0], offset = [1.0]>(x)",
        'u = ai.onnx.ml.Normalizer<norm = "L2">(x)',
        f"u = ai.onnx.ml.LinearRegressor<targets = 8, coefficients = {[0.5] * 64}>(x)",
        "u = ai.onnx.ml.FeatureVectorizer<inputdimensions = [8]>(x)",
        "s = SplitToSequence<keepdims = 0>(cube)  u = SequenceAt(s, one)",
        "s = SplitToSequence(cube, one)  u = SequenceAt(s, one)",
        "s = SplitToSequence<keepdims = 0>(cube, ones)  u = SequenceAt(s, one)",
    ],
)
def test_the_nodes_after_an_unknown_one_stay_on_the_device(unknown):
    model = model_of(
        f"{unknown}  p = MatMul(u, M)  y = Softmax(p)",
        inputs=", float[8, 8] square, float[2, 4, 8] cube",
        one=np.array(1),
        ones=np.array([1, 1]),
    )
    feed = {"x": X, "square": noise(8, 8), "cube": noise(2, 4, 8)}
    assert set(second_run(model, feed)[0].cpu_nodes) <= {"s", "u"}


def test_the_nodes_after_a_data_dependent_one_stay_on_the_device():
    body = """positive = Greater(x, zero)  n = NonZero(positive)  f = Cast<to = 1>(n)
        t = Transpose(f)  p = MatMul(t, N)  y = Softmax(p)"""
    stats, up, down = second_run(model_of(body, zero=np.float32(0), N=noise(2, 8)))
    found = (X > 0).sum()
    assert (stats.cpu_nodes, up, down) == (["n"], X.nbytes + found * 2 * 8, X.size + found * 8 * 4)


def test_only_what_the_cpu_reads_or_makes_crosses_the_bus():
    body = """a = MatMul(x, M)  m = ReduceMax<axes = [0]>(a)  h = Hardmax(m)
        b = Mul(a, h)  c = Add(b, x)  k = ReduceSum(c)  s = Hardmax(k)  y = Sum(a, c, x, s)"""
    model = model_of(body)
    _, up, down = second_run(model)
    assert up == down == X.nbytes + 8 * 4 + 4
    session, feeds = load(model), [{"x": noise(4, 8, seed=seed)} for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for feed, results in zip(feeds, pool.map(lambda feed: session.run(None, feed), feeds), strict=True):
            assert_matches(results, model, feed)


def test_an_input_that_the_device_only_measures_is_not_uploaded():
    text = """g (float[n, 8] x) => (float[] y) {
        s = Shape(x)  f = Cast<to = 1>(s)  h = Hardmax(x)  m = ReduceMax<keepdims = 0>(h)  y = Mul(f, m)
    }"""
    assert second_run(parse(text))[1] <= X.nbytes + 8
