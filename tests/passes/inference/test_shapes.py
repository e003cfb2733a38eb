"""Whatever inference claims of a size holds on ONNX Runtime, at every size tried."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx import helper

from fusion.files.interop import to_ir
from fusion.graph.editing import walk
from fusion.graph.sizes import Size, dims_of
from fusion.passes.inference.shapes import infer_shapes
from tests.passes.support import Net, assert_equivalent, optimize
from tests.support import run_on_onnxruntime


def windows(n):
    """Values that shrink the input in many ways, of which some agree."""
    yield n.Neg(n.x)
    for stride in (1, 2, 3):
        strides = [stride, stride]
        for kernel in (1, 2, 3):
            pool = {"kernel_shape": [kernel, kernel], "strides": strides}
            yield n.conv(kernel=kernel, strides=strides)
            yield n.conv(kernel=kernel, strides=strides, auto_pad="SAME_LOWER")
            yield n.conv(kernel=kernel, strides=strides, dilations=[2, 1], pads=[0, 1, 2, 0])
            yield n.conv(n.conv(strides=[2, 2]), kernel=kernel, strides=strides)
            yield (
                n.MaxPool(n.x, auto_pad="SAME_UPPER", **pool) if kernel >= stride else n.MaxPool(n.x, **pool)
            )
            yield n.AveragePool(n.x, ceil_mode=1, **pool)
            yield n.MaxPool(n.x, ceil_mode=1, pads=[kernel // 2] * 4, **pool)
    yield n.conv(strides=[4, 4])
    yield n.conv(n.Pad(n.x, [0, 0, 2, 1, 0, 0, 0, 1]), pads=[0] * 4)
    yield n.Pad(n.x, [0, 0, -1, 3, 0, 0, 0, -2])
    for scale in (0.7, 1.5, 2):
        yield n.Resize(n.x, "", np.array([1, 1, scale, scale], "f"))
    yield n.Resize(n.conv(strides=[2, 2]), "", "", n.Shape(n.x))
    yield n.Reshape(n.x, [0, 2, -1, 2])
    yield n.Reshape(n.Transpose(n.x, perm=[0, 2, 3, 1]), n.Shape(n.x))
    yield n.Concat(n.x, n.conv(), axis=2)
    yield n.ConvTranspose(n.x, n.random(4, 4, 2, 2), strides=[2, 2])
    yield n.Expand(n.GlobalAveragePool(n.x), n.Shape(n.x))


def inferred(model):
    private = to_ir(model)
    infer_shapes(private)
    return [dims_of(value) for value in private.graph.outputs]


def net_of_windows(shape, declared=None):
    net = Net(shape, declared=declared)
    return net.model(list(windows(net))), net.feeds


SHAPES = [(1, 4, 7, 12), (2, 4, 10, 9), (3, 4, 11, 8)]


@pytest.mark.parametrize("shape", SHAPES)
def test_static_sizes_are_right(shape):
    model, feeds = net_of_windows(shape)
    claims = [
        (dim, length)
        for dims, actual in zip(inferred(model), run_on_onnxruntime(model, feeds), strict=True)
        for dim, length in zip(dims, actual.shape, strict=True)
    ]
    assert all(dim == length for dim, length in claims if isinstance(dim, int))
    assert sum(isinstance(dim, Size) for dim, _ in claims) < len(claims) / 20


@pytest.mark.parametrize("shape", SHAPES)
def test_sizes_called_equal_are_equal(shape):
    model, feeds = net_of_windows(shape, (None, 4, None, None))
    lengths = {}
    for dims, actual in zip(inferred(model), run_on_onnxruntime(model, feeds), strict=True):
        for dim, length in zip(dims, actual.shape, strict=True):
            assert length == (dim if isinstance(dim, int) else lengths.setdefault(dim, length))


def scales(*numbers):
    return np.array(numbers, "f")


def transposed(n, kernel, **attributes):
    weights = n.random(4, 4, kernel, kernel)
    return n.ConvTranspose(n.x, weights, strides=[3, 3], auto_pad="SAME_UPPER", **attributes)


WHERE_ONNX_ERRS = {
    "ConvTranspose with output_padding": (17, lambda n: transposed(n, 3, output_padding=[1, 2])),
    "ConvTranspose with gaps": (17, lambda n: transposed(n, 1)),
    "MaxPool with indices": (
        17,
        lambda n: n.MaxPool(n.x, kernel_shape=[1, 1], strides=[3, 3], ceil_mode=1, outputs=2)[1],
    ),
    "a pool with both auto_pad and ceil_mode": (
        19,
        lambda n: n.LpPool(n.x, kernel_shape=[1, 1], strides=[3, 3], auto_pad="SAME_UPPER", ceil_mode=1),
    ),
    "a pool with both auto_pad and pads": (
        19,
        lambda n: n.MaxPool(n.x, kernel_shape=[2, 2], pads=[1] * 4, auto_pad="VALID"),
    ),
    "a Range whose length depends on rounding": (17, lambda n: n.Range(0.1, 16.1, 1.0)),
    "an empty Slice": (10, lambda n: n.Slice(n.x, [-1], [3], [3])),
    "a backward Slice to the largest index": (17, lambda n: n.Slice(n.x, [2], [2**63 - 1], [3], [-1])),
    "Squeeze with no axes": (17, lambda n: n.Squeeze(n.x, np.zeros(0, np.int64))),
    "Resize": (17, lambda n: n.Resize(n.x, "", scales(1, 1, 1.4, 1))),
    "Resize of some axes": (18, lambda n: n.Resize(n.x, "", scales(1.4, 2), axes=[2, 3])),
    "Upsample": (7, lambda n: n.Upsample(n.x, scales=[1.0, 1.0, 1.4, 1.0])),
}


@pytest.mark.parametrize("name", WHERE_ONNX_ERRS)
def test_a_measured_shape_is_the_runtimes(name):
    opset, build = WHERE_ONNX_ERRS[name]
    net = Net((1, 4, 5, 6), opset=opset)
    assert_equivalent(net.model(net.describe(net.Shape(build(net)), [None], "int64")), net.feeds)


def test_a_shape_measured_after_a_function_is_the_runtimes():
    net = Net((1, 4, 5, 6))
    net.define("Enlarge", ["a"], lambda a: net.Resize(a, "", scales(1, 1, 1.4, 1)))
    measured = net.Shape(net.Enlarge(net.x, domain="local"))
    assert_equivalent(net.model(net.describe(measured, [None], "int64")), net.feeds)


def test_two_halvings_are_a_quartering():
    size = Size()
    assert size.slide(1, 2).slide(1, 2) is size.slide(3, 4)
    assert size.slide(2, 1).slide(-2, 1) is size
    assert size.slide(1, 2) is not size.slide(0, 2)


def test_stale_declarations_prove_nothing():
    """Someone made the inputs dynamic, and left the shapes of the inner values."""
    net = Net(declared=(None, 4, 6, 6))
    y, addend = net.conv(), net.Tanh(net.input(declared=(None, 4, 6, 6)))
    model = net.model(net.Add(y, addend))
    model.graph.value_info.extend(net.describe(name, (2, 4, 6, 6)) for name in (y, addend))
    assert optimize(model).nodes == "Conv Tanh Add"


def test_the_declared_shape_of_a_foreign_result_admits_an_addend():
    net = Net(declared=("n", 4, 6, 6))
    addend = net.Mystery(net.x, domain="custom")
    model = net.model(net.Add(net.conv(), addend))
    assert optimize(model).nodes == "Mystery Conv Add"
    model.graph.value_info.append(net.describe(addend, ("n", 4, 6, 6)))
    assert optimize(model).nodes == "Mystery Conv+bias+Z"


def test_an_input_of_unknown_rank_is_its_own_residual():
    net = Net()
    model = net.model(net.Add(net.conv(), net.x))
    model.graph.input[0].CopyFrom(net.describe(net.x))
    assert optimize(model).nodes == "Conv+bias+Z"


def test_the_results_of_fused_nodes_are_described_in_the_file():
    net = Net(declared=("n", 4, "?", 6))
    y = net.Relu(net.conv(strides=[2, 2]))
    described = {each.name: each for each in optimize(net.model(net.Softmax(y))).proto.graph.value_info}
    assert described[y] == net.describe(y, ("n", 4, None, 3))


def test_inference_changes_no_node_and_reads_no_weights():
    def unreadable():
        raise AssertionError("the weights were read")

    net = Net()
    y = net.conv(weights=net.Neg(net.random(4, 4, 3, 3)))
    model = to_ir(
        net.model(helper.make_empty_tensor_value_info(net.Reshape(y, net.Constant(value_ints=[2, -1]))))
    )
    for value in model.graph.initializers.values():
        if value.const_value.size > 64:
            value.const_value = ir.LazyTensor(unreadable, value.dtype, value.shape)
    infer_shapes(model)
    assert [node.op_type for node in walk(model.graph)] == ["Neg", "Conv", "Constant", "Reshape"]
    assert dims_of(model.graph.outputs[0]) == (2, 144)
