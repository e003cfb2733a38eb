"""A new kind is its file, its kernel and one line of the registry."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import fusion
from tests.support import REPOSITORY

TOY = Path(__file__).with_name("toy")


def test_a_toy_kind_is_fused_reported_checked_unfused_and_run(tmp_path):
    package = shutil.copytree(REPOSITORY / "fusion", tmp_path / "fusion")
    shutil.copy(TOY / "toy.py", package / "fusions")
    shutil.copy(TOY / "toy.hip", package / "kernels" / "source")
    registry = package / "fusions" / "registry.py"
    registry.write_text(
        registry.read_text().replace('    "conv:Conv",\n', '    "conv:Conv",\n    "toy:Toy",\n')
    )

    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(REPOSITORY)])}
    command = [sys.executable, "-P", TOY / "trial.py"]
    trial = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert trial.returncode == 0, trial.stderr

    # A release without the kind says so.
    [finding] = fusion.check(tmp_path / "toy.onnx", target="gfx1102", kernels="hip").findings
    assert (finding.verdict, finding.cause) == (
        "cannot-tell",
        "it is in format 3, which needs a newer release of fuse",
    )
