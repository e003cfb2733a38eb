"""What a call from Python adds to the GPU's time.

    python benchmarks/host.py resnet50 [MODEL...] [--batch 1 32]

A model is an ONNX file, whose first symbolic length is the batch, or a name from torchvision, which runs in
float16. It needs PyTorch for the GPU, whose tensors `run_on_device` is fed.
"""

import argparse
import statistics
import time

import numpy as np
import torch
from onnx import TensorProto, helper

import fusion
from fusion.tools.benchmark import benchmark

SIDE = 224
"""For the other symbolic lengths."""


def model_at(name, batch):
    if name.endswith(".onnx"):
        return name
    import models

    return models.convnet(name, "float16", batch)[2]


def feed_for(session, batch):
    chance, feed = np.random.default_rng(0), {}
    for each in session.get_inputs():
        shape = [dim if isinstance(dim, int) else SIDE if at else batch for at, dim in enumerate(each.shape)]
        kind = TensorProto.DataType.Value(each.type.removeprefix("tensor(").removesuffix(")").upper())
        feed[each.name] = chance.random(shape).astype(helper.tensor_dtype_to_np_dtype(kind))
    return feed


def on_device_ms(session, feed, repeats):
    """By the host's clock, with the release of the results. The median, after a warm-up."""
    tensors, times = {name: torch.from_numpy(each).cuda() for name, each in feed.items()}, []
    for _ in range(repeats + repeats // 10):
        start = time.perf_counter()
        session.run_on_device(None, tensors)
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times[-repeats:])


def row(session, feed, repeats):
    timed = benchmark(session, feed, repeats, by_step=False)
    if timed.device_ms is None:
        raise SystemExit("the model does not run on the GPU in one piece")
    pinned = {name: torch.from_numpy(each).pin_memory().numpy() for name, each in feed.items()}
    from_pinned = benchmark(session, pinned, repeats, by_step=False)
    walls = on_device_ms(session, feed, repeats), timed.numpy_ms, from_pinned.numpy_ms
    cells = [timed.device_ms, *(each for wall in walls for each in (wall, wall - timed.device_ms))]
    return " | ".join(f"{each:.3f}" for each in cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=500)
    options = parser.parse_args()
    print("| Model | Input | GPU, ms | `run_on_device` | adds | NumPy to NumPy | adds | Pinned | adds |")
    print(f"|---|---|{'--:|' * 7}")
    for name in options.models:
        for batch in options.batch:
            with fusion.InferenceSession(model_at(name, batch), options.device) as session:
                feed, device = feed_for(session, batch), session.stats.device
                shapes = ", ".join("x".join(map(str, each.shape)) for each in feed.values())
                print(f"| {name} | {shapes} | {row(session, feed, options.repeats)} |", flush=True)
    print(f"\nMedians of {options.repeats} calls on {device}.")


if __name__ == "__main__":
    main()
