"""What the benchmarks check their results against."""

import functools
import random

import numpy as np
import onnxruntime
from PIL import Image, ImageDraw, ImageFont

TOLERANCES = {"float16": 2e-2, "float32": 1e-4}


def reference_session(model, threads=2):
    """ONNX Runtime's CPU, with its optimizer off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.enable_mem_pattern = False  # or it keeps a plan for every size that it has seen
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def on_onnxruntime(model, feed):
    return reference_session(model).run(None, feed)


def relative_error(actual, expected):
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


@functools.cache
def page(side):
    """Text, since on noise a text detector gives zeros, whose relative error means nothing."""
    picture, chance = Image.new("RGB", (side, side), "white"), random.Random(0)
    words = ["Invoice", "2048", "harbour", "Monday", "total", "ticket", "Street", "platform"]
    font = ImageFont.load_default(20)
    for top in range(4, side, 32):
        ImageDraw.Draw(picture).text((4, top), " ".join(chance.choices(words, k=side // 30)), "black", font)
    return np.asarray(picture, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1
