"""Squeeze-and-excite in two launches: the mean, then both layers and the scaling."""

import os

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import fusion
from tests.devices import Logged
from tests.support import KERNEL_TOLERANCE, relative_error, run_on_onnxruntime

DEVICE = os.environ.get("FUSE_TEST_DEVICE", "emulator")


def block(channels, hidden, dtype, *, other="x", outputs="", projects=False):
    kind = {"float32": "float", "float16": "float16"}[dtype]
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        block ({kind}[n, {channels}, h, w] x) => ({kind}[n, {channels}, h, w] y {outputs}) {{
            means = GlobalAveragePool(x)
            squeezed = Conv(means, w1, b1)
            hidden = Relu(squeezed)
            excited = Conv(hidden, w2)
            gate = HardSigmoid<alpha = 0.3, beta = 0.4>(excited)
            negated = Neg(x)
            {"scaled" if projects else "y"} = Mul(gate, {other})
            {"y = Conv(scaled, w3)" * projects}
        }}""")
    random = np.random.default_rng(0)
    for name, shape in {
        "w1": (hidden, channels, 1, 1),
        "b1": (hidden,),
        "w2": (channels, hidden, 1, 1),
        "w3": (channels, channels, 1, 1),
    }.items():
        weights = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(
            numpy_helper.from_array(weights.astype(np.float16).astype(dtype), name)
        )
    return model


def run(shape, hidden, dtype="float32", **changes):
    """The largest error of an output, and the kernels launched apart from changes of layout."""
    random = np.random.default_rng(1)
    x = (random.standard_normal(shape) + random.standard_normal((*shape[:2], 1, 1))).astype(dtype)
    session = fusion.InferenceSession(block(shape[1], hidden, dtype, **changes), device := Logged(DEVICE))
    expected = run_on_onnxruntime(block(shape[1], hidden, "float32", **changes), {"x": x.astype(np.float32)})
    error = np.max(
        [relative_error(*pair) for pair in zip(session.run(None, {"x": x}), expected, strict=True)]
    )
    return error, [call.kernel.name for call in device.launched if call.kernel.name != "copy"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("shape", "hidden"),
    [((2, 32, 37, 29), 8), ((3, 1144, 3, 5), 49), ((1, 264, 9, 9), 128), ((2, 7, 1, 1), 1)],
)
def test_it_is_two_launches_and_equal(shape, hidden, dtype):
    error, kernels = run(shape, hidden, dtype)
    assert kernels == ["reduce", "excite"]
    assert error < KERNEL_TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("hidden", "changes"),
    [(129, {}), (8, {"other": "negated"}), (8, {"outputs": ", float[n, 16, 1, 1] gate"})],
    ids=["too wide", "another tensor is scaled", "the gate is an output"],
)
def test_what_does_not_fit_runs_apart(hidden, changes):
    error, kernels = run((2, 16, 4, 3), hidden, **changes)
    assert "excite" not in kernels
    assert error < KERNEL_TOLERANCE["float32"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("hidden", "layers"), [(8, "excite"), (136, "pair")])
def test_the_layer_after_it_applies_the_gates(hidden, layers, dtype):
    model = block(24, hidden, dtype, projects=True)
    fusions = fusion.optimize(model, target="gfx1102", kernels="hip").report.fusions
    assert [each.chain for each in fusions if each.fused and "Mul" in each.chain] == ["Mul+Conv"]

    error, kernels = run((3, 24, 9, 5), hidden, dtype, projects=True)
    assert kernels == ["reduce", layers, "gemm"]
    assert error < KERNEL_TOLERANCE[dtype]


@pytest.mark.parametrize("dims", ["2, 4, 3, 3", "?, 4, 3, 3", "?, ?, ?, ?"])
@pytest.mark.parametrize("axes", [[0, 2, 3], [2], [2, 3]])
def test_only_a_mean_of_each_plane_is_squeezed(axes, dims):
    model = block(4, 2, "float32")
    [declared] = onnx.parser.parse_graph(f"g (float[{dims}] x) => () {{}}").input
    model.graph.input[0].CopyFrom(declared)
    model.graph.node[0].CopyFrom(onnx.helper.make_node("ReduceMean", ["x"], ["means"], axes=axes))
    # As an output, it has only the shape that the file declares.
    model.graph.output.append(onnx.helper.make_tensor_value_info("means", 1, [None, 4, None, None]))
    feed = {"x": np.random.default_rng(1).standard_normal((2, 4, 3, 3), np.float32)}
    [y, _] = fusion.InferenceSession(model, DEVICE).run(None, feed)
    assert relative_error(y, run_on_onnxruntime(model, feed)[0]) < KERNEL_TOLERANCE["float32"]
