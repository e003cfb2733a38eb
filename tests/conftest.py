import os
import tempfile
from pathlib import Path

import pytest

# Shared between runs, since building kernels dominates the tests; never the user's own cache.
os.environ.setdefault("FUSE_CACHE_DIR", str(Path(tempfile.gettempdir()) / f"fuse-tests-{os.getuid()}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Where everything is installed, a skipped test is a hole in the run."""
    report = yield
    if report.skipped and os.environ.get("FUSE_TEST_NO_SKIPS"):
        report.outcome = "failed"
    return report
