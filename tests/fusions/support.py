"""A small model beside ONNX Runtime, with what it reports and what it launches."""

from types import SimpleNamespace

import numpy as np

import fusion
from tests.devices import Logged
from tests.runtime.operators.support import DEVICE, build
from tests.support import KERNEL_TOLERANCE, relative_error, run_on_onnxruntime


def assert_same(results, expected, tolerance):
    """A NaN must be where the reference has one."""
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(wanted))
        assert relative_error(np.nan_to_num(actual), np.nan_to_num(wanted)) <= tolerance


def run_model(model, feed, *, fp16=False, expected=None, tolerance=None):
    result = fusion.optimize(model, target="gfx1102", kernels="hip", fp16=fp16)
    with fusion.InferenceSession(result.model, device := Logged(DEVICE), cpu_fallback=False) as session:
        results = session.run(None, feed)
    tolerance = tolerance or KERNEL_TOLERANCE["float16" if fp16 else "float32"]
    assert_same(results, expected or run_on_onnxruntime(model, feed), tolerance)
    launches = [call.kernel.name for call in device.launched]
    return SimpleNamespace(launches=launches, fusions=result.report.fusions, results=results)


def run(body, feed, constants=None, *, dims=None, outputs="y", opset=20, **options):
    """`dims` has the declared shapes that are not those of `feed`."""
    model = build(body, feed, constants, outputs=outputs, opset=opset)
    for value in model.graph.input:
        for dim, declared in zip(
            value.type.tensor_type.shape.dim, (dims or {}).get(value.name, ()), strict=False
        ):
            if isinstance(declared, str):
                dim.dim_param = declared
    del model.graph.value_info[:]
    for value in model.graph.output if dims else ():
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    return run_model(model, feed, **options)


def refusal(outcome, kind):
    [entry] = (each for each in outcome.fusions if each.kind == kind)
    assert not entry.fused
    return entry.reason
