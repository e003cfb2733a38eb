"""The table's part in fusion, the decisions, and the options."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import fusion
from fusion import pipeline
from fusion.capability import CapabilityTable, Verdict
from fusion.errors import ModelError, UsageError
from fusion.files.interop import to_ir
from fusion.runtime_rules import find_runtime
from fusion.targets import find_target
from tests.fused_models import assert_same_results, parse
from tests.passes.support import Net, assert_equivalent, optimize
from tests.support import REPOSITORY, run_on_onnxruntime


class Table(CapabilityTable):
    """Has a kernel for the problems that `accepts`, and insists on hearing of them first."""

    def __init__(self, accepts, runtime="fusion"):
        super().__init__(find_target("gfx1102"), kernels="hip")
        self.accepts, self.runtime, self.prepared = accepts, find_runtime(runtime), []

    def prepare(self, problems):
        self.prepared += problems

    def ask(self, problem):
        assert problem in self.prepared
        return Verdict("miopen", "a solver") if self.accepts(problem) else Verdict(reason="no solver")


def only(*epilogues, runtime="fusion"):
    return Table(lambda problem: problem.chain in epilogues, runtime)


def block(**settings):
    net = Net(**settings)
    y = net.Relu(net.Add(net.norm(net.conv(name="conv")), net.x))
    return net.model(net.Add(net.Mul(y, 2.0), net.x)), net.feeds


@pytest.mark.parametrize(
    ("epilogues", "nodes"),
    [
        ((), "Conv Add Relu Mul Add"),
        (("Conv+bias+Relu",), "Conv Add Relu Mul Add"),
        (("Conv+bias+Z",), "Conv+bias+Z Relu Mul Add"),
        (("Conv+bias+Z", "Conv+bias+Z+Relu+scale"), "Conv+bias+Z+Relu+scale Add"),
        (("Conv+bias+Z+Relu+scale+residual",), "Conv+bias+Z+Relu+scale+residual"),
    ],
)
def test_the_longest_prefix_with_a_kernel_is_fused(epilogues, nodes):
    assert optimize(block()[0], only(*epilogues)).nodes == nodes
    assert_equivalent(*block(), only(*epilogues))


def test_a_decision_tells_what_was_fused_and_what_was_refused():
    [decision] = optimize(block()[0], only("Conv+bias+Z+Relu")).decisions
    assert (decision.node, decision.fused, decision.absorbed) == ("conv", True, ("Add", "Relu"))
    assert str(decision.problem) == "float32 2x4x6x6 -> 4, 3x3, Conv+bias+Z+Relu"
    assert decision.verdict.kernel == "a solver"
    assert decision.refused.epilogue.residual
    assert decision.reason == "no kernel for Conv+bias+Z+Relu+scale+residual: no solver"


def test_an_add_goes_to_the_conv_that_has_a_kernel_for_it():
    net = Net()
    model = net.model(net.Add(net.conv(net.Tanh(net.x)), net.conv(kernel=1)))
    decisions = optimize(model, Table(lambda problem: problem.window.kernel == (1, 1))).decisions
    assert [each.fused for each in decisions] == [False, True]


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda n: n.conv(), "its result is an output of the graph"),
        (lambda n: [n.Relu(y := n.conv()), n.Neg(y)], "its result has 2 readers"),
        (lambda n: n.Add(y := n.conv(), y), "the Add after it reads its result twice"),
        (lambda n: n.Softmax(n.conv()), "the Softmax after it does not fit the epilogue"),
        (lambda n: n.Add(n.conv(), n.input((6,))), "is not known to have the output's shape"),
        (lambda n: n.Add(n.conv(), n.conv()), "another Conv absorbs the Add after it"),
        (lambda n: n.Clip(n.conv(), n.input(())), "the Clip after it has an operand that is not constant"),
        (lambda n: n.loop(n.x, partial(n.Add, n.conv())), "is read inside an If, Loop or Scan body"),
        (lambda n: n.Relu(n.conv(group=3)), "its 4 filters do not split into 3 groups"),
        (
            lambda n: n.Relu(n.conv(n.DequantizeLinear(n.fed(np.ones((1, 4, 2, 2), "i1")), 0.5))),
            "it is quantized",
        ),
        (lambda n: n.ConvInteger(*[n.fed(np.ones((1, 1, 1, 1), "u1"))] * 2), "it is quantized"),
        (lambda n: n.Relu(n.Conv(*[n.input((1,) * 5)] * 2)), "a 3-D convolution; only 1-D and 2-D are fused"),
    ],
)
def test_reasons(build, reason):
    net = Net()
    decision = optimize(net.model(build(net))).decisions[0]
    assert not decision.fused
    assert decision.reason.endswith(reason)


@pytest.mark.parametrize("dtype", [ir.DataType.DOUBLE, ir.DataType.BFLOAT16, ir.DataType.INT32])
def test_other_types_are_left_alone_by_every_rewrite(dtype):
    net = Net(dtype=dtype.numpy(), opset=22)
    model = net.model(
        net.Relu(net.Mul(net.norm(net.conv(net.Pad(net.x, [0, 0, 1, 1] * 2))), net.random(4, 1, 1)))
    )
    outcome = optimize(model, Table(lambda _: True))
    assert outcome.nodes == "Pad Conv BatchNormalization Mul Relu"
    assert f"it computes in {dtype.numpy().name}" in outcome.decisions[0].reason


def test_an_add_after_relu_is_not_z():
    net = Net((1, 1, 1, 1))
    one = np.ones((1, 1, 1, 1), "float32")
    model = net.model(net.Add(net.Relu(net.Conv(net.x, -one)), addend := net.input(one.shape)))
    assert run_on_onnxruntime(optimize(model).proto, {net.x: one, addend: 2 * one})[0].item() == 2


@pytest.mark.parametrize("runtime", ["fusion", "ort-rocm"])
def test_ort_rocm_gets_a_zero_bias_with_z(runtime):
    net = Net()
    model = net.model(net.Relu(net.Add(net.conv(bias=False), net.x)))
    [node] = optimize(model, Table(lambda _: True, runtime)).model.graph
    assert (node.inputs[2] is not None) == (runtime == "ort-rocm")
    assert_equivalent(model, net.feeds, Table(lambda _: True, runtime))


def test_migraphx_gets_the_folds_alone():
    outcome = optimize(block()[0], CapabilityTable(find_target("gfx1102"), runtime="migraphx"))
    assert outcome.nodes == "Conv Add Relu Mul Add"
    assert list(outcome.model.opset_imports) == [""]


def test_fused_nodes_are_kept_and_reported():
    [decision] = optimize(optimize(block()[0]).proto).decisions
    assert (decision.fused, decision.absorbed, decision.verdict.provider) == (True, (), "hip")


def test_the_candidates_are_what_the_table_hears_of():
    table = only()
    optimize(block()[0], table)
    convolutions = [each for each in table.prepared if each.kind == "conv"]
    assert pipeline.run(to_ir(block()[0]), None).candidates == convolutions
    assert len(convolutions) == 4


def test_the_format_of_our_own_node():
    proto = optimize(block()[0]).proto
    [node], [function] = proto.graph.node, proto.functions
    assert (node.domain, node.op_type) == ("fusion", "Conv2d_bias_Z_Relu_scale_residual_float32")
    assert onnx.helper.get_node_attr_value(node, "operands") == [b"bias", b"z", b"scale", b"residual"]
    assert {each.domain: each.version for each in proto.opset_import} == {"": 17, "fusion": 1}
    assert {each.domain for each in function.node} == {""}


@pytest.mark.parametrize(("factor", "version"), [(1.0, 1), (1.702, 2)])
def test_only_quick_gelu_needs_version_2(factor, version):
    body = f"<float a = {{{factor}}}> {{ c = Conv(x, w)  m = Mul(c, a)  s = Sigmoid(m)  y = Mul(c, s) }}"
    model = parse(f"g (float[1, 3, 5, 5] x) => (float[1, 4, 5, 5] y) {body}", w=(4, 3, 1, 1))
    fused = fusion.optimize(model, target="gfx1102", kernels="hip").model
    assert {each.domain: each.version for each in fused.opset_import}["fusion"] == version
    assert len(fused.graph.node) == 1 and fusion.check(fused).ok
    for result in (fused, fusion.unfuse(fused)):
        assert_same_results(result, model)


def test_another_version_of_our_domain_is_refused():
    model, _ = block()
    model.opset_import.add(domain="fusion", version=3)
    with pytest.raises(ModelError, match="version 3 of the domain 'fusion'"):
        optimize(model)


def test_an_opset_before_7_is_refused():
    with pytest.raises(ModelError, match="opset 6, and the oldest supported is 7"):
        optimize(block(opset=6)[0])


def test_new_names_never_clash():
    net = Net()
    weights = net.constant(net.random(4, 4, 3, 3))
    outputs = [net.norm(net.conv(weights=weights)) for _ in range(2)]
    taken = [f"{weights}_scaled", f"{weights}_bias", f"{weights}_bias_1"]
    net.nodes += [onnx.helper.make_node("Elu", [net.x], [name], alpha=float(len(name))) for name in taken]
    assert_equivalent(net.model([*outputs, *taken]), net.feeds)


def test_the_same_input_gives_the_same_bytes_in_any_process(tmp_path):
    onnx.save(block()[0], tmp_path / "model.onnx")
    script = (
        "import sys; from tests.passes.support import optimize;"
        "sys.stdout.buffer.write(optimize(sys.argv[1], fp16=True).proto.SerializeToString())"
    )
    command = [sys.executable, "-c", script, tmp_path / "model.onnx"]
    other = subprocess.check_output(command, cwd=REPOSITORY, env={**os.environ, "PYTHONHASHSEED": "1"})
    assert other == optimize(block()[0], fp16=True).proto.SerializeToString()


class TestInputShapes:
    def test_they_reach_the_table_and_the_file(self):
        model, feeds = block(declared=(-1, 4, "h", "?"))
        outcome = optimize(model, input_shapes={"v0": (2, 4, 6, 6)})
        assert outcome.decisions[0].problem.input_shape == (2, 4, 6, 6)
        assert outcome.model.graph.inputs[0].shape == outcome.model.graph.outputs[0].shape == [2, 4, 6, 6]
        assert_equivalent(model, feeds, input_shapes={"v0": (2, 4, 6, 6)})

    def test_a_name_takes_its_size_in_other_inputs(self):
        net = Net(declared=("n", 4, "any", "any"))
        model = net.model(net.Mul(net.x, net.input(declared=("n", 4, "any", "?"))))
        inputs = optimize(model, input_shapes={net.x: (3, 4, 5, 7)}).model.graph.inputs
        assert inputs[1].shape == [3, 4, "any", "?"]

    @pytest.mark.parametrize(
        ("shapes", "message"),
        [
            ({"image": (1, 4, 6, 6)}, "no input 'image'; its inputs are 'v0'"),
            ({"v0": (1, 3, 6, 6)}, "does not fit"),
            ({"v0": (1, 4, 6)}, "does not fit"),
            ({"v0": (0, 4, 6, 6)}, "must be positive"),
        ],
    )
    def test_a_wrong_one_is_refused(self, shapes, message):
        with pytest.raises(UsageError, match=message):
            optimize(block(declared=("n", 4, "h", "w"))[0], input_shapes=shapes)


class TanhToRelu(ir.passes.FunctionalPass):
    def call(self, model):
        model = model.clone()
        for node in model.graph:
            node.op_type = node.op_type.replace("Tanh", "Relu")
        return ir.passes.PassResult(model, True)


class TestChoosingPasses:
    @pytest.mark.parametrize("name", fusion.list_passes())
    def test_any_pass_may_be_skipped(self, name):
        net = Net(ir_version=3, opset=9)
        y = net.Mul(net.conv(net.Pad(net.x, pads=[0, 0, 1, 1] * 2)), net.Neg(net.random(4, 1, 1)))
        model = net.model(net.Relu(net.Identity(net.norm(y))))
        assert_equivalent(model, net.feeds, skip=[name])

    def test_a_skipped_pass_does_nothing(self):
        assert optimize(block()[0], skip=["fuse-convs"]).nodes == "Conv Add Relu Mul Add"
        assert "BatchNormalization" in optimize(block()[0], skip=["fold-affine", "fuse-convs"]).nodes

    def test_an_unknown_name_is_refused(self):
        with pytest.raises(UsageError, match=r"no pass 'fold'; the passes are .*fold-affine"):
            optimize(block()[0], skip=["fold"])

    def test_an_ir_pass_runs_before_fusion(self):
        net = Net()
        assert (
            optimize(net.model(net.Tanh(net.conv())), extra_passes=[TanhToRelu()]).nodes == "Conv+bias+Relu"
        )

    def test_a_rewrite_rule_runs_before_fusion(self):
        from onnxscript.rewriter import RewriteRule

        rule = RewriteRule(lambda op, x: op.Neg(op.Neg(x)), lambda op, x: op.Identity(x))
        net = Net()
        model = net.model(net.Relu(net.Neg(net.Neg(net.conv()))))
        assert optimize(model, extra_passes=[rule]).nodes == "Conv+bias+Relu"

    def test_a_failure_names_the_pass(self):
        class Broken(ir.passes.InPlacePass):
            def call(self, model):
                raise KeyError("lost")

        with pytest.raises(UsageError, match="the extra pass 'Broken' failed: KeyError: 'lost'"):
            optimize(block()[0], extra_passes=[Broken()])

    def test_something_else_is_refused(self):
        with pytest.raises(UsageError, match="must be an onnx-ir pass or an onnxscript rewrite rule"):
            optimize(block()[0], extra_passes=[print])
