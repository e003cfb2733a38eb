"""Small models for the session's tests. They share few kernels, since building those takes the time."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support import MODEL_TOLERANCE, relative_error, run_on_onnxruntime


def parse(text, opsets='"": 17', **weights):
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{opsets}]> {text}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def weights(seed=1):
    return {
        "W": noise(8, 8, 3, 3, seed=seed) / 8,
        "B": noise(8, seed=seed),
        "V": noise(8, 8, 3, 3, seed=seed + 1) / 8,
    }


def two_convs(shape="n, 8, h, w", extra_inputs="", seed=1):
    return parse(
        f"""convs (float[{shape}] x {extra_inputs}) => (float[{shape}] y, float[{shape}] hidden) {{
            [first] a = Conv<pads = [1, 1, 1, 1]>(x, W, B)
            hidden = Relu(a)
            [second] b = Conv<pads = [1, 1, 1, 1]>(hidden, V)
            y = Relu(b)
        }}""",
        **weights(seed),
    )


def branches():
    """Three pairs of convolutions, which fill the channels of one tensor."""
    pairs = (
        f"{name}1 = Conv<pads = [1, 1, 1, 1]>(x, {first}, B)  {name}2 = Relu({name}1)"
        f"  {name}3 = Conv<pads = [1, 1, 1, 1]>({name}2, {second})  {name} = Relu({name}3)"
        for name, first, second in ("aWV", "bVU", "cUW")
    )
    body = " ".join([*pairs, "y = Concat<axis = 1>(a, b, c)"])
    return parse(
        f"g (float[n, 8, h, w] x) => (float[n, 24, h, w] y) {{ {body} }}",
        U=noise(8, 8, 3, 3, seed=9) / 8,
        **weights(),
    )


def assert_matches(results, model, feed, precision="float32"):
    expected = run_on_onnxruntime(model, feed)
    assert len(results) == len(expected)
    for actual, wanted in zip(results, expected, strict=True):
        assert actual.dtype == wanted.dtype
        assert relative_error(actual, wanted) <= MODEL_TOLERANCE[precision]
