"""The package as users get it: from a wheel, from a git URL and as a pre-commit hook. All fetch packages."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

from tests.fused_models import EXAMPLE_REPOSITORY, operators, parse
from tests.runtime.models import assert_matches
from tests.support import REPOSITORY

pytestmark = pytest.mark.ci

GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")


def run(*command, cwd, status=0, **variables):
    """Its output. Nothing of this checkout is on its path."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    result = subprocess.run(
        command,
        cwd=cwd,
        env=inherited | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == status, result.stdout
    return result.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree as it stands, committed or not."""
    folder = tmp_path_factory.mktemp("clone")
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY)
    for name in listing.split("\0"):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    run("git", "init", "--initial-branch=main", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(*GIT, "commit", "-m", "Copy the working tree", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """Built by way of the source distribution, so that one is tried too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, clone, cwd=folder)
    [path] = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The tests take turns in it, so that the dependencies are installed once."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder)
    return folder


def install(requirement, environment):
    pip = (sys.executable, "-m", "pip", "--python", environment / "bin" / "python")
    run(*pip, "uninstall", "--yes", "fuse", "onnxruntime", cwd=environment)
    run(*pip, "install", "--no-compile", requirement, cwd=environment)
    return environment / "bin" / "fuse"


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel, clone):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == set(run("git", "ls-files", "fusion", cwd=clone).splitlines())


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_outside_the_checkout_with_no_extras(source, wheel, clone, environment, tmp_path):
    fuse = install(wheel if source == "wheel" else f"git+{clone.as_uri()}", environment)
    text = "g (float[1, 2, 5, 5] x) => (float[1, 4, 5, 5] y) { c = Conv (x, w) y = Relu (c) }"
    onnx.save(parse(text, w=(4, 2, 1, 1)), tmp_path / "m.onnx")
    options = ("--target", "gfx1102", "--kernels", "hip")
    run(fuse, "m.onnx", "-o", "out.onnx", *options, cwd=tmp_path)
    assert operators(onnx.load(tmp_path / "out.onnx")) == ["FusedConv"]
    assert "fine" in run(fuse, "check", "out.onnx", *options, cwd=tmp_path)
    rejection = run(fuse, "check", "out.onnx", *options, "--runtime", "migraphx", cwd=tmp_path, status=1)
    assert "will not load" in rejection
    # This builds the installed kernel sources, since the cache is empty.
    running = run(fuse, "run", "out.onnx", "--device", "emulator", cwd=tmp_path, FUSE_CACHE_DIR=str(tmp_path))
    assert "0 nodes on the CPU" in running
    [error] = run(fuse, "m.onnx", "--verify", *options, cwd=tmp_path, status=2).splitlines()
    assert "pip install onnxruntime" in error


def test_fuse_exec_works_from_the_wheel(wheel, environment, tmp_path):
    fuse = install(f"{wheel}[ort]", environment)
    text = "g (float[1, 2, 5, 5] x) => (float[1, 4, 5, 5] y) { c = Conv (x, w) y = Relu (c) }"
    onnx.save(parse(text, w=(4, 2, 1, 1)), tmp_path / "m.onnx")
    program = """if True:
        import numpy, onnxruntime
        session = onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
        numpy.save("y", session.run(None, {"x": numpy.ones((1, 2, 5, 5), "float32")}))
    """
    command = (fuse, "exec", "--device", "emulator", "--", fuse.with_name("python"), "-c", program)
    output = run(*command, cwd=tmp_path, FUSE_CACHE_DIR=str(tmp_path))
    assert output == "fuse: m.onnx runs on emulated gfx1102, with 0 nodes on the CPU\n"
    assert_matches(np.load(tmp_path / "y.npy"), tmp_path / "m.onnx", {"x": np.ones((1, 2, 5, 5), "float32")})


def test_the_hook_blocks_a_bad_model_and_its_command_mends_it(clone, tmp_path):
    project = shutil.copytree(EXAMPLE_REPOSITORY, tmp_path / "project")
    config = project / ".pre-commit-config.yaml"
    config.write_text(config.read_text().replace("/path/to/fuse", str(clone)))
    variables = {"PRE_COMMIT_HOME": str(tmp_path / "hooks"), "PIP_COMPILE": "0"}
    run("git", "init", cwd=project)
    run(sys.executable, "-m", "pre_commit", "install", cwd=project, **variables)
    run(sys.executable, "export.py", cwd=project)

    run("git", "add", "--force", ".", cwd=project)
    blocked = run(*GIT, "commit", "-m", "Add the detector", cwd=project, status=1, **variables)
    assert "detector.onnx: will not load" in blocked
    assert "detector.onnx: loads but does not run as one kernel" in blocked

    [command] = set(re.findall(r"remedy: (.*)", blocked))
    [fuse] = (tmp_path / "hooks").glob("*/*/bin/fuse")
    run("sh", "-c", command, cwd=project, PATH=f"{fuse.parent}{os.pathsep}{os.environ['PATH']}")
    run("git", "add", "--force", ".", cwd=project)
    assert "Passed" in run(*GIT, "commit", "-m", "Add the detector", cwd=project, **variables)
    assert operators(onnx.load(project / "detector.onnx")) == [
        "FusedConv",
        "Conv",
        "Relu",
        "Conv",
        "LeakyRelu",
    ]
