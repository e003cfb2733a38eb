import pytest

from tests.miopen.support import build_rocm
from tests.support import installed


@pytest.fixture(scope="session")
def rocm_6(tmp_path_factory):
    return build_rocm(tmp_path_factory.mktemp("rocm-6"))


@pytest.fixture(scope="session")
def rocm_7(tmp_path_factory):
    return build_rocm(tmp_path_factory.mktemp("rocm-7"), "-DROCM_7")


@pytest.fixture
def compilations(rocm_6, tmp_path, monkeypatch):
    """Installs the double, with no rows cached. Returns a function that lists what it has compiled."""
    journal = tmp_path / "journal"
    journal.touch()
    monkeypatch.setenv("ROCM_PATH", str(rocm_6))
    monkeypatch.setattr("fusion.miopen.cache.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setenv("DOUBLE_JOURNAL", str(journal))
    return lambda: journal.read_text().splitlines()


@pytest.fixture
def no_miopen(monkeypatch):
    """Even on a machine that has one."""
    monkeypatch.setattr("fusion.miopen.portable.finder._candidates", lambda *_: [])


@pytest.fixture(scope="session")
def enter():
    """The command prefix under which the real MIOpen is found."""
    return str(installed("FUSE_TEST_MIOPEN_ROOT", "the root that .ci/miopen-root.sh builds") / "enter")
