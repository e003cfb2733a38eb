"""An Einsum of floats is the MatMul that it spells, and fuses as one."""

import onnx
import pytest

import fusion
from fusion.errors import ModelError
from tests.fusions.support import run
from tests.runtime.operators.support import DEVICE, assert_close, build, check, noise, open_session
from tests.support import KERNEL_TOLERANCE, run_on_onnxruntime


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize(
    ("product", "weights"),
    [
        ('"bsd,dn->bsn">(x, w)', (16, 8)),
        ('"nd,...d->...n">(w, x)', (8, 16)),
        ('"bshd,hdn->bsn">(heads, w)', (2, 8, 8)),
    ],
)
def test_a_linear_layer_is_one_launch_with_its_epilogue(product, weights, fp16):
    body = f"heads = Reshape(x, split) p = Einsum<equation = {product} q = Add(p, bias) y = Relu(q)"
    constants = {"w": noise(*weights), "bias": noise(8), "split": [0, 0, 2, 8]}
    outcome = run(body, {"x": noise(2, 5, 16)}, constants, dims={"x": ["n", "s"]}, fp16=fp16)
    [layer] = (each for each in outcome.fusions if each.kind == "matmul")
    assert layer.fused and "Relu" in layer.chain
    assert outcome.launches == (["elementwise", "gemm", "elementwise"] if fp16 else ["gemm"])


def test_attention_may_be_spelled_with_it():
    body = """s = Einsum<equation = "bqhd,bkhd->bhqk">(q, k) p = Softmax(s)
        y = Einsum<equation = "bhqk,bkhd->bqhd">(p, v)"""
    feed = {name: noise(2, 9, 3, 16, seed=seed) / 2 for seed, name in enumerate("qkv")}
    assert run(body, feed, dims=dict.fromkeys(feed, ("n", "s"))).launches == ["attention"]


def test_a_length_of_one_broadcasts_along_a_sum():
    check('y = Einsum<equation = "ij,jk">(a, b)', {"a": noise(3, 1), "b": noise(4, 5)}, opset=12)


@pytest.mark.parametrize("opset", [12, 18])
def test_a_file_in_float16_has_the_matmul_and_runs_on_onnx_runtime(opset):
    feed, body = {"a": noise(2, 3, 4, 5, 6)}, 'y = Einsum<equation = "bijkl,bljm->bmki">(a, w)'
    model = build(body, {"a": ["n", 3, "j", 5, 6]}, {"w": noise(2, 6, 4, 7)}, opset=opset)
    half = fusion.optimize(model, target="gfx1102", fp16=True).model
    onnx.checker.check_model(half, full_check=True)
    assert "MatMul" in {node.op_type for node in half.graph.node}
    assert_close(run_on_onnxruntime(half, feed), run_on_onnxruntime(model, feed), KERNEL_TOLERANCE["float16"])


def test_a_product_of_two_activations_does_not_overflow_float16():
    feed = {"x": noise(4, 8) + 300}
    model = build('y = Einsum<equation = "ij,kj">(x, x)', feed)
    with fusion.InferenceSession(model, DEVICE, cpu_fallback=False, fp16=True) as session:
        assert_close(session.run(None, feed), run_on_onnxruntime(model, feed), KERNEL_TOLERANCE["float32"])


def test_a_file_keeps_it():
    model = build('y = Einsum<equation = "ij,kj">(x, x)', {"x": noise(3, 8)})
    assert [node.op_type for node in fusion.optimize(model, target="gfx1102").model.graph.node] == ["Einsum"]


@pytest.mark.parametrize(
    ("equation", "dtype", "message"),
    [
        ("ij,jk,kl", "int64", "more than two tensors of int64"),
        ("...j,jk,kl->l", "float32", "it sums the axes under its ellipsis"),
        ("ij,jk", "float32", r"does not fit operands of ranks \[2, 2, 2\]"),
        ("ij,jk,k2", "float32", "is malformed"),
        ("ij,jk,kl->m", "float32", "one that no operand has"),
    ],
)
def test_a_refusal_has_its_reason(equation, dtype, message):
    model = build('y = Einsum<equation = "ij,jk,kl">(x, x, x)', {"x": noise(2, 2).astype(dtype)})
    model.graph.node[0].attribute[0].CopyFrom(onnx.helper.make_attribute("equation", equation))
    with pytest.raises(ModelError, match=message):
        open_session(model)
