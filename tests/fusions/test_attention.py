"""Attention however it is spelled, and what only looks like it."""

import numpy as np
import pytest

import fusion
from fusion.kernels.tensor import swapped
from tests.devices import Dry, Logged
from tests.fusions import support
from tests.fusions.support import assert_same, refusal
from tests.runtime.operators.support import build, noise
from tests.support import KERNEL_TOLERANCE, run_on_onnxruntime

both_types = pytest.mark.parametrize("fp16", [False, True], ids=["float32", "float16"])
LOWEST = np.finfo(np.float32).min
QKV = {"q": noise(2, 3, 7, 16) / 2, "k": noise(2, 3, 16, 37) / 2, "v": noise(2, 3, 37, 24)}
NUMBERS = {"half": np.float32(0.5), "zero": np.float32(0), "lowest": LOWEST, "hidden": np.float32(-np.inf)}


def run(body, feed, *constants, **options):
    """A model has its keys in rows, and transposes them. So those of `feed` are given that way."""
    axes, feed = swapped(range(feed["k"].ndim)), dict(feed)
    feed["keys"] = np.ascontiguousarray(feed.pop("k").transpose(axes))
    body = f"k = Transpose<perm = {list(axes)}>(keys) {body}"
    return support.run(body, feed, *constants, **options)


def attention(scores="s = Identity(p)", weights="w = Identity(a)"):
    return f"p = MatMul(q, k) {scores} a = Softmax(s) {weights} y = MatMul(w, v)"


def launches(outcome):
    """Without the Casts of a float16 model's inputs and outputs."""
    return [each for each in outcome.launches if each != "elementwise"]


def seen(*shape):
    mask = np.random.default_rng(1).random(shape) < 0.7
    mask.reshape(-1, shape[-1])[0] = shape[-1] == 1  # a row with no key
    return mask


GUARD = "n = IsNaN(a) w = Where(n, zero, a)"
MASKS = {
    "added": ("s = Add(m, p)", noise, None),
    "added at the lowest": (
        "s = Add(p, m)",
        lambda *shape: np.where(seen(*shape), 0, LOWEST).astype("f4"),
        None,
    ),
    "added at minus infinity": (
        "s = Add(p, m)",
        lambda *it: np.where(seen(*it), 0, -np.inf).astype("f4"),
        None,
    ),
    "guarded": ("s = Where(m, p, hidden)", seen, GUARD),
    "filled": ("s = Where(m, lowest, p)", lambda *shape: ~seen(*shape), None),
    "subtracted and clamped": ("d = Sub(p, m) s = Max(d, zero)", noise, None),
}


@both_types
@pytest.mark.parametrize("shape", [(2, 1, 1, 37), (7, 37), (37,), (1, 3, 7, 37), (2, 1, 7, 1)], ids=str)
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_may_broadcast_and_hide_a_whole_row(name, shape, fp16):
    scores, make, weights = MASKS[name]
    body = attention(scores, weights or "w = Identity(a)")
    assert launches(run(body, {**QKV, "m": make(*shape)}, NUMBERS, fp16=fp16)) == ["attention"]


@pytest.mark.parametrize("keys", [1, 8, 32, 33, 200])
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_mask_of_any_length(keys, is_constant):
    feed = {"q": noise(2, 5, 8), "k": noise(2, 8, keys), "v": noise(2, keys, 8)}
    mask = {"m": noise(5, keys)}
    given = (feed, mask) if is_constant else (feed | mask,)
    assert run(attention("s = Add(p, m)"), *given).launches == ["attention"]


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(q, half) p = MatMul(s, k) a = Softmax(p) y = MatMul(a, v)",
        "s = Mul(half, q) t = Div(k, half) p = MatMul(s, t) a = Softmax(p) y = MatMul(a, v)",
        "n = Neg(half) p = MatMul(q, k) s = Div(p, n) a = Softmax(s) y = MatMul(a, v)",
        "s = Mul(k, half) t = Transpose(s) u = Transpose(t) p = MatMul(q, u) a = Softmax(p) y = MatMul(a, v)",
        attention("d = Mul(p, half) t = Tanh(d) s = Div(t, half)"),
        attention("s = Mul(p, zero)"),
    ],
)
@both_types
def test_any_scale_costs_no_launch(body, fp16):
    outcome = run(body, QKV, NUMBERS, fp16=fp16)
    assert (launches(outcome) if fp16 else outcome.launches) == ["attention"]


def test_a_scaled_query_that_others_read_is_still_computed():
    body = "s = Mul(q, half) p = MatMul(s, k) a = Softmax(p) y = MatMul(a, v)"
    assert run(body, QKV, NUMBERS, outputs="y s").launches == ["elementwise", "attention"]


@both_types
@pytest.mark.parametrize("order", [1, -1], ids=["rising", "falling"])
def test_scores_that_span_hundreds(order, fp16):
    k = np.linspace(-8, 8, 257, dtype=np.float32)[::order] * np.ones((8, 1), np.float32)
    feed = {"q": np.round(noise(20, 8) * 2), "k": k, "v": noise(257, 8)}
    assert launches(run(attention(), feed, fp16=fp16)) == ["attention"]


@pytest.mark.parametrize("weights", ["w = Identity(a)", GUARD])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_poisoned_score_spoils_its_row_alone(poison, weights):
    mask = noise(7, 37)
    mask[2, 35] = poison
    run(attention("s = Add(p, m)", weights), {**QKV, "m": mask}, NUMBERS)


def shapes(**targets):
    return {name: np.array(target) for name, target in targets.items()}


def heads(x, perm="0, 2, 1, 3"):
    return f"{x}4 = Reshape({x}, split) {x}t = Transpose<perm = [{perm}]>({x}4)"


MERGE = "o = Transpose<perm = [0, 2, 1, 3]>(o4) y = Reshape(o, merge)"
LAYOUTS = {
    "heads by strides": f"""{heads("q")} {heads("k", "0, 2, 3, 1")} {heads("v")}
        p = MatMul(qt, kt) a = Softmax(p) o4 = MatMul(a, vt) {MERGE}""",
    "heads in the batch": f"""{heads("q")} {heads("k")} {heads("v")} q3 = Reshape(qt, flat)
        k3 = Reshape(kt, flat)
        v3 = Reshape(vt, flat) k2 = Transpose<perm = [0, 2, 1]>(k3) p = MatMul(q3, k2) p4 = Reshape(p, apart)
        s4 = Add(p4, m) s = Reshape(s4, joined) a = Softmax(s) o3 = MatMul(a, v3)
        o4 = Reshape(o3, whole) {MERGE}""",
    "shared key heads": f"""{heads("q")} {heads("v")} c = Slice(vt, start, stop, axis) u = Unsqueeze(c, stop)
        e = Expand(u, twice) r = Reshape(e, whole) kt = Transpose<perm = [0, 1, 3, 2]>(r)
        p = MatMul(qt, kt) a = Softmax(p) o4 = MatMul(a, r) {MERGE}""",
    "queries dealt anew": f"""{heads("q")} {heads("k", "0, 2, 3, 1")} {heads("v")} p = MatMul(qt, kt)
        r = Reshape(p, rows) s = Add(r, by_row) b = Softmax(s) a = Reshape(b, apart)
        o4 = MatMul(a, vt) {MERGE}""",
    "batches that no strides describe": f"""{heads("q")} {heads("k", "0, 2, 3, 1")} {heads("v")}
        p = MatMul(qt, kt)
        r = Reshape(p, crosswise) s = Add(r, by_four) b = Softmax(s) a = Reshape(b, apart)
        o4 = MatMul(a, vt) {MERGE}""",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_no_copy_stands_around_it(name):
    feed = {role: noise(3, 5, 32, seed=seed) for seed, role in enumerate("qkv")}
    feed |= {"m": noise(3, 1, 5, 5), "by_row": noise(20, 5), "by_four": noise(4, 1, 5, 5)}
    constants = shapes(
        split=[3, 5, 4, 8], merge=[3, 5, 32], flat=[12, 5, 8], whole=[3, 4, 5, 8], rows=[3, 20, 5]
    )
    constants |= shapes(apart=[3, 4, 5, 5], joined=[12, 5, 5], crosswise=[4, 3, 5, 5], twice=[1, 1, 2, 1, 1])
    constants |= shapes(start=[0], stop=[2], axis=[1])
    assert support.run(LAYOUTS[name], feed, constants).launches == ["attention"]


def test_keys_that_lie_in_columns_are_laid_out_first():
    assert support.run(attention(), QKV).launches == ["copy", "attention"]


def test_a_copy_that_others_read_stays():
    feed = {role: noise(3, 5, 32, seed=seed) for seed, role in enumerate("qkv")}
    constants = shapes(split=[3, 5, 4, 8], merge=[3, 5, 32])
    outcome = support.run(LAYOUTS["heads by strides"], feed, constants, outputs="y o4")
    assert outcome.launches == ["attention", "copy"]


@pytest.mark.parametrize(
    "given",
    [
        [(7, 8), (2, 3, 8, 9), (3, 9, 8), (9,)],
        [(2, 1, 7, 8), (8, 9), (9, 8), (3, 1, 9)],
        [(1, 8), (8, 1), (9, 8), (7, 9)],
        [(0, 7, 8), (0, 8, 9), (0, 9, 8), (9,)],
        [(2, 7, 8), (2, 8, 0), (2, 0, 8), (0,)],
    ],
    ids=str,
)
def test_each_operand_broadcasts(given):
    outcome = run(
        attention("s = Add(p, m)"), {role: noise(*it) for role, it in zip("qkvm", given, strict=True)}
    )
    assert [each.fused for each in outcome.fusions if each.kind == "attention"] == [True]


@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (40, 150), (150, 40)])
@pytest.mark.parametrize(
    "scores", ["s = Where(below, p, hidden)", "s = Add(p, bias)", "s = Where(near, p, hidden)"]
)
def test_a_causal_mask(scores, queries, keys):
    below = np.tri(queries, keys, dtype=bool)
    masks = {
        "below": below,
        "bias": np.where(below, 0, -np.inf).astype("f4"),
        "near": np.tri(queries, keys, 1, bool),
    }
    feed = {"q": noise(2, queries, 8), "k": noise(2, 8, keys), "v": noise(2, keys, 8)}
    assert run(attention(scores), feed, NUMBERS | masks).launches == ["attention"]


@pytest.mark.parametrize(
    ("body", "outputs", "reason"),
    [
        ("p = MatMul(q, k) a = Softmax<axis = 2>(p) y = MatMul(a, v)", "y", "not along the last axis"),
        (attention("s = Mul(p, half)"), "y s", "its scores 's' are also an output of the graph"),
        (attention(), "y a", "its weights 'a' are also an output of the graph"),
        (attention() + " z = Relu(p)", "y z", "its scores 'p' are also read by another node"),
        (attention("s = Mul(p, p)"), "y p", "also an output"),
        (attention("t = Tanh(p) s = Add(t, p)"), "y", "read by another node"),
        (attention(weights="w = Mul(a, a)"), "y", "does not go straight to a MatMul"),
        (attention(weights="n = IsNaN(a) w = Where(n, half, a)"), "y", "does not go straight to a MatMul"),
        (
            attention(
                "t = Transpose<perm = [0, 1, 3, 2]>(k) r = Shape(p) u = Reshape(p, odd) s = Reshape(u, r)"
            ),
            "y",
            "last axis",
        ),
    ],
)
def test_what_only_looks_like_attention_is_left_alone(body, outputs, reason):
    outcome = run(body, QKV, NUMBERS | shapes(odd=[6, 37, 7]), outputs=outputs)
    assert "attention" not in outcome.launches
    assert reason in refusal(outcome, "attention")


@pytest.mark.parametrize("size", [12, 136])
def test_a_head_that_the_kernel_does_not_take(size):
    outcome = run(attention(), {"q": noise(5, size) / 4, "k": noise(size, 6), "v": noise(6, 8)})
    assert f"a head has size {size}" in refusal(outcome, "attention")


def test_a_classifier_is_not_reported():
    outcome = support.run("p = MatMul(x, w) y = Softmax(p)", {"x": noise(3, 8)}, {"w": noise(8, 5)})
    assert not [each for each in outcome.fusions if each.kind == "attention"]


def test_scores_whose_shape_is_asked_for():
    body = attention("r = Shape(p) e = Expand(m, r) s = Where(e, p, lowest)")
    dims = {"q": ["n", 3, "l", 16], "keys": ["n", 3, "m", 16], "v": ["n", 3, "m", 24], "m": ["n", 1, 1, "m"]}
    assert run(body, {**QKV, "m": seen(2, 1, 1, 37)}, NUMBERS, dims=dims).launches == ["attention"]


SYMBOLIC = {"q": ["n", "l", 16], "k": ["n", 16, "m"], "v": ["n", "m", 16]}


def test_a_new_length_compiles_nothing():
    model = build(attention("s = Add(p, b)"), {**SYMBOLIC, "b": ["m"]})
    session = fusion.InferenceSession(model, device := Logged())
    at_load = len(device.loaded)
    for n, queries, keys in ((1, 1, 1), (2, 9, 64), (1, 130, 7), (3, 20, 300)):
        feed = {
            "q": noise(n, queries, 16),
            "k": noise(n, 16, keys),
            "v": noise(n, keys, 16),
            "b": noise(keys),
        }
        assert_same(session.run(None, feed), run_on_onnxruntime(model, feed), KERNEL_TOLERANCE["float32"])
    assert len(device.loaded) == at_load


@pytest.mark.parametrize(
    "body",
    [
        attention(),
        """t = Transpose<perm = [0, 2, 1]>(k)
        y = Attention<is_causal = 1, q_num_heads = 2, kv_num_heads = 2>(q, t, v)""",
        # As Hugging Face spreads the flags of the keys over the queries.
        attention(
            "r = Shape(p) e = Expand(flags, r) c = Cast<to = 9>(e) b = Where(c, zero, lowest) s = Add(p, b)"
        ),
    ],
    ids=["plain", "causal", "padded"],
)
def test_memory_grows_as_the_length_does(body):
    def held(length):
        session = fusion.InferenceSession(build(body, {**SYMBOLIC, "flags": ["m"]}, NUMBERS, opset=23), Dry())
        sizes = {"q": (1, length, 16), "k": (1, 16, length), "v": (1, length, 16), "flags": (length,)}
        session.run(None, {role: np.zeros(shape, np.float32) for role, shape in sizes.items()})
        return session.stats.device_bytes

    assert held(4096) <= 4.1 * held(1024)
