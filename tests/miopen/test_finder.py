import sys

import pytest

from fusion.miopen.portable.finder import find_library

STEM = "libFuseTest"


def install(folder):
    folder.mkdir(parents=True)
    (folder / f"{STEM}.so.1").touch()
    return folder / f"{STEM}.so.1"


def test_places_in_order(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.setenv("LD_LIBRARY_PATH", f":{tmp_path}/absent:{tmp_path}/loader")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    assert find_library(STEM) is None
    for place in ("site/torch/lib", "site/_rocm_sdk_libraries_gfx110X_all/lib", "loader", "rocm/lib"):
        path = install(tmp_path / place)
        assert find_library(STEM) == path


def test_a_dangling_link_is_passed_over(tmp_path, monkeypatch):
    path = install(tmp_path / "lib")
    (tmp_path / f"lib/{STEM}.so").symlink_to("gone")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert find_library(STEM) == path


@pytest.mark.skipif(sys.platform != "linux", reason="reads the loader's cache")
def test_the_system_loader():
    assert find_library("libstdc++").name.startswith("libstdc++.so")
