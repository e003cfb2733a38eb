"""The output is whole or absent, whatever happens while it is written."""

import contextlib
import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import onnx
import pytest

from fusion.errors import ModelError
from fusion.files import load_model, loading, save_model, tensors
from tests.files.models import X, assert_equal_results, assert_refused, contents, fuse, two_layers, write
from tests.support import REPOSITORY, run_on_onnxruntime

LAYOUTS = pytest.mark.parametrize("layout", [{}, {"location": "m.onnx.data"}], ids=["one file", "pair"])


@LAYOUTS
@pytest.mark.parametrize("name", ["m.onnx", "new.onnx"])
def test_a_full_disk_leaves_everything_as_it_was(tmp_path, layout, name):
    path = write(two_layers(), tmp_path / "m.onnx", **layout)
    before, limit = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limit[1]))
    try:
        result = fuse(path, "-o", tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert_refused(result, f"cannot write {tmp_path / name}: File too large")
    assert contents(tmp_path) == before


@LAYOUTS
def test_ctrl_c_while_writing_leaves_everything_as_it_was(tmp_path, monkeypatch, layout):
    def interrupted(tensor):
        yield tensor.tobytes()
        signal.raise_signal(signal.SIGINT)

    path = write(two_layers(), tmp_path / "m.onnx", **layout)
    before = contents(tmp_path)
    monkeypatch.setattr(tensors, "chunks", interrupted)
    result = fuse(path, "-o", path)
    assert (result.exit_code, result.stderr) == (130, "fuse: interrupted\n")
    assert contents(tmp_path) == before


def test_termination_while_writing_leaves_no_draft(tmp_path):
    script = (
        "import pathlib, signal, sys; from fusion.files.output import write_file; "
        "write_file(pathlib.Path(sys.argv[1]), (signal.raise_signal(signal.SIGTERM) for _ in range(1)))"
    )
    process = subprocess.run([sys.executable, "-c", script, tmp_path / "m.onnx"], cwd=REPOSITORY, check=False)
    assert (process.returncode, contents(tmp_path)) == (-signal.SIGTERM, {})


@pytest.fixture
def exchange(tmp_path):
    """An old pair of files, and a model to replace it whose weights lie at the same offsets."""
    path = tmp_path / "out/m.onnx"
    path.parent.mkdir()
    for seed in (0, 1):
        write(two_layers(seed), tmp_path / f"{seed}.onnx")
    save_model(load_model(tmp_path / "0.onnx"), path, external_data=True)
    return path, load_model(tmp_path / "1.onnx")


def which_model(path):
    results = [run_on_onnxruntime(two_layers(seed), X)[0].tolist() for seed in (0, 1)]
    return results.index(run_on_onnxruntime(path, X)[0].tolist())


def reordered():
    """Model 1, with its weights at other offsets than model 0 has them."""
    model = two_layers(1)
    model.graph.initializer.reverse()
    return model


def after_each_rename(monkeypatch, action):
    rename = Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (rename(*paths), action()))


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_crash_at_any_moment_finds_the_old_pair_or_the_new(tmp_path, monkeypatch, exchange, has_hard_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    path, model = exchange
    snapshots = []
    after_each_rename(
        monkeypatch, lambda: snapshots.append(shutil.copytree(path.parent, tmp_path / f"s{len(snapshots)}"))
    )
    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    save_model(model, path, external_data=True)
    assert [which_model(folder / "m.onnx") for folder in snapshots] == [1, 1, 1]
    assert set(contents(path.parent)) == {"m.onnx", "m.onnx.data"}


def test_ctrl_c_between_the_renames_waits_for_the_last(monkeypatch, exchange):
    path, model = exchange
    after_each_rename(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        save_model(model, path, external_data=True)
    assert (which_model(path), set(contents(path.parent))) == (1, {"m.onnx", "m.onnx.data"})


@pytest.mark.parametrize(("name", "failing"), [("m.onnx", 0), ("m.onnx", 1), ("m.onnx", 2), ("new.onnx", 1)])
def test_a_failed_rename_leaves_a_whole_model(monkeypatch, exchange, name, failing):
    path, model = exchange
    before, rename, counter = contents(path.parent), Path.replace, itertools.count()

    def unreliable(*paths):
        if next(counter) == failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return rename(*paths)

    monkeypatch.setattr(Path, "replace", unreliable)
    with pytest.raises(ModelError, match="No space left"):
        save_model(model, path.with_name(name), external_data=True)
    assert contents(path.parent) == before or which_model(path) == 1


def test_a_second_writer_waits_for_the_first_pair_to_be_whole(tmp_path, monkeypatch, exchange):
    path, model = exchange
    other, second = loading.load_proto(reordered()), []

    def cut_in():
        if not second and not path.with_name("m.onnx.data").samefile(tmp_path / "old data"):
            second.append(pool.submit(save_model, other, path, external_data=True))
            wait(second, timeout=0.3)

    (tmp_path / "old data").hardlink_to(path.with_name("m.onnx.data"))
    with ThreadPoolExecutor() as pool:
        after_each_rename(monkeypatch, cut_in)
        save_model(model, path, external_data=True)
        second[0].result()
    assert (which_model(path), set(contents(path.parent))) == (1, {"m.onnx", "m.onnx.data"})


def test_processes_that_write_one_output_leave_a_whole_pair_and_nothing_else(tmp_path, exchange):
    path, _ = exchange
    script = (
        "import sys; from fusion.files import *; model = load_model(sys.argv[1])\n"
        "for _ in sys.stdin: save_model(model, sys.argv[2], external_data=True); print(flush=True)"
    )
    sources = [write(two_layers(), tmp_path / "a.onnx"), write(reordered(), tmp_path / "b.onnx")]
    alone = []
    for source in sources:
        save_model(load_model(source), path, external_data=True)
        alone.append(contents(path.parent))
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0, "cwd": REPOSITORY}
        commands = ([sys.executable, "-c", script, source, path] for source in sources)
        writers = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        for _ in range(100):
            for writer in writers:
                writer.stdin.write(b"\n")
            assert all(writer.stdout.readline() for writer in writers)
            assert contents(path.parent) in alone


def test_a_pair_that_is_replaced_while_it_is_loaded_is_loaded_again(tmp_path, monkeypatch, exchange):
    path, _ = exchange
    newer, validate = load_model(write(reordered(), tmp_path / "newer.onnx")), loading.validate

    def replace_the_pair(proto):
        monkeypatch.undo()
        save_model(newer, path, external_data=True)
        return validate(proto)

    monkeypatch.setattr(loading, "validate", replace_the_pair)
    save_model(load_model(path), tmp_path / "copy.onnx")
    assert which_model(tmp_path / "copy.onnx") == 1


def test_names_that_are_not_utf8_do_not_share_a_data_file(tmp_path):
    paths = [tmp_path / os.fsdecode(name) for name in (b"\xe8.onnx", b"\xe9.onnx")]
    for seed, path in enumerate(paths):
        save_model(loading.load_proto(two_layers(seed)), path, external_data=True)
    assert [which_model(path.rename(tmp_path / "m.onnx")) for path in paths] == [0, 1]


def test_a_place_that_cannot_take_the_output_is_refused(tmp_path):
    path = write(two_layers(), tmp_path / "m.onnx")
    os.mkfifo(tmp_path / "pipe")
    assert_refused(fuse(path, "-o", tmp_path / "absent/o.onnx"), "there is no folder")
    assert_refused(fuse(path, "-o", tmp_path), "it is a folder")
    assert_refused(fuse(path, "-o", tmp_path / "pipe"), "not a regular file")
    assert_refused(fuse(path, "-o", tmp_path / ("n" * 300)), "File name too long")


@pytest.mark.parametrize(
    "name",
    ["模型 (1).onnx", "no-suffix", "a:b.onnx", os.fsdecode(b"caf\xe9.onnx"), "$(x) 'y'.onnx"],
)
def test_any_file_name_will_do(tmp_path, name):
    assert (
        fuse(write(two_layers(), tmp_path / "m.onnx"), "-o", tmp_path / name, "--external-data").exit_code
        == 0
    )
    load_model(path := (tmp_path / name).rename(tmp_path / "renamed.onnx"))
    onnx.checker.check_model(path)
    assert_equal_results(path, two_layers())
