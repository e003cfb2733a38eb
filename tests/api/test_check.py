import onnx
import pytest

import fusion
from fusion.files.tensors import StoredTensor
from fusion.results.findings import NodeName
from tests.fused_models import fused_conv, hidden_fused_nodes, parse

RELU = 'activation = "Relu"'
CONV = f"com.microsoft.FusedConv <{RELU}>"


def check(model, **options):
    return fusion.check(model, **{"target": "gfx1102", "kernels": "hip"} | options)


def only_finding(model, **options):
    result = check(model, **options)
    [finding] = result.findings
    assert not result.ok
    return finding


def test_a_standard_model_has_nothing_to_judge():
    result = check(parse("g (float[2] x) => (float[2] y) { y = Relu (x) }"), runtime="migraphx")
    assert (result.ok, result.findings, result.fine) == (True, (), ())


def test_a_fine_node_is_listed_and_the_callers_model_is_left_alone():
    model = fused_conv(RELU, "x, w, b, z")
    before = model.SerializeToString()
    result = check(model)
    [fine] = result.fine
    assert result.ok and model.SerializeToString() == before
    assert (fine.verdict, fine.operator, fine.nodes) == ("fine", "FusedConv", (NodeName("conv"),))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (fused_conv('activation = "Bogus"'), "its activation 'Bogus' is unknown"),
        (fused_conv('activation = ""'), "its activation '' is unknown"),
        (fused_conv('activation = "Clip"'), "Clip needs activation_params [low, high]"),
        (fused_conv('activation = "LeakyRelu", activation_params = [1.0, 2.0]'), "LeakyRelu needs"),
        (fused_conv("activation = 3"), "wrong type"),
        (fused_conv('group = "two"'), "wrong type"),
        (fused_conv("strides = [1.5, 1.5]"), "wrong type"),
        (fused_conv("strides = [1]"), "its strides are [1]"),
        (fused_conv("group = 2"), "does not fit weights"),
        (fused_conv(RELU, "x"), "lacks its input or its weights"),
        (fused_conv(RELU, "x, w, b, z, z"), "too many"),
        (fused_conv(RELU, b=(3,)), "its bias has shape [3], for 4 filters"),
        (fused_conv(RELU, "x, w, b, z", "float[1, 4, 5, 6]"), "Z has shape [1, 4, 5, 6]"),
        (fused_conv(RELU, "x, w, b, z", "float[2, 4, 5, 5]"), "must have the output's, [1, 4, 5, 5]"),
        (fused_conv(RELU, "x, w, b, z", "double[1, 4, 5, 5]"), "its Z is float64"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
@pytest.mark.parametrize("runtime", ["fusion", "migraphx"])
def test_a_malformed_node_will_not_load_and_no_command_guesses_at_it(model, cause, runtime):
    finding = only_finding(model, runtime=runtime)
    assert (finding.verdict, finding.command) == ("will-not-load", None)
    assert cause in finding.cause and "export the model again" in finding.advice


@pytest.mark.parametrize(
    ("z", "verdict"),
    [
        ("float[1, 4, 1, 1]", "will-not-load"),
        ("float[5]", "will-not-load"),
        ("float[n, 4, 5, 5]", "cannot-tell"),
    ],
)
def test_z_must_provably_have_the_outputs_shape(z, verdict):
    finding = only_finding(fused_conv(RELU, "x, w, b, z", z))
    assert finding.verdict == verdict and finding.command


def test_an_input_shape_settles_z():
    assert check(fused_conv(RELU, "x, w, b, z", "float[n, 4, 5, 5]"), input_shapes={"z": (1, 4, 5, 5)}).ok


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ("", "its activation '' is unknown"),
        ('<activation = "Elu">', "Elu needs activation_alpha"),
        ('<activation = "Relu", alpha = "1">', "wrong type"),
    ],
)
def test_a_malformed_gemm_will_not_load(attributes, cause):
    model = parse(
        f"g (float[2, 2] x) => (float[2, 2] y) {{ y = com.microsoft.FusedGemm {attributes} (x, x) }}"
    )
    finding = only_finding(model)
    assert finding.verdict == "will-not-load" and cause in finding.cause


def silu():
    text = (
        "g (float[1, 2, 5, 5] x) => (float[1, 4, 5, 5] y) { c = Conv (x, w) s = Sigmoid (c) y = Mul (c, s) }"
    )
    return fusion.optimize(parse(text, w=(4, 2, 1, 1)), target="gfx1102", kernels="hip").model


def chain(*calls):
    nodes = " ".join(f"v{index + 1} = {call} (v{index}, w)" for index, call in enumerate(calls))
    return parse(
        f"""g (float[1, 4, 4, 4] v0) => (float[1, 4, 4, 4] v{len(calls)}) {{ {nodes} }}
        <domain: "local", opset_import: [{{imports}}]> Layer (x, w) => (y) {{ y = {CONV} (x, w) }}""",
        w=(4, 4, 1, 1),
    )


@pytest.mark.parametrize(
    ("model", "operator", "ending"),
    [
        (chain(*[CONV] * 10), "FusedConv", "runs the node on the CPU"),
        (chain(*[CONV] * 11), "FusedConv", "whole graph on the CPU (11 unknown nodes, past its limit of 10)"),
        (chain(*["local.Layer"] * 10), "FusedConv", "runs the node on the CPU"),
        (chain(CONV, *["local.Layer"] * 11), "FusedConv", "(12 unknown nodes, past its limit of 10)"),
        (chain("local.Layer"), "Layer", "inlines it, and leaves to the CPU only what MIGraphX lacks"),
        (chain("local.Mystery"), "Mystery", "if the CPU can execute it"),
        (fused_conv(dtype="float64"), "FusedConv", "MIGraphX loads no fused convolution"),
        (hidden_fused_nodes(), "FusedConv", "from a subgraph it may reach the parser all the same"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_under_migraphx_the_cause_says_what_onnx_runtimes_provider_does(model, operator, ending):
    [finding] = (each for each in check(model, runtime="migraphx").findings if each.operator == operator)
    assert finding.verdict == "will-not-load" and finding.cause.endswith(ending)


def test_the_provider_inlines_our_own_nodes():
    assert "provider inlines it" in only_finding(silu(), runtime="migraphx").cause


@pytest.mark.parametrize(
    "call", ["com.microsoft.nchwc.Conv", 'com.microsoft.FusedConv <activation = "Bogus">']
)
def test_no_command_is_suggested_for_a_file_that_it_would_refuse(call):
    first, second = check(chain(CONV, call), runtime="migraphx").findings
    assert (first.command, second.command) == (None, None)
    assert "'v2' first" in first.advice


def test_our_own_node_needs_its_function_and_its_format():
    model = silu()
    assert check(model).ok
    del model.functions[:]
    assert only_finding(model).cause == "the function that defines it is missing"
    [ours] = (each for each in model.opset_import if each.domain == "fusion")
    ours.version = 3
    finding = only_finding(model)
    assert (finding.verdict, finding.command) == ("cannot-tell", None)
    assert "newer release" in finding.cause


def test_our_own_node_must_agree_with_its_function():
    model = silu()
    [activation] = (each for each in model.graph.node[0].attribute if each.name == "activation")
    activation.s = b"Mish"
    assert "another function" in only_finding(model).cause
    with pytest.raises(fusion.ModelError, match="malformed"):
        fusion.unfuse(model)


def test_nodes_are_found_in_subgraphs_and_functions():
    findings = check(hidden_fused_nodes(), runtime="migraphx").findings
    assert {each.operator: each.nodes for each in findings} == {
        "FusedConv": (
            NodeName("branched", "a subgraph of If 'choice'"),
            NodeName("inner", "function 'Inner'"),
        ),
        "Outer": (NodeName("first"), NodeName("second")),
        "Double": (NodeName("third"),),
    }
    assert {each.verdict for each in findings} == {"will-not-load"}


def test_a_node_in_a_function_is_judged_for_each_call():
    model = hidden_fused_nodes()
    model.graph.node[2].attribute[0].s = b"Bogus"
    result = check(model)
    inner = NodeName("inner", "function 'Inner'")
    assert (result.findings[0].nodes, result.findings[0].verdict) == ((inner,), "will-not-load")
    assert any(inner in each.nodes for each in result.fine)


def test_a_function_that_nothing_calls_does_no_harm():
    model = hidden_fused_nodes()
    model.graph.CopyFrom(parse("g (float[2] x) => (float[2] y) { y = Relu (x) }").graph)
    result = check(model, runtime="migraphx")
    assert result.ok and result.fine[0].cause == "nothing calls the function that holds it"


def test_a_function_of_another_opset_is_not_taken_for_fine(caplog):
    model = parse(
        """g (float[2, 2] x) => (float[2, 2] y) { y = local.Old (x) }
        <domain: "local", opset_import: ["": 11, "com.microsoft": 1]>
        Old (x) => (y) { s = Softmax (x) y = com.microsoft.Gelu (s) }"""
    )
    finding = only_finding(model)
    assert (finding.verdict, finding.operator, finding.command) == ("cannot-tell", "Gelu", None)
    assert all(each.command is None for each in check(model, runtime="migraphx").findings)
    fusion.unfuse(model)
    assert "Gelu 'y' cannot be unfused: its function is written for another opset" in caplog.text


def test_targets_that_fare_alike_share_a_finding_and_a_command_that_suits_all():
    finding = only_finding(
        fused_conv(RELU, "x, w, b, z", "float[5]"), target=["gfx1102", "RX 7600", "MI300X"]
    )
    assert finding.targets == ("gfx1102", "gfx942")
    assert finding.command == "fuse unfuse MODEL -o MODEL"


def test_no_weights_are_read(tmp_path, monkeypatch):
    model = parse(
        "g (float[1, 256, 5, 5] x) => (float[1, 256, 5, 5] y) { y = com.microsoft.FusedConv (x, w, b) }",
        w=(256, 256, 1, 1),
        b=(256,),
    )
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights", size_threshold=2048)
    for reader in ("numpy", "tobytes", "__array__"):
        monkeypatch.setattr(StoredTensor, reader, lambda *_: pytest.fail("a weight was read"))
    assert len(check(tmp_path / "m.onnx").fine) == 1


@pytest.mark.parametrize("call", [check, fusion.unfuse])
@pytest.mark.parametrize("node", ["c = Constant ()", "s = Shape (x)  c = ConstantOfShape <value = 1> (s)"])
def test_a_malformed_standard_node_is_named(call, node):
    model = parse(f"g (float[2] x) => (float[2] y) {{ {node}  y = com.microsoft.BiasGelu (x, c) }}")
    with pytest.raises(fusion.ModelError, match=r"Constant\w* 'c' is malformed"):
        call(model)


def test_a_node_with_no_standard_form_is_not_said_to_be_unfused():
    text = "g (float[2, 4] x) => (float[2, 1] mean) { y, mean = LayerNormalization (x, s) }"
    finding = only_finding(parse(text, s=(4,)))
    assert (finding.cause, finding.command) == ("the fusion runtime leaves it to the CPU", None)


def test_check_and_the_report_agree_on_a_function_that_nothing_calls():
    model = parse(
        """g (float[2] x) => (float[2] y) { y = Relu (x) }
        <domain: "local", opset_import: [{imports}]> Unused (a) => (b) { b = Neg (a) }"""
    )
    result = fusion.optimize(model, target="gfx1102", runtime="migraphx")
    assert check(result.model, runtime="migraphx").ok
    assert all(each.loads for each in result.report.runtimes)
