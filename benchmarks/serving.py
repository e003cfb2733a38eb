"""What a server sees of a picture model whose height and width are symbolic.

    python benchmarks/serving.py ppocr_v4_det.onnx [--device cuda]

Measures the time to the first result, on an empty cache and a full one, as whole processes; what a new size
adds to a run; and the memory while threads run many sizes. Each of those results is then checked against
ONNX Runtime's CPU, with its optimizer off. Exits 1 if one is wrong, or if any run compiled.
"""

import argparse
import itertools
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from reference import TOLERANCES, page, reference_session, relative_error

import fusion

TOLERANCE = TOLERANCES["float32"]
MIB = 2**20

FIRST_RESULT = """
import sys, numpy, fusion
session = fusion.InferenceSession(sys.argv[1], sys.argv[2])
side = int(sys.argv[3])
session.run(None, {session.get_inputs()[0].name: numpy.zeros((1, 3, side, side), numpy.float32)})
print(session.stats.compiles)
"""


def feed(session, size, options):
    crop = page(options.largest)[..., : size[0], : size[1]]
    return {session.get_inputs()[0].name: np.ascontiguousarray(crop)}


def first_result(options):
    """The seconds that a whole process takes, and the kernels that it compiles."""
    command = [
        sys.executable,
        "-c",
        FIRST_RESULT,
        options.model,
        options.device,
        str(min(options.largest, 640)),
    ]
    start = time.perf_counter()
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return time.perf_counter() - start, int(printed)


def added_ms(session, inputs):
    """The first run at a size, less the second."""
    marks = [time.perf_counter()]
    for _ in range(2):
        session.run(None, inputs)
        marks.append(time.perf_counter())
    return 1000 * ((marks[1] - marks[0]) - (marks[2] - marks[1]))


def memory_line(session):
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    line = f"host {resident / MIB:.0f} MiB, held on the device {session.stats.device_bytes / MIB:.0f} MiB"
    if call := getattr(session._engine.device, "call", None):  # this counts graphs and modules too
        line += f", free on the GPU {call('MemGetInfo') / MIB:.0f} MiB"
    return f"{line}, {session.stats.compiles} compiles"


def serve(session, sizes, options, folder):
    """Results go to files, so that neither they nor ONNX Runtime count as our memory."""

    def request(size):
        np.savez(folder / f"{size}.npz", *session.run(None, feed(session, size, options)))

    start = time.perf_counter()
    with ThreadPoolExecutor(options.threads) as pool:
        for done, _ in enumerate(pool.map(request, sizes), 1):
            if done % max(len(sizes) // 10, 1) == 0:
                print(f"  after {done:4}: {memory_line(session)}", flush=True)
    print(f"  in {time.perf_counter() - start:.1f} s")


def errors(sizes, options, folder):
    reference = reference_session(options.model, threads=1)

    def error(size):
        with np.load(folder / f"{size}.npz") as saved:
            pairs = zip(saved.values(), reference.run(None, feed(reference, size, options)), strict=True)
            return np.max([relative_error(*pair) for pair in pairs])

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        return np.array(list(pool.map(error, sizes)))


def measure(options, folder):
    # The vendors' compilers have caches of their own, which would flatter the empty one.
    os.environ.update(FUSE_CACHE_DIR=str(folder / "cache"), CUDA_CACHE_DISABLE="1", AMD_COMGR_CACHE="0")
    print("first result, empty cache: {:.2f} s, {} compiles".format(*first_result(options)), flush=True)
    for _ in range(3):
        print("first result, full cache:  {:.2f} s, {} compiles".format(*first_result(options)), flush=True)
    sides = range(2 * options.multiple, options.largest + 1, options.multiple)
    every_size = list(itertools.product(sides, repeat=2))
    random.Random(0).shuffle(every_size)
    sizes = every_size[: options.sizes]
    with fusion.InferenceSession(options.model, options.device) as session:
        print(f"on {session.stats.device}, with {len(session.stats.cpu_nodes)} nodes on the CPU")
        _, *added = (added_ms(session, feed(session, size, options)) for size in every_size[::-1][:41])
        median = statistics.median(added)
        print(f"a new size adds {median:.1f} ms (median of {len(added)}), at most {max(added):.1f} ms")
        print(f"{len(sizes)} different sizes from {options.threads} threads:")
        serve(session, sizes, options, folder)
    found = errors(sizes, options, folder)
    right = np.count_nonzero(found <= TOLERANCE)
    print(
        f"{right} of {len(sizes)} within {TOLERANCE} of ONNX Runtime; the largest error is {found.max():.2g}"
    )
    return right == len(sizes) and session.stats.compiles == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--sizes", type=int, default=500)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--largest", type=int, default=960, help="side, in pixels")
    parser.add_argument(
        "--multiple", type=int, default=32, help="what the model wants each side to divide by"
    )
    with tempfile.TemporaryDirectory(prefix="fuse-serving-") as folder:
        return 0 if measure(parser.parse_args(), Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
