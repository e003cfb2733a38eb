import json
import shlex
from pathlib import Path

import onnx
import pytest

from fusion.commands.settings import Settings, find_settings
from fusion.errors import UsageError
from fusion.miopen.table_file import TableFile
from tests.fused_models import fuse, fused_conv, operators, parse

PLAIN = '[tool.fuse]\ntarget = "gfx1102"\nruntime = "ort-rocm"\ntable = "tables/t.json"\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    onnx.save(fused_conv(), tmp_path / "m.onnx")
    monkeypatch.chdir(tmp_path)


def write(text, folder="."):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "pyproject.toml").write_bytes(text if isinstance(text, bytes) else text.encode())


def checked(*arguments):
    return json.loads(fuse("check", "m.onnx", "--json", *arguments).stdout)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.encode("utf-16"),
        f"# café\n{PLAIN}".encode("cp1252"),
        PLAIN.replace("gfx1102", "GFX1102").replace("ort-rocm", " ORT-ROCm"),
        PLAIN.replace('"gfx1102"', '["RX 7600"]'),
        PLAIN.replace('"tables/t.json"', r"'tables\t.json'"),
    ],
)
def test_the_file_is_read_as_people_save_it(text):
    write(text)
    assert find_settings(Path.cwd()) == Settings(("gfx1102",), "ort-rocm", None, (Path("tables/t.json"),))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[tool.fuse]\ntraget = "gfx1102"', "unknown key 'traget' in .tool.fuse.; did you mean target"),
        ('[tool.fuse]\nruntime = "migrafx"', "did you mean migraphx"),
        ("[tool.fuse]\nkernels = true", "expected one of all, miopen, hip"),
        ('[tool.fuse]\ncpu-fallback = "false"', "must be true or false"),
        ("[tool.fuse]\ncpu_fallback = false", "did you mean cpu-fallback"),
        ("[tool.fuse]\ntarget = 1102", "must be a string"),
        ('[tool.fuse]\ntarget = "gfx11022"', "did you mean gfx1102"),
        ('[tool.fuse]\ntarget = ["gfx900", "gfx1102"]\ntable = "t.json"', "one for each"),
        ("[tool.fuse]\ntarget = gfx1102", "not valid TOML.*line 2"),
        ('[tool.Fuse]\ntarget = "gfx1102"', "lower case"),
        ('[[tool.fuse]]\ntarget = "gfx1102"', "must be a table"),
    ],
)
def test_a_mistake_is_an_error_that_names_the_file(text, message):
    write(text)
    with pytest.raises(UsageError, match=f"pyproject.toml: .*{message}"):
        find_settings(Path.cwd())


def test_the_nearest_section_counts_and_its_table_is_relative_to_it(monkeypatch):
    write(PLAIN)
    write("[broken, but not ours", "package")
    monkeypatch.chdir("package")
    assert find_settings(Path.cwd()).tables == (Path("../tables/t.json"),)
    Path(".git").mkdir()
    assert find_settings(Path.cwd()) == Settings()


def test_flags_win_also_in_the_suggested_command():
    write('[tool.fuse]\ntarget = ["gfx900", "gfx1102"]\nruntime = "migraphx"\nkernels = "miopen"')
    assert (checked()["runtime"], checked()["targets"]) == ("migraphx", ["gfx900", "gfx1102"])
    onnx.save(fused_conv('activation = "Relu"', "x, w, b, z", "float[5]"), "m.onnx")
    result = checked("--runtime", "fusion", "--kernels", "hip", "--target", "gfx942")
    assert (result["runtime"], result["targets"]) == ("fusion", ["gfx942"])
    arguments = shlex.split(result["files"][0]["findings"][0]["command"])[4:]
    assert arguments == ["--target", "gfx942", "--runtime", "fusion", "--kernels", "hip"]


def test_fuse_and_probe_take_the_settings_too():
    write('[tool.fuse]\ntarget = "sm_90"\nruntime = "migraphx"')
    assert fuse("m.onnx", "-o", "out.onnx").exit_code == 0
    assert operators(onnx.load("out.onnx")) == ["Conv", "Relu"]
    assert fuse("probe").stdout.startswith("sm_90")


def test_the_cpu_can_be_forbidden_for_the_hook():
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Hardmax (x) }"), "m.onnx")
    assert checked()["ok"]
    write('[tool.fuse]\ntarget = "gfx1102"\ncpu-fallback = false')
    assert fuse("check", "m.onnx").exit_code == 1
    assert checked("--cpu-fallback")["ok"] and checked("--runtime", "migraphx")["ok"]
    assert fuse("m.onnx").exit_code == 0


def test_a_command_for_one_target_asks_which():
    write('[tool.fuse]\ntarget = ["gfx900", "gfx1102"]')
    result = fuse("m.onnx")
    assert result.exit_code == 2 and "choose one with --target" in result.stderr


def test_a_table_goes_with_its_target():
    write('[tool.fuse]\ntarget = ["gfx900", "gfx1102"]\ntable = ["a.json", "b.json"]\nkernels = "miopen"')
    TableFile("gfx1102", {}).save(Path("b.json"))
    assert "--table b.json" in checked("--target", "RX 7600")["files"][0]["findings"][0]["command"]
    assert find_settings(Path.cwd()).tables_for(["gfx942"]) == ()


def test_a_flag_overrules_the_settings_that_it_conflicts_with():
    write('[tool.fuse]\ntarget = "gfx1102"\nkernels = "hip"\ntable = "t.json"')
    TableFile("gfx1102", {}).save(Path("t.json"))
    assert checked("--runtime", "ort-rocm")["runtime"] == "ort-rocm"
    assert fuse("check", "m.onnx", "--via", "env").exit_code == 0
