"""No output replaces a file that is read, or another output."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import fusion
from fusion.miopen.table_file import TableFile
from tests.files.models import X, assert_equal_results, assert_refused, contents, two_layers, write
from tests.fused_models import fuse

OPTIMIZE = "m.onnx --verify --input x=x.npy --table table.json"
WRITERS_AND_THEIR_INPUTS = {
    f"{OPTIMIZE} -o": ["weights", "x.npy", "table.json", "pyproject.toml"],
    f"{OPTIMIZE} --report": ["m.onnx", "weights", "x.npy", "table.json", "pyproject.toml"],
    "unfuse m.onnx -o": ["weights"],
    "run m.onnx --device emulator --input x.npy -o": ["m.onnx", "weights", "x.npy"],
    "probe plain.onnx m.onnx -o": ["plain.onnx", "m.onnx", "weights", "pyproject.toml"],
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(two_layers(), tmp_path / "m.onnx", location="weights")
    write(two_layers(), tmp_path / "plain.onnx")
    np.save("x.npy", X["x"])
    TableFile("gfx1102", {}).save(Path("table.json"))
    Path("pyproject.toml").write_text('[tool.fuse]\ntarget = "gfx1102"\nkernels = "hip"')
    Path("here").symlink_to(".")


@pytest.fixture
def refused(monkeypatch):
    """Asserts that a command line is refused before any pass runs, and changes no file."""
    for work in ("fusion.pipeline.run", "fusion.passes.unfuse.rewrite.unfuse"):
        monkeypatch.setattr(work, lambda *_: pytest.fail("the work began"))

    def assert_it(line):
        before = contents(Path())
        assert_refused(fuse(*line.split()), "cannot write")
        assert contents(Path()) == before

    return assert_it


@pytest.mark.parametrize(
    ("command", "victim"),
    [(command, victim) for command, inputs in WRITERS_AND_THEIR_INPUTS.items() for victim in inputs],
)
def test_no_spelling_of_an_input_is_taken_for_an_output(refused, command, victim):
    Path("soft").symlink_to(victim)
    os.link(victim, "hard")
    for spelling in (victim, Path(victim).absolute(), f"here/{victim}", "soft", "hard"):
        refused(f"{command} {spelling}")


@pytest.mark.parametrize(
    "flags",
    [
        "--report here/o.onnx",
        "--report dangling",
        "--report o.onnx.data",
        "--verify --input ~/o.onnx.data",
        "--table o.onnx.data",
    ],
)
def test_the_model_and_its_implied_data_file_are_both_outputs(tmp_path, monkeypatch, refused, flags):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("dangling").symlink_to("o.onnx")
    shutil.copy("table.json" if "table" in flags else "x.npy", "o.onnx.data")
    refused(f"m.onnx -o o.onnx {flags}")


def test_the_data_file_that_steps_aside_for_the_input_is_guarded_too(tmp_path, refused):
    write(two_layers(), tmp_path / "renamed.onnx", location="o.onnx.data")
    refused("renamed.onnx -o o.onnx --report o.onnx.1.data")


def test_a_folder_in_the_place_of_the_data_file_is_found_in_time(refused):
    Path("o.onnx.data").mkdir()
    refused("m.onnx -o o.onnx")
    refused("unfuse m.onnx -o o.onnx")


def test_a_table_from_the_settings_is_read_too(refused):
    Path("pyproject.toml").write_text('[tool.fuse]\ntarget = "gfx1102"\ntable = "table.json"')
    refused("m.onnx --report table.json")


def test_a_dump_replaces_no_weights(tmp_path, refused):
    write(two_layers(), tmp_path / "m.onnx", location="000-copy.hsaco")
    refused("compile plain.onnx m.onnx --target gfx1102 --dump here")
    refused("compile m.onnx --target gfx1102 --dump m.onnx/dump")


def test_without_external_data_its_name_is_free():
    assert fuse("m.onnx", "-o", "o", "--no-external-data", "--report", "o.data").exit_code == 0


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_writing_to_a_link_leaves_the_model_its_weights(tmp_path, link):
    write(two_layers(), tmp_path / "first.onnx", location="link.onnx.data")
    link("first.onnx", "link.onnx")
    assert fuse("first.onnx", "-o", "link.onnx").exit_code == 0
    for name in ("first.onnx", "link.onnx"):
        assert_equal_results(name, two_layers())


@pytest.mark.parametrize("victim", ["weights", "table.json"])
def test_a_result_is_not_saved_over_what_was_read_for_it(victim):
    result = fusion.optimize("m.onnx", target="gfx1102", table="table.json")
    os.link(victim, "hard")
    with pytest.raises(fusion.UsageError, match="cannot write hard"):
        result.save("hard")
