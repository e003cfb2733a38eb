"""`fuse probe`, and the gate as `fuse` shows it."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from fusion.commands import main
from tests.miopen.support import Filters

pytestmark = pytest.mark.usefixtures("compilations")


def fuse(*arguments, status=0):
    result = CliRunner().invoke(main, [*map(str, arguments), "--target", "gfx1030"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def save_model(path, filters=8, batch=1):
    """Conv, Relu and a scale, of which MIOpen can be asked the first two."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[{batch},4,6,6] x) => (float[{batch},{filters},6,6] y) {{
            c = Conv<pads=[1,1,1,1]>(x, w)
            r = Relu(c)
            y = Mul(r, scale)
        }}""")
    weights = {"w": np.ones((filters, 4, 3, 3), "f4"), "scale": np.full((filters, 1, 1), -2, "f4")}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in weights.items())
    onnx.save(model, path)
    return path


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_the_longest_part_with_a_kernel_is_fused(tmp_path):
    model, out, report = save_model(tmp_path / "m.onnx"), tmp_path / "out.onnx", tmp_path / "report.json"
    explained = fuse(model, "-o", out, "--kernels", "miopen", "--explain", "--report", report)
    assert operators(out) == ["FusedConv", "Mul"]
    for text in (explained, report.read_text()):
        assert "DoubleFused" in text and "no scale after the activation" in text


def test_a_crash_fuses_nothing(tmp_path):
    model = save_model(tmp_path / "m.onnx", Filters.CRASHES.value)
    assert "MIOpen crashed" in fuse(model, "-o", tmp_path / "out.onnx", "--runtime", "ort-rocm")
    assert operators(tmp_path / "out.onnx") == ["Conv", "Relu", "Mul"]


def test_a_table_holds_its_models_rows_and_no_others(tmp_path, compilations, request):
    model, table, out = save_model(tmp_path / "m.onnx"), tmp_path / "table.json", tmp_path / "out.onnx"
    assert "2 rows: 2 probed" in fuse("probe", model, "-o", table)
    first = table.read_bytes()
    fuse("probe", save_model(tmp_path / "other.onnx", 6))
    assert "2 rows: 0 probed" in fuse("probe", model, "-o", table)
    assert table.read_bytes() == first and len(compilations()) == 4

    request.getfixturevalue("no_miopen")
    for options in (["--kernels", "miopen"], ["--runtime", "ort-rocm"]):
        fuse(model, "-o", out, "--table", table, *options)
        assert operators(out)[0] == "FusedConv"
    fuse(tmp_path / "other.onnx", "-o", out, "--table", table, "--kernels", "miopen")
    assert operators(out)[0] == "Conv"


def test_a_corrupt_table_writes_no_model(tmp_path):
    (tmp_path / "table.json").write_text("{")
    model, out = save_model(tmp_path / "m.onnx"), tmp_path / "out.onnx"
    assert "not a usable" in fuse(model, "-o", out, "--table", tmp_path / "table.json", status=2)
    assert not out.exists()


def test_symbolic_sizes(tmp_path):
    model, table = save_model(tmp_path / "m.onnx", batch="N"), tmp_path / "table.json"
    assert "give --input-shape" in fuse("probe", model, "-o", table)
    assert json.loads(table.read_text())["rows"] == {}
    fuse("probe", model, "-o", table, "--input-shape", "x=3,4,6,6")
    assert {key.split()[1] for key in json.loads(table.read_text())["rows"]} == {"x=3x4x6x6"}
    assert "no model has an input 'X'" in fuse("probe", model, "--input-shape", "X=3,4,6,6", status=2)


def test_a_bad_output_is_refused_before_probing(tmp_path, compilations):
    model = save_model(tmp_path / "m.onnx")
    assert "it is the model" in fuse("probe", model, "-o", model, status=2)
    assert "cannot write" in fuse("probe", model, "-o", tmp_path / "absent/table.json", status=2)
    assert not compilations()


def test_the_grid(request):
    def first_row():
        return next(line for line in fuse("probe").splitlines() if line.startswith("1x1")).split()[1:]

    assert first_row() == ["yes/yes"] * 4 + ["-/yes"] * 2 + ["yes/yes"]
    request.getfixturevalue("no_miopen")
    assert first_row() == ["?/yes"] * 7
