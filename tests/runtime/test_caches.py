"""The caches on disk. Whatever happens to them costs only time."""

import subprocess
import sys

import pytest

from fusion.errors import DeviceError
from fusion.kernels.kernel import Kernel
from fusion.runtime.compilers import code_cache
from fusion.runtime.devices import crew
from fusion.runtime.disk_cache import DiskCache
from tests.support import REPOSITORY

KERNELS = [Kernel("copy", f"// {index}", str(index)) for index in range(3)]


class Shouter:
    """A compiler."""

    def __init__(self, identity="shouter 1"):
        self.identity = identity

    def source(self, kernel):
        return f"source of {kernel.definitions}"

    def compile(self, source):
        return source.upper().encode()


def compiles(compiler=None, kernels=KERNELS, **options):
    built = list(code_cache.build_all(compiler or Shouter(), kernels, **options))
    assert {kernel: code for kernel, code, _ in built} == {
        kernel: f"SOURCE OF {kernel.definitions}".encode() for kernel in kernels
    }
    return sum(compiled for *_, compiled in built)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / code_cache.FOLDER


def test_code_is_keyed_on_source_and_compiler(folder):
    reports = []
    assert compiles(kernels=KERNELS * 2, progress=lambda *report: reports.append(report[1:])) == 3
    assert reports == [(0, 3), (1, 3), (2, 3), (3, 3)]
    assert compiles() == 0
    assert compiles(kernels=[*KERNELS, Kernel("copy", "// 9", "0")]) == 1
    assert compiles(Shouter("shouter 2")) == 3


@pytest.mark.parametrize(
    "spoil",
    [
        lambda entry, _other: b"",
        lambda entry, _other: entry[:-1],
        lambda entry, _other: entry[:-1] + b"!",
        lambda entry, _other: bytes(len(entry)),
        lambda _entry, other: other,
    ],
    ids=["empty", "truncated", "altered", "zeroed", "another entry"],
)
def test_a_corrupt_entry_is_compiled_again_and_mended(folder, spoil):
    compiles()
    victim, other, _ = folder.iterdir()
    victim.write_bytes(spoil(victim.read_bytes(), other.read_bytes()))
    assert [compiles(), compiles()] == [1, 0]


def test_a_folder_in_the_place_of_an_entry_costs_only_time(folder):
    compiles()
    victim = next(folder.iterdir())
    victim.unlink()
    victim.mkdir()
    assert [compiles(), compiles()] == [1, 1]
    assert len(list(folder.iterdir())) == 3


def test_a_file_in_the_place_of_the_cache_costs_only_time(folder):
    folder.parent.touch()
    assert [compiles(), compiles()] == [3, 3]


def test_a_read_only_cache_is_still_read(folder, monkeypatch):
    compiles(kernels=KERNELS[:2])

    def refuse(_path):  # as the file system would, if permissions bound root too
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr("fusion.runtime.disk_cache.replacing", refuse)
    assert [compiles(), compiles()] == [1, 1]


WRITER = """
import sys
from fusion.runtime.disk_cache import DiskCache
cache, mark = DiskCache("shared"), sys.argv[1].encode()
print(flush=True)
sys.stdin.read()
for _ in range(100):
    assert cache.put("key", mark * 200_000)
    found = cache.get("key")
    assert found is not None and found == found[:1] * 200_000
"""


def test_processes_that_write_one_entry_always_read_a_whole_one(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, mark], cwd=REPOSITORY, **pipes) for mark in "abcd"
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0] * 4
    assert len(list(DiskCache("shared").folder.iterdir())) == 1


def test_a_host_of_many_cores_starts_few_compilers(folder, monkeypatch):
    sizes, pool = [], code_cache.ThreadPoolExecutor
    monkeypatch.setattr("os.sched_getaffinity", lambda _process: range(256))
    monkeypatch.setattr(code_cache, "ThreadPoolExecutor", lambda size: sizes.append(size) or pool(size))
    assert compiles() == 3
    assert sizes == [code_cache.MAX_COMPILERS]


def test_the_library_that_copies_serves_where_no_compiler_is(folder, monkeypatch):
    monkeypatch.setenv("CC", "false")
    with pytest.raises(DeviceError, match="false fails"):
        crew.built()
    with monkeypatch.context() as patch:
        patch.delenv("CC")
        code = crew.built()
    assert crew.built() == code
