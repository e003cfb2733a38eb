"""Runs whole models on a device with the CPU forbidden, in fp32 and after `--fp16`, against ONNX Runtime.

    python benchmarks/accuracy.py [--device cuda] yolov8n.onnx ppocr_v4_det.onnx:1,3,640,640 resnet50

A name that is no file is torchvision's, with seeded weights. The input is noise; with a shape given it
is a picture of text, since a text detector gives zeros on noise. An `.npz` beside a model, as
export_transformers.py writes it, has its inputs. Exits 1 if a result is out of tolerance.
"""

import argparse
import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from reference import TOLERANCES, page, reference_session, relative_error

import fusion


def model_bytes(name):
    if Path(name).exists():
        return Path(name).read_bytes()
    import seeded_models

    return seeded_models.exported(seeded_models.seeded(name), 1)


def input_for(described, shape):
    dtype = np.float16 if described.type == "tensor(float16)" else np.float32
    if shape:
        batch, _, height, width = map(int, shape.split(","))
        return np.repeat(page(max(height, width))[..., :height, :width], batch, axis=0).astype(dtype)
    dims = [dim if isinstance(dim, int) and dim > 0 else 2 for dim in described.shape]
    return np.random.default_rng(0).standard_normal(dims).astype(dtype)


def measure(options, argument):
    """The launches, and the worst output's error for each type. A float16 model has no float32 error."""
    name, _, shape = argument.partition(":")
    original, errors = model_bytes(name), {}
    reference = reference_session(original)
    if (saved := Path(name).with_suffix(".npz")).exists():
        feed = dict(np.load(saved))
    else:
        feed = {each.name: input_for(each, shape) for each in reference.get_inputs()}
    expected = reference.run(None, feed)
    is_half = any(each.dtype == np.float16 for each in feed.values())
    for dtype in ("float16",) if is_half else ("float32", "float16"):
        model = fusion.optimize(original, target="gfx1102", kernels="hip", fp16=dtype == "float16").model
        with fusion.InferenceSession(model, options.device, cpu_fallback=options.cpu_fallback) as session:
            pairs = zip(session.run(None, feed), expected, strict=True)
            errors[dtype] = np.max([relative_error(*pair) for pair in pairs])
    return session.stats.launches, errors


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", metavar="MODEL[:SHAPE]")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--cpu-fallback", action="store_true", help="allow the CPU after all")
    parser.add_argument("--jobs", type=int, default=4)
    arguments, passed = parser.parse_args(), True
    print("| Model | Launches in fp16 | fp32 error | fp16 error |\n|---|--:|--:|--:|")
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        measured = pool.map(functools.partial(measure, arguments), arguments.models)
        for argument, (launches, errors) in zip(arguments.models, measured, strict=True):
            name = Path(argument.partition(":")[0]).stem
            cells = (f"{errors[dtype]:.1e}" if dtype in errors else "-" for dtype in ("float32", "float16"))
            print(f"| {name} | {launches} | {' | '.join(cells)} |", flush=True)
            passed &= all(error <= TOLERANCES[dtype] for dtype, error in errors.items())
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
