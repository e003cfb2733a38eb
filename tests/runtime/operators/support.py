"""Running small models with no fallback, on the device that FUSE_TEST_DEVICE names."""

import os

import numpy as np
import onnx
from onnx import helper, numpy_helper

import fusion
from tests.support import KERNEL_TOLERANCE, relative_error, run_on_onnxruntime

DEVICE = os.environ.get("FUSE_TEST_DEVICE", "emulator")


def open_session(model):
    return fusion.InferenceSession(model, DEVICE, cpu_fallback=False, kernels="hip")


def noise(*shape, seed=0):
    """Numbers that float16 holds exactly, so that both precisions share a reference."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return values.astype(np.float16).astype(np.float32)


def build(body, inputs, constants=None, *, outputs="y", opset=20):
    """A model from ONNX's text for its nodes. An input is an array, or the dimensions of a float32 one."""
    graph = onnx.parser.parse_graph(f"test () => () {{ {body} }}")
    for name, given in inputs.items():
        dtype, dims = (given.dtype, given.shape) if isinstance(given, np.ndarray) else (np.dtype("f4"), given)
        graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), dims))
    for name, given in (constants or {}).items():
        graph.initializer.append(numpy_helper.from_array(np.asarray(given), name))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def assert_close(results, expected, tolerance):
    assert len(results) == len(expected)
    for actual, wanted in zip(results, expected, strict=True):
        if wanted.dtype.kind == "f":
            assert relative_error(actual, wanted) <= tolerance
        else:
            np.testing.assert_array_equal(actual, wanted, strict=True)


def check(body, inputs, constants=None, *, dtype="float32", **options):
    """Compares with ONNX Runtime in float32, and returns the number of launches."""

    def converted(arrays):
        # Resize's scales are float32 in a model of any precision.
        return {
            name: each.astype(dtype) if np.asarray(each).dtype == np.float32 and name != "scales" else each
            for name, each in (arrays or {}).items()
        }

    expected = run_on_onnxruntime(build(body, inputs, constants, **options), inputs)
    with open_session(build(body, converted(inputs), converted(constants), **options)) as session:
        assert_close(session.run(None, converted(inputs)), expected, KERNEL_TOLERANCE[dtype])
        return session.stats.launches
