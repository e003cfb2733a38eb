"""The report is what runs: also for models that a session sees otherwise than the file has them."""

import random
import subprocess
import sys

import onnx
import pytest

import fusion
from fusion.fusions.registry import FUSIONS
from tests.fused_models import fuse
from tests.fusions.contract import assert_close, assert_the_report_is_what_runs, parse
from tests.support import MODEL_TOLERANCE, REPOSITORY, run_on_onnxruntime

OURS = {"target": "gfx1102", "kernels": "hip"}
EXCITE = FUSIONS["excite"].examples[0]
EVERY_KIND = REPOSITORY / "tests" / "release" / "original.onnx"


def fused(model, feed, **options):
    """The chains that are launched, once the report and the numbers have been held to a session."""
    result = fusion.optimize(model, **OURS, **options)
    results = assert_the_report_is_what_runs(result.model, result.report, feed, "emulator")
    dtype = "float16" if options.get("fp16") else "float32"
    assert_close(results, run_on_onnxruntime(model, feed), MODEL_TOLERANCE[dtype])
    return [each.chain for each in result.report.fusions if each.fused]


def entries(example, **options):
    report = fusion.optimize(parse(example)[0], **OURS | options).report
    return [(each.kind, each.fused, each.reason) for each in report.fusions]


def test_squeeze_and_excite_names_its_own_kernel():
    result = fusion.optimize(parse(EXCITE)[0], **OURS)
    assert [each.kernel for each in result.report.fused] == ["excite", "excite"]
    assert entries(EXCITE)[:2] == [("conv", False, "it is a part of the excite 'y'")] * 2
    assert {each.cause for each in fusion.check(result.model, **OURS).fine} == {"it runs on our excite"}


def test_squeeze_and_excite_that_is_too_wide_is_refused_by_the_table():
    wide = EXCITE.replace("[6", "[200").replace("24, 6,", "24, 200,")
    [(is_fused, reason)] = (each[1:] for each in entries(wide) if each[0] == "excite")
    assert not is_fused and reason.endswith("too wide for one block to compute")


@pytest.mark.parametrize("first", ["x = Identity(picture)", "x = Conv(picture, STEM)"])
def test_float16_keeps_squeeze_and_excite_whole_whichever_type_it_scales(first):
    example = EXCITE.replace("w] x,", "w] picture, float[24, 24, 1, 1] STEM,").replace("{", "{ " + first)
    chains = [each for each in fused(*parse(example), fp16=True) if each != "Conv+mean"]
    assert chains == ["Conv+bias+SiLU+Conv+HardSigmoid(0.2, 0.5)+Mul"]


def test_onnxscript_is_imported_only_for_a_gate(tmp_path):
    program = (
        f"import fusion, sys; fusion.optimize(sys.argv[1], **{OURS}); print('onnxscript' in sys.modules)"
    )
    for kind, is_imported in (("conv", False), ("excite", True)):
        onnx.save(parse(FUSIONS[kind].examples[-1])[0], tmp_path / "m.onnx")
        command = [sys.executable, "-c", program, tmp_path / "m.onnx"]
        assert subprocess.check_output(command, cwd=REPOSITORY, text=True).strip() == str(is_imported)


@pytest.mark.parametrize("fp16", [False, True])
def test_a_product_keeps_its_gelu_and_its_residual_under_a_symbolic_batch(fp16):
    assert fused(*parse(FUSIONS["matmul"].examples[0]), fp16=fp16) == ["MatMul+bias+GeluTanh+residual"]


def test_a_residual_whose_batch_has_the_same_name_may_still_broadcast():
    model, feed = parse("""(float[n, 8] x, float[n, 8] r, float[8, 8] W) => (y) {
        p = MatMul(x, W)  a = Relu(p)  y = Add(a, r) }""")
    assert fused(model, feed) == ["MatMul+Relu+residual"]
    feed["x"] = feed["x"][:1]
    results = fusion.InferenceSession(model, "emulator").run(None, feed)
    assert_close(results, run_on_onnxruntime(model, feed), MODEL_TOLERANCE["float32"])


def test_defaults_count_as_constants():
    model, feed = parse("""(float[1, 4, 5, 5] x, float[4, 4, 1, 1] W, float[4, 1, 1] S) => (y) {
        [conv] c = Conv(x, W)  s = Mul(c, S)  y = Relu(s) }""")
    model.graph.input.append(onnx.helper.make_tensor_value_info("S", onnx.TensorProto.FLOAT, [4, 1, 1]))
    assert not fusion.optimize(model, **OURS).report.fused
    assert fused(model, feed) == ["Conv+Relu"]


def test_what_is_in_a_function_counts():
    model, feed = (
        parse("""(float[2, 8] x, float[8, 8] W) => (y) { a = local.Layer(x, W)  y = local.Layer(a, W) }
        <domain: "local", opset_import: ["": 17]> Layer (x, w) => (y) { p = MatMul(x, w)  y = Tanh(p) }""")
    )
    assert fused(model, feed) == ["MatMul+Tanh"] * 2


def test_shape_arithmetic_is_no_fusion():
    example = """(float[n, 6] x) => (y) <int64[2] two = {2, 1}, int64[2] half = {1, 2}> {
        s = Shape(x)  a = Mul(s, two)  b = Div(a, half)  y = Reshape(x, b) }"""
    assert entries(example) == []


def test_a_body_is_not_launched():
    example = """(float[1, 4, 5, 5] x, float[4, 4, 1, 1] W, float limit) => (y) {
        m = ReduceMax<keepdims = 0>(x)  c = Less(m, limit)
        y = If(c) <then_branch = a () => (p) { k = Conv(x, W)  p = Relu(k) },
                   else_branch = b () => (q) { e = Exp(x)  q = Neg(e) }> }"""
    assert entries(example) == [("conv", False, "it is inside a body or a function, which runs on the CPU")]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"runtime": "migraphx", "kernels": "all"}, "MIGraphX cannot call our kernels"),
        (
            {"kernels": "miopen", "table": EVERY_KIND.with_name("table.json"), "target": "gfx1030"},
            "nothing but convolutions",
        ),
    ],
)
def test_the_table_gates_every_kind(options, reason):
    others = [each for each in fusion.optimize(EVERY_KIND, **options).report.fusions if each.kind != "conv"]
    assert {"conv-transpose", "matmul", "pointwise"} <= {each.kind for each in others}
    assert all(not each.fused and each.reason.endswith(reason) for each in others)


def test_a_skipped_pass_fuses_nothing():
    report = fusion.optimize(EVERY_KIND, skip=["fuse-at-load"], **OURS).report
    assert {each.kind for each in report.fusions} == {"conv"}


def test_the_summary_has_a_line_for_each_kind_and_explain_a_paragraph_for_each_candidate():
    options = (EVERY_KIND, "--target", "gfx1102", "--kernels", "hip")
    summary = fuse(*options).stdout.splitlines()
    for kind in ("conv-transpose", "matmul", "excite"):
        assert sum(f"1 of 1  {kind} " in line for line in summary) == 1
    assert len(summary) <= 30
    explained = fuse(*options, "--explain").stdout
    assert "head  float32 1x8 by 8x8, MatMul+bias+Tanh\n  absorbed   Add, Tanh\n" in explained


def random_example(seed):
    """Layers of every kind among elementwise nodes, which read earlier values at random."""
    chance, values, nodes = random.Random(seed), ["x"], []
    forms = [
        "Conv({0}, W, B)",
        "ConvTranspose<pads = [1, 1, 1, 1]>({0}, T)",
        "MatMul({0}, M)",
        "MatMul({0}, {1})",
        *["Add({0}, {1})", "Relu({0})", "Tanh({0})"] * 2,
        "Mul({0}, {1})",
        "Mul({0}, S)",
        "Add({0}, B)",
        "Softmax({0})",
    ]
    for index in range(12):
        name = f"[n{index}] " * chance.randint(0, 1)
        nodes.append(
            f"{name}v{index} = "
            + chance.choice(forms).format(chance.choice(values[-2:]), chance.choice(values))
        )
        values.append(f"v{index}")
    inputs = "float[n, 4, 4, 4] x, float[4, 4, 1, 1] W, float[4] B, float[4, 4, 3, 3] T"
    inputs += ", float[4, 4] M, float[4, 1, 1] S"
    return f"({inputs}) => (v11, {chance.choice(values[1:-1])}) {{ {'  '.join(nodes)} }}"


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    fused(*parse(random_example(seed)))
