"""`fuse exec`"""

import re
import signal
import subprocess
import sys

import onnx
import pytest

from tests.ort.support import EXEC, FUSE, WHOLLY_OURS, our_lines, program, run
from tests.runtime.hip_double import build_rocm
from tests.runtime.models import noise, parse
from tests.support import REPOSITORY, installed

LINE = f"fuse: a model in memory {WHOLLY_OURS}"


def test_it_reaches_the_commands_children_however_they_are_started(tmp_path):
    text = """
        import multiprocessing

        def work():
            check(load(providers=["CPUExecutionProvider"]))

        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                child = multiprocessing.get_context(method).Process(target=work)
                child.start()
                child.join()
                assert child.exitcode == 0
    """
    (tmp_path / "app.py").write_text(program(text))
    result = run(*EXEC, "sh", "-c", '"$0" app.py; exit', sys.executable, cwd=tmp_path, PYTHONPATH=REPOSITORY)
    assert result.stderr.splitlines() == [LINE] * 3 and not result.stdout


def test_the_programs_own_sitecustomize_runs_and_nothing_else_is_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("WHOSE = 'theirs'")
    text = "import sys, sitecustomize; print(sitecustomize.WHOSE, sorted(sys.modules))"
    alone, under = (run(*each, sys.executable, "-c", text, PYTHONPATH=tmp_path) for each in ((), EXEC))
    assert under.stdout == alone.stdout and under.stdout.startswith("theirs") and not under.stderr


def test_the_line_outlives_the_programs_own_logging_setup_and_stays_out_of_its_output():
    text = """
        import logging.config
        handlers = {"out": {"class": "logging.StreamHandler", "stream": "ext://sys.stdout"}}
        logging.config.dictConfig({"version": 1, "handlers": handlers, "root": {"handlers": ["out"]}})
        load()
    """
    result = run(*EXEC, sys.executable, "-c", program(text))
    assert (result.stdout, result.stderr) == ("", f"{LINE}\n")


def test_fp16_reaches_the_session():
    text = """
        from tests.support import relative_error, run_on_onnxruntime
        print(relative_error(load().run(None, FEED)[0], run_on_onnxruntime(two_convs(), FEED)[0]))
    """
    result = run(*EXEC[:-1], "--fp16", "--", sys.executable, "-c", program(text))
    assert 1e-5 < float(result.stdout) < 2e-3


def test_without_a_gpu_the_program_runs_as_it_would_have():
    result = run(*FUSE, "exec", "--device", "hip:99", "--", sys.executable, "-c", program("check(load())"))
    assert any(
        line.startswith("fuse: warning: a model in memory runs without our") for line in our_lines(result)
    )


def test_the_status_and_the_signals_are_the_commands():
    run(*EXEC, "sh", "-c", "exit 42", status=42)
    run(*EXEC, "sh", "-c", "kill -PIPE $$", status=-signal.SIGPIPE)
    script = "trap 'exit 9' TERM; echo ready; while :; do sleep 0.1; done"
    with subprocess.Popen([*EXEC, "sh", "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == 9


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (("--", "no-such-program"), 127, "cannot run 'no-such-program': No such file"),
        (("--", REPOSITORY / "README.md"), 126, "Permission denied"),
        (("--device", "radeon", "--", "true"), 2, "unknown device 'radeon'"),
    ],
)
def test_a_command_that_cannot_start_is_one_line(words, status, cause):
    [line] = run(*FUSE, "exec", *words, status=status).stderr.splitlines()
    assert cause in line


@pytest.mark.ci
@pytest.mark.parametrize(("dtype", "switches"), [("float32", ()), ("float16", ("--fp16",))])
def test_after_fuse_compile_a_program_compiles_nothing(tmp_path, dtype, switches):
    """With the real hipRTC, on the double. ONNX Runtime folds the Hardmax, which changes the epilogue."""
    model = parse(
        """g (float[n, 8, h, w] x) => (float[n, 8, h, w] y) {
            c = Conv<pads = [1, 1, 1, 1]>(x, W) s = Hardmax<axis = 0>(B) a = Add(c, s) y = Relu(a)
        }""",
        W=noise(8, 8, 3, 3),
        B=noise(8, 1, 1),
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    rocm = build_rocm(tmp_path / "rocm", installed("FUSE_TEST_ROCM", "hipRTC"))
    variables = {"ROCM_PATH": rocm, "FUSE_CACHE_DIR": tmp_path / "cache"}
    built = run(*FUSE, "compile", path, "--target", "gfx1031", *switches, **variables)
    total, compiled = re.search(r"(\d+) kernels, (\d+) compiled", built.stdout).groups()
    assert total == compiled
    text = """
        from fusion.runtime.compilers.hiprtc import HipCompiler
        from tests.runtime.hip_double import plugged_in

        del HipCompiler.compile
        with plugged_in("gfx1031") as bench:
            for shape in ((1, 8, 3, 3), (2, 8, 40, 33)):
                feed = {"x": noise(*shape)}
                results = onnxruntime.InferenceSession(sys.argv[1]).run(None, feed)
                assert_matches(results, sys.argv[1], feed, sys.argv[2])
            assert bench.graph_launches >= 2
    """
    served = run(
        *FUSE, "exec", *switches, "--", sys.executable, "-c", program(text), path, dtype, **variables
    )
    line = r"fuse: model.onnx runs on .*, with 0 nodes on the CPU"
    assert [bool(re.fullmatch(line, each)) for each in our_lines(served)[-2:]] == [True, True]
