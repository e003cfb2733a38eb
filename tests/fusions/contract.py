"""What holds of every kind of fusion, on each of its examples."""

import os
import re

import numpy as np
import onnx
from onnx import helper, numpy_helper

import fusion
from fusion import pipeline
from fusion.capability import CapabilityTable
from fusion.files.interop import to_ir
from fusion.files.saving import to_proto
from fusion.fusions.registry import FUSIONS
from fusion.passes.unfuse.rewrite import unfuse
from fusion.tools.benchmark import benchmark
from tests.devices import Logged
from tests.fused_models import assert_standard
from tests.support import KERNEL_TOLERANCE, MODEL_TOLERANCE, relative_error, run_on_onnxruntime

DEVICE = os.environ.get("FUSE_TEST_DEVICE", "emulator")
LENGTHS = {"n": 3, "h": 5, "w": 4}


def parse(example):
    """The model, with constants for its inputs in capitals, and values for the others."""
    imports = '"": 17' + ', "local": 1' * ("local." in example)
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{imports}]> example {example}")
    random, feed = np.random.default_rng(0), {}
    for value in list(model.graph.input):
        shape = [dim.dim_value or LENGTHS[dim.dim_param] for dim in value.type.tensor_type.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        numbers = np.asarray(random.standard_normal(shape), np.float32)
        if dtype.kind != "f":  # Small, or ONNX Runtime's own sums saturate on a CPU with no VNNI.
            numbers = random.integers(
                -60 * (dtype.kind == "i"), 60 if dtype.kind == "i" else 256, shape, dtype
            )
        if value.name.isupper():
            scaled = numbers / np.sqrt(np.prod(shape[1:])) if dtype.kind == "f" else numbers
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(scaled, dtype), value.name))
            model.graph.input.remove(value)
        else:
            feed[value.name] = numbers
    return onnx.shape_inference.infer_shapes(model, strict_mode=True), feed


def with_batch(example, batch):
    """As the first length of each input that is fed."""
    return re.sub(r"\[\w+(,[^]]*\] [a-z]\w*[,)])", rf"[{batch}\1", example)


def assert_close(results, expected, tolerance):
    for actual, wanted in zip(results, expected, strict=True):
        assert relative_error(actual, wanted) <= tolerance


def assert_the_report_is_what_runs(model, report, feed, device=DEVICE):
    """Each fused entry is one launch, of the kernel named. Returns the session's results."""
    logged = Logged(device)
    with fusion.InferenceSession(model, logged, kernels="hip") as session:
        results = session.run(None, feed)
        kernels = [call.kernel for call in logged.launched]
        steps = list(zip(benchmark(session, feed, 1, by_step=True).steps, kernels, strict=True))
    for entry in report.fusions:
        if entry.fused:
            *layouts, launch = (kernel for step, kernel in steps if step.node == entry.node)
            assert {each.name for each in layouts} <= {"copy"}
            assert (entry.provider, entry.kernel) == ("hip", launch.title or launch.name)
    # And no launch does the work of several nodes unannounced.
    reported = {each.node for each in report.fusions if each.fused}
    several = {step.node for step, kernel in steps if "+" in kernel.label or kernel.name == "excite"}
    assert several <= reported
    return results


def by_reference(model, target):
    """The model as a session has it, with each fused node replaced by its kind's reference."""
    loaded = to_ir(model)
    job = pipeline.run(loaded, CapabilityTable(target, kernels="hip"), pipeline.Options(for_session=True))
    assert unfuse(loaded).total() >= sum(each.fused for each in job.at_load)
    assert_standard(to_proto(loaded))
    return to_proto(loaded)


def assert_contract(kind, example, dtype, device=DEVICE):
    model, feed = parse(example)
    target, expected = Logged(device).target, run_on_onnxruntime(model, feed)
    options = {"target": target.name, "kernels": "hip"}
    result = fusion.optimize(model, fp16=dtype == "float16", **options)
    [entry] = (
        each
        for each in result.report.fusions
        if each.fused and each.kind == (FUSIONS[kind].reported_as or kind)
    )
    assert entry.absorbed

    onnx.checker.check_model(result.model, full_check=True)
    assert_close(run_on_onnxruntime(result.model, feed), expected, MODEL_TOLERANCE[dtype])
    assert fusion.check(result.model, **options).ok

    plain = fusion.unfuse(result.model)
    assert_standard(plain)
    assert_close(run_on_onnxruntime(plain, feed), expected, MODEL_TOLERANCE[dtype])

    reference = run_on_onnxruntime(by_reference(result.model, target), feed)
    assert_close(reference, expected, MODEL_TOLERANCE[dtype])
    for loaded in (result.model, model) if dtype == "float32" else (result.model,):
        results = assert_the_report_is_what_runs(loaded, result.report, feed, device)
        assert_close(results, reference, KERNEL_TOLERANCE[dtype])
    # The example is this fusion and little else: no node that it could take in is left to another.
    assert [each for each in result.report.fusions if each.fused] == [entry]
    return result
