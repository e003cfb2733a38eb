import logging
import re
import subprocess
import sys

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnx_ir as ir
import pytest
from onnxscript.rewriter import pattern

import fusion
from tests.files.models import assert_equal_results, parse, two_layers, write
from tests.support import REPOSITORY


def optimize(model, **options):
    return fusion.optimize(model, target="gfx1102", kernels="hip", **options)


def operators(result):
    return [node.op_type for node in result.model.graph.node]


def with_silu():
    """Its result holds a function, and its weights are renamed, rescaled and retyped on the way."""
    proto = two_layers()
    proto.graph.node[2].CopyFrom(onnx.helper.make_node("Sigmoid", ["b"], ["gate"]))
    proto.graph.node.insert(3, onnx.helper.make_node("Mul", ["b", "gate"], ["c"]))
    return proto


KINDS = {
    "bytes": (onnx.ModelProto.SerializeToString, onnx.ModelProto.FromString),
    "ModelProto": (lambda proto: proto, lambda proto: proto),
    "ir.Model": (ir.from_proto, ir.to_proto),
    "gs.Graph": (gs.import_onnx, gs.export_onnx),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_kind_comes_back_and_the_callers_model_is_untouched(tmp_path, kind):
    from_proto, to_proto = KINDS[kind]
    model = from_proto(with_silu())
    before = to_proto(model).SerializeToString()
    optimize(model, fp16=True).save(tmp_path / "half.onnx")
    result = optimize(model, verify=True)
    result.save(tmp_path / "before.onnx")
    assert type(result.model) is type(model)
    result.save(tmp_path / "after.onnx")
    assert to_proto(model).SerializeToString() == before
    for saved in (
        to_proto(result.model),
        onnx.load(tmp_path / "before.onnx"),
        onnx.load(tmp_path / "after.onnx"),
    ):
        assert len(saved.graph.node) == 2
        onnx.checker.check_model(saved)
        assert_equal_results(saved, with_silu())


@pytest.mark.parametrize("spell", [str, lambda path: path, ir.load])
def test_a_path_gives_an_ir_model_that_holds_its_weights(tmp_path, spell):
    result = optimize(spell(write(two_layers(), tmp_path / "m.onnx", location="w.bin", size_threshold=0)))
    assert_equal_results(ir.to_proto(result.model), two_layers())


def test_a_proto_without_its_external_data_is_refused(tmp_path):
    proto = onnx.load(write(two_layers(), tmp_path / "m.onnx", location="w.bin"), load_external_data=False)
    with pytest.raises(fusion.ModelError, match="pass the path"):
        optimize(proto)


def test_edits_to_the_result_are_saved(tmp_path):
    result = optimize(two_layers())
    result.model.doc_string = "edited"
    result.save(tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx").doc_string == "edited"


def test_it_logs_and_prints_nothing(capfd, caplog):
    with caplog.at_level(logging.INFO, "fusion"):
        optimize(two_layers(), verify=True)
    assert "fused 2 of 2 convolutions for gfx1102; 6 nodes became 2" in caplog.messages
    assert capfd.readouterr() == ("", "")


def test_warnings_stay_unprinted_in_a_program_that_set_up_no_logging(tmp_path):
    proto = parse("g (float[2] x) => (float[2] y) { y = my.Op(x) }", domains=', "my": 1')
    proto.training_info.add()
    program = f"""
import logging, fusion
path = {str(write(proto, tmp_path / "m.onnx"))!r}
fusion.optimize(path, target="gfx1102", kernels="hip"), fusion.unfuse(path)
logging.basicConfig(format="%(name)s")
fusion.unfuse(path)
"""
    process = subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, "")
    assert process.stderr.split() == ["fusion.files.loading", "fusion.passes.unfuse.rewrite"]


def test_only_a_session_and_the_commands_may_reach_standard_error():
    package = REPOSITORY / "fusion"
    logging_modules = [path for path in package.rglob("*.py") if "getLogger(__name__)" in path.read_text()]
    parts = {path.relative_to(package).with_suffix("").parts[0] for path in logging_modules}
    assert {part for part in parts if not logging.getLogger(f"fusion.{part}").handlers} == {
        "commands",
        "runtime",
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": ["gfx1102", "gfx1030"]}, "expected one target"),
        ({"input_shapes": {"x": (None, 8, 6, 6)}}, "positive integers"),
        ({"input_shapes": {"x": (1.5, 8, 6, 6)}}, "positive integers"),
        ({"input_shapes": {"x": "1,8,6,6"}}, "positive integers"),
    ],
)
def test_a_likely_mistake_is_a_usage_error(options, cause):
    with pytest.raises(fusion.UsageError, match=cause):
        fusion.optimize(two_layers(), **{"target": "gfx1102", "kernels": "hip"} | options)


def test_onnx_ir_has_nothing_to_warn_about_after_an_unknown_operator(caplog):
    proto = parse(
        "g (float[1, 8, 6, 6] x) => (y) { u = my.Op(x) c = Conv(u, w) p = GlobalAveragePool(c) y = Neg(p) }",
        domains=', "my": 1',
        w=(8, 8, 1, 1),
    )
    assert operators(optimize(proto)) == ["Op", "Conv", "GlobalAveragePool", "Neg"]
    assert [record for record in caplog.records if record.name.startswith("onnx_ir")] == []


def test_a_listed_pass_can_be_skipped():
    assert "fuse-convs" in fusion.list_passes()
    assert operators(optimize(two_layers(), skip=["fuse-convs"])) == ["Conv", "Relu", "Conv", "Add", "Relu"]


class MaxToRelu(ir.passes.InPlacePass):
    def call(self, model):
        for node in model.graph:
            if node.op_type == "Max":
                node.op_type = "Relu"
                node.resize_inputs(1)
        return ir.passes.PassResult(model, modified=True)


@pytest.mark.parametrize(
    "extra", [MaxToRelu(), pattern.RewriteRule(lambda op, x, y: op.Max(x, y), lambda op, x, y: op.Relu(x))]
)
def test_what_a_users_own_pass_makes_is_fused_and_verified(extra):
    def model(floor):
        text = "g (float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y) { c = Conv(x, w) y = Max(c, floor) }"
        return parse(text, w=(8, 8, 1, 1), floor=floor * np.eye(6, dtype=np.float32))

    assert operators(optimize(model(1e-9), extra_passes=[extra], verify=True)) == ["FusedConv"]
    with pytest.raises(fusion.VerificationError):
        optimize(model(0.5), extra_passes=[extra], verify=True)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (None, {}, "expected a path.*not NoneType"),
        (two_layers().graph, {}, "not GraphProto"),
        (two_layers(), {"skip": ["bogus"]}, "no pass 'bogus'"),
        (two_layers(), {"runtime": "bogus"}, "unknown runtime"),
        (two_layers(), {"inputs": {"x": np.zeros(1)}}, "only used to verify"),
    ],
)
def test_a_wrong_argument_raises_our_own_error(model, options, cause):
    with pytest.raises(fusion.UsageError, match=cause):
        optimize(model, **options)


def test_only_verifying_needs_onnxruntime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert len(optimize(two_layers()).report.fused) == 2
    with pytest.raises(fusion.MissingDependencyError, match="pip install onnxruntime"):
        optimize(two_layers(), verify=True)


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    text = """g (float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y) {
        c = Conv(x, w) a = Abs(c) s = Add(a, c) y = Div(s, two)
    }"""
    write(parse(text, w=(8, 8, 1, 1), two=np.float32(2)), tmp_path / "model.onnx")
    write(two_layers(), tmp_path / "resnet50.onnx")
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/api.md").read_text(), re.DOTALL):
        exec(example.replace('"gfx1102"', '"gfx1102", kernels="hip"'), names)
    assert [each.chain for each in names["result"].report.fused] == ["Conv+Relu"]
    assert_equal_results(tmp_path / "fused.onnx", two_layers())
