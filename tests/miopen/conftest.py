import pytest

from tests.miopen.support import build_rocm
from tests.support import ROOTS, prefix_of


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
    monkeypatch.setattr("fusion.miopen.portable.finder._places", list)


@pytest.fixture(scope="session", params=ROOTS)
def enter(request):
    """The command prefix under which each real MIOpen is found."""
    return prefix_of(request.param)
