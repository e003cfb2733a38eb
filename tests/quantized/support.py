"""Quantized models from ONNX's text, and what becomes of them."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

import fusion
from tests.devices import Logged
from tests.runtime.operators.support import DEVICE
from tests.support import run_on_onnxruntime


class Outcome(NamedTuple):
    results: list
    kernels: list
    """The name of each launch's."""


def model_of(body, inputs, constants=None, *, outputs="y", opset=21, symbolic=False):
    graph = onnx.parser.parse_graph(f"test () => () {{ {body} }}")
    for name, array in inputs.items():
        element, is_open = helper.np_dtype_to_tensor_dtype(array.dtype), symbolic and name == "x"
        dims = ["n", *array.shape[1:]] if is_open else array.shape
        graph.input.append(helper.make_tensor_value_info(name, element, dims))
    graph.initializer.extend(
        numpy_helper.from_array(np.asarray(it), name) for name, it in (constants or {}).items()
    )
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=imports)


def run(model, feed, device=DEVICE, **options):
    """With the fallback forbidden. It runs twice, to show that the first run leaves its counters at zero."""
    logged = Logged(device)
    with fusion.InferenceSession(model, logged, cpu_fallback=False, kernels="hip", **options) as session:
        session.run(None, {name: -each if each.dtype.kind == "f" else each for name, each in feed.items()})
        logged.launched.clear()
        return Outcome(session.run(None, feed), [call.kernel.name for call in logged.launched])


def check(body, inputs, constants=None, *, steps=0, device=DEVICE, **options):
    """Equal to ONNX Runtime bit for bit, or within so many `steps`. Returns the kernels, but for copies."""
    model = model_of(body, inputs, constants, **options)
    outcome = run(model, inputs, device)
    for actual, wanted in zip(outcome.results, run_on_onnxruntime(model, inputs), strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(actual.astype(np.float64), wanted, rtol=0, atol=steps)
        assert wanted.size < 20 or len(np.unique(wanted)) > 8, "it is saturated, and shows little"
    return [each for each in outcome.kernels if each != "copy"]


def levels(*shape, dtype="uint8", seed=0, span=256):
    """`span` of them, around the middle of the type's."""
    middle = 128 * (dtype == "uint8")
    return (
        np.random.default_rng([seed, *shape])
        .integers(middle - span // 2, middle + span // 2, shape)
        .astype(dtype)
    )


def scales(*shape, around, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(0.7, 1.4, shape) * around, np.float32)
