"""Small models with weights large enough to be loaded lazily."""

import numpy as np
import onnx
from click.testing import CliRunner

from fusion.commands import main
from tests.support import MODEL_TOLERANCE, relative_error, run_on_onnxruntime

X = {"x": np.random.default_rng(0).standard_normal((1, 8, 6, 6), np.float32)}


def parse(text, opset=18, ir_version=10, domains="", **weights):
    """A model in ONNX's text syntax. A weight is an array, or the shape of a random one."""
    model = onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}{domains}]> {text}'
    )
    generator = np.random.default_rng(len(text))
    for name, weight in weights.items():
        if isinstance(weight, tuple):
            weight = generator.standard_normal(weight, np.float32) / np.float32(np.prod(weight[1:]) ** 0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(weight), name))
    return model


def two_layers(seed=0):
    """Conv, BatchNormalization and Relu, then Conv, a residual and Relu."""
    return parse(
        """net (float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y) {
            [first] a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
            b = BatchNormalization(a, gamma, beta, mean, variance)
            c = Relu(b)
            [second] d = Conv <pads = [1, 1, 1, 1]> (c, w2, b2)
            e = Add(d, x)
            y = Relu(e)
        }"""
        + " " * seed,
        **dict.fromkeys(["w1", "w2"], (8, 8, 3, 3)),
        **dict.fromkeys(["b1", "b2", "gamma", "beta", "mean"], (8,)),
        variance=np.full(8, 2, np.float32),
    )


def write(model, path, **external):
    """Save as onnx does, with external data if any option for it is given, and leave `model` as it is."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    path.parent.mkdir(exist_ok=True)
    onnx.save(copy, path, save_as_external_data=bool(external), **external)
    return path


def assert_equal_results(actual, expected, inputs=X):
    pairs = zip(run_on_onnxruntime(actual, inputs), run_on_onnxruntime(expected, inputs), strict=True)
    for ours, theirs in pairs:
        assert relative_error(ours, theirs) < MODEL_TOLERANCE["float32"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def fuse(*arguments, target="gfx1102"):
    """The default command, on our own kernels so that no installed MIOpen is probed."""
    chosen = [] if {"--kernels", "--runtime", "--table"} & set(arguments) else ["--kernels", "hip"]
    return CliRunner().invoke(
        main, [*map(str, arguments), "--target", target, *chosen], catch_exceptions=False
    )


def assert_refused(result, cause):
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1), result.output
    assert cause in result.stderr
