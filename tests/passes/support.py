"""Small models, written a line a node, and what the pipeline makes of them."""

import copy
import itertools
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from fusion import pipeline
from fusion.capability import CapabilityTable
from fusion.files.interop import to_ir
from fusion.files.saving import to_proto
from fusion.fusions.nodes import read_fused
from fusion.graph.domains import is_fused_conv
from fusion.graph.editing import walk
from fusion.passes.fuse import Decision
from fusion.targets import find_target
from tests.support import MODEL_TOLERANCE, relative_error, run_on_onnxruntime

SHAPE = (2, 4, 6, 6)


class Net:
    """`net.Relu(x)` adds a node and returns its output's name. Numbers and arrays become initializers."""

    def __init__(self, shape=SHAPE, *, opset=17, dtype="float32", declared=None, ir_version=8):
        self.opset, self.dtype, self.ir_version = opset, np.dtype(dtype), ir_version
        self.nodes, self.initializers, self.inputs, self.functions, self.feeds = [], [], [], [], {}
        self.rank = len(shape)
        self._domains = {""}
        self._random = np.random.default_rng(0)
        self._names = (f"v{index}" for index in itertools.count())
        self.x = self.input(shape, declared)

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            names = [next(self._names) for _ in range(outputs)]
            self._domains.add(attributes.get("domain", ""))
            operands = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            self.nodes.append(helper.make_node(op_type, operands, names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def name(self):
        return next(self._names)

    def random(self, *shape):
        return self._random.standard_normal(shape).astype(self.dtype)

    def positive(self, *shape):
        return self._random.uniform(0.5, 2, shape).astype(self.dtype)

    def describe(self, name, shape=None, dtype=None):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype)), shape
        )

    def input(self, shape=SHAPE, declared=None):
        return self.fed(self.random(*shape), declared)

    def fed(self, array, declared=None):
        name = next(self._names)
        self.feeds[name] = array
        self.inputs.append(self.describe(name, declared or array.shape, array.dtype))
        return name

    def constant(self, value):
        """Python's floats take the net's type."""
        array = np.array(value, self.dtype) if isinstance(value, float) else np.asarray(value)
        self.initializers.append(numpy_helper.from_array(array, next(self._names)))
        return self.initializers[-1].name

    def overridable(self, default):
        """An initializer that is also an input, and is given another value."""
        name = self.fed(np.asarray(default * 2))
        self.initializers.append(numpy_helper.from_array(default, name))
        return name

    def conv(self, x=None, *, bias=True, kernel=3, weights=None, **attributes):
        """Four channels to four, keeping the size unless told otherwise."""
        axes = self.rank - 2
        if weights is None:
            shape = (4, 4 // attributes.get("group", 1), *[kernel] * axes)
            weights = (self.random(*shape) / kernel).astype(self.dtype)
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [kernel // 2] * 2 * axes)
        return self.Conv(x or self.x, weights, *([self.random(4)] if bias else []), **attributes)

    def norm(self, x, count=4, **attributes):
        statistics = (self.random(count), self.random(count), self.random(count), self.positive(count))
        return self.BatchNormalization(x, *statistics, **attributes)

    def clip(self, x, low, high):
        return self.Clip(x, min=low, max=high) if self.opset < 11 else self.Clip(x, low, high)

    def body(self, build, inputs=()):
        """A subgraph of the nodes that `build` adds. It returns their outputs, or descriptions of them."""
        outer, self.nodes = self.nodes, []
        outputs = self._outputs(build(), None)
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, next(self._names), inputs, outputs)

    def branch(self, then, otherwise, condition=True, fixed=False):
        chosen = condition if fixed else self.fed(np.array(condition))
        return self.If(chosen, then_branch=self.body(then), else_branch=self.body(otherwise))

    def loop(self, first, step, declared=SHAPE, turns=3):
        turn, going, carried = (next(self._names) for _ in range(3))
        inputs = [self.describe(turn, [], "int64"), self.describe(going, [], "bool")]
        body = self.body(
            lambda: [self.describe(self.Identity(going), [], "bool"), self.describe(step(carried), declared)],
            [*inputs, self.describe(carried, declared)],
        )
        return self.Loop(np.array(turns), "", first, body=body)

    def define(self, name, parameters, build, attributes=()):
        """A local function, called as `net.NAME(..., domain="local")`."""
        outer, self.initializers = self.initializers, []
        body = self.body(lambda: build(*parameters))
        constants = [helper.make_node("Constant", [], [each.name], value=each) for each in self.initializers]
        self.initializers = outer
        outputs, nodes = [each.name for each in body.output], [*constants, *body.node]
        self.functions.append(
            helper.make_function("local", name, parameters, outputs, nodes, self._opsets(), attributes)
        )

    def model(self, outputs):
        inputs = list(self.inputs)
        if self.ir_version < 4:
            inputs += [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in self.initializers]
        described = self._outputs(outputs, [None] * self.rank)
        graph = helper.make_graph(self.nodes, "net", inputs, described, self.initializers)
        return helper.make_model(
            graph, opset_imports=self._opsets(), ir_version=self.ir_version, functions=self.functions
        )

    def _outputs(self, outputs, shape):
        listed = outputs if isinstance(outputs, list | tuple) else [outputs]
        return [self.describe(each, shape) if isinstance(each, str) else each for each in listed]

    def _opsets(self):
        domains = self._domains | {each.domain for each in self.functions}
        return [helper.make_opsetid(each, 1 if each else self.opset) for each in sorted(domains)]


@dataclass
class Outcome:
    model: ir.Model
    decisions: list[Decision]

    @property
    def proto(self):
        return to_proto(self.model)

    @property
    def nodes(self):
        """Such as `Conv+bias+Relu Add`. A node comes after its bodies, and `else` before `then`."""
        return " ".join(
            read_fused(node).problem.chain if is_fused_conv(node) else node.op_type
            for node in walk(self.model.graph)
        )


def our_kernels():
    return CapabilityTable(find_target("gfx1102"), kernels="hip")


def optimize(model, table=None, **options):
    private = to_ir(model)
    return Outcome(private, pipeline.run(private, table or our_kernels(), pipeline.Options(**options)).saved)


def without_negatives(described):
    result = copy.deepcopy(described)
    for dim in result.type.tensor_type.shape.dim:
        if dim.dim_value < 0:
            dim.ClearField("dim_value")
    return result


def assert_equivalent(before, feeds, table=None, tolerance=None, **options):
    """The result is valid, has the same interface and results, and is left as it is by a second run."""
    after = optimize(before, table, **options).proto
    onnx.checker.check_model(after, full_check=True)
    if not options.get("input_shapes"):
        assert [*after.graph.output] == [*map(without_negatives, before.graph.output)]
        assert [without_negatives(each) for each in before.graph.input if each.name in feeds] == [
            *after.graph.input
        ]
    for actual, expected in zip(
        run_on_onnxruntime(after, feeds), run_on_onnxruntime(before, feeds), strict=True
    ):
        assert actual.dtype == expected.dtype
        bound = tolerance or MODEL_TOLERANCE.get(expected.dtype.name, 1e-12)
        assert relative_error(actual.astype(np.float64), expected) <= bound
    assert optimize(after, table, **options).proto.SerializeToString() == after.SerializeToString()


@dataclass
class Case:
    """A graph, and the nodes that the pipeline should leave of it."""

    name: str
    build: object
    nodes: str
    settings: dict

    def model(self):
        """Also returns the inputs to run it on."""
        net = Net(**self.settings)
        return net.model(self.build(net)), net.feeds


class Cases(list):
    def add(self, name, build, nodes, **settings):
        self.append(Case(name, build, nodes, settings))

    def __call__(self, nodes, **settings):
        """As a decorator, for a graph that needs more than one expression."""
        return lambda build: self.add(build.__name__.replace("_", " "), build, nodes, **settings)

    @property
    def each(self):
        return pytest.mark.parametrize("case", self, ids=lambda case: case.name)
