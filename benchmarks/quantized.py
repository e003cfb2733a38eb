"""Times quantized models beside our own float16 on one NVIDIA GPU, and compares them with ONNX Runtime's CPU.

    python benchmarks/quantized.py [MODEL...]

It needs torch, torchvision, transformers, onnxruntime and the `cuda` extra.
"""

import itertools
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

import models
import numpy as np
import onnx
import onnxruntime
import quantizing
from reference import reference_session, relative_error

import fusion
from fusion.tools.benchmark import benchmark

MODELS = ("resnet50", "mobilenet_v2", "minilm")
BATCHES, INPUTS = (1, 32), 5


def prepared(name, way):
    """The model and an input for each batch. For a quantized one, also how it agrees."""
    import torch

    torch.set_num_threads(2)
    make = models.transformer if name == "minilm" else models.convnet
    random, cases = np.random.default_rng(0), {}

    def feed(batch):
        shape, is_text = (batch, *x.shape[1:]), x.dtype.kind == "i"
        given = random.integers(1000, 30000, shape) if is_text else random.standard_normal(shape, np.float32)
        return {"input": given.astype(np.float16) if way == "float16" and not is_text else given}

    for batch in BATCHES:
        _, original, model, x = make(name, "float16", batch)
        if way != "float16":
            calibration = [feed(batch) for _ in range(4 if batch == 1 else 1)]
            model = quantizing.quantized(
                onnx.load_from_string(original), way, calibration
            ).SerializeToString()
        cases[batch] = model, feed(batch)
        fusion.InferenceSession(model, "cuda").close()  # fills the cache of code objects
    return cases, {} if way == "float16" else agreement(cases[1][0], [feed(1) for _ in range(INPUTS)])


def agreement(model, feeds):
    """Against ONNX Runtime with its optimizer off, the median over the feeds."""

    def ours(given, feed):
        with fusion.InferenceSession(given, "cuda", cpu_fallback=False) as session:
            return session.run(None, feed)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 3
    sessions = reference_session(model), onnxruntime.InferenceSession(model, options)
    rows = [(ours(model, feed)[0], *(each.run(None, feed)[0] for each in sessions)) for feed in feeds]
    shares, steps = zip(*quantizing.layer_by_layer(onnx.load_from_string(model), feeds[0], ours), strict=True)
    return {
        "ours against it": statistics.median(relative_error(own, off) for own, off, _ in rows),
        "itself, optimized": statistics.median(relative_error(on, off) for _, off, on in rows),
        "ours against that": statistics.median(relative_error(own, on) for own, _, on in rows),
        "most levels that differ in a layer": max(shares),
        "by": max(steps),
    }


def main():
    cases = list(itertools.product(sys.argv[1:] or MODELS, ("float16", *quantizing.WAYS)))
    with ProcessPoolExecutor(9, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(prepared, *zip(*cases, strict=True)))
    half = {}
    for (name, way), (batches, errors) in zip(cases, results, strict=True):
        cells = []
        for batch, (model, feed) in batches.items():
            with fusion.InferenceSession(model, "cuda", cpu_fallback=False) as session:
                timed = benchmark(session, feed, models.REPEATS, by_step=False)
            ratio = timed.device_ms / half.setdefault((name, batch), timed.device_ms)
            cells.append(f"batch {batch}: {timed.device_ms:.3f} ms ({ratio:.2f}), {timed.launches} launches")
        print(name, way, *cells, *(f"{what} {error:.2g}" for what, error in errors.items()), sep=" | ")


if __name__ == "__main__":
    main()
