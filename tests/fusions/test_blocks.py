"""Conv-blocks in whole graphs, beside ONNX Runtime."""

import numpy as np
import pytest

import fusion
from fusion.fusions import blocks
from tests.devices import Logged
from tests.fusions.support import assert_same, refusal, run
from tests.runtime.operators.support import DEVICE, build
from tests.support import KERNEL_TOLERANCE, run_on_onnxruntime

RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def weights(*shape):
    return noise(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


def chains(outcome):
    return [each.chain for each in outcome.fusions if each.fused and each.kind == "conv-block"]


def computing(outcome):
    return [each for each in outcome.launches if each != "copy"]


NORM = {"G": noise(16), "B": noise(16) + 2, "M": noise(16), "V": noise(16) ** 2 + 1}
X = {"x": noise(2, 16, 7, 6)}


@pytest.mark.parametrize(
    ("before", "chain"),
    [
        ("b = BatchNormalization(x, G, B, M, V)  r = Relu(b)", "scale+shift+Relu+Conv"),
        ("r = BatchNormalization(x, G, B, M, V)", "scale+shift+Conv"),
        ("m = Mul(x, S)  b = Add(m, S)  s = Sigmoid(b)  r = Mul(b, s)", "scale+shift+SiLU+Conv"),
    ],
)
@pytest.mark.parametrize("taps", [1, 3])
def test_a_prologue_leaves_the_padding_zero(before, chain, taps):
    constants = NORM if "G" in before else {"S": noise(16, 1, 1)}
    body = f"{before}  y = Conv<pads = [1, 2, 0, 1]>(r, W)"
    outcome = run(body, X, constants | {"W": weights(8, 16, taps, taps)})
    assert chains(outcome) == [chain] and len(computing(outcome)) == 1


def test_a_prologue_whose_result_has_another_reader_stays_apart():
    body = "b = BatchNormalization(x, G, B, M, V)  r = Relu(b)  y = Conv(r, W)"
    assert not chains(run(body, X, NORM | {"W": weights(8, 16, 1, 1)}, outputs="y r"))


def test_a_dense_layer_reads_its_part_of_a_concat():
    body = """a = Conv(x, A)  c = Conv(x, A2)  j = Concat<axis = 1>(a, c)
        b = BatchNormalization(j, G, B, M, V)  r = Relu(b)  n = Conv(r, W)  y = Concat<axis = 1>(a, c, n)"""
    constants = NORM | {name: weights(8, 16, 1, 1) for name in ("A", "A2", "W")}
    outcome = run(body, X, constants)
    assert chains(outcome) == ["scale+shift+Relu+Conv"] and len(computing(outcome)) == 3


def test_a_norm_and_activation_after_a_sum_join_its_layer():
    body = "c = Conv(x, W)  s = Add(c, x)  b = BatchNormalization(s, G, B, M, V)  y = Relu(b)"
    outcome = run(body, X, NORM | {"W": weights(16, 16, 1, 1)})
    assert chains(outcome) == ["Conv+Z+scale+shift+Relu"] and computing(outcome) == ["gemm"]


@pytest.mark.parametrize("order", ["c, p", "p, c"])
@pytest.mark.parametrize("is_deeper", [False, True])
def test_a_projection_shortcut_joins_the_layer_that_it_is_added_to(order, is_deeper):
    """Z goes to the layer at the end of the longer path, which may be the 1x1 one."""
    body = f"""v = {"Neg" if is_deeper else "Identity"}(u)  c = Conv<pads = [1, 1, 1, 1]>(x, W, B)
        p = Conv<strides = [2, 2]>(v, P, C)  s = Add({order})  y = Relu(s)"""
    constants = {"W": weights(24, 16, 3, 3), "P": weights(24, 8, 1, 1), "B": noise(24), "C": noise(24)}
    outcome = run(body, X | {"u": noise(2, 8, 13, 12)}, constants)
    assert chains(outcome) == ["Conv+shortcut+bias+Relu"] and computing(outcome).count("gemm") == 1


@pytest.mark.parametrize(
    "pool",
    [
        "kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1",
        "kernel_shape = [2, 2], strides = [2, 2]",
        'kernel_shape = [3, 2], strides = [2, 1], auto_pad = "SAME_LOWER"',
    ],
)
def test_a_pool_of_negative_results_takes_nothing_from_its_padding(pool):
    constants = {"W": weights(8, 3, 3, 3), "B": np.full(8, -9, np.float32)}
    outcome = run(f"c = Conv(x, W, B)  y = MaxPool<{pool}>(c)", {"x": noise(2, 3, 24, 21)}, constants)
    assert chains(outcome) == ["Conv+bias+MaxPool"] and outcome.launches == ["halo", "copy"]


@pytest.mark.parametrize(("channels", "groups", "taps"), [(64, 16, 3), (48, 2, 3), (3, 1, 7), (3, 1, 3)])
@pytest.mark.parametrize("chip", ["gfx1102", "sm_90"])
def test_an_infinity_reaches_only_the_results_that_read_it(channels, groups, taps, chip, monkeypatch):
    """Other groups share its tile, and the taps of a picture are filled up with zeros."""
    monkeypatch.setattr("fusion.kernels.conv.gemm.variants", lambda *_: [])
    x, filters = noise(1, channels, 12, 15).astype(np.float16), 64 if groups == 16 else 48
    x[0, 1, 5, 9], x[0, 2, 11, 0] = np.inf, np.nan
    constants = {"W": weights(filters, channels // groups, taps, taps), "B": noise(filters)}
    constants = {name: each.astype(np.float16) for name, each in constants.items()}
    model = build(
        f"y = Conv<group = {groups}, strides = [1, 2], pads = [1, 1, 1, 1]>(x, W, B)", {"x": x}, constants
    )
    (expected,) = run_on_onnxruntime(model, {"x": x})
    (actual,) = fusion.InferenceSession(model, device := Logged(f"emulator:{chip}")).run(None, {"x": x})
    assert "halo" in [call.kernel.name for call in device.launched]
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    assert 0.25 < is_finite.mean() < 1
    assert_same([actual[is_finite]], [expected[is_finite]], KERNEL_TOLERANCE["float16"])


INVERTED = """e = Conv(x, E, B)  a = Relu(e)  d = Conv<group = 48, pads = [1, 1, 1, 1]>(a, D)  r = Relu(d)"""
LAYERS = {"E": weights(48, 16, 1, 1), "B": noise(48) + 1, "D": weights(48, 1, 3, 3)}


def test_the_mean_of_squeeze_and_excite_comes_from_the_layer_before():
    body = f"""{INVERTED}  m = ReduceMean(r, AXES)  h = Conv(m, H)  k = Relu(h)  g = Conv(k, K)
        s = Sigmoid(g)  y = Mul(r, s)"""
    constants = {"H": weights(4, 48, 1, 1), "K": weights(48, 4, 1, 1), "AXES": np.array([-1, 2])}
    outcome = run(body, X, LAYERS | constants)
    assert chains(outcome) == ["Conv+bias+Relu+Conv+Relu+mean"]
    assert computing(outcome) == ["separable", "excite"]


def test_a_mean_along_other_axes_stays_apart():
    outcome = run(f"{INVERTED}  y = ReduceMean(r, AXES)", X, LAYERS | {"AXES": np.array([1, 2])})
    assert computing(outcome) == ["separable", "reduce"]


def test_an_expansion_that_is_read_elsewhere_stays_apart():
    outcome = run(f"{INVERTED}  y = Conv(r, P)", X, LAYERS | {"P": weights(8, 48, 1, 1)}, outputs="y a")
    assert chains(outcome) == ["Conv+Relu+Conv"]


def test_a_layer_between_two_depthwise_ones_goes_to_one_of_them():
    body = """a = Conv<group = 16>(x, D)  b = Conv(a, P)  c = Conv<group = 16>(b, D)  y = Conv(c, P)"""
    outcome = run(body, X, {"D": weights(16, 1, 3, 3), "P": weights(16, 16, 1, 1)})
    assert computing(outcome) in (
        ["separable"] * 2,
        ["depthwise", "separable"],
        ["depthwise", "separable", "gemm"],
    )


PAIR = {"W": weights(16, 16, 1, 1), "U": weights(8, 16, 1, 1)}
RESIDUAL = "c = Conv(x, W)  s = Add(c, x)  r = Relu(s)"


@pytest.mark.parametrize(
    ("rest", "outputs", "launches"),
    [
        ("y = Conv(r, U)", "y", ["pair"]),
        ("y = Conv(r, U)", "y r", ["pair"]),
        ("n = Neg(r)  y = Conv(r, U)", "y n", ["pair", "elementwise"]),
        ("d = Conv(r, U)  y = Concat<axis = 1>(d, r)", "y", ["pair"]),
        ("d = Conv(r, W)  y = Add(d, r)", "y", ["gemm", "gemm"]),
        ("y = Conv<strides = [2, 2]>(r, U)", "y", ["gemm", "gemm"]),
    ],
)
def test_a_pair_keeps_what_others_read_between_its_layers(rest, outputs, launches):
    assert computing(run(f"{RESIDUAL}  {rest}", X, PAIR, outputs=outputs)) == launches


def test_a_pair_takes_the_norm_between_its_layers_and_keeps_what_was_before_it():
    body = "c = Conv(x, W)  s = Add(c, x)  b = BatchNormalization(s, G, B, M, V)  r = Relu(b)  y = Conv(r, U)"
    outcome = run(body, X, NORM | PAIR, outputs="y s", dims={"x": "n"})
    assert chains(outcome) == ["Conv+Z+scale+shift+Relu+Conv"] and computing(outcome) == ["pair"]


@pytest.mark.parametrize("count", [3, 4])
def test_a_layer_between_two_others_goes_to_one_pair(count):
    body = "".join(f"c{n} = Conv(r{n}, W)  r{n + 1} = Relu(c{n})  " for n in range(count)).replace("r0", "x")
    assert "pair" in computing(run(f"{body}  y = Neg(r{count})", X, PAIR))


def test_weights_that_are_fed_keep_a_pair_apart():
    outcome = run(f"{RESIDUAL}  y = Conv(r, U)", X | {"U": PAIR["U"]}, {"W": PAIR["W"]})
    assert computing(outcome) == ["gemm", "gemm"]


@pytest.mark.parametrize(
    ("shape", "is_taken"),
    [((2, 16, 1, 1), True), ((1, 16, 1, 1), False), ((2, 1, 1, 1), False), ((2, 16, 7, 1), False)],
)
def test_a_layer_takes_in_only_a_product_with_one_number_for_each_plane(shape, is_taken):
    outcome = run("m = Mul(g, x)  y = Conv(m, U)", X | {"g": noise(*shape)}, {"U": PAIR["U"]})
    assert chains(outcome) == ["Mul+Conv"] * is_taken


def test_the_layers_of_a_block_are_reported_as_its_parts():
    outcome = run(INVERTED.replace("r =", "y ="), X, LAYERS)
    assert [(each.kind, each.fused, each.reason) for each in outcome.fusions] == [
        *[("conv", False, "it is a part of the conv-block 'y'")] * 2,
        ("conv-block", True, "the block ends there"),
    ]


def test_a_block_that_would_gain_nothing_is_refused(monkeypatch):
    monkeypatch.setattr(blocks, "least_cost", lambda *_: 1.0)
    outcome = run(INVERTED.replace("r =", "y ="), X, LAYERS)
    assert "times as long as its parts" in refusal(outcome, "conv-block")
    assert computing(outcome) == ["gemm", "depthwise"]


def test_a_block_serves_any_size_with_no_compile_and_the_same_bits_each_time():
    body = f"""p = Conv<strides = [2, 2]>(picture, STEM)  x = MaxPool<kernel_shape = [2, 2]>(p)
        {INVERTED}  y = GlobalAveragePool(r)"""
    feed = {"picture": noise(1, 3, 9, 9)}
    model = build(body, feed, LAYERS | {"STEM": weights(16, 3, 3, 3)}, outputs="y r")
    for axis in (0, 2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = "nchw"[axis]
    del model.graph.value_info[:]
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    session = fusion.InferenceSession(model, device := Logged(DEVICE))
    loaded = len(device.loaded)
    for shape in ((1, 3, 5, 5), (3, 3, 9, 150), (2, 3, 70, 47)):
        feed = {"picture": noise(*shape)}
        first, second = (session.run(None, feed) for _ in range(2))
        assert_same(first, run_on_onnxruntime(model, feed), KERNEL_TOLERANCE["float32"])
        assert all(map(np.array_equal, first, second))
    assert len(device.loaded) == loaded
    assert {"halo", "separable"} <= {call.kernel.name for call in device.launched}


TURN = "Transpose<perm = [0, 3, 1, 2]>"


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize(
    "steps",
    [
        f"t = {TURN}(x)  c = Cast<to = 1>(t)  e = Sub(c, MEAN)  g = Div(e, SCALE)",
        f"c = Cast<to = 1>(x)  d = Div(c, LAST)  t = {TURN}(d)  e = Mul(t, MEAN)  g = Div(e, SCALE)",
        f"c = Cast<to = 1>(x)  e = Sub(c, LAST)  h = Div(e, SCALE)  g = {TURN}(h)",
    ],
)
def test_a_picture_is_cast_normalized_and_laid_out_in_one_pass(steps, fp16):
    known = {"MEAN": noise(3, 1, 1) + 120, "LAST": noise(3) + 120, "SCALE": np.float32(58)}
    constants = {name: each for name, each in known.items() if name in steps} | {"W": weights(16, 3, 3, 3)}
    feed = {"x": RANDOM.integers(0, 256, (1, 20, 18, 3), np.uint8)}
    outcome = run(f"{steps}  y = Conv<strides = [2, 2]>(g, W)", feed, constants, fp16=fp16)
    assert outcome.launches[:2] == ["elementwise", "halo"]
    assert [each.kind for each in outcome.fusions if each.fused] == ["pointwise"]
