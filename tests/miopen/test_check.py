"""`fuse check` needs MIOpen and a target only for a verdict that depends on them."""

import json
import shlex

import onnx
import pytest

import fusion
from fusion.errors import DeviceError
from fusion.targets import find_target
from tests.fused_models import assert_same_results, fuse, fused_conv, hidden_fused_nodes, parse

LEAKY = 'activation = "LeakyRelu", activation_params = [0.1]'
ORT_ROCM, MIGRAPHX = ("--runtime", "ort-rocm"), ("--runtime", "migraphx")


@pytest.fixture(autouse=True)
def no_gpu(tmp_path, monkeypatch):
    def absent():
        raise DeviceError("no GPU found")

    monkeypatch.setattr("fusion.runtime.devices.present_target", absent)
    monkeypatch.chdir(tmp_path)


def after_a_layer(call, batch=1):
    """The layer is one that `fuse` would ask MIOpen about."""
    text = f"""g (float[{batch}, 4, 5, 5] x) => (float[{batch}, 4, ?, ?] y) {{
        c = Conv (x, w, b)  r = Relu (c)  y = {call}
    }}"""
    return parse(text, w=(4, 4, 1, 1), b=(4,))


def conv(attributes='activation = "Relu"', inputs="r, w, b", batch=1):
    return after_a_layer(f"com.microsoft.FusedConv <{attributes}> ({inputs})", batch)


def verdicts(*options):
    result = fuse("check", "m.onnx", "--json", *options)
    assert result.exit_code in (0, 1), result.stderr
    return {each["verdict"]: each["command"] for each in json.loads(result.stdout)["files"][0]["findings"]}


@pytest.mark.parametrize("target", [(), ("--target", "gfx1030")])
@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (after_a_layer("Neg (r)"), ORT_ROCM, []),
        (after_a_layer("Neg (r)"), ("--kernels", "miopen"), []),
        (after_a_layer("com.microsoft.Gelu (r)"), MIGRAPHX, []),
        (after_a_layer("com.microsoft.Gelu (r)"), (), ["not-one-kernel"]),
        (conv(), (), []),
        (conv(), MIGRAPHX, ["will-not-load"]),
        (hidden_fused_nodes(), MIGRAPHX, ["will-not-load"]),
        (conv(LEAKY), ORT_ROCM, ["will-not-load"]),
        (conv(inputs="r, w, b, r"), ORT_ROCM, ["not-one-kernel"]),
        (conv('activation = "Relu", pads = [0, 0, 1, 1]'), ORT_ROCM, ["not-one-kernel"]),
        (conv(batch="n"), ORT_ROCM, ["cannot-tell"]),
    ],
)
def test_with_no_gpu_and_no_miopen_it_judges_and_its_remedy_works(
    no_miopen, model, options, expected, target
):
    onnx.save(model, "m.onnx")
    found = verdicts(*options, *target)
    assert list(found) == expected
    for command in found.values():
        assert fuse(*shlex.split(command)[1:]).exit_code == 0
        assert verdicts(*options, *target) == {}
        assert_same_results("m.onnx", model)


def test_what_a_verdict_depends_on_is_asked_for(no_miopen):
    with pytest.raises(DeviceError, match="no GPU found"):
        fusion.check(conv(), runtime="ort-rocm")
    with pytest.raises(DeviceError, match="no MIOpen was found"):
        fusion.check(conv(), runtime="ort-rocm", target="gfx1030")


def test_an_installed_miopen_is_not_asked_about_what_our_kernels_run(compilations):
    assert fusion.check(fused_conv(), target="gfx1030").ok
    assert not compilations()
    fusion.check(fused_conv(), target="gfx1030", kernels="miopen")
    assert compilations()


def test_the_remedy_fuses_again_where_miopen_is_installed(compilations):
    onnx.save(conv(LEAKY), "m.onnx")
    [command] = verdicts(*ORT_ROCM, "--target", "gfx1030").values()
    assert command.startswith("fuse m.onnx") and not compilations()


def test_a_wrong_table_is_an_error_though_no_verdict_needs_it():
    with pytest.raises(fusion.UsageError, match="cannot read the table"):
        fusion.check(conv(LEAKY), runtime="ort-rocm", target="gfx1030", table="absent.json")


def test_the_targets_are_the_gpu_present_or_none(monkeypatch):
    onnx.save(conv(), "m.onnx")
    assert fuse("check", "m.onnx").stdout.endswith("on any target (1 fused or non-standard node)\n")
    assert fusion.check("m.onnx").fine[0].targets == ()
    monkeypatch.setattr("fusion.runtime.devices.present_target", lambda: find_target("gfx1030"))
    assert fusion.check("m.onnx").fine[0].targets == ("gfx1030",)
