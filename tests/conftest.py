import gc
import os
import tempfile
from pathlib import Path

import pytest

from fusion.runtime.compilers import code_cache
from fusion.runtime.disk_cache import DiskCache
from fusion.runtime.execute import tuning

# Shared between runs, since building kernels dominates the tests; never the user's own cache.
os.environ.setdefault("FUSE_CACHE_DIR", str(Path(tempfile.gettempdir()) / f"fuse-tests-{os.getuid()}"))
# Tests report to nobody. Also, with its telemetry ONNX Runtime 1.32 hangs as a forked child exits.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_collection_finish():
    """Modules and tests last for the whole run, so the collector need not walk them again and again."""
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Where everything is installed, a skipped test is a hole in the run."""
    report = yield
    if report.skipped and os.environ.get("FUSE_TEST_NO_SKIPS"):
        report.outcome = "failed"
    return report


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
