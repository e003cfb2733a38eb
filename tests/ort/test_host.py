"""Nothing that the provider does takes its host down. Each program has a process of its own."""

import signal
import sys
import textwrap

import pytest

from tests.ort.support import WHOLLY_OURS, our_lines, program, run
from tests.runtime.hip_double import build_rocm

PREFER = """
import fusion
from tests.devices import Logged
device = Logged()
fusion.ort.prefer(device)
"""


def run_preferring(text, **expected):
    return run(sys.executable, "-c", program(PREFER + textwrap.dedent(text)), **expected)


def test_sessions_may_outlive_the_interpreter_and_serve_its_exit_handlers():
    text = """
        import atexit, ctypes
        kept, cycle, leaked = load(), load(), load()
        cycle.itself = cycle
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))
        atexit.register(lambda: (check(kept), check(load()), print("served")))
        sys.exit(3)
    """
    result = run_preferring(text, status=3)
    assert result.stdout == "served\n" and result.stderr.splitlines() == our_lines(result)


def test_daemon_threads_may_be_in_a_run_at_exit():
    text = """
        session, upload, started = load(), device.upload, threading.Semaphore(0)

        def slowly(*arguments):
            started.release()
            time.sleep(0.05)
            upload(*arguments)

        def serve():
            while True:
                session.run(None, FEED)

        device.upload = slowly
        for _ in range(4):
            threading.Thread(target=serve, daemon=True).start()
        for _ in range(8):
            started.acquire()
    """
    assert run_preferring(text).stderr == f"fuse: a model in memory {WHOLLY_OURS}\n"


def test_a_session_may_be_collected_in_the_middle_of_anothers_run():
    text = """
        import gc
        gc.disable()
        session, upload = load(), device.upload
        check(session)
        held = len(device.allocations)
        check(garbage := load())
        garbage.itself = garbage
        del garbage
        assert len(device.allocations) > held
        device.upload = lambda *arguments: (gc.collect(), upload(*arguments))
        check(session)
        assert len(device.allocations) == held
    """
    run_preferring(text)


def test_a_fork_in_the_middle_of_another_threads_run():
    """With one thread: a child that inherits a pool of ONNX Runtime's own hangs at exit, on any provider."""
    text = """
        from tests.ort.support import WITH_NONZERO, options_with

        options = options_with(intra_op_num_threads=1)
        session = onnxruntime.InferenceSession(WITH_NONZERO.SerializeToString(), options)
        upload, inside, go_on = device.upload, threading.Event(), threading.Event()
        device.upload = lambda *arguments: (inside.set(), go_on.wait(), upload(*arguments))
        threading.Thread(target=session.run, args=(None, FEED)).start()
        inside.wait()
        if not (child := os.fork()):
            signal.alarm(60)
            device.upload = upload
            assert_matches(session.run(None, FEED), WITH_NONZERO, FEED)
            del session
            check(load())
            sys.exit(7 if device.launched else 1)
        go_on.set()
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    run_preferring(text, status=7)


def test_a_forked_child_gets_the_gpu_unless_its_parent_has_used_it(tmp_path):
    text = """
        import fusion
        from tests.runtime.hip_double import plugged_in

        def child_launches(work):
            if not (child := os.fork()):
                before = bench.graph_launches
                work()
                os._exit(bench.graph_launches > before)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        # Another process cannot see the double's GPU, so its answer is given here.
        fusion.ort.gpus._look_elsewhere = lambda spec: fusion.ort.gpus.Gpus(True, 0, 1)
        with plugged_in() as bench:
            fusion.ort.prefer("hip")
            print(child_launches(lambda: check(load())))
            session = load()
            print(child_launches(lambda: (check(session), check(load()))))
            check(session)
            del session
    """
    result = run(sys.executable, "-c", program(text), ROCM_PATH=build_rocm(tmp_path))
    assert result.stdout.split() == ["1", "0"]
    warnings = [line for line in our_lines(result) if "warning" in line]
    assert len(warnings) == 2 and all("load models after the fork" in line for line in warnings)


@pytest.mark.parametrize("member", ["load", "upload"])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 5)])
def test_a_signal_inside_a_callback_ends_the_program_as_it_would_anywhere(member, number, status):
    text = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))

        def interrupted(*arguments):
            del device.{member}
            signal.raise_signal({number:d})

        device.{member} = interrupted
        try:
            load().run(None, FEED)
            print("went on")
        finally:
            check(load())
            print("cleaned up")
    """
    result = run_preferring(text, status=status)
    assert result.stdout == "cleaned up\n" and "Exception ignored" not in result.stderr


def test_a_timeout_at_any_moment_of_a_run_is_raised_and_leaves_the_session_sound():
    text = """
        import random

        def time_out(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, time_out)
        session, moments = load(), random.Random(0)
        expected = session.run(None, FEED)
        check(session)
        began = time.perf_counter()
        session.run(None, FEED)
        period = time.perf_counter() - began

        def serve():
            signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-6, 2 * period))
            while True:
                assert (session.run(None, FEED)[0] == expected[0]).all()

        for _ in range(300):
            try:
                serve()
            except TimeoutError:
                pass
        device.launched.clear()
        check(session)
        assert device.launched
    """
    assert run_preferring(text).stderr == f"fuse: a model in memory {WHOLLY_OURS}\n"


def test_whichever_callback_raises_the_caller_gets_an_answer_or_an_exception():
    text = """
        from unittest import mock
        from fusion.ort import piece, provider

        onnxruntime.set_default_logger_severity(4)
        members = [(provider.Provider, name) for name in ("__init__", "claim", "compile", "report")]
        for owner, name in [*members, (piece.Piece, "compute"), (piece.Piece, "close")]:
            with mock.patch.object(owner, name, side_effect=RecursionError("a bug of ours")):
                try:
                    check(load(enable_fallback=False))
                    print(name, "answered")
                except Exception as error:
                    print(name, "raised" if "RecursionError: a bug of ours" in str(error) else error)
        check(load())
    """
    result = run_preferring(text)
    outcomes = dict(line.split(maxsplit=1) for line in result.stdout.splitlines())
    assert outcomes.pop("compute") == "raised" and set(outcomes.values()) == {"answered"}
    assert "Exception ignored" not in result.stderr
