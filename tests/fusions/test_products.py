"""MatMul, Gemm and ConvTranspose, and the nodes that their epilogues absorb."""

import random

import numpy as np
import pytest

import fusion
from tests.devices import Logged
from tests.runtime.operators.support import DEVICE, assert_close, build, check, noise
from tests.support import KERNEL_TOLERANCE, run_on_onnxruntime

X, W, B, Z = noise(2, 5, 24), noise(24, 16) / 4, noise(16), noise(2, 5, 16)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_linear_layer_with_its_whole_epilogue_is_one_launch(dtype):
    body = "p = MatMul(x, w) a = Add(b, p) g = Gelu(a) s = Mul(g, b) y = Add(z, s)"
    assert check(body, {"x": X, "z": Z}, {"w": W, "b": B}, dtype=dtype) == 1


def test_an_addend_that_is_computed_later_is_waited_for():
    body = "p = MatMul(x, w) q = MatMul(x, v) y = Add(p, q)"
    assert check(body, {"x": X}, {"w": W, "v": noise(24, 16, seed=1)}) == 2


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("p = MatMul(x, w) y = Add(p, b)", "y p"),
        ("p = MatMul(x, w) y = Add(p, p)", "y"),
        ("p = MatMul(x, w) y = Add(p, per_row)", "y"),
        ("p = MatMul(x, w) y = Add(p, of_higher_rank)", "y"),
    ],
)
def test_what_an_epilogue_cannot_say_stays_a_launch(body, outputs):
    constants = {"w": W, "b": B, "per_row": noise(5, 1), "of_higher_rank": noise(1, 1, 1, 16)}
    assert check(body, {"x": X}, constants, outputs=outputs) == 2


def test_batch_normalization_after_a_product_is_not_along_its_columns():
    statistics = {name: 1 + np.abs(noise(16, seed=seed)) for seed, name in enumerate("gbmv")}
    body = "p = MatMul(x, w) y = BatchNormalization(p, g, b, m, v)"
    check(body, {"x": noise(2, 16, 24)}, {"w": W, **statistics})


def test_a_batched_product_takes_a_bias_a_scale_and_a_residual():
    body = "p = MatMul(x, w) a = Add(p, b) s = Mul(a, half) y = Add(s, z)"
    assert check(body, {"x": X, "z": Z}, {"w": noise(2, 24, 16), "b": B, "half": np.float32(0.5)}) == 1


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 1, 5, 7), (2, 7, 9)),
        ((4, 1), (3, 1, 1)),
        ((7,), (2, 7, 9)),
        ((2, 5, 0), (2, 0, 9)),
        ((0, 7), (7, 9)),
    ],
)
def test_odd_products(left, right):
    check("y = MatMul(a, b)", {"a": noise(*left), "b": noise(*right)})


@pytest.mark.parametrize(
    ("attributes", "weights"),
    [
        ("strides = [2, 2]", (8, 8, 2, 2)),
        ("strides = [2, 2], pads = [1, 1, 1, 1]", (8, 8, 4, 4)),
        ("strides = [3, 2], pads = [1, 0, 2, 3], output_padding = [2, 1]", (8, 8, 3, 5)),
        ("strides = [2, 3], dilations = [3, 2], group = 2", (8, 4, 2, 3)),
        ("strides = [2, 2], group = 8", (8, 1, 4, 4)),
        ("strides = [4, 4]", (8, 8, 1, 2)),
        ('strides = [2, 2], auto_pad = "SAME_LOWER"', (8, 8, 3, 3)),
        ("strides = [2, 2], output_shape = [8, 14]", (8, 8, 3, 3)),
        ("strides = [8], pads = [4, 4]", (8, 8, 16)),
        ("pads = [2, 0, 2, 1]", (8, 8, 3, 3)),
    ],
)
def test_conv_transpose(attributes, weights):
    x = noise(2, 8, *(5, 7)[: len(weights) - 2])
    body = f"t = ConvTranspose<{attributes}>(x, w, b) y = Relu(t)"
    check(body, {"x": x}, {"w": noise(*weights), "b": noise(8)})


@pytest.mark.parametrize("c", [(16,), (5, 16)])
@pytest.mark.parametrize(
    ("alpha", "beta", "sizes"),
    [
        (1e5, 1.0, (2**-8, 1)),
        (1e-8, 1.0, (2**12, 1)),
        (1.0, 1e5, (1, 2**-10)),
        (3e-8, 2e-8, (2**8, 2**14)),
    ],
)
def test_gemm_keeps_its_factors_in_float32(alpha, beta, sizes, c):
    body = f"y = Gemm<alpha = {alpha!r}, beta = {beta!r}>(x, w, c)"
    constants = {"w": W * sizes[0], "c": noise(*c) * sizes[1]}
    assert check(body, {"x": noise(5, 24) * sizes[0]}, constants, dtype="float16") == 1


@pytest.mark.parametrize("seed", range(24))
def test_any_conv_transpose_is_one_launch_with_its_epilogue(seed):
    """With each phase's results where they belong, and an operand for each filter and for each element."""
    chance = random.Random(seed)
    rank, groups, filters = chance.choice([1, 2, 2]), chance.choice([1, 1, 2, 4]), chance.choice([1, 3, 4])

    def per_axis(low, high):
        return [chance.randint(low, high) for _ in range(rank)]

    strides, kernel = per_axis(1, 3), per_axis(1, 4)
    attributes = {
        "strides": strides,
        "dilations": per_axis(1, 2),
        "pads": per_axis(0, 2) + per_axis(0, 1),
        "output_padding": [chance.randrange(each) for each in strides],
        "group": groups,
    }
    layer = f"ConvTranspose<{', '.join(f'{name} = {each}' for name, each in attributes.items())}>(x, w, b)"
    x, count = noise(2, 2 * groups, *per_axis(4, 6)), filters * groups
    constants = {"w": noise(2 * groups, filters, *kernel), "b": noise(count), "s": noise(count, *[1] * rank)}
    [t] = run_on_onnxruntime(build(f"y = {layer}", {"x": x}, constants), {"x": x})
    feed = {"x": x, "z": noise(*t.shape)}
    model = build(f"t = {layer} a = Add(t, z) p = PRelu(a, s) y = Concat<axis = 1>(p, z)", feed, constants)

    session = fusion.InferenceSession(model, device := Logged(DEVICE), cpu_fallback=False, kernels="hip")
    assert_close(session.run(None, feed), run_on_onnxruntime(model, feed), KERNEL_TOLERANCE["float32"])
    assert [call.kernel.name for call in device.launched if call.kernel.name != "copy"] == ["gemm"]
