"""The corners of the operators that index, scan or sample: wild indices, long rows and bad shapes."""

import numpy as np
import onnx
import pytest

from fusion.errors import ModelError, UsageError
from tests.runtime.operators.support import build, check, noise, open_session
from tests.support import run_on_onnxruntime

WILD = np.array([2, 3, -4, 2**32 + 1, -(2**63), 2**63 - 1, -3])
"""Of an axis of length 3, only the first and the last name a position."""


def run(body, feed, constants=None, **options):
    with open_session(build(body, feed, constants, **options)) as session:
        return session.run(None, feed)[0]


def test_an_index_out_of_range_reads_zeros():
    tuples = np.stack([np.ones_like(WILD), WILD], 1)
    y = run("y = GatherND(x, i)", {"x": np.float32([[1, 2, 3], [4, 5, 6]]), "i": tuples})
    assert y.tolist() == [6, 0, 0, 0, 0, 0, 4]


@pytest.mark.parametrize(("op_type", "indices"), [("ScatterElements", WILD), ("ScatterND", WILD[:, None])])
def test_an_index_out_of_range_writes_nothing(op_type, indices):
    feed = {"x": np.float32([10, 20, 30]), "u": np.arange(1, 8, dtype="f")}
    body = f'y = {op_type}<reduction = "add">(x, i, u)'
    assert run(body, feed | {"i": indices}).tolist() == [17, 20, 31]
    with pytest.raises(ModelError, match="an index is out of range for axis 0"):
        open_session(build(body, feed, {"i": indices}))


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize("is_constant", [False, True])
def test_updates_of_one_place_apply_in_their_order(reduction, is_constant):
    """So that even their rounding is ONNX Runtime's."""
    rng = np.random.default_rng(0)
    indices = {"i": rng.integers(-5, 5, (700, 1))}
    feed = {"x": noise(5, 4), "u": np.float32(rng.standard_normal((700, 4)) * 1e4)}
    feed, constants = (feed, indices) if is_constant else (feed | indices, {})
    body = f'y = ScatterND<reduction = "{reduction}">(x, i, u)'
    [expected] = run_on_onnxruntime(build(body, feed, constants), feed)
    np.testing.assert_array_equal(run(body, feed, constants), expected)


def test_a_scatter_at_known_places_is_one_launch():
    feed = {"x": noise(4, 9), "u": noise(4, 2)}
    assert check("y = ScatterElements<axis = 1>(x, i, u)", feed, {"i": np.arange(8).reshape(4, 2)}) == 1


def test_empty_tuples_name_the_whole_tensor():
    check("y = ScatterND(x, i, u)", {"x": noise(3), "i": np.zeros((2, 0), int), "u": noise(2, 3)})


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_mean_of_integers_rounds_down_and_does_not_overflow(is_constant):
    top = 2**63 - 1
    given = {
        "x": np.array([top, -1, -top, 5]),
        "i": np.array([0, 0, 1, 2]),
        "u": np.array([top, top - 1, -2, top - 1]),
    }
    feed, constants = ({}, given) if is_constant else (given, {})
    y = run('y = ScatterElements<reduction = "mean">(x, i, u)', feed, constants, opset=29)
    assert y.tolist() == [top - 1, -2, -1, 5]


@pytest.mark.parametrize("how", ["exclusive = 0", "exclusive = 1, reverse = 1"])
@pytest.mark.parametrize(("shape", "axis"), [((2, 40008), 1), ((30011,), 0), ((3000, 3), 0), ((70, 300), 1)])
def test_running_sums_of_long_rows(shape, axis, how):
    x = np.random.default_rng(0).integers(-(2**40), 2**40, shape)
    launches = check(f"y = CumSum<{how}>(x, axis)", {"x": x}, {"axis": axis})
    assert launches == 1 + (shape[axis] > 1000)


def test_a_running_count_in_float16_goes_on_past_2048():
    y = run("y = CumSum(x, axis)", {"x": np.ones(5000, "f2")}, {"axis": 0})
    np.testing.assert_array_equal(y, np.arange(1, 5001).astype("f2"))


def test_an_infinity_reaches_only_the_later_sums():
    x = np.ones(40, "f")
    x[17] = np.inf
    y = run("y = CumSum<exclusive = 1>(x, axis)", {"x": x}, {"axis": 0})
    assert y.tolist() == [*range(18), *[np.inf] * 22]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("op_type", ["ArgMax<select_last_index = 1,", "ArgMin<"])
def test_integers_are_compared_in_all_their_bits(op_type, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array(
        [[high - 1, high, high, high - 1], [low + 1, low, low + 1, low], [low] * 4, [high] * 4], dtype
    )
    for each in (x, x[:, :1], np.repeat(x, 9000, 1)):
        check(f"y = {op_type} axis = 1>(x)", {"x": each})


@pytest.mark.parametrize("how", ['"zeros"', '"border", mode = "nearest"', '"reflection", mode = "cubic"'])
def test_points_far_away_or_nowhere(how):
    grid = np.zeros((1, 1, 8, 2), "f")
    grid[..., 0] = [np.nan, np.inf, -np.inf, 1e30, 1e5, -1e5, 77.3, -41.9]
    check(f"y = GridSample<padding_mode = {how}>(x, grid)", {"x": noise(1, 4, 2, 3), "grid": grid})


def test_points_midway_between_pixels_round_as_in_onnx_runtime():
    feed = {"x": noise(1, 1, 1, 37), "grid": np.zeros((1, 1, 38, 2), "f")}
    feed["grid"][..., 0] = np.linspace(-1, 1, 38)
    check('y = GridSample<mode = "nearest">(x, grid)', feed)


def test_a_picture_in_float16_may_have_a_grid_in_float32():
    x, grid = noise(1, 8, 3, 3000), np.float32(np.random.default_rng(0).uniform(-1, 1, (1, 5, 5, 2)))
    body = 'y = GridSample<mode = "bilinear">(x, grid)'
    [expected] = run_on_onnxruntime(build(body, feed := {"x": x, "grid": grid}, opset=16), feed)
    np.testing.assert_allclose(run(body, {"x": x.astype("f2"), "grid": grid}, opset=16), expected, 1e-3, 1e-4)


def test_one_hot_truncates_floats():
    """As ONNX says. Older releases of ONNX Runtime count a negative one from the end first."""
    constants = {"depth": np.float32(3.7), "values": np.float32([2, 5])}
    feed = {"i": np.float32([1.5, -0.5, -1.5, -4, 3])}
    with open_session(build("y = OneHot(i, depth, values)", feed, constants)) as session:
        assert session.run(None, feed)[0].tolist() == [[2, 5, 2], [5, 2, 2], [2, 2, 5], [2, 2, 2], [2, 2, 2]]


def test_indexing_serves_shape_arithmetic():
    """The target is (w, -1), and no kernel has a part in it."""
    body = """s = Shape(x) ends = CumSum<reverse = 1>(s, zero) w = GatherND(ends, last)
        t = ScatterND(s, first, w) target = ScatterElements(t, one, rest) y = Reshape(x, target)"""
    constants = {"zero": 0, "last": [[-1]], "first": [[0]], "one": [1], "rest": [-1]}
    with open_session(build(body, {"x": ["h", "w"]}, constants)) as session:
        for shape in [(2, 3), (5, 4)]:
            assert session.run(None, {"x": noise(*shape)})[0].shape == shape[::-1]
            assert session.stats.launches == 0


@pytest.mark.parametrize(
    ("body", "shapes", "message"),
    [
        ("y = GatherND(x, i)", [(2, 2), (1, 3), (1, 1)], r"indices of shape \(1, 3\) do not fit"),
        ("y = GatherND<batch_dims = 1>(x, i)", [(2, 2), (3, 1), (1, 1)], "do not fit"),
        ("y = ScatterND(x, i, u)", [(2, 2), (3, 1), (3, 1)], r"its indices ask for \(3, 2\)"),
        ("y = ScatterElements(x, i, u)", [(2, 2), (1, 3), (1, 3)], "do not fit"),
        ("y = ScatterElements(x, i, u)", [(2, 2), (1, 2), (1, 1)], "its updates have the shape"),
        ("y = GridSample(x, u)", [(1, 1, 2, 2), (1,), (1, 1, 1, 3)], "a grid of shape"),
        ("y = GridSample(x, u)", [(1, 1, 0, 2), (1,), (1, 1, 1, 2)], "nothing to sample"),
        ("y = Trilu(x, i)", [(2, 2), (2,), (1,)], "one k"),
        ("y = CumSum(x, i)", [(2, 2), (2,), (1,)], "its axis is not one number"),
        ("y = OneHot(x, i, u)", [(2,), (1,), (2,)], "its depth is not one positive number"),
        ('y = Einsum<equation = "ii->i">(x)', [(2, 3), (1,), (1,)], "do not fit its equation"),
    ],
)
def test_shapes_that_do_not_fit_are_one_line(body, shapes, message):
    feed = {name: np.zeros(shape, dtype) for name, shape, dtype in zip("xiu", shapes, "fqf", strict=True)}
    model = build("y = Identity(x)", feed)
    model.graph.node[0].CopyFrom(onnx.parser.parse_node(body))
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    with open_session(model) as session, pytest.raises(UsageError, match=f"^node 'y': .*{message}"):
        session.run(None, feed)


@pytest.mark.parametrize(("body", "name"), [("y = Trilu(x)", "upper"), ("y = GatherElements(x, i)", "axis")])
def test_an_attribute_of_the_wrong_type_is_one_line(body, name):
    model = build(body, {"x": noise(2, 2)}, {"i": [[0]]})
    model.graph.node[0].attribute.append(onnx.helper.make_attribute(name, 1.5))
    with pytest.raises(ModelError, match="an attribute has the wrong type"):
        open_session(model)
