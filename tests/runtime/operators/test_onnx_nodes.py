"""ONNX's own node tests. Each case of a claimed operator passes, or is refused at load for a stated limit."""

import copy
import re
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

from fusion.algebra.types import ANY
from fusion.errors import ModelError
from fusion.runtime.operators import CATALOG
from tests.runtime.operators.support import assert_close, open_session
from tests.support import KERNEL_TOLERANCE

LIMITS = {
    r"averagepool_1d_dilations_same": "runtimes disagree",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "runtimes disagree",
    r"batchnorm_.*training_mode": "training mode",
    r"convtranspose_3d": "3-D convolution",
    r"dropout_default_mask": "mask",
    r"identity_(opt|sequence)": "not a dense tensor",
    r"maxpool_with_argmax": "indices",
    r"resize_.*scales_.*align_corners": "align_corners",
    r"resize_tf_crop_and_resize": "tf_crop_and_resize",
    r"training_dropout": "training mode",
}
"""By the name of a case, what its refusal says."""


@pytest.fixture(scope="module")
def cases():
    """By operator. ONNX generates them, which takes seconds."""
    with warnings.catch_warnings(action="ignore"):
        loaded = load_model_tests(kind="node")
    found = defaultdict(list)
    for case in loaded:
        model, data_sets = read(case)
        if len(model.graph.node) == 1 and model.graph.node[0].domain == "" and "_expanded" not in case.name:
            # Not has had one version, so its cases declare an opset older than any that we read.
            model.opset_import[0].version = max(model.opset_import[0].version, 7)
            found[model.graph.node[0].op_type].append((case, model, data_sets))
    return found


def read(case):
    """Older releases of ONNX ship the cases as files."""
    if case.model is not None:
        return case.model, case.data_sets

    def tensors(folder, kind):
        return [onnx.load_tensor(path) for path in sorted(folder.glob(f"{kind}_*.pb"))]

    folders = sorted(Path(case.model_dir).glob("test_data_set_*"))
    data_sets = [(tensors(folder, "input"), tensors(folder, "output")) for folder in folders]
    return onnx.load(Path(case.model_dir) / "model.onnx"), data_sets


def as_array(given):
    return onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else np.asarray(given)


def expected_refusal(case, model, claim):
    values = [*model.graph.input, *model.graph.output]
    for index, value in enumerate(values):
        if value.type.HasField("tensor_type"):
            name = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name
            if name not in (ANY if index else claim.types):
                return f"no kernel for {'string' if name == 'object' else name}"
    return next(
        (reason for pattern, reason in LIMITS.items() if re.match(f"test_{pattern}", case.name)), None
    )


def run_case(case, model, data_sets):
    with open_session(model) as session:
        for inputs, outputs in data_sets:
            feed = dict(zip((value.name for value in model.graph.input), map(as_array, inputs), strict=True))
            for actual, wanted in zip(session.run(None, feed), map(as_array, outputs), strict=True):
                assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
                if wanted.dtype.kind == "f":
                    np.testing.assert_allclose(actual, wanted, rtol=case.rtol, atol=case.atol)
                else:
                    np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("op_type", sorted(CATALOG))
def test_operator(op_type, cases):
    assert cases[op_type]
    failures = []
    for case, model, data_sets in cases[op_type]:
        try:
            if reason := expected_refusal(case, model, CATALOG[op_type]):
                with pytest.raises(ModelError, match=reason):
                    open_session(model)
            else:
                run_case(case, model, data_sets)
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{case.name}: {type(error).__name__}: {str(error)[:300]}")
    assert not failures, "\n".join(failures)


def of_the_data_type(model):
    """The inputs and outputs that must share the type of the node's data, and the types that ONNX allows."""
    node, graph = model.graph.node[0], model.graph
    schema = onnx.defs.get_schema(node.op_type, model.opset_import[0].version)
    data = schema.inputs[node.op_type == "Where"]
    names = {
        name
        for given, formals in ((node.input, schema.inputs), (node.output, schema.outputs))
        for index, name in enumerate(given)
        if formals[min(index, len(formals) - 1)].type_str in (data.type_str, "V")  # of RMSNormalization
    }
    return [value for value in (*graph.input, *graph.output) if value.name in names], data.types


def run_retyped(original, inputs, dtype):
    """Against the case in its own type, on numbers that both types hold. False if ONNX forbids the type."""
    model, element = copy.deepcopy(original), onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    values, allowed = of_the_data_type(model)
    if f"tensor({onnx.TensorProto.DataType.Name(element).lower()})" not in allowed:
        return False
    own = dict(zip((value.name for value in model.graph.input), map(as_array, inputs), strict=True))
    feed, random = dict(own), np.random.default_rng(0)
    for value in values:
        value.type.tensor_type.elem_type = element
        if (array := own.get(value.name)) is not None:
            is_float = dtype.startswith("float")
            small = (
                np.nan_to_num(array, posinf=9, neginf=-9)
                if is_float
                else random.integers(dtype != "bool", 4, array.shape)
            )
            feed[value.name] = np.asarray(small).astype(dtype)
            own[value.name] = feed[value.name].astype(array.dtype)
    expected = ReferenceEvaluator(original).run(None, own)
    with open_session(model) as session:
        results = session.run(None, feed)
    # By way of int64, a negative number wraps into an unsigned type.
    expected = [
        np.float64(wanted)
        if actual.dtype.kind == "f"
        else np.asarray(wanted).astype(np.int64).astype(actual.dtype)
        for actual, wanted in zip(results, expected, strict=True)
    ]
    assert_close(results, expected, KERNEL_TOLERANCE["float16" if dtype == "float16" else "float32"])
    return True


def suits_every_type(case, model, data_sets):
    """Neither empty nor beyond a limit, and no interpolation or mean, which some types lack."""
    [(inputs, outputs), *_] = data_sets
    arrays = [as_array(each) for each in (*inputs, *outputs)]
    is_plain = arrays[0].size and all(each.dtype.name in ANY for each in arrays)
    return is_plain and not re.match(
        "|".join(f"test_{each}" for each in (*LIMITS, "resize_(?!.*nearest)", "scatter.*mean")), case.name
    )


def is_precise(model):
    return model.graph.input[0].type.tensor_type.elem_type in (
        onnx.TensorProto.FLOAT,
        onnx.TensorProto.DOUBLE,
    )


@pytest.mark.ci
@pytest.mark.parametrize("op_type", sorted(CATALOG))
def test_every_claimed_type(op_type, cases):
    """ONNX's cases are nearly all in float32, so one of them is put into each of the other types."""
    suitable = (each for each in cases[op_type] if suits_every_type(*each))
    _, model, [(inputs, _), *_] = max(suitable, key=lambda each: is_precise(each[1]))
    ran = [dtype for dtype in CATALOG[op_type].types if run_retyped(model, inputs, dtype)]
    assert ran


@pytest.mark.ci
@pytest.mark.parametrize(("op_type", "fewest"), [("Attention", 40), ("RotaryEmbedding", 8)])
def test_an_operator_that_runs_as_its_expansion(op_type, fewest, cases, caplog):
    ran, limits = 0, "a cache|are also wanted|sliding window|shorter than its keys"
    for case, model, data_sets in cases[op_type]:
        caplog.clear()
        try:
            run_case(case, model, data_sets)
            ran += 1
        except ModelError:
            assert "bf16" in case.name or re.search(limits, caplog.text), case.name
    assert ran >= fewest


@pytest.mark.parametrize("op_type", ["QLinearConv", "QLinearMatMul"])
def test_a_quantized_layer_runs_as_one_of_integers(op_type, cases):
    assert cases[op_type]
    for case, model, data_sets in cases[op_type]:
        run_case(case, model, data_sets)
