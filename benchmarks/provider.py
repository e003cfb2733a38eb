"""What it adds to a run to go through ONNX Runtime, from NumPy to NumPy.

    python benchmarks/provider.py resnet50.onnx [--device cuda] [--fp16]

A symbolic length is taken as 1. The two ways take turns, in rounds, so that they see the same machine.
"""

import argparse
import statistics
import time

import numpy as np
import onnxruntime

import fusion

ROUNDS, RUNS = 15, 100


def median_ms(session, feed):
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--fp16", action="store_true")
    options = parser.parse_args()

    direct = fusion.InferenceSession(options.model, options.device, fp16=options.fp16)
    fusion.ort.prefer(options.device, fp16=options.fp16)
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    through = onnxruntime.InferenceSession(options.model, settings)
    shapes = {it.name: [n if isinstance(n, int) else 1 for n in it.shape] for it in direct.get_inputs()}
    feed = {name: np.random.default_rng(0).standard_normal(shapes[name], np.float32) for name in shapes}
    rounds = [(median_ms(direct, feed), median_ms(through, feed)) for _ in range(ROUNDS)]
    alone, both = map(statistics.median, zip(*rounds, strict=True))
    added = sorted(second - first for first, second in rounds)
    print(f"directly {alone:.3f} ms, through ONNX Runtime {onnxruntime.__version__} {both:.3f} ms")
    print(
        f"added: {statistics.median(added):.3f} ms; from {added[0]:.3f} to {added[-1]:.3f} in {ROUNDS} rounds"
    )


if __name__ == "__main__":
    main()
