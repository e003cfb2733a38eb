"""The blocks that real models are made of: their numbers, and that nothing is launched needlessly."""

import numpy as np
import pytest

import fusion
from tests.runtime.operators.support import assert_close, build, check, noise, open_session
from tests.support import MODEL_TOLERANCE, run_on_onnxruntime

LAYOUT_CHANGES = 2
"""One at the model's input and one at its output."""


def weights(**shapes):
    return {
        name: noise(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))
        for seed, (name, shape) in enumerate(shapes.items())
    }


def silu(result, x, w):
    return (
        f"{result}_c = Conv({x}, {w}) {result}_s = Sigmoid({result}_c) {result} = Mul({result}_c, {result}_s)"
    )


MOBILENET = (
    """e = Conv(x, expand) e1 = HardSwish(e)
    d = Conv<group = 32, pads = [1, 1, 1, 1]>(e1, depthwise) d1 = HardSwish(d)
    m = GlobalAveragePool(d1) s = Conv(m, squeeze) s1 = Relu(s) g = Conv(s1, excite) g1 = HardSigmoid(g)
    gated = Mul(d1, g1) p = Conv(gated, project) y = Add(p, x)""",
    weights(
        expand=(32, 16, 1, 1),
        depthwise=(32, 1, 3, 3),
        squeeze=(8, 32, 1, 1),
        excite=(32, 8, 1, 1),
        project=(16, 32, 1, 1),
    ),
    7,
)
YOLO_C2F = (
    f"""{silu("a", "x", "w0")} left, right = Split<axis = 1, num_outputs = 2>(a)
    {silu("b", "right", "w1")} c = Add(right, b) all = Concat<axis = 1>(left, right, c)
    {silu("y", "all", "w2")}""",
    weights(w0=(16, 16, 1, 1), w1=(8, 8, 1, 1), w2=(16, 24, 1, 1)),
    3,
)
YOLO_SPPF_AND_NECK = (
    f"""{silu("a", "x", "w0")}
    b = MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(a)
    c = MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(b)
    all = Concat<axis = 1>(a, b, c) up = Resize(all, , scales) up1 = Resize(b, , scales)
    y = Concat<axis = 1>(up, up1)""",
    weights(w0=(16, 16, 1, 1)) | {"scales": np.float32([1, 1, 2, 2])},
    5,
)
YOLO_ATTENTION = (
    """qkv = Conv(x, w0) heads = Reshape(qkv, by_head) q, k, v = Split<axis = 2>(heads, parts)
    qt = Transpose<perm = [0, 1, 3, 2]>(q) scores = MatMul(qt, k) scaled = Mul(scores, factor)
    attention = Softmax(scaled) at = Transpose<perm = [0, 1, 3, 2]>(attention) mixed = MatMul(v, at)
    size = Shape(x) merged = Reshape(mixed, size) y = Conv(merged, w1)""",
    weights(w0=(48, 16, 1, 1), w1=(16, 16, 1, 1))
    | {"by_head": [0, 2, 24, -1], "parts": [8, 8, 8], "factor": np.float32(0.35)},
    10,
)
YOLO_END_TO_END = (
    """flat = Reshape(x, by_anchor) anchors = Transpose<perm = [0, 2, 1]>(flat)
    boxes, scores = Split<axis = 2>(anchors, parts) best = ReduceMax<keepdims = 0>(scores, last)
    count = Shape<start = 1>(best) k = Min(count, most) top, chosen = TopK(best, k)
    column = Unsqueeze(chosen, last) spread = Expand(column, parts_of_a_box)
    y = GatherElements<axis = 1>(boxes, spread)""",
    {"by_anchor": [0, 16, -1], "parts": [4, 12], "last": [-1], "most": [10], "parts_of_a_box": [4]},
    4,
)
DENSENET = (
    """a = Conv(x, w0) b = Conv(a, w1) ab = Concat<axis = 1>(a, b) c = Conv(ab, w2)
    abc = Concat<axis = 1>(a, b, c) d = Conv(abc, w3) y = Concat<axis = 1>(abc, d)""",
    weights(w0=(16, 16, 1, 1), w1=(8, 16, 1, 1), w2=(8, 24, 1, 1), w3=(8, 32, 1, 1)),
    4,
)
SHUFFLENET = (
    """a = Conv(x, w0) g = Reshape(a, groups) t = Transpose<perm = [0, 2, 1, 3]>(g)
    size = Shape(x) shuffled = Reshape(t, size) y = Conv(shuffled, w0)""",
    weights(w0=(16, 16, 1, 1)) | {"groups": [0, 2, 8, -1]},
    3,
)
CONVNEXT = (
    """d = Conv<group = 16, pads = [1, 1, 1, 1]>(x, depthwise) t = Transpose<perm = [0, 2, 3, 1]>(d)
    n = LayerNormalization(t, gamma, beta) up = MatMul(n, w0) g = Gelu(up) down = MatMul(g, w1)
    biased = Add(down, beta) scaled = Mul(biased, gamma) back = Transpose<perm = [0, 3, 1, 2]>(scaled)
    y = Add(back, d)""",
    weights(depthwise=(16, 1, 3, 3), gamma=(16,), beta=(16,), w0=(16, 64), w1=(64, 16)),
    5,
)
IRESNET = (
    """n = BatchNormalization(x, gamma, beta, mean, variance) a = Conv<pads = [1, 1, 1, 1]>(n, w0)
    p = PRelu(a, slope) b = Conv<pads = [1, 1, 1, 1]>(p, w1) y = Add(b, x)""",
    weights(gamma=(16,), beta=(16,), mean=(16,), slope=(16, 1, 1), w0=(16, 16, 3, 3), w1=(16, 16, 3, 3))
    | {"variance": 0.5 + np.abs(noise(16))},
    4,
)
FEATURE_PYRAMID = (
    """fine = Conv(x, w0) coarse = Conv<strides = [2, 2]>(fine, w1) size = Shape(fine)
    up = Resize(coarse, , , size) merged = Add(fine, up) scores = Conv(merged, w2)
    by_anchor = Transpose<perm = [0, 2, 3, 1]>(scores) pairs = Reshape(by_anchor, in_pairs)
    y = Softmax(pairs)""",
    weights(w0=(16, 16, 1, 1), w1=(16, 16, 1, 1), w2=(4, 16, 1, 1)) | {"in_pairs": [0, -1, 2]},
    5,
)
UNET = (
    """skip = Conv(x, w0) down = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(skip)
    up = ConvTranspose<strides = [2, 2]>(down, w1) size = Shape(skip) cropped = Slice(up, origin, size)
    both = Concat<axis = 1>(skip, cropped) y = Conv(both, w2)""",
    weights(w0=(16, 16, 1, 1), w1=(16, 16, 2, 2), w2=(16, 32, 1, 1)) | {"origin": [0, 0, 0, 0]},
    6,
)
BLOCKS = {
    "MobileNet": MOBILENET,
    "YOLO C2f": YOLO_C2F,
    "YOLO SPPF and neck": YOLO_SPPF_AND_NECK,
    "YOLO attention": YOLO_ATTENTION,
    "YOLO end to end": YOLO_END_TO_END,
    "DenseNet": DENSENET,
    "ShuffleNet": SHUFFLENET,
    "ConvNeXt": CONVNEXT,
    "IResNet": IRESNET,
    "feature pyramid": FEATURE_PYRAMID,
    "U-Net": UNET,
}


@pytest.mark.parametrize("name", BLOCKS)
def test_block(name):
    body, constants, launches = BLOCKS[name]
    assert check(body, {"x": noise(2, 16, 5, 7)}, constants) <= launches + LAYOUT_CHANGES


@pytest.mark.ci
@pytest.mark.parametrize("name", BLOCKS)
def test_block_in_half_precision_at_any_size(name):
    body, constants, _ = BLOCKS[name]
    model = build(body, {"x": ["n", 16, "h", "w"]}, constants)
    with open_session(fusion.optimize(model, target="gfx1102", kernels="hip", fp16=True).model) as session:
        for shape in [(2, 16, 5, 7), (1, 16, 1, 1), (1, 16, 8, 12)]:
            feed = {"x": noise(*shape)}
            assert_close(session.run(None, feed), run_on_onnxruntime(model, feed), MODEL_TOLERANCE["float16"])


def test_a_concat_copies_what_cannot_lie_in_it():
    """An input, a value that it holds twice, and one that another Concat holds."""
    body = """a = Conv(x, w) b = Conv(a, w) y = Concat<axis = 1>(x, a, b, a) z = Concat<axis = 1>(b, a)"""
    check(body, {"x": noise(2, 16, 5, 7)}, weights(w=(16, 16, 1, 1)), outputs="y z b")


def test_a_chain_of_elementwise_nodes_is_one_launch():
    body = """a = Sub(x, mean) b = Mul(a, a) c = Add(b, one) d = Sqrt(c) e = Div(a, d)
        positive = Greater(x, one) y = Where(positive, e, mean)"""
    assert check(body, {"x": noise(3, 5, 7), "mean": noise(5, 1)}, {"one": np.float32(1)}) == 1


def test_a_chain_ends_at_a_value_that_is_an_output():
    assert check("a = Exp(x) y = Neg(a)", {"x": noise(3, 5)}, outputs="y a") == 2


def test_a_chain_of_more_inputs_than_one_kernel_takes_is_split():
    inputs = {f"x{index}": noise(3, 5, seed=index) for index in range(10)}
    body = " ".join(
        f"s{index} = Add({f's{index - 1}' if index > 1 else 'x0'}, x{index})" for index in range(1, 10)
    )
    assert check(body, inputs, outputs="s9") == 2


def test_a_cast_inside_a_chain_rounds():
    body = "h = Cast<to = 10>(x) back = Cast<to = 1>(h) y = Sub(x, back)"
    check(body, {"x": noise(64) / 3})


def test_a_normalization_stays_on_the_device_in_half_precision():
    feed = {"x": noise(3, 16)}
    model = build("p = MatMul(x, w) y = RMSNormalization(p, g)", feed, weights(w=(16, 16), g=(16,)), opset=23)
    with open_session(fusion.optimize(model, target="gfx1102", kernels="hip", fp16=True).model) as session:
        assert_close(session.run(None, feed), run_on_onnxruntime(model, feed), MODEL_TOLERANCE["float16"])
