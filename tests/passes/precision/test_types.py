"""Whatever operator half precision reaches, the result is well typed. The operators are ONNX's node tests."""

import random
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import fusion
from tests.passes.support import Net
from tests.runtime.operators.test_onnx_nodes import as_array, read
from tests.support import MODEL_TOLERANCE, relative_error, run_on_onnxruntime

HALF, CONSTANT, INPUT = "a layer's result", "a constant", "an input"


@pytest.fixture(scope="module")
def cases():
    """Those with a float32 input: name, model and inputs."""
    with warnings.catch_warnings(action="ignore"):
        loaded = load_model_tests(kind="node")
    found = []
    for case in loaded:
        model, [(arrays, _), *_] = read(case)
        kinds = [each.type.tensor_type.elem_type for each in model.graph.input]
        opsets = {each.domain: each.version for each in model.opset_import}
        if TensorProto.FLOAT in kinds and all(kinds) and opsets.get("", 0) >= 7:
            names = [each.name for each in model.graph.input]
            found.append((case.name, model, dict(zip(names, map(as_array, arrays), strict=True))))
    return found


def rearranged(original, feeds, choose):
    """Each float32 input comes from where `choose` says, given its position among them."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    model.ir_version = max(model.ir_version, 4)
    graph, feeds, before = model.graph, dict(feeds), []
    constants = {"column": np.int64([-1, 1]), "one": np.float32([[1]])}
    floats = [each for each in graph.input if each.type.tensor_type.elem_type == TensorProto.FLOAT]
    for index, value in enumerate(floats):
        name, source = value.name, choose(index)
        if source == CONSTANT:
            constants[name] = feeds.pop(name)
            graph.input.remove(value)
        elif source == HALF and feeds[name].size:
            value.name = f"{name}.fed"
            feeds[value.name] = feeds.pop(name)
            constants[f"{name}.shape"] = np.int64(feeds[value.name].shape)
            before += [
                helper.make_node("Reshape", [value.name, "column"], [f"{name}.column"]),
                helper.make_node("MatMul", [f"{name}.column", "one"], [f"{name}.product"]),
                helper.make_node("Reshape", [f"{name}.product", f"{name}.shape"], [name]),
            ]
    nodes = [*before, *graph.node]
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    return model, feeds


def fault_of(model, feeds):
    """Of the checker, or else of ONNX Runtime."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return "checker", error
    try:
        run_on_onnxruntime(model, feeds)
    except Exception as error:
        return "runtime", error
    return None, None


def assert_well_typed(cases, rounds):
    faults, reached = [], set()
    for name, original, given in cases:
        draw = random.Random(name).choice
        choices = [lambda _: HALF, lambda index: CONSTANT if index else HALF]
        choices += [lambda _, draw=draw: draw([HALF, HALF, CONSTANT, INPUT])] * rounds
        arrangements = (rearranged(original, given, choose) for choose in choices)
        for model, feeds in {each[0].SerializeToString(): each for each in arrangements}.values():
            half = fusion.optimize(model, target="gfx1102", kernels="hip", fp16=True).model
            judge, error = fault_of(half, feeds)
            if judge is not None and fault_of(model, feeds)[0] not in (judge, "checker"):
                faults.append(f"{name}: {error}")
            kinds = {each.name: each.type.tensor_type.elem_type for each in half.graph.value_info}
            reached.update(
                n.op_type for n in half.graph.node if kinds.get(n.output[0]) == TensorProto.FLOAT16
            )
    assert faults == []
    assert reached >= {"Attention", "BatchNormalization", "LayerNormalization", "RMSNormalization", "Resize"}


def test_a_case_of_each_signature(cases):
    def signature(model):
        nodes = model.graph.node
        return [(node.op_type, *map(bool, node.input), len(node.output)) for node in nodes][-1]

    plain = [case for case in cases if "_expanded" not in case[0]]
    assert_well_typed({signature(case[1]): case for case in plain}.values(), rounds=1)


@pytest.mark.ci
def test_every_case(cases):
    assert_well_typed(cases, rounds=3)


def in_a_function(net, y):
    net.define("Twice", ["a"], lambda a: net.Add(a, a))
    return net.Twice(y, domain="local")


def scanned(net, y):
    state, row = net.describe("state", [4, 6, 6]), net.describe("row", [4, 6, 6])
    body = net.body(
        lambda: [net.describe(net.Add("state", net.MatMul("row", net.random(6, 6))), [4, 6, 6])], [state, row]
    )
    return net.Unsqueeze(net.Scan(net.random(4, 6, 6), y, body=body, num_scan_inputs=1), np.int64([0]))


def of_microsoft(net, y):
    rows = net.Reshape(y, np.int64([2, 4, 36]))
    attended = net.MultiHeadAttention(rows, rows, rows, num_heads=2, domain="com.microsoft")
    return net.conv(net.Reshape(attended, np.int64([2, 4, 6, 6])))


BORDERS = {
    "a function": in_a_function,
    "a Scan": scanned,
    "a Loop that reads it": lambda net, y: net.loop(net.x, lambda x: net.Add(net.conv(x), y)),
    "a branch that returns it": lambda net, y: net.branch(lambda: net.Identity(y), lambda: net.conv(y)),
    "a sequence": lambda net, y: net.SequenceAt(net.SequenceConstruct(y, net.x), np.int64(0)),
    "CastLike": lambda net, y: net.Add(y, net.CastLike(np.int64(3), y)),
    "an operator of ONNX Runtime": of_microsoft,
    "a fused one": lambda net, y: net.BiasGelu(y, net.random(6), domain="com.microsoft"),
}


@pytest.mark.parametrize("border", BORDERS)
def test_half_precision_meets(border):
    net = Net()
    model = net.model(BORDERS[border](net, net.conv()))
    half = fusion.optimize(model, target="gfx1102", kernels="hip", fp16=True, verify=True).model
    onnx.checker.check_model(half, full_check=True)
    [actual], [expected] = (run_on_onnxruntime(each, net.feeds) for each in (half, model))
    assert 1e-5 < relative_error(actual, expected) < MODEL_TOLERANCE["float16"]


def test_a_layer_after_an_operator_of_unknown_type_is_converted():
    net = Net()
    attended = net.Inverse(net.input((2, 6, 6)), domain="com.microsoft")
    model = net.model(net.Unsqueeze(net.Relu(net.MatMul(attended, net.random(6, 6))), np.int64([0])))
    half = fusion.optimize(model, target="gfx1102", kernels="hip", fp16=True, verify=True).model
    assert [node.op_type for node in half.graph.node][1:] == ["Cast", "MatMul", "Relu", "Unsqueeze", "Cast"]
