import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from tests.fused_models import EXAMPLE_REPOSITORY, assert_standard, fuse, fused_conv, operators
from tests.support import REPOSITORY, installed


def test_the_rescue_for_migraphx(tmp_path, capsys):
    runpy.run_path(str(REPOSITORY / "examples" / "rescue_for_migraphx.py"))["main"](tmp_path)
    first, *_, last = capsys.readouterr().out.splitlines()
    assert (first, last) == ("saved.onnx: rejected", "rescued.onnx: fine")
    assert {"FusedConv", "QuickGelu", "FusedGemm"} <= set(operators(onnx.load(tmp_path / "saved.onnx")))
    assert_standard(onnx.load(tmp_path / "rescued.onnx"))


def test_the_hook_in_the_docs_blocks_a_model_until_its_remedy_has_run(tmp_path):
    def shell(line, status=0):
        done = subprocess.run(line, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(REPOSITORY),
        "PRE_COMMIT_HOME": str(tmp_path / "cache"),
    }
    # One repository is both the hook's and the user's, and this fuse stands in for the one that it installs.
    shutil.copy(REPOSITORY / ".pre-commit-hooks.yaml", tmp_path)
    shell(
        "git init -b main && git add . && git -c user.name=t -c user.email=t@example.invalid commit -m Hook"
    )
    [example] = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/check.md").read_text(), re.DOTALL)
    config = example.replace("/path/to/fuse", str(tmp_path)) + "        language: system\n"
    (tmp_path / ".pre-commit-config.yaml").write_text(config)
    onnx.save(fused_conv(), tmp_path / "m.onnx")
    [remedy] = re.findall(r"remedy: (.*)", shell("pre-commit run --files m.onnx", status=1))
    assert "Passed" in shell(f"{remedy} && pre-commit run --files m.onnx")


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
