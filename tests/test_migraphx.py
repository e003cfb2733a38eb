"""What `fuse check` says of MIGraphX, against its real parser."""

import subprocess
import tempfile
from pathlib import Path

import onnx
import pytest

import fusion
from fusion.runtime_rules import RUNTIMES
from tests.fused_models import fused_conv, parse
from tests.passes.test_unfuse_transformers import case
from tests.support import installed

pytestmark = pytest.mark.ci


@pytest.fixture
def root():
    return installed("FUSE_TEST_MIOPEN_ROOT", "the root that .ci/miopen-root.sh builds")


def driver(root, *arguments):
    return subprocess.run([root / "enter", "migraphx-driver", *arguments], capture_output=True, text=True)


def read(root, model):
    with tempfile.TemporaryDirectory(dir=root / "tmp") as folder:
        path = Path(folder, "model.onnx")
        onnx.save(model, path)
        return driver(root, "read", "/" / path.relative_to(root))


def passes_check(model):
    return fusion.check(model, target="gfx1102", runtime="migraphx").ok


def our_nodes():
    text = """g (float[1, 4, 5, 5] x) => (float[1, 4, 5, 5] y) {
        a = Conv (x, w)  b = PRelu (a, slope)  c = Mul (b, slope)  d = Add (c, x)
        e = Conv (d, w)  f = Softplus (e)  h = Tanh (f)  y = Mul (e, h)
    }"""
    return fusion.optimize(
        parse(text, w=(4, 4, 1, 1), slope=(4, 1, 1)), target="gfx1102", kernels="hip"
    ).model


def other_nodes():
    text = """g (float[4, 4] x) => (float[4, 4] y) {
        a = com.microsoft.FusedMatMul <transA = 1, alpha = 0.5> (x, x)
        b = com.microsoft.BiasGelu (a, s)
        c = LayerNormalization (b, s)
        y = com.microsoft.FusedGemm <activation = "Relu"> (c, x)
    }"""
    return parse(text, s=(4,))


@pytest.mark.parametrize(
    ("build", "operator"), [(fused_conv, "FusedConv"), (our_nodes, "Conv2d_"), (other_nodes, "FusedMatMul")]
)
def test_it_rejects_what_check_rejects_and_reads_the_unfused_model(root, build, operator):
    model = build()
    rejection = read(root, model)
    assert not passes_check(model)
    assert rejection.returncode != 0 and f"Unknown operator: {operator}" in rejection.stderr
    plain = fusion.unfuse(model)
    reading = read(root, plain)
    assert passes_check(plain)
    assert reading.returncode == 0, reading.stderr


@pytest.mark.parametrize(
    "text",
    [
        "g (string[2] x) => (string[2] y) { y = Identity (x) }",
        "g (float[2, 2] x) => (float[2, 2] y) { y = ai.onnx.ml.Normalizer (x) }",
    ],
)
def test_it_lacks_the_type_and_the_domain_that_check_refuses(root, text):
    model = parse(text)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    [finding] = fusion.check(model, runtime="migraphx").findings
    assert finding.verdict == "will-not-load" and read(root, model).returncode != 0


def test_it_lists_every_operator_that_check_accepts(root):
    assert RUNTIMES["migraphx"].runs <= set(driver(root, "onnx", "--list").stdout.split())


def test_it_has_none_of_the_standard_operators_that_check_refuses(root):
    listed = set(driver(root, "onnx", "--list").stdout.split())
    assert RUNTIMES["migraphx"].lacks_standard & listed == {"Attention", "RotaryEmbedding"}


@pytest.mark.parametrize("name", ["plain", "flat", "flags", "shared heads", "rotary", "RMS"])
def test_it_reads_opset_23_only_after_the_remedy(root, name):
    model, _ = case(name)
    assert read(root, model).returncode != 0 and not passes_check(model)
    reading = read(root, fusion.optimize(model, target="gfx1102", runtime="migraphx").model)
    assert reading.returncode == 0, reading.stderr
