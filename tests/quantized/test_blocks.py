"""Blocks of integers, and the mean, give the levels that ONNX Runtime gives layer by layer."""

import numpy as np
import pytest

import fusion
from tests.quantized.support import check, levels, model_of, scales
from tests.quantized.test_layers import CHIPS
from tests.runtime.operators.support import noise

PADS, HALVES = "pads = [1, 1, 1, 1]", "strides = [2, 2]"
POOL = f"MaxPool<kernel_shape = [3, 3], {HALVES}, {PADS}>"


class Net:
    """Each tensor has a scale and a zero point of its own. Weights are unsigned, so no sum saturates."""

    def __init__(self, weight_zero=120):
        self.weight_zero, self.body, self.constants = weight_zero, "", {}
        self.quantized("x", 0.02)

    def quantized(self, name, around):
        seed = len(self.constants)
        self.constants |= {
            f"{name}s": scales(around=around, seed=seed),
            f"{name}z": levels(seed=seed, span=99),
        }

    def conv(self, y, x, shape, attributes=""):
        seed, depth = len(self.constants), np.prod(shape[1:])
        self.quantized(y, 0.02)
        self.constants |= {
            f"{y}w": levels(*shape, seed=seed),
            f"{y}ws": scales(shape[0], around=0.008 / depth**0.5, seed=seed),
            f"{y}wz": np.uint8(self.weight_zero),
            f"{y}b": np.random.default_rng(seed).integers(-3000, 3000, shape[0], np.int32),
        }
        inputs = f"{x}, {x}s, {x}z, {y}w, {y}ws, {y}wz, {y}s, {y}z, {y}b"
        return self.then(f"{y} = QLinearConv{attributes and f'<{attributes}>'}({inputs})")

    def add(self, y, a, b):
        self.quantized(y, 0.03)
        return self.then(f"{y} = com.microsoft.QLinearAdd({a}, {a}s, {a}z, {b}, {b}s, {b}z, {y}s, {y}z)")

    def then(self, node):
        self.body += f"{node}  "
        return self

    def check(self, x, **options):
        return check(self.body, {"x": x}, self.constants, **options)


def inverted_residual(net):
    net.conv("e", "x", (80, 24, 1, 1)).conv("d", "e", (80, 1, 3, 3), f"group = 80, {PADS}")
    return net.conv("p", "d", (24, 80, 1, 1)).add("y", "p", "x")


def bottleneck(net):
    net.conv("a", "x", (16, 32, 3, 3), f"{HALVES}, {PADS}").conv("c", "a", (72, 16, 1, 1))
    return net.conv("s", "x", (72, 32, 1, 1), HALVES).add("y", "c", "s")


def stem(net):
    net.then("q = QuantizeLinear(x, qs, qz)").quantized("q", 0.02)
    return net.conv("c", "q", (24, 3, 7, 7), f"{HALVES}, pads = [3, 3, 3, 3]").then(f"y = {POOL}(c)")


@pytest.fixture
def any_gain(monkeypatch):
    """Whether a block is worth making differs by chip, and is not what these check."""
    monkeypatch.setattr("fusion.fusions.blocks.why_no_gain", lambda *_: None)


@pytest.mark.parametrize("device", CHIPS)
def test_a_block_rounds_as_its_layers_do(device, any_gain):
    zero = (120, 128)[CHIPS.index(device) % 2]  # With 128 the weights have none, once they are signed.
    assert inverted_residual(Net(zero)).check(levels(2, 24, 9, 10), device=device) == ["integer_separable"]
    assert bottleneck(Net(zero)).check(levels(2, 32, 9, 10), device=device)[1:] == ["integer_gemm"]
    assert stem(Net(zero)).check(noise(2, 3, 21, 26), device=device) == ["integer_halo"]


def test_a_block_takes_a_batch_that_is_not_known(any_gain):
    assert inverted_residual(Net()).check(levels(3, 24, 5, 4), symbolic=True) == ["integer_separable"]


def test_either_layer_may_be_the_shortcut(any_gain):
    net = Net().conv("s", "x", (24, 16, 1, 1)).conv("c", "x", (24, 16, 3, 3), PADS)
    assert net.add("y", "c", "s").check(levels(1, 16, 7, 6)) == ["integer_gemm"]


def test_a_bias_beyond_the_digits_of_a_float_is_exact_in_a_block(any_gain):
    net = inverted_residual(Net())
    net.constants["db"][::2] += 2**26 + 1
    net.constants["dws"][::2] = 40 / 2**26
    assert net.check(levels(1, 24, 6, 6)) == ["integer_separable"]


@pytest.mark.parametrize(
    ("build", "channels", "seen", "launches"),
    [(inverted_residual, 24, "e", 2), (inverted_residual, 24, "d", 2), (bottleneck, 32, "s", 3)],
)
def test_a_value_that_is_wanted_outside_ends_the_block(build, channels, seen, launches, any_gain):
    assert len(build(Net()).check(levels(1, channels, 8, 8), outputs=f"y {seen}")) == launches


def test_a_zero_point_that_is_fed_keeps_layers_apart(any_gain):
    net = inverted_residual(Net())
    feed = {"x": levels(1, 24, 6, 6), "ez": net.constants.pop("ez")}
    assert check(net.body, feed, net.constants) == ["integer_gemm", "integer_depthwise", "integer_gemm"]


def test_dynamic_layers_take_their_pool_and_their_shortcut(any_gain):
    layer = """c{0} = ConvInteger{2}(q{1}, w{0}, z{1}, wz)  f{0} = Cast<to = 1>(c{0})
        m{0} = Mul(s{1}, t{0})  {0} = Mul(f{0}, m{0})  """
    body = "qx, sx, zx = DynamicQuantizeLinear(x)  " + layer.format("a", "x", f"<{PADS}>")
    body += f"p = {POOL}(a)  qp, sp, zp = DynamicQuantizeLinear(p)  "
    body += layer.format("b", "p", f"<{PADS}>") + layer.format("e", "p", "") + "y = Add(b, e)"
    constants = {"wa": levels(16, 3, 3, 3), "wb": levels(24, 16, 3, 3), "we": levels(24, 16, 1, 1)}
    constants |= {"wz": np.uint8(125), **{f"t{name}": scales(around=0.002, seed=ord(name)) for name in "abe"}}
    kernels = check(body, {"x": noise(2, 3, 13, 11)}, constants)
    assert kernels == ["find_range", "integer_halo", "find_range", "integer_gemm"]


def test_the_report_names_a_block_and_says_why_there_is_none():
    def entries(channels):
        net = (
            Net()
            .conv("d", "x", (channels, 1, 3, 3), f"group = {channels}")
            .conv("y", "d", (8, channels, 1, 1))
        )
        model = model_of(net.body, {"x": levels(1, channels, 8, 8)}, net.constants)
        report = fusion.optimize(model, target="gfx1102", kernels="hip").report
        return [each for each in report.fusions if each.kind == "conv-block"]

    [made], [refused] = entries(32), entries(24)
    assert (made.fused, made.kernel) == (True, "integer separable block on WMMA (gfx11)")
    assert not refused.fused and "its channels are no multiple of 16" in refused.reason


@pytest.mark.parametrize("size", [(7, 7), (1, 3), (150, 160)], ids=str)
def test_a_mean_rounds_as_onnx_runtime_does(size):
    net = Net().then("y = com.microsoft.QLinearGlobalAveragePool(x, xs, xz, ys, yz)")
    net.constants |= {
        "xz": np.uint8(127),
        "ys": scales(around=0.05 / np.prod(size) ** 0.5),
        "yz": np.uint8(90),
    }
    assert net.check(levels(3, 24, *size)) == ["reduce"]


def test_the_mean_of_squeeze_and_excite_makes_no_floats():
    net = Net().then("""f = DequantizeLinear(x, xs, xz)  m = GlobalAveragePool(f)
        q = QuantizeLinear(m, ms, mz)  g = DequantizeLinear(q, ms, mz)
        p = Mul(f, g)  y = QuantizeLinear(p, ms, mz)""")
    net.quantized("m", 0.01)
    assert net.check(levels(2, 16, 5, 5), steps=1) == ["reduce", "elementwise"]
