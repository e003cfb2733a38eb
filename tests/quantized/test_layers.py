"""Layers of integers, in each spelling."""

import numpy as np
import pytest

import fusion
from fusion.errors import ModelError
from tests.devices import Dry
from tests.quantized.support import check, levels, model_of, run, scales
from tests.runtime.operators.support import DEVICE, noise
from tests.support import run_on_onnxruntime

DENSE = ("integer_gemm",) if DEVICE == "emulator" else ("integer_gemm", "integer_halo")
"""Another chip may choose the halo."""
SIGNS = ("uint8", "int8")
EMULATED = [
    f"emulator:{chip}" for chip in ("gfx900", "gfx1030", "gfx1102", "gfx1201", "gfx90a", "gfx942", "sm_90")
]
CHIPS = EMULATED if DEVICE == "emulator" else [DEVICE]


def random_factors(random, x_shape, weight_shape, filters):
    x_type, weight_type = random.choice(SIGNS, 2)
    zeros = levels(*[(), (filters,)][random.integers(2)], dtype=weight_type, seed=random.integers(99))
    return {
        "x": levels(*x_shape, dtype=x_type),
        "w": levels(*weight_shape, dtype=weight_type),
        "xz": levels(dtype=x_type, seed=random.integers(99)),
        "wz": zeros,
    }


def assert_exact(operator, attributes, arrays, random, zeros_shape):
    """Against floats, which hold these sums. Any operand but x may be constant, and a zero point absent."""
    absent = [name for name in ("xz", "wz") if random.random() < 0.2]
    names = ", ".join("" if name in absent else name for name in arrays).rstrip(", ")
    x_zero, zeros = (0 if name in absent else arrays[name].astype("f") for name in ("xz", "wz"))
    centred = {
        "x": arrays["x"].astype("f") - x_zero,
        "w": arrays["w"].astype("f") - np.reshape(zeros, zeros_shape),
    }
    centred = {name: each.astype("f") for name, each in centred.items()}
    [expected] = run_on_onnxruntime(model_of(f"y = {operator}{attributes}(x, w)", centred), centred)

    given = {name: each for name, each in arrays.items() if name not in absent}
    fed = {name: each for name, each in given.items() if name == "x" or random.random() < 0.3}
    constants = {name: each for name, each in given.items() if name not in fed}
    body = f"y = {operator}Integer{attributes}({names})"
    [actual] = run(model_of(body, fed, constants, symbolic=random.random() < 0.3), fed).results
    np.testing.assert_array_equal(actual, expected.astype(np.int32), strict=True)


@pytest.mark.parametrize("seed", range(24))
def test_a_random_convolution_is_exact(seed):
    random = np.random.default_rng(seed)
    rank = random.choice([1, 2, 2, 2])
    channels, filters, groups = [(3, 8, 1), (16, 32, 1), (6, 9, 3), (12, 12, 12), (5, 1, 1), (3, 16, 1)][
        seed % 6
    ]
    kernel, pads = random.integers(1, 5, rank), random.integers(0, 3, 2 * rank)
    strides = [2] * rank if seed % 6 == 5 else random.integers(1, 3, rank).tolist()
    dilations = [1] * rank if seed % 6 == 5 else random.integers(1, 3, rank).tolist()
    size = random.integers(4, 7, rank) * 2 + (seed > 20)
    arrays = random_factors(random, (2, channels, *size), (filters, channels // groups, *kernel), filters)
    attributes = f"<group = {groups}, pads = {pads.tolist()}, strides = {strides}, dilations = {dilations}>"
    assert_exact("Conv", attributes, arrays, random, (-1, *[1] * (rank + 1)))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 32), (32, 16)),
        ((2, 7, 21), (21, 5)),
        ((2, 3, 5, 13), (2, 3, 13, 6)),
        ((2, 1, 5, 32), (3, 32, 8)),
        ((4, 5), (2, 5, 3)),
        ((24,), (24, 8)),
        ((0, 16), (16, 8)),
    ],
    ids=str,
)
@pytest.mark.parametrize("seed", range(3))
def test_a_random_product_is_exact(left, right, seed):
    random = np.random.default_rng([seed, *left])
    assert_exact("MatMul", "", random_factors(random, left, right, right[-1]), random, -1)


def static_layer(channels, filters, groups=1):
    """Unsigned, since only those sums does ONNX Runtime never saturate."""
    return {
        "xs": scales(around=0.02),
        "xz": np.uint8(131),
        "w": levels(filters, channels // groups, 3, 3),
        "ws": scales(filters, around=0.003),
        "wz": np.uint8(120),
        "ys": scales(around=0.1 / groups**0.5, seed=1),
        "yz": np.uint8(77),
        "b": np.random.default_rng(0).integers(-9000, 9000, filters, np.int32),
        "s": scales(around=0.12 / groups**0.5, seed=2),
        "z": np.uint8(101),
    }


@pytest.mark.parametrize("device", CHIPS)
@pytest.mark.parametrize("groups", [1, 64])
def test_requantizing_and_a_residual_round_as_onnx_runtime_does(groups, device):
    body = f"""q = QLinearConv<pads = [1, 1, 1, 1], group = {groups}>(x, xs, xz, w, ws, wz, ys, yz, b)
        y = com.microsoft.QLinearAdd(q, ys, yz, x, xs, xz, s, z)"""
    kernels = check(body, {"x": levels(2, 64, 13, 11)}, static_layer(64, 64, groups), device=device)
    assert kernels in ([["integer_gemm"], ["integer_halo"]] if groups == 1 else [["integer_depthwise"]])


@pytest.mark.parametrize("device", CHIPS)
def test_dynamic_quantization_rounds_as_onnx_runtime_does(device):
    """Only the input's range takes a launch: each layer finds the next one's, and quantizes as it reads."""
    layer = """q{1}, s{1}, z{1} = DynamicQuantizeLinear({0})
        c{1} = ConvInteger<pads = [1, 1, 1, 1], group = {2}>(q{1}, w{1}, z{1}, wz)  f{1} = Cast<to = 1>(c{1})
        m{1} = Mul(s{1}, ws)  p{1} = Mul(f{1}, m{1})  {1} = Add(p{1}, b) """
    body = layer.format("x", "a", 1) + "r = Relu(a) " + layer.format("r", "d", 16) + layer.format("d", "y", 1)
    constants = {"wa": levels(16, 16, 3, 3), "wd": levels(16, 1, 3, 3), "wy": levels(16, 16, 3, 3, seed=1)}
    constants |= {"wz": np.uint8(125), "ws": scales(around=0.002), "b": noise(16, 1, 1)}
    kernels = check(body, {"x": noise(2, 16, 13, 11)}, constants, device=device)
    assert [each.partition("_")[0] for each in kernels] == ["find", "integer", "integer", "integer"]


@pytest.mark.parametrize("size", [0, 1e-40, 1e-30, 1e30])
def test_dynamic_quantization_takes_any_magnitude(size):
    body = "q, s, z = DynamicQuantizeLinear(x)  y = MatMulInteger(q, w, z)"
    model = model_of(
        body, feed := {"x": noise(3, 32) * np.float32(size)}, {"w": levels(32, 4)}, outputs="y s z"
    )
    for actual, wanted in zip(run(model, feed).results, run_on_onnxruntime(model, feed), strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


QDQ = """f = DequantizeLinear(x, xs, xz)  v = DequantizeLinear<axis = {axis}>(w, ws)
    c = DequantizeLinear<axis = 0>(b, bs)  p = {layer}  {rest}"""


@pytest.mark.parametrize(
    "rest",
    [
        "y = QuantizeLinear(p, ys, yz)",
        "r = Relu(p)  y = QuantizeLinear(r, ys, yz)",
        """q = QuantizeLinear(p, ys, yz)  d = DequantizeLinear(q, ys, yz)
        g = Sigmoid(d)  m = Mul(d, g)  y = QuantizeLinear(m, ys, yz)""",
        "y = QuantizeLinear(p, each, zeros)",
    ],
)
@pytest.mark.parametrize("bias_scale", [1, 3], ids=["in steps of the sums", "in others"])
def test_a_convolution_between_quantizers_is_one_kernel(rest, bias_scale):
    constants = static_layer(16, 8) | {
        "w": levels(8, 16, 3, 3, dtype="int8"),
        "yz": np.int8(-9),
        "ys": np.float32(0.06),
    }
    constants |= {"each": scales(8, around=0.1), "zeros": levels(8, span=20)}
    constants["bs"] = constants["xs"] * constants["ws"] * bias_scale
    body = QDQ.format(axis=0, layer="Conv<pads = [2, 0, 1, 1]>(f, v, c)", rest=rest)
    [kernel] = check(body, {"x": levels(2, 16, 9, 7)}, constants, steps=1)
    assert kernel in DENSE


@pytest.mark.parametrize(
    ("attributes", "axis"),
    [("", 1), ("<transB = 1>", 0), ("<transA = 1, alpha = 0.5>", 1), ("<beta = 2.0, transB = 1>", 0)],
)
def test_a_gemm_between_quantizers_is_one_kernel(attributes, axis):
    constants = static_layer(16, 16) | {"w": levels(16, 16, dtype="int8"), "ys": np.float32(0.03)}
    constants["bs"] = constants["xs"] * constants["ws"]
    body = QDQ.format(axis=axis, layer=f"Gemm{attributes}(f, v, c)", rest="y = QuantizeLinear(p, ys, yz)")
    assert check(body, {"x": levels(16, 16, seed=1)}, constants, steps=1) == ["integer_gemm"]


def test_a_bias_near_the_end_of_int32_does_not_wrap():
    constants = static_layer(16, 8) | {
        "w": levels(8, 16, 3, 3, dtype="int8"),
        "b": np.full(8, 2**31 - 9, np.int32),
    }
    constants["bs"] = constants["xs"] * constants["ws"]
    body = QDQ.format(axis=0, layer="Conv(f, v, c)", rest="y = Identity(p)")
    check(body, {"x": levels(1, 16, 5, 5)}, constants, steps=0.1)


def test_scales_that_differ_within_a_sum_leave_the_layer_in_floats():
    body = "f = DequantizeLinear(x, xs, xz)  v = DequantizeLinear<axis = 0>(w, ws)  y = MatMul(f, v)"
    constants = static_layer(16, 16) | {"w": levels(16, 16, dtype="int8")}
    assert check(body, {"x": levels(4, 16)}, constants, steps=1e-5) == ["elementwise", "gemm"]


def test_two_layers_that_meet_in_an_add_both_store_bytes():
    body = """a = QLinearConv(x, xs, xz, w, ws, wz, ys, yz, b)  c = QLinearConv(x, xs, xz, v, ws, wz, s, z)
        y = com.microsoft.QLinearAdd(a, ys, yz, c, s, z, s, yz)"""
    feed, constants = {"x": levels(1, 16, 7, 7)}, static_layer(16, 16) | {"v": levels(16, 16, 3, 3, seed=1)}
    assert [each in DENSE for each in check(body, feed, constants)] == [True, True]
    fusions = fusion.optimize(model_of(body, feed, constants), target="gfx1102", kernels="hip").report.fusions
    assert [each.chain.endswith("+Quantize") for each in fusions] == [True, True]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = MatMulInteger(x, w, rows)", "more than one zero point"),
        ("y = DequantizeLinear<axis = 5>(x, each)", "axis 5 does not fit"),
        (
            "v = DequantizeLinear(w, each)  f = Cast<to = 1>(x)  y = MatMul(f, v)",
            r"of shape \[4\] do not fit",
        ),
    ],
)
def test_a_node_beyond_the_limits_is_named(body, reason):
    constants = {"w": levels(8, 3), "rows": levels(4), "each": scales(4, around=1)}
    with pytest.raises(ModelError, match=reason):
        run(model_of(body, feed := {"x": levels(4, 8)}, constants), feed)


@pytest.mark.parametrize(("rows", "filters", "is_apart"), [(8, 32, False), (4096, 2048, True)])
def test_a_large_product_quantizes_its_input_once(rows, filters, is_apart):
    body = """q, s, z = DynamicQuantizeLinear(x)  c = MatMulInteger(q, w, z)
        f = Cast<to = 1>(c)  y = Mul(f, s)"""
    feed = {"x": np.zeros((rows, 512), np.float32)}
    model, device = model_of(body, feed, {"w": levels(512, filters)}), Dry()
    with fusion.InferenceSession(model, device) as session:
        session.run(None, feed)
    launched = [call.kernel.name for call in device.launched]
    assert launched == ["find_range", *["elementwise"] * is_apart, "integer_gemm"]
    [entry] = (it for it in fusion.optimize(model, target="gfx1102").report.fusions if it.kind == "matmul")
    assert entry.fused and ("times as long as its parts" in entry.reason) == is_apart
