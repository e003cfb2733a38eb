"""The CPU time of `fuse compile` with an empty cache, its compilers' included. It needs hipRTC, and no GPU.

python benchmarks/first_start.py resnet50.onnx [--target gfx1102] [--fp16] [--against OTHER_CHECKOUT]
"""

import argparse
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent


def seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def first_start(checkout, arguments):
    """Its seconds of CPU, and the count of kernels."""
    with tempfile.TemporaryDirectory() as cache:
        # comgr has a cache of its own, which would flatter the empty one.
        variables = {"FUSE_CACHE_DIR": cache, "AMD_COMGR_CACHE": "0", "PYTHONPATH": str(checkout)}
        command, before = [sys.executable, checkout / "cli.py", "compile", *arguments], seconds_of_children()
        run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    if run.returncode:
        sys.exit(f"{checkout}: {run.stderr.strip()}")
    return seconds_of_children() - before, int(re.search(r"(\d+) kernels", run.stdout)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--target", default="gfx1102")
    parser.add_argument("--fp16", action="store_true", help="for an old checkout, convert the file instead")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="measured in turns with this one")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    arguments = [options.model, "--target", options.target, *["--fp16"] * options.fp16]
    checkouts = [CHECKOUT, *([options.against.resolve()] if options.against else [])]
    rounds = [[first_start(each, arguments) for each in checkouts] for _ in range(options.repeats)]
    medians = []
    for checkout, runs in zip(checkouts, zip(*rounds, strict=True), strict=True):
        seconds, kernels = zip(*runs, strict=True)
        medians.append(statistics.median(seconds))
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{checkout}: {medians[-1]:.2f} s of CPU ({spread}), {kernels[0]} kernels")
    if options.against:
        print(f"ratio: {medians[0] / medians[1]:.2f}")


if __name__ == "__main__":
    main()
