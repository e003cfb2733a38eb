"""Each kernel on tensors as models leave them: channels last, and as slices of wider ones.

A Transpose or a Slice of an input is a view, so it gives the operator after it any layout for free.
"""

import numpy as np
import pytest

from tests.runtime.operators.support import check, noise

CHANNELS_LAST = "x = Transpose<perm = [0, 3, 1, 2]>(given)"
SLICED = "wide = Transpose<perm = [0, 3, 1, 2]>(given) x = Slice(wide, from, to, along)"


def sliced(first_channel, channels):
    spans = {"from": [first_channel, 1], "to": [first_channel + channels, 12], "along": [1, 3]}
    return SLICED, (2, 7, 13, 32), spans, channels


LAYOUTS = {
    "channels first": ("x = Identity(given)", (2, 16, 7, 11), {}, 16),
    "whole vectors": (CHANNELS_LAST, (2, 7, 11, 16), {}, 16),
    "odd channels": (CHANNELS_LAST, (2, 7, 11, 6), {}, 6),
    "aligned slice": sliced(8, 16),
    "unaligned slice": sliced(3, 16),
}


def per_channel(*names, trailing=()):
    return lambda channels: {
        name: 0.5 + np.abs(noise(channels, *trailing, seed=seed)) for seed, name in enumerate(names)
    }


def fixed(**constants):
    return lambda _channels: constants


def scales(*factors):
    return fixed(scales=np.float32(factors))


NODES = {
    "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)": fixed(),
    "y = MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(x)": fixed(),
    "y = AveragePool<kernel_shape = [3, 3], strides = [2, 1], pads = [1, 0, 2, 1]>(x)": fixed(),
    "y = GlobalAveragePool(x)": fixed(),
    "y = ReduceMean(x, axes)": fixed(axes=[1]),
    "y = ReduceMean<keepdims = 0>(x, axes)": fixed(axes=[0, 2]),
    "y = ReduceMean(x, axes) ": fixed(axes=[-1, 1]),
    "y = ArgMax<axis = 1>(x)": fixed(),
    "y = ArgMax<axis = 2>(x)": fixed(),
    "y, i = TopK<axis = 1>(x, k)": fixed(k=[3]),
    "v, y = TopK<largest = 0>(x, k)": fixed(k=[9]),
    "y = Softmax<axis = 1>(x)": fixed(),
    "y = Softmax<axis = 2>(x)": fixed(),
    "t = Transpose<perm = [0, 2, 3, 1]>(x) y = LayerNormalization(t, g, b)": per_channel("g", "b"),
    "y = LayerNormalization<axis = 2>(x, g)": fixed(g=noise(11)),
    "y = InstanceNormalization(x, g, b)": per_channel("g", "b"),
    "y = LRN<size = 3, alpha = 0.5>(x)": fixed(),
    "n = BatchNormalization(x, g, b, m, v) y = Relu(n)": per_channel("g", "b", "m", "v"),
    "y = Mul(x, c)": per_channel("c", trailing=(1, 1)),
    "y = Mul(x, row)": fixed(row=noise(11)),
    "y = Resize(x, , scales)": scales(1, 1, 2, 1.7),
    'y = Resize<mode = "linear">(x, , scales)': scales(1, 1, 2, 0.6),
    'y = Resize<mode = "linear">(x, , scales) ': scales(1, 1, 1, 3),
    'y = Pad<mode = "reflect">(x, pads)': fixed(pads=[0, 0, 2, 1, 0, 0, 0, 3]),
    "y = Pad(x, pads, fill)": fixed(pads=[0, 1, -1, 2, 0, 3, 1, -2], fill=np.float32(1.5)),
    "y = Slice(x, s, e, a, step)": fixed(s=[-1, 1], e=[-100, 9], a=[2, 3], step=[-2, 3]),
    "y = Gather<axis = 3>(x, i)": fixed(i=[[4, -1], [0, 4]]),
    "y = Gather<axis = 1>(x, i)": fixed(i=[5, 0, 2]),
    "y = Concat<axis = 1>(x, x)": fixed(),
    "y = Concat<axis = 3>(x, x)": fixed(),
    "y = Flatten(x)": fixed(),
    "y = MatMul(x, w)": fixed(w=noise(11, 8)),
    "t = Transpose<perm = [0, 1, 3, 2]>(x) y = MatMul(x, t)": fixed(),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("nodes", NODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same(nodes, layout, dtype):
    prefix, shape, spans, channels = LAYOUTS[layout]
    check(f"{prefix} {nodes}", {"given": noise(*shape)}, spans | NODES[nodes](channels), dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1, 9001, 32), [1]),
        ((3, 2500, 5), [1]),
        ((2, 1, 70000), [2]),
        ((2, 3, 9001), [0, 2]),
        ((300, 49, 40), [1]),
        ((1, 1, 1), [0, 1, 2]),
    ],
)
def test_a_mean_of_few_long_rows_or_many_short_ones(shape, axes, dtype):
    check("y = ReduceMean(x, axes)", {"x": noise(*shape) + 1}, {"axes": axes}, dtype=dtype)


def test_the_first_of_equal_maxima_wins_across_blocks():
    x = np.round(noise(2, 40000))
    check("y = ArgMax<axis = 1>(x)", {"x": np.minimum(x, 2)})


@pytest.mark.parametrize("shape", [(3, 6625), (700, 3), (1, 1)])
def test_softmax_of_long_and_short_rows_far_from_zero(shape):
    check("y = Softmax(x)", {"x": noise(*shape) * 4 + 5000})


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_integers_wrap_and_divide_towards_zero(dtype):
    a, b = ((noise(5, 16, seed=seed) * 50).astype(np.int64).astype(dtype) for seed in range(2))
    body = "p = Mul(a, b) q = Div(p, c) r = Mod(a, c) m = Max(q, r) s = Sub(m, b) y = Abs(s)"
    check(body, {"a": a, "b": b}, {"c": np.array(7, dtype)})
