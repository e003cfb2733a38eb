"""--verify neither cries wolf nor passes blindly."""

import re

import numpy as np
import onnx_ir as ir
import pytest

import fusion
from fusion.files.interop import to_ir
from fusion.passes.inference.shapes import infer_shapes
from fusion.verify import landmarks
from fusion.verify.comparison import verify
from tests.files.models import parse, two_layers
from tests.support import installed


def optimized(proto, **options):
    return fusion.optimize(to_ir(proto), target="gfx1102", kernels="hip", **options).model


def scaled(model, name, factor):
    """`model` with a fault of a known size."""
    weight = model.graph.initializers[name]
    weight.const_value = ir.tensor((weight.const_value.numpy() * factor).astype(weight.dtype.numpy()))
    return model


def detector(head, bias, output="float[1, 1, 6, 6] y"):
    return parse(
        f"g (float[1, 8, 6, 6] x) => ({output}) {{ logit = Conv(x, w, b) {head} }}",
        w=(1, 8, 1, 1),
        b=np.float32([bias]),
    )


def test_the_first_value_that_differs_is_named():
    with pytest.raises(fusion.VerificationError, match=r"differs is 'c' \(from FusedConv node 'first'\)"):
        verify(to_ir(two_layers()), scaled(optimized(two_layers()), "w1", 1.001), {})


@pytest.mark.parametrize("faulty", [0, 127, 299])
def test_it_is_found_among_more_values_than_are_watched_at_once(faulty):
    count = 300
    assert count > landmarks.MOST_WATCHED
    steps = " ".join(f"v{index + 1} = Mul(v{index}, k{index})" for index in range(count))
    proto = parse(
        f"g (float[4] v0) => (float[4] v{count}) {{ {steps} }}",
        **{f"k{index}": np.float32(1) for index in range(count)},
    )
    faulty_model = scaled(to_ir(proto), f"k{faulty}", 2)
    infer_shapes(faulty_model)
    with pytest.raises(fusion.VerificationError, match=f"differs is 'v{faulty + 1}'"):
        verify(to_ir(proto), faulty_model, {})


@pytest.mark.parametrize(
    ("head", "bias"),
    [
        ("y = Sigmoid(logit)", -100),
        ("y = Sigmoid(logit)", 100),
        ("s = Sigmoid(logit) y = Identity(s)", 100),
        ("y = Relu(logit)", -20),
        ("y = HardSigmoid(logit)", 20),
        ("y = Softmax <axis = 1> (logit)", 0),
    ],
)
def test_a_saturated_output_hides_no_fault(head, bias):
    proto = detector(head, bias)
    assert verify(to_ir(proto), optimized(proto), {}).error < 1e-6
    with pytest.raises(fusion.VerificationError, match="differs is 'logit'"):
        verify(to_ir(proto), scaled(optimized(proto), "w", -1), {})


@pytest.mark.parametrize(
    ("head", "bias", "output", "operator"),
    [
        ("y = Sigmoid(logit)", -10, "float[1, 1, 6, 6] y", "Sigmoid"),
        ("t = Transpose(logit) y = Sigmoid(t)", -10, "float[6, 6, 1, 1] y", "Sigmoid"),
        (
            "f = Floor(logit) k = Constant <value_float = 1e6> () y = Sub(f, k)",
            1e6,
            "float[1, 1, 6, 6] y",
            "Floor",
        ),
        ("y = Cast <to = 7> (logit)", 1e6, "int64[1, 1, 6, 6] y", "Cast"),
    ],
)
def test_rounding_that_the_last_node_magnifies_is_no_fault(head, bias, output, operator):
    proto = detector(head, bias, output)
    verification = verify(to_ir(proto), scaled(optimized(proto), "b", 1 + 5e-5), {})
    assert verification.judged_before == (operator,)
    assert verification.error < verification.tolerance < verification.output_error


def test_a_fault_that_no_output_shows_is_found():
    text = "g (float[1, 8, 6, 6] x) => (y) { faint = Conv(x, w) y = Conv(faint, tiny, b) }"
    proto = parse(text, w=(8, 8, 1, 1), tiny=np.full((1, 8, 1, 1), 1e-9, np.float32), b=(1,))
    with pytest.raises(fusion.VerificationError, match="differs is 'faint'"):
        verify(to_ir(proto), scaled(optimized(proto), "w", 1.01), {})


def test_a_last_node_that_was_changed_is_not_excused():
    proto = detector("y = Softmax <axis = 2> (logit)", 0)
    with pytest.raises(fusion.VerificationError, match="differs is 'y'"):
        verify(to_ir(proto), optimized(detector("y = Softmax <axis = 3> (logit)", 0)), {})


def test_a_fault_after_a_magnifying_node_is_found():
    proto = detector("s = Sigmoid(logit) y = Pow(s, b)", 2)
    other = detector("s = Sigmoid(logit) y = Mul(s, b)", 2)
    with pytest.raises(fusion.VerificationError, match="differs is 'y'"):
        verify(to_ir(proto), optimized(other), {})


def test_a_nan_that_the_original_lacks_always_fails():
    proto = detector("y = Greater(logit, b)", 0, "bool[1, 1, 6, 6] y")
    with pytest.raises(fusion.VerificationError, match="has NaN or infinity"):
        verify(to_ir(proto), scaled(optimized(proto), "w", np.nan), {})


def test_random_operators_draw_the_same_numbers_in_both_models_and_not_as_each_other():
    text = """g (float[64] x) => (float[64] y) {
        a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, %s)
    }"""
    assert verify(to_ir(parse(text % "b")), optimized(parse(text % "b")), {}).error == 0
    with pytest.raises(fusion.VerificationError):
        verify(to_ir(parse(text % "b")), optimized(parse(text % "a")), {})


def test_float16_has_its_own_tolerance_and_an_overflow_fails():
    options = {"target": "gfx1102", "kernels": "hip", "fp16": True, "verify": True}
    verification = fusion.optimize(two_layers(), **options).report.verification
    assert 1e-5 < verification.error < verification.tolerance == 2e-2
    loud = {"x": np.full((1, 8, 6, 6), 6e4, np.float32)}
    with pytest.raises(fusion.VerificationError, match="has NaN or infinity"):
        verify(to_ir(two_layers()), optimized(two_layers(), fp16=True), loud)


def test_a_result_that_does_not_run_fails_and_an_original_that_does_not_is_an_error():
    broken = two_layers()
    broken.graph.node[2].op_type = "Bogus"
    with pytest.raises(fusion.VerificationError, match=r"but not the result: .*Bogus"):
        verify(to_ir(two_layers()), to_ir(broken), {})
    with pytest.raises(fusion.ModelError, match=r"cannot verify: .* original model: .*Bogus"):
        verify(to_ir(broken), to_ir(broken), {})


def test_another_interface_fails():
    other = to_ir(two_layers())
    other.graph.outputs[0].name = "renamed"
    with pytest.raises(fusion.VerificationError, match=r"outputs were \['y'\]"):
        verify(to_ir(two_layers()), other, {})


@pytest.mark.ci
@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("name", ["ppocr_v2_cls", "ppocr_v4_det", "ppocr_v4_rec", "ppocr_v6_det"])
def test_real_models_pass_and_fail_with_one_layer_spoiled(name, fp16):
    original = to_ir(installed("FUSE_TEST_CORPUS", "real models") / f"{name}.onnx")
    result = optimized(original, fp16=fp16)
    assert verify(original, result, {}).values_compared > 30
    layer = [node for node in result.graph if "Conv" in node.op_type][20]
    with pytest.raises(fusion.VerificationError, match=re.escape(repr(layer.outputs[0].name))):
        verify(original, scaled(result, layer.inputs[1].name, 2 if fp16 else 1.01), {})
