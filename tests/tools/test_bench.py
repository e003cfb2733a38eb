"""`fuse bench` on the emulator, whose clock is replaced by a rule."""

import json
import re

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from fusion.commands import main
from fusion.runtime.devices.emulator import Emulator
from fusion.tools import benchmark
from tests.runtime.models import noise, parse, two_convs
from tests.support import REPOSITORY

GEMM_MS, OTHER_MS = 4.0, 1.0
PIXELS = 5 * 6


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(two_convs(), "model.onnx")
    onnx.save(parse("g (float[2, 3] x) => (float[2, 3] y) { [last] y = Hardmax(x) }"), "cpu.onnx")
    np.save("x.npy", noise(1, 8, 5, 6))


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    launched, launch = [], Emulator.launch

    def note(device, call):
        launched.append(call.kernel.name)
        launch(device, call)

    def time(_device, enqueue):
        launched.clear()
        enqueue()
        return sum(GEMM_MS if name == "gemm" else OTHER_MS for name in launched)

    monkeypatch.setattr(Emulator, "launch", note)
    monkeypatch.setattr(Emulator, "time", time)


def bench(line):
    return CliRunner().invoke(main, f"bench {line} --device emulator".split(), catch_exceptions=False)


def figures(line):
    return json.loads(bench(f"{line} --json").stdout)


def test_the_text_has_the_widest_gap_first_and_disowns_the_emulators_times():
    table, totals = bench("model.onnx --input x.npy").stdout.split("\n\n")
    _, *rows, in_all = (line.split() for line in table.splitlines())
    assert {row[4] for row in rows[:2]} == {"first:", "second:"}
    assert float(in_all[0]) == sum(float(row[0]) for row in rows) == 1000 * (2 * GEMM_MS + 3 * OTHER_MS)
    assert totals.startswith("emulated gfx1102, x [1, 8, 5, 6], 5 launches, median of 1:\n   11.000 ms  with")
    assert "say nothing of a GPU" in totals


def test_the_json_counts_each_launchs_work():
    found = figures("model.onnx --input-shape x=1,8,5,6 --repeats 3")
    assert (found["version"], found["repeats"], found["cpu_nodes"]) == (1, 3, [])
    assert found["input_shapes"] == {"x": [1, 8, 5, 6]}
    assert found["launches"] == len(found["steps"])
    assert found["device_ms"] == sum(step["ms"] for step in found["steps"])
    [second] = (step for step in found["steps"] if step["node"] == "second")
    assert second["operations"] == 2 * PIXELS * 8 * 8 * 3 * 3
    assert second["bytes"] == 4 * (2 * PIXELS * 8 + 8 * 8 * 3 * 3)


def test_a_floor_is_the_highest_of_the_three_limits():
    onnx.save(parse("g (float[n] x) => (float[n] y) { y = Relu(x) }"), "relu.onnx")
    [short], [long] = (figures(f"relu.onnx --input-shape x={length}")["steps"] for length in (8, 2**16))
    assert (short["limit"], short["floor_ms"]) == ("launch", OTHER_MS)
    assert (long["limit"], long["floor_ms"]) == ("memory", 4 * OTHER_MS)  # of the copy that sets the ceiling
    steps = figures("model.onnx --input-shape x=1,8,16,16")["steps"]
    assert {step["limit"] for step in steps if step["operations"]} == {"arithmetic"}


def test_every_key_is_documented():
    found, page = figures("model.onnx --input x.npy"), (REPOSITORY / "docs" / "bench.md").read_text("utf-8")
    assert {*found, *found["steps"][0]} <= set(re.findall(r"`(\w+)`", page))


def test_a_model_that_needs_the_cpu_is_timed_only_as_a_whole():
    found = figures("cpu.onnx")
    assert (found["cpu_nodes"], found["device_ms"], found["steps"]) == (["last"], None, [])
    assert "its launches are not timed" in bench("cpu.onnx").stdout


def test_tune_stores_a_result_for_each_problem(tuning_folder):
    result = bench("model.onnx --input-shape x=1,8,5,6 --tune --json")
    assert json.loads(result.stdout)["launches"] == 5
    assert "Tuning" in result.stderr
    assert len(list(tuning_folder.iterdir())) == 2
    assert "Tuning" not in bench("model.onnx --input-shape x=1,8,5,6 --tune").stderr


def test_the_median_leaves_out_the_warm_up():
    assert benchmark._median(iter([900, 800, *range(1, 22)]).__next__, 21) == 11


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.onnx", "cannot read absent.onnx"),
        ("model.onnx --repeats 0", "--repeats"),
        ("model.onnx --input-shape x=1,3,5,6", "does not fit"),
        ("model.onnx --input-shape x=1,8,9,9 --input x.npy", "shape"),
        ("cpu.onnx --no-cpu-fallback", "the CPU is forbidden"),
    ],
)
def test_a_mistake_prints_no_figures(line, message):
    result = bench(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr.splitlines()[-1]
