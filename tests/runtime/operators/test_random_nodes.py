"""Nodes with seeded random attributes and sizes, on randomly strided views, against ONNX Runtime."""

import random

import numpy as np
import pytest

from tests.runtime.operators.support import check, noise


def numbers(rng, low, high, count):
    return [rng.randint(low, high) for _ in range(count)]


def pool(rng, shape):
    pads = [rng.randint(0, 2) for _ in range(4)] if min(shape[2:]) >= 3 else [1] * 4
    counted = f"count_include_pad = {rng.randint(0, 1)},"
    op_type, own = rng.choice([("MaxPool", ""), ("AveragePool", counted)])
    window = f"kernel_shape = [3, 3], strides = {numbers(rng, 1, 3, 2)}, pads = {pads}"
    return f"y = {op_type}<{own} {window}, ceil_mode = {rng.randint(0, 1)}>(x)", {}


def resize(rng, shape):
    mode = rng.choice(["nearest", "linear", "cubic"])
    coordinates = rng.choice(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
    rounding = rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    how = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}"'
    return f"y = Resize<{how}>(x, , , sizes)", {"sizes": [*shape[:2], *numbers(rng, 2, 20, 2)]}


def reduction(rng, _shape):
    op_type = rng.choice(["ReduceMax", "ReduceL2"])
    axes = rng.sample(range(-4, 0), rng.randint(1, 4))
    return f"y = {op_type}<keepdims = {rng.randint(0, 1)}>(x, axes)", {"axes": axes}


def softmax(rng, _shape):
    return f"y = {rng.choice(['Softmax', 'LogSoftmax'])}<axis = {rng.randrange(4)}>(x)", {}


def broadcast(rng, shape):
    other = [rng.choice([1, length]) for length in shape][rng.randrange(4) :]
    return "y = Mul(c, x)", {"c": noise(*other)}


def pad(rng, shape):
    pads = [rng.randrange(min(length, 3)) for length in shape * 2]
    return f'y = Pad<mode = "{rng.choice(["constant", "edge", "reflect"])}">(x, pads)', {"pads": pads}


def slice_(rng, _shape):
    steps = [rng.choice([-3, -1, 1, 2]) for _ in range(2)]
    spans = {"s": numbers(rng, -12, 12, 2), "e": numbers(rng, -12, 12, 2), "a": rng.sample(range(4), 2)}
    return "y = Slice(x, s, e, a, steps)", spans | {"steps": steps}


def reshape(rng, shape):
    return "y = Reshape(x, shape)", {"shape": [*rng.sample(shape, rng.randrange(4)), -1]}


def gather(rng, shape):
    axis = rng.randrange(4)
    return f"y = Gather<axis = {axis}>(x, i)", {
        "i": numbers(rng, -shape[axis], shape[axis] - 1, rng.randint(1, 8))
    }


def product(rng, shape):
    batch = [rng.choice([1, length]) for length in shape[:2]][rng.randrange(3) :]
    return "y = MatMul(x, w)", {"w": noise(*batch, shape[3], rng.choice([1, 3, 8]))}


def strided_view(rng, shape):
    """The nodes that make `x` of an input that lies in another order and is larger, and that input."""
    order = rng.sample(range(4), 4)
    starts, steps = ([rng.choice(each) for _ in shape] for each in ([0, 0, 0, 1, 4], [1, 1, 1, 2]))
    ends = [start + length * step for start, length, step in zip(starts, shape, steps, strict=True)]
    transposed = f"t = Transpose<perm = {np.argsort(order).tolist()}>(given)"
    nodes = f"{transposed} x = Slice(t, starts, ends, every, strides)"
    constants = {"starts": starts, "ends": ends, "every": [0, 1, 2, 3], "strides": steps}
    return nodes, constants, noise(*(ends[axis] for axis in order))


@pytest.mark.parametrize(
    "make", [pool, resize, reduction, softmax, broadcast, pad, slice_, reshape, gather, product]
)
def test_random_nodes(make):
    for seed in range(20):
        rng = random.Random(seed)
        shape = [rng.choice([1, 2, 3, 4, 7, 8]) for _ in range(4)]
        view, constants, given = strided_view(rng, shape)
        node, own = make(rng, shape)
        print(seed, shape, view, constants, node)  # shown on a failure
        check(f"{view} {node}", {"given": given}, constants | own)
