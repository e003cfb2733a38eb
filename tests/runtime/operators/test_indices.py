"""Seeded nodes in every corner of their index arithmetic. ONNX Runtime decides what is right.

Each is run, and is optimized beside a Shape of its result, which inference may fold.
"""

import random

import numpy as np
import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort

import fusion
from tests.passes.support import Net, optimize
from tests.runtime.operators.support import DEVICE, build, check, noise, open_session
from tests.support import run_on_onnxruntime

AUTO_PADS = ["VALID", "SAME_UPPER", "SAME_LOWER"]
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def numbers(rng, low, high, count):
    return [rng.randint(low, high) for _ in range(count)]


def some(rng, **attributes):
    """Each of them, or not."""
    return {name: value for name, value in attributes.items() if rng.random() < 0.4}


def net_of(rng, size, opset):
    shape = (1, 2, *size)
    return Net(shape, opset=opset, declared=rng.choice([shape, (1, 2, *[None] * len(size))]))


def factors(rng, size):
    return [rng.choice([1, 2, 0.5, 1.1, 1.4, 1 / 3, rng.randint(1, 40) / length]) for length in size]


def resize(rng):
    size, axes = [rng.choice([1, 2, 3, rng.randint(4, 30)]) for _ in range(2)], rng.choice([[2, 3], [3, -2]])
    net, mode = net_of(rng, size, 19), rng.choice(["nearest", "nearest", "linear", "cubic"])
    how = {"mode": mode, "coordinate_transformation_mode": rng.choice(COORDINATES), "axes": axes}
    if mode == "nearest":
        how["nearest_mode"] = rng.choice(ROUNDINGS)
    else:
        how |= some(rng, antialias=1, exclude_outside=int(mode == "cubic"), cubic_coeff_a=-0.5)
    if rng.random() < 0.5:
        return net, net.Resize(net.x, "", np.array(factors(rng, size), "f"), **how)
    how |= some(rng, keep_aspect_ratio_policy=rng.choice(["not_larger", "not_smaller"]))
    return net, net.Resize(net.x, "", "", numbers(rng, 1, 40, 2), **how)


def old_resize(rng):
    size = numbers(rng, 1, 9, 2)
    net = net_of(rng, size, rng.choice([9, 10]))
    scales, mode = np.array([1, 1, *factors(rng, size)], "f"), rng.choice(["nearest", "linear"])
    if net.opset == 9:
        return net, net.Upsample(net.x, np.maximum(scales, 1), mode=mode)
    return net, net.Resize(net.x, scales, mode=mode)


def window(rng, kernel):
    how = {"strides": numbers(rng, 1, 4, len(kernel))}
    if rng.random() < 0.5:
        return how | {"auto_pad": rng.choice(AUTO_PADS)}
    return how | {"pads": [rng.randrange(taps) for taps in kernel * 2]}


def pool(rng):
    net, kernel = net_of(rng, numbers(rng, 1, 9, 2), rng.choice([18, 22])), rng.choice([[3, 2], [1, 3]])
    op_type = rng.choice(["MaxPool", "AveragePool", "AveragePool", "LpPool"])
    how = window(rng, kernel) | some(rng, ceil_mode=1)
    how |= some(rng, count_include_pad=1) if op_type == "AveragePool" else {}
    how |= some(rng, dilations=numbers(rng, 1, 3, 2)) if net.opset == 22 else {}
    return net, getattr(net, op_type)(net.x, kernel_shape=kernel, **how)


def conv(rng):
    net, taps = net_of(rng, numbers(rng, 4, 12, 1), 17), rng.choice([1, 1, 2])
    padded = net.Pad(net.x, [0, 0, rng.randrange(2), 0, 0, 0])
    how = {"strides": numbers(rng, 1, 5, 1), "auto_pad": rng.choice(AUTO_PADS)}
    return net, net.Relu(net.Conv(padded, net.random(2, 2, taps), **how))


def conv_transpose(rng):
    length, taps = rng.randint(1, 5), rng.randint(1, 4)
    net, how = net_of(rng, [length], 17), window(rng, [taps])
    [stride] = how["strides"]
    asked = max((length - 1) * stride + taps + rng.randint(-4, stride - 1), 1)
    how |= some(rng, output_shape=[asked], output_padding=[rng.randrange(stride)])
    return net, net.ConvTranspose(net.x, net.random(2, 2, taps), net.random(2), **how)


def slice_(rng):
    net = net_of(rng, numbers(rng, 1, 5, 1), 13)
    start, end = (rng.choice([*numbers(rng, -7, 7, 4), 2**31 - 1, 2**63 - 1, -(2**63)]) for _ in range(2))
    x = rng.choice([net.x, net.random(1, 2, 4)])
    return net, net.Slice(x, [start], [end], [2], [rng.choice([1, 2, -1, -3])])


def range_(rng):
    net = net_of(rng, [], 13)
    start, step = rng.choice([0.0, 0.1, 100.0, 2.0**24]), rng.choice([0.1, 1 / 3, 1.0, -0.1])
    first = rng.choice([start, net.fed(np.array(start, "f"))])
    return net, net.Range(first, start + step * rng.choice([16, 23, 3000]), step)


def assert_same(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=2e-5, atol=2e-5, strict=True)


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (resize, 200),
        (old_resize, 30),
        (pool, 150),
        (conv, 40),
        (conv_transpose, 60),
        (slice_, 40),
        (range_, 40),
    ],
)
def test_random_nodes(make, count):
    on_device = 0
    for seed in range(count):
        net, y = make(random.Random(seed))
        model = net.model([net.describe(y), net.describe(net.Shape(y), dtype="int64")])
        try:
            expected = run_on_onnxruntime(model, net.feeds)
        except (ort.Fail, ort.InvalidArgument, ort.RuntimeException):
            continue
        print(seed, onnx.printer.to_text(model.graph))  # shown on a failure
        assert_same(run_on_onnxruntime(optimize(model).proto, net.feeds), expected)
        with fusion.InferenceSession(model, DEVICE, kernels="hip") as session:
            assert_same(session.run(None, net.feeds), expected)
            on_device += not session.stats.cpu_nodes
    assert on_device > count / 2


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_nearest_picks_the_same_pixel_for_each_pair_of_lengths(coordinates, rounding):
    net = Net((1,), opset=19, declared=[None])
    sizes = net.fed(np.array([1]))
    model = net.model(
        net.Resize(net.x, "", "", sizes, coordinate_transformation_mode=coordinates, nearest_mode=rounding)
    )
    rng = random.Random(0)
    # These put an output midway between two inputs, where float32 errs to either side.
    pairs = [(14, 19), (20, 6), (26, 11), *(numbers(rng, 1, 60, 2) for _ in range(25))]
    with fusion.InferenceSession(model, DEVICE, cpu_fallback=False) as session:
        for old, new in pairs:
            feed = {net.x: np.arange(old, dtype="f"), sizes: np.array([new])}
            np.testing.assert_array_equal(*session.run(None, feed), *run_on_onnxruntime(model, feed))


def test_a_range_of_large_integers_has_its_exact_length():
    feed, limit, step = {"x": np.array(-9)}, 5 * 2**55, 2**55
    with open_session(build("y = Range(x, limit, step)", feed, {"limit": limit, "step": step})) as session:
        assert session.run(None, feed)[0].tolist() == list(range(-9, limit, step))


@pytest.mark.parametrize("opset", [18, 19])
def test_an_average_whose_window_overhangs_its_input(opset):
    body = "y = AveragePool<kernel_shape = [3], strides = [4], count_include_pad = 1>(x)"
    check(body, {"x": noise(1, 2, 2)}, opset=opset)
