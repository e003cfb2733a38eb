import pytest

from fusion.runtime import code_cache, tuning
from fusion.runtime.disk_cache import DiskCache


@pytest.fixture
def tuning_folder(tmp_path, monkeypatch):
    """An empty tuning cache beside the shared code objects, and only two candidates to build."""
    code = DiskCache(code_cache.FOLDER).folder
    code.mkdir(parents=True, exist_ok=True)
    cache = tmp_path / "cache"
    cache.mkdir()
    (cache / code_cache.FOLDER).symlink_to(code)
    monkeypatch.setenv("FUSE_CACHE_DIR", str(cache))
    monkeypatch.setattr(tuning, "CANDIDATES", 2)
    return cache / tuning.FOLDER
