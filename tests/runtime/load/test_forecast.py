"""What `check` and the report say of a session is what the session does."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusion
from fusion.files.tensors import StoredTensor
from tests.runtime.mixed_graphs import SHAPE, mixed_graph
from tests.runtime.models import assert_matches, noise, parse
from tests.support import installed, run_on_onnxruntime

OURS = {"target": "gfx1102", "kernels": "hip"}
BFLOAT16_CONV = parse(
    "g (bfloat16[1, 2, 3, 3] x, bfloat16[2, 2, 1, 1] w) => (bfloat16[1, 2, 3, 3] y) { y = Conv(x, w) }",
    '"": 22',
)


def load(model, **options):
    """None if it does not."""
    try:
        return fusion.InferenceSession(model, "emulator", **options)
    except fusion.ModelError:
        return None


def assert_foreseen(fallback, session):
    assert (fallback is None) == (session is None)
    if session is not None:
        [runner] = session._runners.values()
        assert list(fallback.cpu_nodes) == session.stats.cpu_nodes
        assert fallback.pieces == max(len(runner.stages), 1)


def assert_check_foresees(model):
    result, session = fusion.check(model, cpu_fallback=False, **OURS), load(model)
    assert_foreseen(next(iter(result.fallbacks), None), session)
    verdicts = {each.verdict for each in result.findings}
    assert ("will-not-load" in verdicts) == (session is None)
    assert ("on-cpu" in verdicts) == bool(session and session.stats.cpu_nodes)
    return session


def answers(model, **options):
    return {each.name: each.loads for each in fusion.optimize(model, **OURS | options).report.runtimes}


def loads_on_onnxruntime(model):
    try:
        run_on_onnxruntime(model, {})
    except Exception as error:
        return "Required inputs" in str(error)
    return True


@pytest.mark.parametrize(
    "seed", [*range(25), *(pytest.param(it, marks=pytest.mark.ci) for it in range(25, 200))]
)
def test_on_random_graphs(seed):
    model = mixed_graph(seed)
    session = assert_check_foresees(model)
    if session and "Random" not in str(model.graph.node) and loads_on_onnxruntime(model):
        feed = {"x": noise(*SHAPE), "which": np.array(seed % 2 == 0)}
        assert_matches(session.run(None, feed), model, feed)

    skip = [(), (), ("fold-constants",), ("fold-at-load", "lift-constants"), ("fold-branches",)][seed % 5]
    result = fusion.optimize(model, fp16=seed % 7 == 0, skip=skip, **OURS)
    said = {each.name: each.loads for each in result.report.runtimes}
    assert_foreseen(result.report.fallback, load(result.model, skip=skip))
    assert said["fusion"] == (result.report.fallback is not None)
    assert said["ort-cpu"] == loads_on_onnxruntime(result.model)


@pytest.mark.ci
def test_on_the_corpus():
    paths = sorted(installed("FUSE_TEST_CORPUS", "the corpus").glob("*.onnx"))
    assert paths
    for path in paths:
        assert assert_check_foresees(path)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (BFLOAT16_CONV, "no kernel for bfloat16"),
        (parse("g (float[2] x) => (float[2] y) { y = acme.Mystery(x) }", '"": 17, "acme": 1'), "Mystery"),
        (parse("g (float[2] x) => (float[2] y) { y = Hardmax(x) }", '"": 99'), "99"),
        (parse("g (float[2] x) => (float[2] y) { y = Hardmax<sideways = 1>(x) }"), "sideways"),
        (parse("g (float[2] x, float[3] z) => (float[2] y) { y = Add(x, z) }"), "do not broadcast"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_loads_nowhere_is_said_to_load_nowhere(model, cause):
    assert load(model) is None and not loads_on_onnxruntime(model)
    [finding] = fusion.check(model, **OURS).findings
    assert finding.verdict == "will-not-load" and cause in finding.cause
    said = answers(model)
    assert said["fusion"] is said["ort-cpu"] is False and not any(said.values())
    for runtime in ("ort-rocm", "migraphx"):
        assert not fusion.check(model, runtime=runtime).ok


def test_a_type_that_cannot_reach_the_cpu_is_refused_at_load():
    model = parse("g (bfloat16[2] x) => (float[2] y) { y = Cast<to = 1>(x) }")
    [finding] = fusion.check(model, **OURS).findings
    assert load(model) is None and "'x' is bfloat16" in finding.cause


def test_an_opset_that_is_too_old_does_not_pass():
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", '"": 6')
    [finding] = fusion.check(model, **OURS).findings
    assert load(model) is None and "opset 6" in finding.cause


@pytest.mark.parametrize(
    ("text", "opsets", "expected"),
    [
        ("g (float[2] x) => (float[2] y) { y = Relu(x) }", '"": 99', (True, False, None, False)),
        ("g (float[2] x) => (float[2] y) { y = Relu(x) }", '"": 23', (True, False, True, True)),
        ("g (string[2] x) => (string[2] y) { y = Identity(x) }", '"": 17', (True, True, False, True)),
        (
            "g (float[2, 2] x) => (float[2, 2] y) { y = ai.onnx.ml.Normalizer(x) }",
            '"": 17, "ai.onnx.ml": 3',
            (True, True, False, True),
        ),
    ],
)
def test_each_runtime_has_its_own_answer(text, opsets, expected):
    model = parse(text, opsets)
    assert answers(model) == dict(zip(("fusion", "ort-rocm", "migraphx", "ort-cpu"), expected, strict=True))
    assert load(model) and loads_on_onnxruntime(model) == expected[-1]


def test_without_onnx_runtime_nothing_that_needs_it_is_promised(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    plain = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    assert fusion.check(plain, cpu_fallback=False, **OURS).ok
    assert (answers(plain)["fusion"], answers(plain)["ort-cpu"]) == (True, None)
    wide = parse("g (double[1, 2, 3] x, double[2, 2, 1] w) => (double[1, 2, 3] y) { y = Conv(x, w) }")
    [finding] = fusion.check(wide, **OURS).findings
    assert finding.verdict == "cannot-tell" and "pip install onnxruntime" in finding.advice
    usual = parse("g (float[2] x) => (float[2] y) { y = Hardmax(x) }")
    result = fusion.check(usual, **OURS)
    assert result.ok and not result.fallbacks[0].confirmed
    assert not fusion.check(usual, cpu_fallback=False, **OURS).ok
    assert answers(wide)["fusion"] is answers(usual)["fusion"] is None


def test_only_miopens_kernels_need_no_miopen_for_a_standard_model():
    model = parse(
        "g (float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) { c = Conv(x, W)  r = Relu(c)  y = Hardmax(r) }",
        W=noise(8, 8, 1, 1),
    )
    assert [each.cpu_nodes for each in fusion.check(model, kernels="miopen").fallbacks] == [("y",)]


def test_a_model_with_nodes_on_the_cpu_keeps_its_weights_on_disk(tmp_path: Path, monkeypatch):
    model = parse(
        """g (float[1, 128, 2, 2] x, bool which) => (float[4, 128] y) <int64[2] rows = {4, 128}> {
            c = Conv(x, W)  n = BatchNormalization(c, G, G, G, G)  r = Reshape(n, rows)
            t = Transpose(A)  q = MatMul(r, t)  k = MatMul(r, B)
            h = Hardmax(C)  v = MatMul(r, h)
            s = Sum(q, k, v)
            y = If(which) <
                then_branch = t () => (float[4, 128] p) { p = MatMul(s, D) },
                else_branch = e () => (float[4, 128] o) { o = MatMul(s, E) }
            >
        }""",
        W=noise(128, 128, 1, 1),
        G=abs(noise(128)),
        **{name: noise(128, 128, seed=seed) for seed, name in enumerate("ABCD")},
    )
    model.graph.node[-1].attribute[1].g.initializer.append(onnx.numpy_helper.from_array(noise(128, 128), "E"))
    onnx.save(model, tmp_path / "m.onnx")
    with monkeypatch.context() as patch:
        for reader in ("numpy", "tobytes", "__array__"):
            patch.setattr(StoredTensor, reader, lambda *_: pytest.fail("a weight was read"))
        [fallback] = fusion.check(tmp_path / "m.onnx", **OURS).fallbacks
    assert fallback.cpu_nodes == ("y",)
    session = load(tmp_path / "m.onnx")
    assert_foreseen(fallback, session)
    feed = {"x": noise(1, 128, 2, 2), "which": np.array(False)}
    assert_matches(session.run(None, feed), model, feed)
