import json
import subprocess
import sys

import click
import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import fusion
from fusion import pipeline
from fusion.commands import main
from fusion.commands.options import parse_input_shapes
from fusion.files.interop import to_ir
from fusion.miopen.phrasing import phrase
from fusion.miopen.portable.question import Outcome, Row
from fusion.miopen.table_file import TableFile
from fusion.targets import find_target
from tests.files.models import X, assert_refused, contents, fuse, parse, two_layers, write
from tests.support import REPOSITORY


@pytest.fixture
def model(tmp_path):
    return write(two_layers(), tmp_path / "m.onnx")


@pytest.fixture
def table(tmp_path):
    """MIOpen's answers for `two_layers`: it fuses Relu, and nothing with Z."""
    rows = {}
    for problem in pipeline.run(to_ir(two_layers()), None).candidates:
        for layout in ("NCHW", "NHWC"):
            refused = problem.epilogue.z or layout == "NHWC"
            row = (
                Row(Outcome.NO_SOLVER)
                if refused
                else Row(Outcome.SUPPORTED, solver="Wino", evidence="compiled")
            )
            rows[phrase(problem, layout).key] = row
    TableFile("gfx1102", {"version": "3.4", "identity": "0"}, rows).save(path := tmp_path / "table.json")
    return path


def lines(result):
    assert result.exit_code == 0, result.output
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_the_summary_names_our_kernels_and_apart_what_miopen_fuses(model, table):
    kernel = fusion.optimize(model, target="gfx1102", kernels="hip").report.fused[0].kernel
    printed = lines(fuse(model, "--table", table))
    assert printed[:6] == [
        "6 nodes -> 2, for gfx1102",
        "",
        "Fused 2 of 2 convolutions",
        f"1 Conv+bias+Relu ours: {kernel}",
        f"1 Conv+bias+Z+Relu ours: {kernel}",
        "MIOpen fuses 1 of these (a table of MIOpen 3.4).",
    ]
    assert any(line.startswith("migraphx no") for line in printed)
    assert printed[-1] == "Nothing was saved; give -o OUT.onnx"
    assert set(contents(model.parent)) == {"m.onnx", "table.json"}


def test_the_summary_and_explain_say_why_the_rest_was_not_fused(model, table):
    printed = lines(fuse(model, "--table", table, "--kernels", "miopen", "--explain"))
    reason = "no kernel for Conv+bias+Z+Relu: MIOpen has no solver for it"
    assert printed[printed.index("Not fused: 1") + 1] == f"1 {reason}"
    assert printed[:3] == [
        "first float32 1x8x6x6 -> 8, 3x3, Conv+bias+Relu",
        "absorbed Relu",
        "kernel MIOpen: Wino",
    ]
    assert f"not fused {reason}" in printed


def test_the_report_is_versioned_and_holds_every_decision(tmp_path, model, table):
    fuse(model, "--table", table, "--kernels", "miopen", "--verify", "--report", tmp_path / "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["format"], report["version"], report["target"]) == ("fuse-report", 1, "gfx1102")
    assert (report["nodes_before"], report["nodes_after"]) == (6, 4)
    first, second = report["convolutions"]
    assert first == {
        "node": "first",
        "fused": True,
        "chain": "Conv+bias+Relu",
        "problem": "float32 1x8x6x6 -> 8, 3x3, Conv+bias+Relu",
        "absorbed": ["Relu"],
        "provider": "miopen",
        "kernel": "Wino",
        "refused": None,
        "reason": first["reason"],
        "miopen": {"fuses": True, "solver": "Wino", "layout": "NCHW", "evidence": "compiled", "reason": None},
    }
    assert (second["fused"], second["refused"], second["miopen"]["fuses"]) == (
        False,
        "Conv+bias+Z+Relu",
        False,
    )
    assert report["verification"]["input_shapes"] == {"x": [1, 8, 6, 6]}
    documented = (REPOSITORY / "docs/cli.md").read_text()
    for entry in (report, first, first["miopen"], report["runtimes"][0], report["verification"]):
        assert [key for key in entry if f"`{key}`" not in documented] == []


@pytest.mark.parametrize(
    ("node", "loading"),
    [
        ("Neg(c)", {"fusion", "ort-rocm", "migraphx", "ort-cpu"}),
        ("Relu(c)", {"fusion", "ort-rocm", "ort-cpu"}),
        ("Elu(c)", {"fusion", "ort-rocm", "ort-cpu"}),
        ("Sigmoid(c)", {"fusion", "ort-cpu"}),
        ("Neg(c) z = com.microsoft.DynamicQuantizeMatMul(y, q, s)", {"fusion", "ort-rocm", "ort-cpu"}),
    ],
)
def test_the_runtimes_named_are_those_that_load_the_result(node, loading):
    proto = parse(
        f"g (float[1, 8, 6, 6] x) => ({'z' if 'z =' in node else 'y'}) {{ c = Conv(x, w) y = {node} }}",
        domains=', "com.microsoft": 1',
        w=(8, 8, 1, 1),
        q=np.ones((6, 6), np.int8),
        s=np.float32(1),
    )
    report = fusion.optimize(proto, target="gfx1102", kernels="hip").report
    assert {each.name for each in report.runtimes if each.loads} == loading


def test_a_disagreement_exits_1_and_writes_nothing(tmp_path):
    text = "g (float[1, 8, 6, 6] x) => (y) { c = Conv(x, w) y = Neg(c) }"
    model = write(parse(text, w=(8, 8, 1, 1)), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", X["x"] * 1e-9)  # Zero in float16.
    before = contents(tmp_path)
    flags = ["--fp16", "--verify", "--input", f"x={tmp_path / 'x.npy'}", "--report", tmp_path / "r.json"]
    result = fuse(model, "-o", model, *flags)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "the first value that differs is 'c'" in result.stderr
    assert contents(tmp_path) == before


def test_input_shape_is_written_into_the_model(tmp_path):
    proto = two_layers()
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    proto.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    lines(
        fuse(write(proto, path := tmp_path / "m.onnx"), "-o", path, "--input-shape", "x=3,8,6,6", "--verify")
    )
    assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 3


@pytest.mark.parametrize("text", ["a=b:0=1,3", "a=b:0=1x3", "a=b:0=[1, 3]", "a=b:0=(1,3,)"])
def test_a_shape_is_read_as_people_write_it(text):
    assert parse_input_shapes((text,)) == {"a=b:0": (1, 3)}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((["--input-shape", text], "positive sizes") for text in ("1,8", "x=", "x=1,-1", "x=0", "x=1.5")),
        (["--input-shape", "x=1", "--input-shape", "x=1"], "twice"),
        (["--runtime", "tensorrt"], "'tensorrt' is not one of"),
        (["--input", "x=absent.npy", "--verify"], "cannot read absent.npy"),
    ],
)
def test_a_wrong_option_is_refused(model, monkeypatch, flags, cause):
    monkeypatch.chdir(model.parent)
    assert_refused(fuse(model, *flags), cause)


def test_a_misspelled_command_gets_the_nearest(model):
    assert_refused(fuse("chek", model), "did you mean `fuse check`?")


def test_a_failure_of_the_system_is_one_line(model, monkeypatch, tmp_path):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert_refused(fuse(model), "No such file or directory")


def test_the_version_is_known_without_an_installation():
    assert lines(CliRunner().invoke(main, ["--version"])) == [f"fuse, version {fusion.__version__}"]


def test_a_name_that_the_output_cannot_encode_is_escaped(tmp_path):
    proto = two_layers()
    proto.graph.node[0].name = "\u5c42"
    flags = ["--explain", "--target", "gfx1102", "--kernels", "hip"]
    result = CliRunner(charset="cp1252").invoke(main, [str(write(proto, tmp_path / "m.onnx")), *flags])
    assert lines(result)[0].startswith(r"\u5c42 ")


def test_an_unknown_target_gets_the_nearest(model):
    assert_refused(fuse(model, target="gfx11022"), "did you mean gfx1102?")


def test_the_default_target_is_the_gpu_present(model, monkeypatch):
    monkeypatch.setattr("fusion.runtime.devices.present_target", lambda: find_target("gfx1030"))
    assert lines(CliRunner().invoke(main, [str(model), "--kernels", "hip"]))[0].endswith("for gfx1030")


def test_names_from_a_model_are_only_text(tmp_path):
    proto = two_layers()
    proto.graph.node[0].name = "\x1b[2J[bold]\nfake"
    arguments = [
        str(write(proto, tmp_path / "m.onnx")),
        "--explain",
        "--target",
        "gfx1102",
        "--kernels",
        "hip",
    ]
    printed = CliRunner().invoke(main, arguments, color=True).stdout
    assert "\x1b[2J" not in printed
    assert click.unstyle(printed).startswith(r"\x1b[2J[bold]\nfake ")


def test_the_passes_are_listed_and_can_be_skipped(model):
    assert "fuse-convs" in CliRunner().invoke(main, ["--list-passes"]).stdout
    assert lines(fuse(model, "--skip", "fuse-convs"))[0].startswith("6 nodes -> 5")


def test_the_same_input_gives_the_same_bytes_in_another_process(tmp_path, model):
    fuse(model, "-o", tmp_path / "o.onnx", "--external-data", "--report", tmp_path / "r.json")
    first = contents(tmp_path)
    flags = [
        "-o",
        "o.onnx",
        "--external-data",
        "--report",
        "r.json",
        "--target",
        "gfx1102",
        "--kernels",
        "hip",
    ]
    subprocess.run([sys.executable, REPOSITORY / "cli.py", model, *flags], cwd=tmp_path, check=True)
    assert contents(tmp_path) == first


def test_help_shows_the_main_options_and_imports_neither_onnx_nor_numpy():
    command = [sys.executable, "-X", "importtime", REPOSITORY / "cli.py", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "onnx", "onnx_ir"}
    assert all(word in process.stdout for word in ("--target", "--verify", "--fp16", "check", "doctor"))
