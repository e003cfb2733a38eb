"""Time `fuse check` beside the import that it cannot avoid, and weigh it on a model of over 2 GB.

    python benchmarks/check.py resnet50.onnx

The model is fused first, so that there are nodes to judge. Nothing is probed. Like optimizers.py, this
script imports only the standard library, since a process inherits the peak memory of its parent.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from optimizers import print_row, run_once

FUSE = [sys.executable, Path(__file__).parent.parent / "cli.py"]
OPTIONS = ["--target", "gfx1102", "--kernels", "hip"]

# 60 layers of 36 MiB. The data file is sparse: it takes no disk, but reading it would take memory.
LARGE_MODEL = """
import sys, pathlib, onnx
from onnx import TensorProto, helper

path, layers, channels = pathlib.Path(sys.argv[1]), 60, 1024
size = channels * channels * 9 * 4
nodes, weights = [], []
for index in range(layers):
    weight = TensorProto(name=f"w{index}", data_type=TensorProto.FLOAT, dims=[channels, channels, 3, 3])
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": "large.data", "offset": index * size, "length": size}.items():
        weight.external_data.add(key=key, value=str(value))
    weights.append(weight)
    attributes = {"domain": "com.microsoft", "activation": "Relu", "pads": [1] * 4}
    nodes.append(helper.make_node("FusedConv", [f"x{index}", weight.name], [f"x{index + 1}"], **attributes))
shape = [1, channels, 7, 7]
first, last = (helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, shape) for n in (0, layers))
graph = helper.make_graph(nodes, "large", [first], [last], weights)
imports = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
onnx.save(helper.make_model(graph, opset_imports=imports), path)
with path.with_name("large.data").open("wb") as data:
    data.truncate(layers * size)
"""


def measure(commands, repeats):
    """The commands take turns, so that a busy moment does not fall on one of them."""
    runs = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            runs[name].append(run_once(command, time_limit=60))
            if failure := runs[name][-1].failure:
                sys.exit(f"{name}: {failure}")
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        fused, large = Path(folder, "fused.onnx"), Path(folder, "large.onnx")
        subprocess.run([*FUSE, arguments.model, "-o", fused, *OPTIONS], check=True, stdout=subprocess.DEVNULL)
        subprocess.run([sys.executable, "-c", LARGE_MODEL, large], check=True)
        gigabytes = large.with_name("large.data").stat().st_size / 1e9
        commands = {
            '`python -c "import onnx_ir"`': [sys.executable, "-c", "import onnx_ir"],
            f"`fuse check`, {arguments.model.stem} fused": [*FUSE, "check", fused, *OPTIONS],
            f"`fuse check`, {gigabytes:.1f} GB of external data": [*FUSE, "check", large, *OPTIONS],
        }
        runs = measure(commands, arguments.repeats)

    print_row(["Command", f"Median of {arguments.repeats}", "Fastest", "Peak memory"])
    print_row(["---", "--:", "--:", "--:"])
    for name, results in runs.items():
        seconds = [run.seconds for run in results]
        peak = max(run.peak_mib for run in results)
        print_row([name, f"{statistics.median(seconds):.2f} s", f"{min(seconds):.2f} s", f"{peak:.0f} MiB"])


if __name__ == "__main__":
    main()
