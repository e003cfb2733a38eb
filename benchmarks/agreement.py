"""Quantizes a model in each way, and says how far we and ONNX Runtime itself are from its plainest run.

    python benchmarks/agreement.py model.onnx FEED.npz... [--device emulator]

That run has one thread, and the optimizer off. The feeds also calibrate.
"""

import argparse
import statistics

import numpy as np
import onnx
import onnxruntime
import quantizing
from reference import reference_session, relative_error

import fusion


def cells(model, feeds, device):
    expected = [reference_session(model, threads=1).run(None, feed)[0] for feed in feeds]
    ours = fusion.InferenceSession(model, device, cpu_fallback=False)
    for session in (ours, reference_session(model, threads=16), onnxruntime.InferenceSession(model)):
        errors = [*map(relative_error, (session.run(None, feed)[0] for feed in feeds), expected)]
        yield f"{statistics.median(errors):.2g}, {max(errors):.2g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=onnx.load)
    parser.add_argument("feeds", nargs="+", type=lambda path: dict(np.load(path)))
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    print("| Form | Ours: median, largest | On 16 threads | Optimized |\n|---|--:|--:|--:|")
    for way in quantizing.WAYS:
        model = quantizing.quantized(options.model, way, options.feeds).SerializeToString()
        print(f"| {way} | {' | '.join(cells(model, options.feeds, options.device))} |", flush=True)


if __name__ == "__main__":
    main()
