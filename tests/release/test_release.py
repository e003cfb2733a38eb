"""What users stored or wrote with the last release keeps working."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusion
from tests.fused_models import assert_standard, fuse
from tests.release.own_device import OwnDevice
from tests.support import MODEL_TOLERANCE, relative_error, run_on_onnxruntime

HERE = Path(__file__).parent
OURS = {"target": "gfx1030", "kernels": "hip"}
FILES = {
    "fused.onnx": OURS,
    "fused_fp16.onnx": {**OURS, "fp16": True},
    "fused_for_miopen.onnx": {"target": "gfx1030", "kernels": "miopen", "table": HERE / "table.json"},
}
FEED = {"x": np.random.default_rng(0).standard_normal((1, 8, 12, 12), np.float32)}


def assert_as_the_original(results, name):
    [expected] = run_on_onnxruntime(HERE / "original.onnx", FEED)
    assert relative_error(results[0], expected) < MODEL_TOLERANCE["float16" if "fp16" in name else "float32"]


def stored(name):
    return json.loads((HERE / name).read_text())


@pytest.mark.parametrize("name", FILES)
def test_the_same_bytes_are_saved(name, tmp_path):
    for source in ("original.onnx", name):
        fusion.optimize(HERE / source, **FILES[name]).save(tmp_path / "out.onnx")
        assert (tmp_path / "out.onnx").read_bytes() == (HERE / name).read_bytes()


@pytest.mark.parametrize("name", FILES)
def test_a_stored_model_passes_check_and_unfuses(name):
    options = {key: value for key, value in FILES[name].items() if key != "fp16"}
    result = fusion.check(HERE / name, **options)
    assert result.ok and result.fine
    plain = fusion.unfuse(onnx.load(HERE / name))
    assert_standard(plain)
    assert_as_the_original(run_on_onnxruntime(plain, FEED), name)


@pytest.mark.parametrize("name", FILES)
def test_a_stored_model_runs_on_a_callers_own_device(name):
    device = OwnDevice()
    with fusion.InferenceSession(HERE / name, device, cpu_fallback=False) as session:
        device.launched.clear()  # of the trials, if the cache had no verdicts
        assert_as_the_original(session.run(None, FEED), name)
        assert (session.stats.device, session.stats.launches) == (device.name, len(device.launched))


def test_the_report_says_what_it_said():
    """But for the kernel of the two layers of squeeze-and-excite, which was wrong."""
    then, now = (
        stored("report.json"),
        json.loads(fusion.optimize(HERE / "original.onnx", **OURS).report.to_json()),
    )
    for each in then["convolutions"]:
        each["kernel"] = "excite" if each["node"] in ("squeeze", "gate") else each["kernel"]
    assert {key: now[key] for key in then} == then


def test_check_and_bench_keep_their_keys(monkeypatch):
    monkeypatch.chdir(HERE)
    check = json.loads(
        fuse("check", "fused.onnx", "--json", "--target", "gfx1030", "--kernels", "hip").stdout
    )
    bench = json.loads(fuse("bench", "fused.onnx", "--json", "--device", "emulator").stdout)
    assert keys(stored("check.json")) <= keys(check) and check["version"] == 1
    assert keys(stored("bench.json")) <= keys(bench) and bench["version"] == 1


def keys(document, path=()):
    if isinstance(document, list):
        return set().union(*(keys(each, path) for each in document))
    if isinstance(document, dict):
        return set().union(*(keys(each, (*path, key)) for key, each in document.items()))
    return {path}


def test_the_passes_keep_their_names():
    released = ["inline-functions", "lift-constants", "fold-constants", "fold-branches", "remove-no-ops"]
    released += ["remove-dead-code", "fold-pads", "fold-affine", "merge-duplicates", "unfuse"]
    released += ["convert-to-fp16", "fuse-convs"]
    assert [name for name in fusion.list_passes() if name in released] == released
