"""hipRTC's workers. Unless a test is marked, a few lines of Python stand in for the compiler."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import machine_code
import pytest

from fusion.errors import DeviceError
from fusion.kernels import peak, ranges
from fusion.miopen.portable.finder import Rocm
from fusion.runtime.compilers import hiprtc, workers
from fusion.targets import find_target
from tests.support import installed

CHIP = find_target("gfx1102")
STAND_IN = """
import os, signal, sys
sys.path.insert(0, {folder!r})
import hiprtc_worker

def answer(path, options, source):
    if not options:
        return b"a build"
    print("chatter", flush=True)
    if {fails_if}:
        print("last words", file=sys.stderr)
        {ending}
    return str(os.getpid()).encode() if source == "pid" else source.encode()

hiprtc_worker.answer = answer
hiprtc_worker.main()
"""


@pytest.fixture(autouse=True)
def no_idle_workers(monkeypatch):
    monkeypatch.setattr(workers, "IDLE_SECONDS", 600)
    yield
    workers.dismiss_all()


@pytest.fixture
def compiler_that(tmp_path, monkeypatch):
    folder = str(hiprtc.WORKER.parent)
    monkeypatch.setattr(hiprtc, "WORKER", tmp_path / "worker.py")
    monkeypatch.setattr(hiprtc, "find_rocm", lambda: Rocm(hiprtc="libhiprtc.so.7"))

    def compiler(fails_if="False", ending="sys.exit(1)"):
        hiprtc.WORKER.write_text(STAND_IN.format(folder=folder, fails_if=fails_if, ending=ending))
        return hiprtc.HipCompiler(CHIP)

    return compiler


def pid_of(compiler):
    return int(compiler.compile("pid"))


def exists(pid):
    """A zombie does."""
    return Path(f"/proc/{pid}").exists()


@pytest.mark.parametrize(
    ("fails_if", "ending", "message"),
    [
        ("True", "signal.raise_signal(signal.SIGKILL)", "out of memory"),
        ("True", "os.abort()", r"compiles nothing: last words \(Aborted\)"),
        ("True", "sys.exit(1)", "compiles nothing: last words$"),
        ("'gfx1102' in options[0]", "os.abort()", "does not know gfx1102.*newer ROCm"),
        ("'gfx1102' in options[0]", "sys.exit(1)", "does not know gfx1102.*newer ROCm"),
        ("source == 'ours'", "os.abort()", "fails on one of our kernels for gfx1102: last words"),
    ],
)
def test_a_compilers_failure_is_blamed_on_its_cause(compiler_that, fails_if, ending, message):
    with pytest.raises(DeviceError, match=message):
        compiler_that(fails_if, ending).compile("ours")


def test_a_hang_is_an_error(compiler_that, monkeypatch):
    compiler = compiler_that("source == 'ours'", "signal.pause()")
    pid = pid_of(compiler)
    monkeypatch.setattr(workers, "PATIENCE_SECONDS", 0.01)
    with pytest.raises(DeviceError, match="hipRTC hangs"):
        compiler.compile("ours")
    assert not exists(pid)


def test_a_worker_serves_every_compiler_until_it_fails(compiler_that):
    compiler = compiler_that("source == 'ours'")
    pid = pid_of(compiler)
    assert pid_of(hiprtc.HipCompiler(find_target("gfx942"))) == pid
    with pytest.raises(DeviceError):
        compiler.compile("ours")
    assert not exists(pid) and pid_of(compiler) != pid


def test_a_worker_of_another_build_is_not_asked(compiler_that):
    compiler_that()
    command = [sys.executable, hiprtc.WORKER, "libhiprtc.so"]
    old, new, old_again = (workers.ask(command, build, ["-O3"], "pid") for build in ("old", "new", "old"))
    assert old == old_again != new


def test_a_worker_ends_after_so_many_jobs(compiler_that, monkeypatch):
    monkeypatch.setattr(workers, "MAX_JOBS", 2)
    compiler = compiler_that()
    first, second, third = (pid_of(compiler) for _ in range(3))
    assert first == second != third and not exists(first)


def test_an_idle_worker_ends(compiler_that, monkeypatch):
    monkeypatch.setattr(workers, "IDLE_SECONDS", 0)
    others = set(threading.enumerate())
    pid = pid_of(compiler_that())
    for timer in set(threading.enumerate()) - others:
        timer.join()
    assert not exists(pid)


def test_a_worker_that_died_while_idle_is_replaced(compiler_that):
    pid = pid_of(compiler := compiler_that())
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert pid_of(compiler) != pid and not exists(pid)


def test_ctrl_c_is_left_to_the_parent(compiler_that):
    assert compiler_that("True", "signal.raise_signal(signal.SIGINT)").compile("ours") == b"ours"


def test_each_thread_gets_its_own_answer_however_long(compiler_that):
    sources = [f"{index}\n" * 10 ** (index % 7) for index in range(14)]
    with ThreadPoolExecutor(3) as pool:
        assert [code.decode() for code in pool.map(compiler_that().compile, sources)] == sources


def test_a_forked_child_has_its_own_workers_and_none_outlives_its_parent(compiler_that):
    program = """
        import os, sys
        from fusion.runtime.compilers import workers

        workers.IDLE_SECONDS = 600
        command = [sys.executable, sys.argv[1], "libhiprtc.so"]

        def tell():
            print(int(workers.ask(command, "", ["-O3"], "pid")), flush=True)

        tell()
        if os.fork():
            os.wait()
        tell()
    """
    compiler_that()
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", textwrap.dedent(program), hiprtc.WORKER]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    before, in_child, after = map(int, run.stdout.split())
    assert before == after != in_child
    assert not exists(before) and not exists(in_child) and "ResourceWarning" not in run.stderr


@pytest.fixture
def real(monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(installed("FUSE_TEST_ROCM", "hipRTC")))
    return hiprtc.HipCompiler(CHIP)


@pytest.mark.ci
def test_hiprtcs_own_header_is_left_out(real):
    with pytest.raises(DeviceError, match=r"one of our kernels.*dim3"):
        real.compile("dim3 size;")


@pytest.mark.ci
def test_a_hiprtc_that_cannot_leave_out_its_header_compiles_our_kernels(real, monkeypatch):
    monkeypatch.setattr(hiprtc, "_NO_HEADER", ("--hiprtc-option-of-a-later-release",))
    assert real.compile(real.source(ranges.KERNEL)).startswith(b"\x7fELF")


@pytest.mark.ci
def test_earlier_jobs_leave_no_trace_in_the_code(real):
    source, other = real.source(ranges.KERNEL), hiprtc.HipCompiler(find_target("gfx942"))
    first = [*machine_code.read(real.compile(source))]
    other.compile(other.source(peak.launch("float16", other.target, 1, 1).kernel))
    assert [*machine_code.read(real.compile(source))] == first
