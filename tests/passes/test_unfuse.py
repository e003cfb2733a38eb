import itertools
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import fusion
from fusion.algebra.elementwise import evaluate
from fusion.algebra.epilogue import ACTIVATIONS, CHANNEL_OPERANDS, Epilogue
from fusion.fusions.conv_nodes import read_conv
from fusion.fusions.nodes import write_fused
from tests.fused_models import (
    assert_same_results,
    assert_standard,
    fused_conv,
    hidden_fused_nodes,
    operators,
    parse,
    random_inputs,
    save_with_onnxruntime,
)
from tests.support import KERNEL_TOLERANCE, installed, relative_error, run_on_onnxruntime

OPSETS = (9, 10, 11, 13, 17, 18, 21)
PARAMETERS = {
    "QuickGelu": (1.702,),
    "LeakyRelu": (0.3,),
    "Clip": (-0.5, 1.5),
    "HardSigmoid": (0.3, 0.4),
    "Elu": (0.7,),
}


def one_node(call, inputs, *, rank=2, outputs="y", kind="float", **options):
    shape = ", ".join("?" * rank)
    declared = ", ".join(f"{kind}[{shape}] {name}" for name in outputs.split(", ") if name != '""')
    return parse(f"g ({inputs}) => ({declared}) {{ {outputs} = {call} }}", **options)


def assert_unfuses(model):
    plain = fusion.unfuse(model)
    assert_standard(plain)
    assert_same_results(plain, model)
    return plain


@pytest.mark.parametrize("opset", [7, *OPSETS])
@pytest.mark.parametrize(
    ("attributes", "inputs", "expected"),
    [
        ("", "x, w", ["Conv"]),
        ("", 'x, w, "", z', ["Conv", "Add"]),
        ('activation = "Relu"', "x, w, b, z", ["Conv", "Add", "Relu"]),
        ('activation = "Clip", activation_params = [-inf, 0.5]', "x, w, b", ["Conv", "Clip"]),
        ('activation = "HardSigmoid", activation_params = [0.3, 0.1]', "x, w", ["Conv", "HardSigmoid"]),
        ('activation = "HardSwish"', "x, w", ["Conv", "HardSigmoid", "Mul"]),
    ],
)
def test_fused_conv_at_each_opset(attributes, inputs, expected, opset):
    plain = assert_unfuses(fused_conv(attributes, inputs, opset=opset))
    assert operators(plain) == expected
    assert plain.graph.node[0].name == "conv"


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize(
    "call",
    [
        "com.microsoft.Gelu (x)",
        "com.microsoft.BiasGelu (x, b)",
        "com.microsoft.FastGelu (x)",
        "com.microsoft.FastGelu (x, b)",
        "com.microsoft.QuickGelu (x)",
        "com.microsoft.QuickGelu <alpha = 1.0> (x)",
        "com.microsoft.SkipLayerNormalization (x, x, b)",
        "com.microsoft.SkipLayerNormalization <epsilon = 0.5> (x, s, b, c, d)",
        "com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.5> (x, s, b, c)",
        "LayerNormalization <epsilon = 0.5> (x, b, c)",
        "LayerNormalization <axis = 1> (x, m)",
        "SimplifiedLayerNormalization <axis = -2> (x, m)",
    ],
)
def test_activations_and_normalizations_at_each_opset(call, opset):
    weights = {"b": (4,), "c": (4,), "d": (4,), "m": (3, 4), "s": (1, 3, 4)}
    model = one_node(call, "float[n, 3, 4] x", rank=3, opset=opset, **weights)
    if call.startswith("LayerNormalization") and opset >= 17:
        assert operators(fusion.unfuse(model)) == ["LayerNormalization"]
    else:
        assert_unfuses(model)


def test_gemm_fast_gelu_is_a_product_and_fast_gelu():
    options = {"inputs": "float[2, 3] x", "w": (3, 4), "b": (4,)}
    fused = one_node("com.microsoft.GemmFastGelu (x, w, b)", **options)
    spelled = one_node("com.microsoft.FastGelu (t, b)", **options)
    spelled.graph.node.insert(0, onnx.helper.make_node("MatMul", ["x", "w"], ["t"]))
    assert_same_results(fusion.unfuse(fused), spelled)


def test_the_sum_that_a_skip_normalization_gives_out_is_kept():
    call = "com.microsoft.SkipLayerNormalization (x, x, b, b, b)"
    assert_unfuses(one_node(call, "float[2, 3, 4] x", rank=3, outputs='y, "", "", total', b=(4,)))


@pytest.mark.parametrize(
    ("call", "size", "formula"),
    [
        ("FusedMatMul <alpha = 1e5> (x, x)", 2**-8, lambda x: 1e5 * x @ x),
        ("FusedMatMul <alpha = 0.125> (x, x)", 2**8, lambda x: 0.125 * x @ x),
        ("FusedMatMul <alpha = 2e-8> (x, x)", 2**12, lambda x: 2e-8 * x @ x),
        ("QuickGelu <alpha = 1e5> (x)", 2**-13, lambda x: x / (1 + np.exp(-1e5 * x))),
        (
            'FusedGemm <activation = "ScaledTanh", activation_alpha = 1e5, activation_beta = 2e-8> (x, x)',
            2**4,
            lambda x: 1e5 * np.tanh(2e-8 * x @ x),
        ),
    ],
)
def test_a_float_attribute_is_not_rounded_to_float16(call, size, formula):
    plain = fusion.unfuse(one_node(f"com.microsoft.{call}", "float16[2, 2] x", kind="float16"))
    x = np.array([[1, -0.125], [0, 1.5]]) * size
    [y] = ReferenceEvaluator(plain).run(None, {"x": x.astype(np.float16)})
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, formula(x), rtol=KERNEL_TOLERANCE["float16"], atol=2**-24)


def test_a_float16_normalization_squares_in_float32():
    model = one_node("LayerNormalization (x, b)", "float16[2, 8] x", kind="float16", dtype="float16", b=(8,))
    inputs = {"x": random_inputs(model)["x"] * np.float16(1000)}
    plain = fusion.unfuse(model)
    assert_standard(plain)
    assert operators(plain).count("Cast") == 2
    assert_same_results(plain, model, inputs)


@pytest.mark.parametrize(("opset", "inputs"), [(10, "a, b"), (10, "a, b, c"), (13, "a, b"), (21, "a, b, c")])
@pytest.mark.parametrize(
    "activation",
    [
        '"Relu"',
        '"Softsign"',
        '"LeakyRelu", activation_alpha = 0.3',
        '"ThresholdedRelu", activation_alpha = 0.3',
        '"Selu", activation_alpha = 0.3, activation_gamma = 2.0',
        '"HardSigmoid", activation_alpha = 0.3, activation_beta = 0.2',
        '"ScaledTanh", activation_alpha = 0.3, activation_beta = 0.2',
        '"ParametricSoftplus", activation_alpha = 0.3, activation_beta = 0.2',
    ],
)
def test_fused_gemm(activation, opset, inputs):
    call = (
        f"com.microsoft.FusedGemm <alpha = 0.5, beta = 2.0, transB = 1, activation = {activation}> ({inputs})"
    )
    assert_unfuses(one_node(call, "float[5, 3] a", opset=opset, b=(4, 3), c=(4,)))


@pytest.mark.parametrize("flags", list(itertools.product((0, 1), repeat=4)))
def test_fused_matmul_under_every_transposition(flags):
    attributes = "transA = {}, transB = {}, transBatchA = {}, transBatchB = {}".format(*flags)
    call = f"com.microsoft.FusedMatMul <alpha = 0.25, {attributes}> (a, b)"
    assert_unfuses(one_node(call, "float[3, 3, 3, 3] a, float[3, 3, 3, 3] b", rank=4))


def test_a_vector_is_not_transposed():
    call = "com.microsoft.FusedMatMul <transA = 1> (a, b)"
    assert operators(assert_unfuses(one_node(call, "float[3] a", rank=1, b=(3, 4)))) == ["MatMul"]


def test_types_and_ranks_are_carried_through_fused_nodes_that_declare_none():
    model = parse(
        """g (float[2, 4] x) => (float[?, ?] y) {
            a = com.microsoft.FusedGemm <activation = "Relu"> (x, w)
            b = com.microsoft.FusedMatMul <transA = 1> (a, a)
            c = LayerNormalization (b, s)
            d = com.microsoft.Gelu (c)
            y = com.microsoft.FusedMatMul <transB = 1> (d, d)
        }""",
        w=(4, 4),
        s=(4,),
    )
    assert_unfuses(model)


def every_epilogue(activation):
    for bias, z, scale, shift, residual in itertools.product((False, True), repeat=5):
        yield Epilogue(bias, z, activation, PARAMETERS.get(activation, ()), scale, shift, residual)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize(("opset", "size"), [(10, (5,)), (18, (5, 4))])
def test_every_epilogue_unfuses_to_its_formula(activation, opset, size):
    shape, taps = (2, 3, *size), (1,) * len(size)
    tensors = ", ".join(f"float{list(shape)} {name}" for name in ("x", "z", "residual"))
    channels = dict.fromkeys(CHANNEL_OPERANDS, (3,))
    source = parse(
        f"g ({tensors}) => (float{list(shape)} y) {{ y = Conv (x, weights) }}",
        opset=opset,
        weights=(3, 3, *taps),
        **channels,
    )
    model = ir.from_proto(source)
    conv, values = model.graph[0], ir.convenience.create_value_mapping(model.graph)
    epilogues = list(every_epilogue(activation))
    for index, epilogue in enumerate(epilogues):
        operands = {name: values[name] for name in ("x", "weights", *epilogue.operands)}
        node, problem = ir.node("", []), replace(read_conv(conv).problem, epilogue=epilogue)
        write_fused(node, replace(read_conv(conv), problem=problem, operands=operands), model)
        [output] = node.outputs
        output.name, output.type, output.shape = f"y{index}", values["y"].type, values["y"].shape
        model.graph.append(node)
        model.graph.outputs.append(output)

    plain = fusion.unfuse(ir.to_proto(model))
    assert_standard(plain)
    assert not plain.functions
    inputs = random_inputs(source)
    product, *results = run_on_onnxruntime(plain, inputs)
    variables = {name: values[name].const_value.numpy().reshape(3, *taps) for name in CHANNEL_OPERANDS}
    for epilogue, result in zip(epilogues, results, strict=True):
        expected = evaluate(epilogue.formula(), {**inputs, **variables, "x": product.astype(np.float64)})
        assert relative_error(result, expected) < KERNEL_TOLERANCE["float32"], str(epilogue)


def test_subgraphs_and_functions_are_unfused_and_other_functions_stay():
    model = hidden_fused_nodes()
    plain = fusion.unfuse(model)
    assert_standard(plain)
    assert [function.name for function in plain.functions] == ["Double"]
    for branch in (True, False):
        assert_same_results(plain, model, {**random_inputs(model), "c": np.array(branch)})


def test_new_constants_ask_for_no_new_input_in_ir_3():
    model = one_node("com.microsoft.Gelu (x)", "float[2, 3] x", opset=9, ir_version=3)
    assert [value.name for value in assert_unfuses(model).graph.input] == ["x"]


def test_a_model_that_imports_no_standard_opset_gains_one():
    model = fused_conv()
    del model.opset_import[0]
    assert_standard(fusion.unfuse(model))


def test_a_z_that_broadcasts_becomes_an_add_that_does():
    attributes, z = 'activation = "Relu"', "float[1, 4, 1, 1]"
    plain = fusion.unfuse(fused_conv(attributes, "x, w, b, z", z))
    inputs = random_inputs(plain)
    full = {**inputs, "z": np.broadcast_to(inputs["z"], (1, 4, 5, 5)).copy()}
    [expected] = run_on_onnxruntime(fused_conv(attributes, "x, w, b, z"), full)
    assert relative_error(run_on_onnxruntime(plain, inputs)[0], expected) < KERNEL_TOLERANCE["float32"]


def test_the_layer_normalization_that_onnx_runtime_saves_below_opset_17(tmp_path):
    text = """g (float[2, 3, 8] x) => (float[2, 3, 8] y) {
        two = Constant <value = float {2}> ()  epsilon = Constant <value = float {1e-3}> ()
        mean = ReduceMean <axes = [-1]> (x)  centred = Sub (x, mean)  squares = Pow (centred, two)
        variance = ReduceMean <axes = [-1]> (squares)  safe = Add (variance, epsilon)  deviation = Sqrt (safe)
        unit = Div (centred, deviation)  scaled = Mul (unit, gamma)  y = Add (scaled, beta)
    }"""
    saved = save_with_onnxruntime(parse(text, opset=14, gamma=(8,), beta=(8,)), tmp_path / "m.onnx")
    assert operators(saved) == ["LayerNormalization"]
    [finding] = fusion.check(saved, target="gfx1102", kernels="hip").findings
    assert (finding.operator, finding.verdict) == ("LayerNormalization", "not-one-kernel")
    assert fusion.check(assert_unfuses(saved), target="gfx1102", kernels="hip").ok


def test_a_standard_model_is_left_as_it_was():
    model = one_node("Relu (x)", "float[2, 3] x")
    assert onnx.printer.to_text(fusion.unfuse(model)) == onnx.printer.to_text(model)


@pytest.mark.parametrize(
    ("call", "opset", "reason"),
    [
        ("com.microsoft.Gelu (x)", 8, "needs Erf, which opset 8 lacks"),
        ("com.microsoft.BiasSoftmax (x, x)", 13, "fuse knows no standard operators for it"),
    ],
)
def test_what_has_no_standard_form_stays_and_is_named(call, opset, reason, caplog):
    model = one_node(call, "float[2, 3] x", opset=opset)
    assert fusion.unfuse(model).graph.node == model.graph.node
    [warning] = caplog.messages
    assert f"{operators(model)[0]} 'y'" in warning and reason in warning


def test_nchwc_is_refused_with_the_remedy():
    model = one_node("com.microsoft.nchwc.ReorderInput (x)", "float[1, 8, 2, 2] x", rank=4)
    with pytest.raises(fusion.ModelError, match=r"nchwc::ReorderInput 'y'.*ORT_ENABLE_BASIC"):
        fusion.unfuse(model)


def test_a_malformed_node_is_refused_by_name():
    with pytest.raises(fusion.ModelError, match="FusedConv 'conv' is malformed: its activation 'Bogus'"):
        fusion.unfuse(fused_conv('activation = "Bogus"'))


PP_OCR = {
    "ppocr_v2_cls": (1, 3, 48, 192),
    "ppocr_v4_rec": (1, 3, 48, 160),
    "ppocr_v4_det": (1, 3, 64, 96),
    "ppocr_v6_det": (1, 3, 64, 96),
}


@pytest.mark.ci
@pytest.mark.parametrize("author", ["fuse", "onnxruntime"])
@pytest.mark.parametrize("name", PP_OCR)
def test_real_models_survive_fusing_and_unfusing(name, author, tmp_path):
    model = onnx.load(installed("FUSE_TEST_CORPUS", "the PP-OCR models") / f"{name}.onnx")
    if name.endswith("_det"):
        # On noise a detector's last Sigmoid is zero everywhere, which would compare nothing.
        [*_, last] = (node for node in model.graph.node if node.op_type == "Sigmoid")
        last.op_type = "Identity"
    if author == "fuse":
        fused = fusion.optimize(model, target="gfx1102", kernels="hip").model
    else:
        fused = save_with_onnxruntime(model, tmp_path / "saved.onnx")
    assert not fusion.check(fused, target="gfx1102", runtime="migraphx").ok
    assert author != "fuse" or fusion.check(fused, target="gfx1102", kernels="hip").ok
    plain = fusion.unfuse(fused)
    onnx.checker.check_model(plain)
    assert {each.domain for each in plain.opset_import} == {""}
    image = np.random.default_rng(0).normal(0, 1, PP_OCR[name]).astype(np.float32)
    assert_same_results(plain, model, {model.graph.input[0].name: image})
