"""Time `fuse` beside ONNX Runtime, onnxslim and onnxsim, file to file, as whole processes.

    python -m venv peers && peers/bin/pip install onnxruntime onnxslim onnxsim
    python benchmarks/optimizers.py resnet50.onnx --peers peers/bin/python

Prints a Markdown table of median wall and CPU time, peak resident memory and nodes left, for the models
given and for chains of each block at each size. A process inherits the peak of the one that starts it,
so this script imports only the standard library.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
BLOCKS = ("conv-relu", "conv-bn-relu", "residual")
"""Those of chain_model.py."""

# Its best setting for FusedConv: the NchwcTransformer would rewrite the convolutions for this CPU.
ONNXRUNTIME = """
import sys, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
options.optimized_model_filepath = sys.argv[2]
ort.InferenceSession(
    sys.argv[1], options, providers=["CPUExecutionProvider"], disabled_optimizers=["NchwcTransformer"]
)
"""
ONNXSLIM = "import sys, onnxslim; onnxslim.slim(*sys.argv[1:])"
ONNXSIM = """
import sys, onnx, onnxsim
onnx.save(onnxsim.simplify(sys.argv[1])[0], sys.argv[2])
"""
PEERS = {"onnxruntime": ONNXRUNTIME, "onnxslim": ONNXSLIM, "onnxsim": ONNXSIM}

COUNT_NODES = """
import sys, onnx
print(sum(node.op_type != "Constant" for node in onnx.load(sys.argv[1], load_external_data=False).graph.node))
"""
VERSIONS = (
    "import sys, importlib.metadata as m; print(*(f'{n} {m.version(n)}' for n in sys.argv[1:]), sep=', ')"
)


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_mib: float
    failure: str | None


def run_once(command, time_limit):
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        timer = threading.Timer(time_limit, os.kill, (process.pid, signal.SIGKILL))
        timer.start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
        finally:
            timer.cancel()
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        failure = None
        if process.returncode:
            log.seek(0)
            last_line = log.read().strip().rpartition("\n")[2][:80]
            failure = f"over {time_limit:g} s" if seconds >= time_limit else f"failed: {last_line}"
    return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, failure)


def commands(model, output, arguments):
    # --kernels hip, so that the time is the optimizer's and not that of probing an installed MIOpen.
    ours = [HERE.parent / "cli.py", model, "-o", output, "--target", arguments.target, "--kernels", "hip"]
    peers = {name: [arguments.peers, "-c", PEERS[name], model, output] for name in arguments.tools}
    return {"fuse": [sys.executable, *ours], **peers}


def measure(model, folder, arguments):
    """A row per tool. The tools take turns, so that a busy moment does not fall on one of them."""
    output = folder / "out.onnx"
    tools = commands(model, output, arguments)
    runs, nodes_left = {name: [] for name in tools}, {}
    for _ in range(arguments.repeats):
        for name, command in tools.items():
            if not any(run.failure for run in runs[name]):
                output.unlink(missing_ok=True)
                runs[name].append(run_once(command, arguments.time_limit))
                if not runs[name][-1].failure and name not in nodes_left:
                    nodes_left[name] = count_nodes(output)
    nodes = count_nodes(model)
    for name, results in runs.items():
        if failure := results[-1].failure:
            yield model.stem, f"{nodes:,}", name, failure, "", "", ""
        else:
            seconds = statistics.median(run.seconds for run in results)
            cpu_seconds = statistics.median(run.cpu_seconds for run in results)
            peak = max(run.peak_mib for run in results)
            yield (
                model.stem,
                f"{nodes:,}",
                name,
                f"{seconds:.2f} s",
                f"{cpu_seconds:.2f} s",
                f"{peak:.0f} MiB",
                f"{nodes_left[name]:,}",
            )


def warm_up(folder, arguments):
    """Give every tool compiled bytecode, as pip would. Without it, imports take up to twice as long."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    for command in commands(write_chain(folder, BLOCKS[-1], 10), folder / "out.onnx", arguments).values():
        run_once(command, arguments.time_limit)


def write_chain(folder, block, size):
    path = folder / f"{block}_{size}.onnx"
    subprocess.run([sys.executable, HERE / "chain_model.py", block, str(size), path], check=True)
    return path


def count_nodes(model):
    return int(subprocess.check_output([sys.executable, "-c", COUNT_NODES, model]))


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--peers", default=sys.executable, help="a Python that has the peers")
    parser.add_argument(
        "--chains", nargs="*", type=int, default=[6_250, 12_500, 25_000, 50_000], help="sizes, in nodes"
    )
    parser.add_argument("--blocks", nargs="*", choices=BLOCKS, default=BLOCKS, help="what the chains repeat")
    parser.add_argument("--tools", nargs="+", choices=PEERS, default=list(PEERS), help="the peers to run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--time-limit", type=float, default=90, help="seconds for one run")
    parser.add_argument("--target", default="gfx1102")
    arguments = parser.parse_args()

    subprocess.run([arguments.peers, "-c", VERSIONS, *arguments.tools], check=True)
    print(f"{os.cpu_count()} cores; median of {arguments.repeats}\n")
    print_row(["Model", "Nodes", "Tool", "Time", "CPU time", "Peak memory", "Nodes left"])
    print_row(["---", "--:", "---", "--:", "--:", "--:", "--:"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        warm_up(folder, arguments)
        chains = [write_chain(folder, block, size) for block in arguments.blocks for size in arguments.chains]
        for model in (*arguments.models, *chains):
            for row in measure(model, folder, arguments):
                print_row(row)


if __name__ == "__main__":
    main()
