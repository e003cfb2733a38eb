"""The executor's numbers, on a library that computes."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from fusion.algebra.epilogue import Epilogue
from fusion.miopen.phrasing import phrase
from fusion.miopen.portable.binding import CallError, Library
from fusion.miopen.portable.executor import Handle
from fusion.miopen.portable.plans import Buffers
from tests.miopen.support import RELU, Filters, problem
from tests.support import KERNEL_TOLERANCE, relative_error

BIAS = Epilogue(bias=True)
Z_RELU = Epilogue(bias=True, z=True, activation="Relu")


@pytest.fixture
def library(rocm_6, compilations):
    return Library(str(rocm_6 / "lib/libMIOpen.so.1"))


class Node:
    """A convolution with random tensors of its own. The double's device memory is the host's."""

    def __init__(self, handle, asked, layout="NCHW", seed=0):
        random = np.random.default_rng(seed)
        shapes = {"x": asked.input_shape, "w": asked.weight_shape, "z": asked.output_shape}
        self.asked, self.last = asked, -1 if layout == "NHWC" else 1
        self.given = {
            name: random.standard_normal(shape).astype(asked.dtype) for name, shape in shapes.items()
        }
        self.memory = {name: np.moveaxis(each, 1, self.last).copy() for name, each in self.given.items()}
        self.memory["bias"] = random.standard_normal(asked.filters).astype(asked.dtype)
        self.memory["y"] = np.full_like(self.memory["z"], np.nan)
        question = phrase(asked, layout, bias_apart=True)
        self.memory["workspace"] = np.empty(handle.prepare(question).workspace_bytes, "u1")
        buffers = Buffers(**{name: each.ctypes.data for name, each in self.memory.items()})
        self.run = handle.bind(question, buffers)

    def error(self):
        window, epilogue = self.asked.window, self.asked.epilogue
        geometry = {"pads": window.pads, "strides": window.strides, "dilations": window.dilations}
        conv = onnx.helper.make_node("Conv", ["x", "w", "b"], ["y"], group=self.asked.groups, **geometry)
        inputs = {"x": self.given["x"], "w": self.given["w"], "b": self.memory["bias"] * epilogue.bias}
        (y,) = ReferenceEvaluator(conv).run(None, {name: each.astype("f8") for name, each in inputs.items()})
        y = y + self.given["z"] * epilogue.z
        expected = np.maximum(y, 0) if epilogue.activation else y
        return relative_error(np.moveaxis(self.memory["y"], self.last, 1), expected)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("epilogue", [Epilogue(), BIAS, RELU, Z_RELU], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        {"pads": (0, 2, 0, 2), "strides": (2, 1), "dilations": (1, 2), "batch": 2},
        {"size": (11,), "strides": (2,), "batch": 2},
        {"groups": 4, "dtype": "float16"},
        {"channels": 1},
        {"size": (1, 1), "batch": 3},
    ],
    ids=["pads", "1-D", "groups", "C=1", "H=W=1"],
)
def test_numbers(library, layout, epilogue, shape):
    node = Node(Handle(library), problem(8, epilogue, **shape), layout)
    node.run()
    assert node.error() < KERNEL_TOLERANCE[node.asked.dtype]


def test_rocm_7(rocm_7):
    node = Node(Handle(Library(str(rocm_7 / "lib/libMIOpen.so.1"))), problem())
    node.run()
    assert node.error() < 1e-5


def test_nodes_of_one_shape_share_a_plan_but_no_arguments(library, compilations):
    handle = Handle(library)
    nodes = [Node(handle, problem(), seed=seed) for seed in range(3)]
    del handle
    gc.collect()
    for node in nodes:
        node.run()
    assert all(node.error() < 1e-5 for node in nodes)
    assert len(compilations()) == 1


def test_problems_that_differ_along_one_axis_do_not(library, compilations):
    handle = Handle(library)
    nodes = [Node(handle, problem(pads=pads)) for pads in [(1, 1, 1, 1), (1, 0, 1, 0), (0, 1, 0, 1)] * 2]
    for node in nodes:
        node.run()
    assert all(node.error() < 1e-5 for node in nodes)
    assert len(compilations()) == 3


def test_threads_on_two_handles(library, compilations):
    handles = [Handle(library), Handle(library)]

    def work(seed):
        node = Node(handles[seed % 2], problem(8, [RELU, BIAS][seed // 4], size=(16, 16)), seed=seed)
        for _ in range(10):
            node.run()
        return node

    with ThreadPoolExecutor(8) as pool:
        assert all(node.error() < 1e-5 for node in pool.map(work, range(8)))
    assert len(compilations()) == 4


def test_a_plan_that_failed_is_never_executed(library):
    handle = Handle(library)
    for _ in range(2):
        with pytest.raises(CallError, match="miopenCompileFusionPlan returned status 7"):
            handle.bind(phrase(problem(Filters.NOT_BUILT), "NCHW"), Buffers(0, 0, 0))
