"""`fuse check` and `fuse unfuse`, as a user runs them."""

import json
import shlex
import shutil

import numpy as np
import onnx
import pytest

import fusion
from fusion.miopen.table_file import TableFile
from tests.fused_models import (
    EXAMPLE_REPOSITORY,
    assert_same_results,
    fuse,
    fused_conv,
    hidden_fused_nodes,
    operators,
    parse,
    save_with_onnxruntime,
)

RELU = 'activation = "Relu"'
UNDER_THE_PROVIDER = (
    ", so its parser refuses the file; ONNX Runtime's MIGraphX provider runs the node on the CPU"
)
OURS = ("--target", "gfx1030", "--kernels", "hip")
MIGRAPHX = ("--target", "gfx1030", "--runtime", "migraphx")
ORT_ROCM = ("--target", "gfx1030", "--runtime", "ort-rocm", "--table", "gfx1030.json")
MIOPEN = ("--target", "gfx1030", "--kernels", "miopen", "--table", "gfx1030.json")


@pytest.fixture(autouse=True)
def folder_with_a_table(tmp_path, monkeypatch):
    shutil.copy(EXAMPLE_REPOSITORY / "gfx1030.json", tmp_path)
    monkeypatch.chdir(tmp_path)


def findings(*arguments):
    result = fuse("check", "--json", *arguments)
    [file] = json.loads(result.stdout)["files"]
    assert result.exit_code == bool(file["findings"])
    return file["findings"]


def layer(weights, attributes=RELU, batch=1):
    """The example's table has a kernel for the weights (32, 3, 3, 3), and none for (16, 32, 1, 1)."""
    filters, channels, taps, _ = weights
    text = f"""g (float[{batch}, {channels}, 64, 64] x) => (float[{batch}, {filters}, 64, 64] y) {{
        y = com.microsoft.FusedConv <{attributes}, pads = {[taps // 2] * 4}> (x, w, b)
    }}"""
    return parse(text, w=weights, b=(filters,))


def other(call):
    return parse(f"g (float[4, 4] x) => (float[4, 4] y) {{ y = {call} }}")


def own_node():
    text = "g (float[1, 2, 5, 5] x) => (float[1, 4, 5, 5] y) { c = Conv (x, w) y = Elu (c) }"
    return fusion.optimize(parse(text, w=(4, 2, 1, 1)), target="gfx1030", kernels="hip").model


def volume():
    text = f"""g (float[1, 2, 3, 3, 3] x) => (float[1, 2, 3, 3, 3] y) {{
        y = com.microsoft.FusedConv <{RELU}> (x, w)
    }}"""
    return parse(text, w=(2, 2, 1, 1, 1))


GEMM = f"com.microsoft.FusedGemm <{RELU}> (x, x)"
CASES = {
    "3-D": (volume, OURS, "not-one-kernel", "3-D"),
    "gemm on ours": (lambda: other(GEMM), OURS, "not-one-kernel", "unfuses it at each load"),
    "gemm on ort-rocm": (lambda: other(GEMM), ORT_ROCM, "not-one-kernel", "leaves it to the CPU"),
    "gemm on migraphx": (lambda: other(GEMM), MIGRAPHX, "will-not-load", "does not have this operator"),
    "conv on migraphx": (fused_conv, MIGRAPHX, "will-not-load", "loads no fused convolution"),
    "ours on migraphx": (own_node, MIGRAPHX, "will-not-load", "loads no fused convolution"),
    "ours on ort-rocm": (own_node, ORT_ROCM, "not-one-kernel", "inlines it"),
    "functions on migraphx": (hidden_fused_nodes, MIGRAPHX, "will-not-load", "loads no fused convolution"),
    "functions on ort-rocm": (hidden_fused_nodes, ORT_ROCM, "will-not-load", "not with Tanh"),
    "no activation": (lambda: fused_conv(""), ORT_ROCM, "will-not-load", "only with Relu"),
    "z": (lambda: fused_conv(RELU, "x, w, b, z"), ORT_ROCM, "not-one-kernel", "second bias"),
    "z without bias": (lambda: fused_conv(RELU, 'x, w, "", z'), ORT_ROCM, "will-not-load", "crashes"),
    "not built": (lambda: layer((16, 32, 1, 1)), ORT_ROCM, "not-one-kernel", "did not build"),
    "not built for ours": (lambda: layer((16, 32, 1, 1)), MIOPEN, "not-one-kernel", "did not build"),
    "no row": (lambda: layer((8, 3, 3, 3)), ORT_ROCM, "cannot-tell", "fuse probe"),
    "symbolic": (lambda: layer((32, 3, 3, 3), batch="n"), ORT_ROCM, "cannot-tell", "--input-shape"),
}


@pytest.mark.parametrize(("build", "options", "verdict", "cause"), CASES.values(), ids=CASES)
def test_the_suggested_command_mends_the_finding_and_keeps_the_results(build, options, verdict, cause):
    model = build()
    onnx.save(model, "my model.onnx")
    finding = findings("my model.onnx", *options)[0]
    assert finding["verdict"] == verdict and cause in finding["cause"]
    program, *arguments = shlex.split(finding["command"])
    assert program == "fuse" and fuse(*arguments).exit_code == 0
    assert findings("my model.onnx", *options) == []
    assert_same_results("my model.onnx", model)


def test_no_command_is_offered_for_a_node_that_would_not_load_unfused_either():
    onnx.save(fused_conv(dtype="float64"), "m.onnx")
    [finding] = findings("m.onnx", *OURS)
    assert (finding["verdict"], finding["command"]) == ("will-not-load", None)


def test_a_node_that_onnxruntime_cannot_run_is_mended():
    onnx.save(fused_conv(RELU, "x, w, b, z", "float[1, 4, 1, 1]"), "m.onnx")
    [finding] = findings("m.onnx", *OURS)
    assert fuse(*shlex.split(finding["command"])[1:]).exit_code == 0
    assert findings("m.onnx", *OURS) == []
    onnx.checker.check_model("m.onnx", full_check=True)


@pytest.mark.parametrize(
    ("model", "options", "kept"),
    [
        (layer((32, 3, 3, 3)), ORT_ROCM, ["FusedConv"]),
        (layer((32, 3, 3, 3)), (*ORT_ROCM, "--fp16"), ["Cast", "Conv", "Relu", "Cast"]),
        (other("com.microsoft.QuickGelu (x)"), ORT_ROCM, ["QuickGelu"]),
        (other("com.microsoft.QuickGelu (x)"), MIGRAPHX, ["Mul", "Sigmoid", "Mul"]),
    ],
)
def test_fuse_keeps_what_the_runtime_accepts_but_nothing_for_migraphx(model, options, kept):
    onnx.save(model, "m.onnx")
    assert fuse("m.onnx", "-o", "out.onnx", *options).exit_code == 0
    assert operators(onnx.load("out.onnx")) == kept
    assert findings("out.onnx", *(each for each in options if each != "--fp16")) == []


def test_an_input_shape_lets_the_table_answer():
    onnx.save(layer((32, 3, 3, 3), batch="n"), "m.onnx")
    assert findings("m.onnx", *ORT_ROCM, "--input-shape", "x=1,3,64,64") == []
    [finding] = findings("m.onnx", *ORT_ROCM, "--input-shape", "x=2,3,64,64")
    assert finding["command"].endswith("--input-shape x=2,3,64,64")
    assert "no model has an input 'q'" in fuse("check", "m.onnx", *ORT_ROCM, "--input-shape", "q=1").stderr


def test_each_target_has_its_own_table_and_verdict(tmp_path):
    TableFile("gfx1102", {}).save(tmp_path / "empty.json")
    onnx.save(layer((32, 3, 3, 3)), "m.onnx")
    options = (*ORT_ROCM, "--target", "gfx1102", "--table", "empty.json")
    [finding] = findings("m.onnx", *options)
    assert (finding["targets"], finding["verdict"]) == (["gfx1102"], "cannot-tell")
    assert fuse(*shlex.split(finding["command"])[1:]).exit_code == 0
    assert findings("m.onnx", *options) == []
    assert "one for each target" in fuse("check", "m.onnx", *options[:-2]).stderr


@pytest.mark.parametrize(
    ("call", "options", "verdict", "advice"),
    [
        ("com.microsoft.nchwc.ReorderInput (x)", MIGRAPHX, "will-not-load", "ORT_ENABLE_BASIC"),
        ("com.microsoft.nchwc.Conv (x, x)", MIGRAPHX, "will-not-load", "ORT_ENABLE_BASIC"),
        ("com.microsoft.nchwc.Conv (x, x)", ORT_ROCM, "not-one-kernel", "ORT_ENABLE_BASIC"),
        ("com.microsoft.GroupQueryAttention (x, x)", OURS, "will-not-load", "export the model again"),
        ("com.microsoft.Inverse (x)", OURS, "not-one-kernel", "export the model again"),
        ("local.Mystery (x)", OURS, "will-not-load", "export the model again"),
        ("local.Mystery (x)", MIGRAPHX, "will-not-load", "export the model again"),
        ("local.Mystery (x)", ORT_ROCM, "cannot-tell", "export the model again"),
        ("HardSwish (x)", MIGRAPHX, "cannot-tell", "export the model again"),
    ],
)
def test_what_no_command_mends_gets_advice(call, options, verdict, advice):
    onnx.save(other(call), "m.onnx")
    [finding] = findings("m.onnx", *options)
    assert (finding["verdict"], finding["command"]) == (verdict, None)
    assert advice in finding["advice"]


def test_a_file_saved_by_onnxruntime_has_its_nodes_found_in_subgraphs_and_functions(tmp_path):
    model = parse(
        """g (float[1, 4, 5, 5] x, bool c) => (float[1, 4, 5, 5] y) {
            t = local.Block (x, w)
            [choice] y = If (c) <
                then_branch = a () => (float[1, 4, 5, 5] p) { m = Conv (t, w) p = Tanh (m) },
                else_branch = b () => (float[1, 4, 5, 5] q) { q = Neg (t) }
            >
        }
        <domain: "local", opset_import: [{imports}]>
        Block (x, w) => (y) { m = Conv (x, w) y = Relu (m) }""",
        w=(4, 4, 1, 1),
    )
    save_with_onnxruntime(model, tmp_path / "saved.onnx")
    [finding] = findings("saved.onnx", *MIGRAPHX)
    assert [node["within"] for node in finding["nodes"]] == [None, "a subgraph of If 'choice'"]
    assert "2  FusedConv" in fuse("unfuse", "saved.onnx", "-o", "plain.onnx").stdout
    assert findings("plain.onnx", *MIGRAPHX) == []
    x = np.random.default_rng(0).normal(size=(1, 4, 5, 5)).astype(np.float32)
    assert_same_results("plain.onnx", model, {"x": x, "c": np.array(True)})


def test_the_json_has_the_documented_keys():
    onnx.save(fused_conv(), "m.onnx")
    finding = {
        "verdict": "will-not-load",
        "targets": ["gfx1030"],
        "domain": "com.microsoft",
        "operator": "FusedConv",
        "cause": f"MIGraphX loads no fused convolution{UNDER_THE_PROVIDER}",
        "nodes": [{"name": "conv", "within": None}],
        "command": "fuse m.onnx -o m.onnx --target gfx1030 --runtime migraphx",
        "advice": None,
    }
    assert json.loads(fuse("check", "m.onnx", "--json", *MIGRAPHX).stdout) == {
        "version": 1,
        "ok": False,
        "runtime": "migraphx",
        "targets": ["gfx1030"],
        "files": [
            {"path": "m.onnx", "error": None, "ok": False, "findings": [finding], "fine": [], "fallbacks": []}
        ],
    }


def test_repeats_are_grouped_and_names_stay_text():
    nodes = " ".join(f"v{index + 1} = com.microsoft.FusedMatMul (v{index}, v0)" for index in range(5))
    model = parse(f"g (float[2, 2] v0) => (float[2, 2] v5) {{ {nodes} }}")
    model.graph.node[0].name = "\x1b[2J\n"
    onnx.save(model, "check")
    result = fuse("check", "check", *MIGRAPHX)
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        "check: will not load (gfx1030)",
        r"  nodes:  5 x com.microsoft::FusedMatMul: '\x1b[2J\n', 'v2', 'v3' and 2 more",
        f"  cause:  MIGraphX does not have this operator{UNDER_THE_PROVIDER}",
        "  remedy: fuse ./check -o ./check --target gfx1030 --runtime migraphx",
    ]


def test_an_unreadable_file_exits_2_and_stops_no_other(tmp_path):
    onnx.save(fused_conv(), "good.onnx")
    (tmp_path / "bad.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    result = fuse("check", "bad.onnx", "good.onnx", *OURS)
    assert result.exit_code == 2 and "bad.onnx" in result.stderr and "LFS" in result.stderr
    assert (
        result.stdout == "good.onnx: fine for the fusion runtime on gfx1030 (1 fused or non-standard node)\n"
    )
    files = json.loads(fuse("check", "bad.onnx", "good.onnx", "--json", *OURS).stdout)["files"]
    assert [(each["ok"], each["error"] is None) for each in files] == [(False, False), (True, True)]


def test_unfuse_writes_nothing_when_it_refuses(tmp_path):
    onnx.save(other("com.microsoft.nchwc.ReorderInput (x)"), "m.onnx")
    result = fuse("unfuse", "m.onnx", "-o", "out.onnx")
    assert result.exit_code == 2 and "ORT_ENABLE_BASIC" in result.stderr
    assert not (tmp_path / "out.onnx").exists()


TWO_CAUSES = """g (float[2, 2] x) => (float[2, 2] y) {
    a = Relu (x)  [first] b = Hardmax (a)  [second] c = Hardmax <axis = 0> (b)  d = Det (c)  y = Add (a, d)
}"""
ON_THE_CPU = [
    "3 nodes on the CPU; the graph runs in 3 pieces",
    "     2  Hardmax  the operator has no kernel",
    "     1  Det      the operator has no kernel",
]


def test_check_the_summary_and_the_report_count_the_nodes_on_the_cpu(tmp_path):
    onnx.save(parse(TWO_CAUSES), "m.onnx")
    result = fuse("check", "m.onnx", *OURS, "--target", "gfx942")
    assert result.exit_code == 0
    assert result.stdout.splitlines()[1:] == [f"m.onnx: {ON_THE_CPU[0]} (gfx1030, gfx942)", *ON_THE_CPU[1:]]
    summary = fuse("m.onnx", "--report", "r.json", *OURS).stdout
    assert "\n".join(ON_THE_CPU) in summary and "yes  with 3 nodes on the CPU" in summary
    reported = json.loads((tmp_path / "r.json").read_text())["fallback"]
    assert json.loads(fuse("check", "m.onnx", "--json", *OURS).stdout)["files"][0]["fallbacks"] == [reported]
    assert (reported["cpu_nodes"], reported["causes"][0]["nodes"]) == (
        ["first", "second", "d"],
        ["first", "second"],
    )


def test_a_node_on_the_cpu_fails_the_check_if_that_is_forbidden():
    model = parse(TWO_CAUSES)
    model.graph.node[3].name = "\x1b[2J"
    onnx.save(model, "m.onnx")
    onnx.save(fused_conv(), "good.onnx")
    result = fuse("check", "m.onnx", "--no-cpu-fallback", *OURS)
    assert result.exit_code == 1 and "\x1b" not in result.stdout
    assert result.stdout.splitlines()[:2] == [
        "m.onnx: leaves the GPU (gfx1030)",
        "  nodes:  2 x Hardmax: 'first', 'second'",
    ]
    assert fuse("check", "good.onnx", "--no-cpu-fallback", *OURS).exit_code == 0
    unknowable = fuse("check", "good.onnx", "--no-cpu-fallback", *MIGRAPHX)
    assert unknowable.exit_code == 2 and "only for the runtime `fusion`" in unknowable.stderr
