"""Compiles models with the real hipRTC, and reads the machine code of their layers and attentions.

    python benchmarks/amd_code.py MODEL.onnx[:SHAPE]... [--target CHIP...] [--fp16] [--iree BIN] [--summary]

Everything is read from the code, and nothing is timed: docs/amd-code.md defines the columns. It needs hipRTC,
llvm-objdump and llvm-readelf, under ROCM_PATH or on the PATH, and no GPU.
"""

import argparse
import statistics
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import machine_code
import numpy as np
import onnx

import fusion
from fusion.runtime.session import loaded_plan
from fusion.targets import find_target
from fusion.tools.precompile import Collector

CHIPS = ("gfx1030", "gfx1102", "gfx1151", "gfx1201", "gfx90a", "gfx942")
KERNELS = dict.fromkeys(("gemm", "halo", "pair", "depthwise"), "weights") | {
    "separable": "x",
    "attention": "y",
}
"""Each with an argument that has its type."""
IREE_CHIP = "gfx1100"
"""It refuses gfx1102, whose instructions are the same."""


@dataclass(frozen=True)
class Row:
    label: str
    function: machine_code.Function
    issue: machine_code.Issue
    waves: float
    ceiling: float
    work: int | None = None
    """Floating-point operations in one run."""

    @property
    def overlap(self):
        return self.issue.overlapped / self.issue.products

    @property
    def others(self):
        return self.issue.others / self.issue.products

    @property
    def dual(self):
        return self.issue.dual / self.issue.products


class Planner(Collector):
    """Enough of a device to plan a run that never starts."""

    def allocate(self, nbytes):
        return 256

    def free(self, address):
        pass

    def upload(self, address, array):
        pass

    def record(self, calls):
        return SimpleNamespace(replay=None, close=lambda: None)


def launches(model, target):
    with fusion.InferenceSession(model, Planner(target), kernels="hip", cpu_fallback=False) as session:
        types = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
        feed = {
            each.name: np.zeros(each.shape, types.get(each.type, np.int64)) for each in session.get_inputs()
        }
        return [step.work for step in loaded_plan(session, feed)[1].trace.steps]


def ours(model, target):
    """The rows of each kernel file, with the most work first."""
    work, samples, rows = Counter(), {}, {name: [] for name in KERNELS}
    for launch in launches(model, target):
        if launch.kernel.name.removeprefix("integer_") in KERNELS:
            work[launch.kernel] += launch.operations
            samples[launch.kernel] = launch.arguments[KERNELS[launch.kernel.name.removeprefix("integer_")]]
    functions = machine_code.compiled(work, target)
    for kernel, operations in work.most_common():
        function, sample = functions[kernel], samples[kernel]
        name = kernel.name.removeprefix("integer_")
        dtype = sample.dtype.name if name == kernel.name else "int8"
        issue = function.issue(target, dtype, usual=kernel.name == "attention")
        if name == "depthwise":  # All that a thread runs: its loop is over the window's few rows.
            dtype = "float32"
            issue = function.issue(target, dtype, whole=True, rounds=sample.shape[-2])
        elif name == "separable" or "IS_ONE_STEP = true" in kernel.definitions:  # No loop has its products.
            name = name.replace("halo", "halo in one step")
            issue = whole if (whole := function.issue(target, dtype, whole=True)).is_matrix else issue
        ceiling = machine_code.ceiling(issue, target, dtype)
        rows.setdefault(name, []).append(
            Row(kernel.label, function, issue, function.waves_per_simd(target), ceiling, operations)
        )
    return rows


def iree(model, tools, dtype):
    """Its loops of matrix instructions; or, in float32, of FMAs."""
    target = find_target(IREE_CHIP)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(model, folder / "model.onnx")
        subprocess.run([tools / "iree-import-onnx", "model.onnx", "-o", "model.mlir"], cwd=folder, check=True)
        options = ["--iree-hal-target-device=hip", f"--iree-rocm-target={IREE_CHIP}", "--iree-opt-level=O3"]
        options += ["--iree-hal-dump-executable-binaries-to=code", "-o", "model.vmfb"]
        subprocess.run([tools / "iree-compile", "model.mlir", *options], cwd=folder, check=True)
        functions = [
            each for path in folder.glob("code/*.hsaco") for each in machine_code.read(path.read_bytes())
        ]
    issues = [(each, each.issue(target, dtype)) for each in functions if each.main_loop]
    return [
        Row(each.name, each, issue, each.waves_per_simd(target), machine_code.ceiling(issue, target, dtype))
        for each, issue in issues
        if issue.is_matrix or dtype == "float32"
    ]


def details(row, rows):
    return {
        "Kernel": row.label,
        "Work": f"{row.work / sum(each.work for each in rows):.0%}" if row.work else "-",
        "Overlap": f"{row.overlap:.0%}",
        "Others a product": f"{row.others:.2f}",
        "Dual issue": f"{row.dual:.0%}",
        "Registers": row.function.registers,
        "Scratch": row.function.scratch_bytes,
        "Waves": f"{row.waves:g}",
        "Ceiling": f"{row.ceiling:.0%}",
    }


def summary(title, rows):
    """A ceiling's mean is harmonic, as that of speeds is. Where the work is not known, loops count alike."""

    def mean(figure):
        return statistics.fmean(map(figure, rows), [each.work or 1 for each in rows])

    return {
        "Kernels": title,
        "Loops that overlap": f"{sum(each.overlap >= 0.5 for each in rows)} of {len(rows)}",
        "Overlap": f"{mean(lambda it: it.overlap):.0%}",
        "Others a product, median": f"{statistics.median(each.others for each in rows):.2f}",
        "Others a product": f"{mean(lambda it: it.others):.2f}",
        "Dual issue": f"{mean(lambda it: it.dual):.0%}",
        "Registers": f"{mean(lambda it: it.function.registers):.0f}",
        "Waves": f"{mean(lambda it: it.waves):.1f}",
        "Ceiling": f"{1 / mean(lambda it: 1 / it.ceiling):.0%}",
    }


def print_table(title, lines):
    alignments = ["---"] + ["--:"] * (len(lines[0]) - 1)
    print(f"\n{title}\n")
    for cells in (lines[0], alignments, *(each.values() for each in lines)):
        print("|", " | ".join(map(str, cells)), "|")


def load(argument):
    """`PATH`, or `PATH:1,3,640,640` with the shape of its one input."""
    path, _, shape = argument.partition(":")
    model = onnx.load(path)
    if shape:
        dimensions = model.graph.input[0].type.tensor_type.shape.dim
        for dimension, length in zip(dimensions, shape.split(","), strict=True):
            dimension.dim_value = int(length)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", metavar="MODEL[:SHAPE]")
    parser.add_argument("--target", nargs="+", default=CHIPS, type=str, metavar="CHIP")
    parser.add_argument("--fp16", action="store_true", help="convert the models first")
    parser.add_argument(
        "--iree", type=Path, metavar="BIN", help="the folder with iree-compile and iree-import-onnx"
    )
    parser.add_argument("--summary", action="store_true", help="leave out the row of each kernel")
    arguments, tables = parser.parse_args(), {}
    for argument in arguments.models:
        model, name = load(argument), Path(argument).name
        if arguments.fp16:
            model = fusion.unfuse(fusion.optimize(model, target=CHIPS[0], kernels="hip", fp16=True).model)
        for chip in arguments.target:
            tables |= {
                f"{name}, {chip}, {file}": rows for file, rows in ours(model, find_target(chip)).items()
            }
        if arguments.iree:
            is_half = any(each.data_type == onnx.TensorProto.FLOAT16 for each in model.graph.initializer)
            rows = iree(model, arguments.iree.resolve(), "float16" if is_half else "float32")
            tables[f"{name}, {IREE_CHIP}, IREE"] = rows
    tables = {title: rows for title, rows in tables.items() if rows}
    print("Read from the machine code, not timed.")
    if not arguments.summary:
        for title, rows in tables.items():
            print_table(title, [details(row, rows) for row in rows])
    lines = [summary(title, rows) for title, rows in tables.items()]
    print_table("Weighted by work, but for the count, the median and IREE's rows.", lines)


if __name__ == "__main__":
    main()
