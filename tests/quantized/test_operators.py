"""The quantized operators that are no layers, and quantized weights under float activations."""

import ml_dtypes
import numpy as np
import pytest

from fusion import pipeline
from fusion.capability import CapabilityTable
from fusion.files.interop import to_ir
from fusion.graph.domains import MICROSOFT_DOMAIN
from fusion.passes.quantized import operators, weights
from fusion.runtime_rules import RUNTIMES
from fusion.targets import find_target
from tests.quantized.support import check, levels, model_of, run, scales
from tests.runtime.operators.support import noise
from tests.support import relative_error, run_on_onnxruntime

EVERY_PAIR = dict(zip("xv", np.mgrid[:256, :256].astype(np.uint8), strict=True))


def parameters(dtype="uint8", seed=0):
    found = {f"s{i}": scales(around=0.02 * (1 + i), seed=3 * seed + i) for i in range(3)}
    return found | {f"z{i}": levels(dtype=dtype, seed=3 * seed + i, span=80) for i in range(3)}


@pytest.mark.parametrize("seed", range(12))
def test_every_sum_of_two_levels_rounds_as_onnx_runtime_does(seed):
    """Another order of the same arithmetic gets about one of them wrong for each two seeds."""
    check("y = com.microsoft.QLinearAdd(x, s0, z0, v, s1, z1, s2, z2)", EVERY_PAIR, parameters(seed=seed))


@pytest.mark.parametrize("operator", ["QLinearAdd", "QLinearMul"])
@pytest.mark.parametrize("other", ["v", "row", "one"])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_ties_of_two_levels_go_as_in_onnx_runtime(operator, other, dtype):
    """The first scales are those of a GELU's Erf, of its 1 and of their sum."""
    inputs = {name: each.view(dtype) for name, each in EVERY_PAIR.items()}
    constants = {"row": inputs["v"][0], "one": np.array(np.iinfo(dtype).max, dtype)}
    halves = {f"s{at}": np.float32(each / 255) for at, each in enumerate((2, 1, 2))}
    for own in (parameters(dtype) | halves, *(parameters(dtype, seed) for seed in range(3))):
        for operands in (f"x, s0, z0, {other}, s1, z1", f"{other}, s1, z1, x, s0, z0"):
            body = f"y = com.microsoft.{operator}({operands}, s2, z2)"
            assert check(body, inputs, constants | own) == ["elementwise"]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    "window",
    ["[2, 2], strides = [2, 2]", "[3, 2], pads = [1, 0, 1, 1]", "[2, 2], channels_last = 1"],
)
def test_ties_of_an_average_go_as_in_onnx_runtime(window, dtype):
    """Its quantizer gives a pool's result the scale of its input, so a quarter of them are ties."""
    body = f"y = com.microsoft.QLinearAveragePool<kernel_shape = {window}>(x, s0, z0, s0, z1)"
    check(body, {"x": levels(2, 16, 9, 8, dtype=dtype)}, parameters(dtype))


def test_a_constant_in_a_sum_of_levels_is_no_work_for_the_cpu():
    body = """k = com.microsoft.QLinearAdd(row, s0, z0, row, s1, z1, s2, z2)
        y = com.microsoft.QLinearAdd(x, s0, z0, k, s2, z2, s2, z1)"""
    assert check(body, {"x": levels(9, 40)}, parameters() | {"row": levels(40)}, steps=1) == ["elementwise"]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
@pytest.mark.parametrize("scale", [1, 0.3, 0.0173, -0.3, 1e-38, 1e36])
def test_quantizing_rounds_ties_and_saturates_as_onnx_runtime_does(scale, dtype):
    with np.errstate(over="ignore"):
        ties = np.arange(-600, 600, dtype=np.float32) / 2 * np.float32(scale)
    x = np.concatenate(
        [ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [np.inf, -np.inf]], dtype="f"
    )
    check("y = QuantizeLinear(x, s, z)", {"x": x}, {"s": np.float32(scale), "z": np.array(37, dtype)})


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    "node",
    [
        "QLinearSigmoid(x, s0, z0, fine, z1)",
        "QLinearLeakyRelu<alpha = 0.3>(x, s0, , s1, z1)",
        "QLinearGlobalAveragePool(x, s0, z0, fine, z0)",
        "QLinearGlobalAveragePool<channels_last = 1>(x, s0, z0, fine, z0)",
        "QLinearAveragePool<kernel_shape = [3, 2], pads = [1, 0, 1, 1], strides = [2, 1]>(x, s0, z0, s1, z1)",
        "QLinearConcat<axis = 1>(s0, z0, x, s0, z0, v, s1, z1)",
        "QLinearSoftmax<opset = 13, axis = 1>(x, s0, z0, fine, z1)",
        "QLinearSoftmax<opset = 12, axis = 3>(x, s0, z0, fine, z1)",
        "QLinearWhere(c, x, s0, z0, v, s1, z1, s2, z2)",
    ],
)
def test_a_companion_is_within_a_step(node, dtype):
    inputs = {
        "x": levels(2, 16, 5, 6, dtype=dtype),
        "v": levels(2, 16, 5, 6, dtype=dtype, seed=1),
        "c": noise(5, 6) > 0,
    }
    constants = parameters(dtype) | {"fine": np.float32(0.011)}
    check(f"y = com.microsoft.{node}", inputs, constants, steps=1)


@pytest.mark.parametrize(
    ("node", "steps"),
    [
        ("QGemm<transB = 1, alpha = 0.5>(x, s0, z0, w, ws, wz, b, s2, z2)", 0),
        ("QGemm(x, s0, z0, w, ws, wz, b)", 0),
        ("MatMulIntegerToFloat(x, w, s0, ws, z0, wz, shift)", 1e-5),
        ("DynamicQuantizeMatMul(f, w, ws, wz, shift)", 1e-5),
    ],
)
def test_a_product_of_microsofts_is_one_of_integers(node, steps):
    constants = parameters() | {
        "w": levels(16, 16),
        "ws": scales(16, around=0.004),
        "wz": levels(16, span=20),
    }
    constants |= {"b": np.arange(-800, 800, 100, dtype=np.int32), "shift": noise(16)}
    kernels = check(
        f"y = com.microsoft.{node}", {"x": levels(5, 16), "f": noise(5, 16)}, constants, steps=steps
    )
    assert kernels == [*["find_range"] * node.startswith("Dynamic"), "integer_gemm"]


@pytest.mark.parametrize("mask", ["", "lengths", "keys"])
def test_quantized_attention_is_a_product_of_integers_and_an_attention(mask):
    inputs = {
        "x": levels(2, 5, 32),
        "lengths": np.array([5, 3], np.int32),
        "keys": np.tri(2, 5, 2, dtype=np.int32),
    }
    constants = parameters() | {"w": levels(32, 96), "ws": scales(around=0.002), "b": noise(96)}
    body = f"y = com.microsoft.QAttention<num_heads = 2>(x, w, b, s0, ws, {mask}, z0, z1)"
    assert {"integer_gemm", "attention"} <= set(check(body, inputs, constants, steps=1e-4))


def test_quantized_embeddings_agree():
    constants = parameters() | {
        "words": levels(20, 16),
        "places": levels(9, 16),
        "gamma": levels(16),
        "beta": levels(16, seed=1),
    }
    body = """y, unread = com.microsoft.QEmbedLayerNormalization(
        x, , words, places, , gamma, beta, , s0, s1, , s2, s0, z0, z1, , z2, z0)"""
    check(body, {"x": np.arange(14, dtype=np.int32).reshape(2, 7)}, constants, steps=1e-4)


@pytest.mark.parametrize("opset", [12, 17, 21])
@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_microsofts_quantizers_run_at_any_opset(dtype, opset):
    body = "q = com.microsoft.QuantizeLinear(x, s, z)  y = com.microsoft.DequantizeLinear(q, s, z)"
    constants = {"s": np.float32(0.013), "z": np.array(99, dtype)}
    assert check(body, {"x": noise(7, 9)}, constants, opset=opset) == ["elementwise"]


def test_check_knows_each_operator_that_a_session_spells_out():
    spelled_out = {
        name for domain, name in (*operators.RULES, *weights.OPERATORS) if domain == MICROSOFT_DOMAIN
    }
    assert RUNTIMES["fusion"].runs == spelled_out


@pytest.mark.parametrize(
    ("node", "kernels"),
    [
        ("MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(f)", ["pool"]),
        ("Transpose<perm = [0, 2, 3, 1]>(f)", []),
        ("Resize(f, , twice)", ["remap"]),
        ("Concat<axis = 2>(f, f)", []),
    ],
)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_what_only_moves_data_moves_levels(node, kernels, dtype):
    body = f"f = DequantizeLinear(x, s0, z0)  m = {node}  y = QuantizeLinear(m, s0, z0)"
    constants = parameters(dtype) | {"twice": np.array([1, 1, 2, 2], "f")}
    assert check(body, {"x": levels(2, 16, 7, 6, dtype=dtype)}, constants) == kernels


def test_a_maximum_under_a_negative_scale_is_not_that_of_the_levels():
    body = "f = DequantizeLinear(x, s)  m = MaxPool<kernel_shape = [2, 2]>(f)  y = QuantizeLinear(m, s)"
    check(body, {"x": levels(1, 4, 7, 6)}, {"s": np.float32(-0.1)})


def test_only_the_rows_that_are_looked_up_are_dequantized():
    body = "table = DequantizeLinear(w, s0, z0)  y = Gather(table, x)"
    kernels = check(body, {"x": np.array([[3, 49, 0]])}, parameters() | {"w": levels(50, 16)})
    assert kernels == ["gather", "elementwise"]


WEIGHTS = {
    "per channel": ("DequantizeLinear<axis = 1>(w, s, z)", levels(32, 8), scales(8, around=0.01), levels(8)),
    "int4 in blocks": (
        "DequantizeLinear<axis = 0, block_size = 10>(w, s, z)",
        levels(32, 8, dtype="int8", span=16).astype(ml_dtypes.int4),
        scales(4, 8, around=0.1),
        levels(4, 8, dtype="int8", span=4).astype(ml_dtypes.int4),
    ),
    "float8": (
        "DequantizeLinear(w, s)",
        noise(32, 8).astype(ml_dtypes.float8_e4m3fn),
        np.float32(0.5),
        np.int8(0),
    ),
    "trained so": (
        "QuantizeLinear(w, s, z)  v2 = DequantizeLinear(v, s, z)",
        noise(32, 8),
        np.float32(0.01),
        np.int8(3),
    ),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_quantized_weights_under_float_activations_are_dequantized_at_load(name):
    nodes, *arrays = WEIGHTS[name]
    body = f"v = {nodes}  p = MatMul(x, {'v2' if 'v2' in nodes else 'v'})  y = Relu(p)"
    assert check(body, {"x": noise(5, 32)}, dict(zip("wsz", arrays, strict=True)), steps=1e-5) == ["gemm"]


@pytest.mark.parametrize("zeros", ["", "packed", "floats"])
@pytest.mark.parametrize("bits", [4, 8])
def test_weights_of_a_few_bits_are_unpacked_at_load(bits, zeros):
    if (bits, zeros) == (8, "floats"):
        zeros = ""  # which ONNX Runtime lacks
    constants = {"w": levels(8, 3, 16 * bits // 8), "s": scales(8, 3, around=0.1), "b": noise(8)}
    constants |= {"packed": levels(8, 2 if bits == 4 else 3), "floats": noise(8, 3)}
    body = (
        f"y = com.microsoft.MatMulNBits<K = 40, N = 8, bits = {bits}, block_size = 16>(x, w, s, {zeros}, , b)"
    )
    model = model_of(body, feed := {"x": noise(2, 5, 40)}, constants)
    [actual], kernels = run(model, feed)
    assert relative_error(actual, run_on_onnxruntime(model, feed)[0]) < 1e-5
    assert kernels == ["gemm"]


def test_weights_that_were_trained_with_quantizers_become_levels():
    body = """f = DequantizeLinear(x, s0, z0)  q = QuantizeLinear<axis = 0>(w, ws, wz)
        v = DequantizeLinear<axis = 0>(q, ws, wz)  t = Transpose(v)  y = MatMul(f, t)"""
    constants = parameters() | {"w": noise(8, 32), "ws": scales(8, around=0.02), "wz": np.zeros(8, np.int8)}
    model = model_of(body, feed := {"x": levels(5, 32)}, constants)
    assert check(body, feed, constants, steps=1e-4) == ["integer_gemm"]
    job = pipeline.run(
        to_ir(model),
        CapabilityTable(find_target("gfx1102"), kernels="hip"),
        pipeline.Options(for_session=True, skip=["fold-at-load"]),
    )
    assert [each.problem.integers.weights_are_known for each in job.at_load] == [True]
