import mmap
import sys
from pathlib import Path

import pytest

from fusion.miopen.portable import finder
from fusion.miopen.portable.finder import Rocm, find_rocm

WHOLE = ("libamdhip64.so.7", "libhiprtc.so.7", "libamd_comgr.so.3", "libMIOpen.so.1")


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """Whatever ROCm the real one has, it sees only what is under `tmp_path`."""
    real = finder._files_in
    monkeypatch.setattr(
        finder, "_files_in", lambda folders: real([each for each in folders if tmp_path in each.parents])
    )
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setenv("LD_LIBRARY_PATH", f":{tmp_path}/absent:{tmp_path}/loader")


def install(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).touch()
    return [str(folder / name) for name in names]


def libraries():
    rocm = find_rocm()
    return [rocm.hip, rocm.hiprtc, rocm.comgr, rocm.miopen]


def pretend_loaded(monkeypatch, path):
    monkeypatch.setattr(finder, "loaded_copies", lambda _stem: [path])


def test_places_in_order(tmp_path):
    assert find_rocm() == Rocm()
    for place in (
        "loader",
        "site/torch/lib",
        "site/_rocm_sdk_core/lib",
        "rocm/lib/x86_64-linux-gnu",
        "rocm/lib",
    ):
        expected = install(tmp_path / place, *WHOLE)
        assert libraries() == expected


def test_two_installations_are_never_mixed(tmp_path):
    install(tmp_path / "loader", *WHOLE)
    (hip,) = install(tmp_path / "rocm/lib", "libamdhip64.so.6")
    assert libraries() == [hip, None, None, None]
    assert find_rocm().lacks("MIOpen") == f"no MIOpen was found beside {hip} (ROCM_PATH)"


def test_one_without_hip_serves_only_if_there_is_no_other(tmp_path):
    (hiprtc,) = install(tmp_path / "rocm/lib", "libhiprtc.so.6", "libhiprtc-builtins.so.6")[:1]
    assert libraries() == [None, hiprtc, None, None]
    whole = install(tmp_path / "loader", *WHOLE)
    assert libraries() == whole


def test_amds_wheels_are_one_installation(tmp_path, monkeypatch):
    core = install(tmp_path / "site/_rocm_sdk_core/lib", *WHOLE[:3])
    miopen = install(tmp_path / "site/_rocm_sdk_libraries_gfx110X_all/lib", WHOLE[3])
    assert libraries() == core + miopen
    install(tmp_path / "rocm/lib", *WHOLE)
    pretend_loaded(monkeypatch, core[0])
    assert libraries() == core + miopen


def test_a_loaded_copy_wins_and_borrows_nothing_but_a_compiler(tmp_path, monkeypatch):
    chosen = install(tmp_path / "rocm/lib", *WHOLE)
    (hip,) = install(tmp_path / "program.libs", "libamdhip64-1a2b3c4d.so.6.4")
    pretend_loaded(monkeypatch, hip)
    assert libraries() == [hip, chosen[1], None, None]
    own = install(tmp_path / "program.libs", "libhiprtc.so", "libamd_comgr.so", "libMIOpen.so")
    assert libraries() == [hip, *own]


def test_of_several_releases_in_a_folder_the_newest_or_the_loaded_one(tmp_path, monkeypatch):
    old, new = (install(tmp_path / "rocm/lib", f"libamdhip64.so.{n}", f"libhiprtc.so.{n}") for n in (7, 10))
    assert libraries()[:2] == new
    pretend_loaded(monkeypatch, old[0])
    assert libraries()[:2] == old


def test_what_is_no_library_is_passed_over(tmp_path):
    hip, _ = install(tmp_path / "rocm/lib", "libamdhip64.so.6", "libamdhip64.so.7-gdb.py")
    (tmp_path / "rocm/lib/libamdhip64.so.7").symlink_to("gone")
    assert find_rocm().hip == hip


def test_it_reads_what_the_loader_knows_and_has_loaded(tmp_path):
    system = finder._in_loader_cache("libstdc++")
    assert system and all(Path(each).name == "libstdc++.so.6" for each in system)
    (library,) = map(Path, install(tmp_path / "a folder", "libfusetest.so.1"))
    library.write_bytes(b"code")
    assert not finder.loaded_copies("libfusetest")
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ):
        assert finder.loaded_copies("libfusetest") == [str(library)]
