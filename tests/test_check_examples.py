import json
import runpy
import shlex
import shutil

import onnx
import pytest

from tests.fused_models import EXAMPLE_REPOSITORY, assert_standard, fuse, operators
from tests.support import REPOSITORY, installed


def test_the_rescue_for_migraphx(tmp_path, capsys):
    runpy.run_path(str(REPOSITORY / "examples" / "rescue_for_migraphx.py"))["main"](tmp_path)
    first, *_, last = capsys.readouterr().out.splitlines()
    assert (first, last) == ("saved.onnx: rejected", "rescued.onnx: fine")
    assert {"FusedConv", "QuickGelu", "FusedGemm"} <= set(operators(onnx.load(tmp_path / "saved.onnx")))
    assert_standard(onnx.load(tmp_path / "rescued.onnx"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLE_REPOSITORY, tmp_path / "project"))
    runpy.run_path("export.py")
    return tmp_path / "project"


def test_the_repositorys_settings_and_table_decide_without_rocm(project):
    findings = json.loads(fuse("check", "detector.onnx", "--json").stdout)["files"][0]["findings"]
    assert [each["verdict"] for each in findings] == ["will-not-load", "not-one-kernel"]
    fuse(*shlex.split(findings[0]["command"])[1:])
    assert "(1 fused or non-standard node)" in fuse("check", "detector.onnx").stdout


@pytest.mark.ci
def test_the_repositorys_table_is_what_the_real_miopen_answers(project):
    def outcomes(name):
        rows = json.loads((project / name).read_text())["rows"]
        return {question: row["outcome"] for question, row in rows.items()}

    enter = installed("FUSE_TEST_MIOPEN_ROOT", "the root that .ci/miopen-root.sh builds") / "enter"
    assert fuse("probe", "detector.onnx", "-o", "fresh.json", "--via", shlex.quote(str(enter))).exit_code == 0
    assert outcomes("fresh.json") == outcomes("gfx1030.json")
