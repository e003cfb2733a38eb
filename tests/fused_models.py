"""Small models with fused nodes as anybody might write them, in ONNX's text format."""

import numpy as np
import onnx
from click.testing import CliRunner

from fusion.commands import main
from tests.support import MODEL_TOLERANCE, REPOSITORY, relative_error, run_on_onnxruntime

EXAMPLE_REPOSITORY = REPOSITORY / "examples" / "repository_with_hook"
IMPORTS = '"": {opset}, "com.microsoft": 1, "com.microsoft.nchwc": 1, "local": 1'


def parse(text, *, opset=13, dtype="float32", ir_version=8, **weights):
    """`weights` gives the shape of each initializer. Functions in `text` import `{imports}`."""
    imports = IMPORTS.format(opset=opset)
    header = f"<ir_version: {ir_version}, opset_import: [{imports}]>"
    model = onnx.parser.parse_model(header + text.replace("{imports}", imports))
    random = np.random.default_rng(0)
    for name, shape in weights.items():
        values = random.normal(0, 0.5, shape).astype(dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def fused_conv(attributes='activation = "Relu"', inputs="x, w, b", z="float[1, 4, 5, 5]", **options):
    """One FusedConv, which is named `conv`."""
    attributes = f"<{attributes}>" if attributes else ""
    text = f"""g (float[1, 2, 5, 5] x, {z} z) => (float[1, 4, 5, 5] y) {{
        [conv] y = com.microsoft.FusedConv {attributes} ({inputs})
    }}"""
    if options.get("dtype") == "float64":
        text = text.replace("float[", "double[")
    return parse(text, **{"w": (4, 2, 1, 1), "b": (4,)} | options)


def hidden_fused_nodes():
    """A FusedConv in a branch, and one in a nested function that borrows its activation from each call."""
    return parse(
        """
        g (float[1, 4, 5, 5] x, bool c) => (float[1, 4, 5, 5] y) {
            [choice] t = If (c) <
                then_branch = a () => (float[1, 4, 5, 5] p) {
                    [branched] p = com.microsoft.FusedConv <activation = "Tanh"> (x, w)
                },
                else_branch = b () => (float[1, 4, 5, 5] q) { q = com.microsoft.QuickGelu (x) }
            >
            [first] u = local.Outer <kind = "Relu"> (t, w)
            [second] v = local.Outer <kind = "Sigmoid"> (u, w)
            [third] y = local.Double (v)
        }
        <domain: "local", opset_import: [{imports}]>
        Outer <kind> (x, w) => (y) { y = local.Inner <kind: string = @kind> (x, w) }
        <domain: "local", opset_import: [{imports}]>
        Inner <kind> (x, w) => (y) { [inner] y = com.microsoft.FusedConv <activation: string = @kind> (x, w) }
        <domain: "local", opset_import: [{imports}]>
        Double (x) => (y) { y = Add (x, x) }
        """,
        w=(4, 4, 1, 1),
    )


def save_with_onnxruntime(model, path, level="ORT_ENABLE_EXTENDED"):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(path)
    options.log_severity_level = 3
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return onnx.load(path)


def operators(model):
    return [node.op_type for node in model.graph.node]


def random_inputs(model):
    random = np.random.default_rng(1)
    inputs = {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        values = random.normal(0, 2, [dim.dim_value or 3 for dim in tensor.shape.dim])
        inputs[value.name] = np.asarray(values).astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return inputs


def assert_standard(model):
    onnx.checker.check_model(model, full_check=True)
    assert {each.domain for each in model.opset_import} <= {"", "local"}


def assert_same_results(actual, expected, inputs=None):
    inputs = inputs or random_inputs(expected)
    for ours, theirs in zip(
        run_on_onnxruntime(actual, inputs), run_on_onnxruntime(expected, inputs), strict=True
    ):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, theirs) < MODEL_TOLERANCE[theirs.dtype.name]


def fuse(*arguments):
    return CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
