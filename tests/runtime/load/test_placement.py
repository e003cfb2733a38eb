"""What is decided at load: what runs on the host, where a graph is cut, and what is refused."""

import numpy as np
import onnx_ir as ir
import pytest

from fusion.errors import UsageError
from fusion.passes.inference.shapes import infer_shapes
from fusion.runtime.load.placement import Placement
from fusion.targets import find_target
from tests.runtime.operators.support import build, check, noise, open_session


def placement_of(*arguments, **options):
    model = ir.from_proto(build(*arguments, **options))
    infer_shapes(model)
    return Placement(model, find_target("gfx1102")), model.graph


def op_types(nodes):
    return sorted(node.op_type for node in nodes)


def test_shape_arithmetic_is_on_the_host_even_in_types_that_have_no_kernel():
    body = """s = Shape(x) d = Cast<to = 11>(s) h = Div(d, divisors) t = Cast<to = 7>(h) y = Reshape(x, t)"""
    placement, _ = placement_of(body, {"x": ["n", "m"]}, {"divisors": [0.5, 2.0]})
    assert op_types(placement.on_host) == ["Cast", "Cast", "Div", "Shape"]
    assert not placement.refusals and not placement.cuts


def test_padding_that_is_computed_from_the_size_cuts_nothing():
    """As PyTorch exports TensorFlow's `SAME`."""
    body = """s = Shape(x) lack = Sub(least, s) after = Clip(lack, zero)
        pads = Concat<axis = 0>(before, after) y = Pad(x, pads)"""
    constants = {"least": [4, 4], "zero": 0, "before": [0, 0]}
    placement, _ = placement_of(body, {"x": ["h", "w"]}, constants)
    assert not placement.cuts and op_types(placement.on_host) == ["Clip", "Concat", "Shape", "Sub"]
    with open_session(build(body, {"x": ["h", "w"]}, constants)) as session:
        assert session.run(None, {"x": noise(3, 5)})[0].shape == (4, 5)
        assert session.stats.launches == 1


def test_only_the_inputs_behind_a_host_operand_are_host_inputs():
    inputs = {"x": noise(4, 6), "rows": np.array([3]), "factor": noise(1)}
    body = "shape = Concat<axis = 0>(rows, rest) r = Reshape(x, shape) y = Mul(r, factor)"
    placement, graph = placement_of(body, inputs, {"rest": [-1]})
    lowering = placement.lower(list(graph), graph.inputs, graph.outputs)
    assert [value.name for value in lowering.host_inputs] == ["rows"]
    assert check(body, inputs, {"rest": [-1]}) == 1


def test_a_host_operand_that_the_device_computes_cuts_the_graph():
    body = "m = ReduceMax<keepdims = 0>(x, axes) n = Cast<to = 7>(m) y = Slice(x, zero, n)"
    arguments = (body, {"x": np.float32([[1], [0], [2], [1]])}, {"axes": [0], "zero": [0]})
    placement, _ = placement_of(*arguments)
    assert {node.op_type: [each.name for each in late] for node, late in placement.cuts.items()} == {
        "Slice": ["n"]
    }
    check(*arguments)


@pytest.mark.parametrize(
    ("body", "x", "reason"),
    [
        ("y = Det(x)", noise(3, 3), "the operator has no kernel"),
        ("y = Exp(x)", np.ones(3), "no kernel for float64"),
        ("y = Exp(x)", noise(*[1] * 9), "more than 8 axes"),
        ("y = Sum(x, v0, v1, v2, v3, v4, v5, v6, v7)", noise(3), "more than 8 inputs"),
        ("y = MaxPool<kernel_shape = [1, 1, 1, 1]>(x)", noise(*[2] * 6), "more than 3 axes"),
        ('y = Resize<mode = "linear">(x, , scales)', np.ones((2, 2), np.uint8), "interpolate uint8"),
    ],
)
def test_a_refusal_has_its_reason(body, x, reason):
    constants = {"scales": np.float32([2, 2])} | {f"v{each}": noise(3) for each in range(8)}
    placement, _ = placement_of(body, {"x": x}, constants)
    [refusal] = placement.refusals.values()
    assert reason in refusal


@pytest.mark.parametrize(
    ("body", "constants", "complaint"),
    [
        ("y = Add(x, c)", {"c": noise(4)}, "do not broadcast"),
        ("y = Reshape(x, c)", {"c": [4, -1]}, "cannot be reshaped"),
        ("y = MatMul(x, c)", {"c": noise(4, 4)}, "cannot be multiplied"),
        ("y = Concat<axis = 0>(x, c)", {"c": noise(1, 1, 4)}, "cannot be joined"),
        ("y = Gather<axis = 2>(x, c)", {"c": [0, 3]}, "out of range"),
        ("y = Squeeze(x, c)", {"c": [2]}, "cannot be squeezed"),
        ("y = MaxPool<kernel_shape = [5]>(x)", {}, "smaller than the window"),
        ("y = Pad(x, c)", {"c": [0, 0, 2**40, 0, 0, 0]}, "32-bit"),
        ("y = Expand(x, c)", {"c": [2**20, 2**20, 1]}, "32-bit"),
        ("y = Resize(x, , c)", {"c": np.float32([1, 1, 1e12])}, "32-bit"),
    ],
)
def test_a_size_that_does_not_fit_is_a_clear_error(body, constants, complaint):
    with (
        open_session(build(body, {"x": ["a", "b", "c"]}, constants)) as session,
        pytest.raises(UsageError, match=complaint),
    ):
        session.run(None, {"x": noise(1, 1, 3)})


def test_an_index_out_of_range_on_the_device_gives_zeros():
    feed = {"x": np.float32([1, 2, 3]), "i": np.array([2, 3, -4, 2**40, -3])}
    with open_session(build("y = Gather(x, i)", feed)) as session:
        assert session.run(None, feed)[0].tolist() == [3, 0, 0, 0, 1]
