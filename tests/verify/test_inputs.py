import numpy as np
import pytest

import fusion
from fusion.files.interop import to_ir
from fusion.verify.inputs import candidates
from tests.files.models import X, parse, two_layers


def shapes_verified(proto, **options):
    result = fusion.optimize(proto, target="gfx1102", kernels="hip", verify=True, **options)
    return result.report.verification.input_shapes


DYNAMIC = parse(
    "g (float[n, c, h, w] x, float[n, 4, h, w] z) => (y) { a = Conv(x, k) y = Add(a, z) }", k=(4, 5, 1, 1)
)


def test_symbolic_sizes_are_chosen_alike_in_all_inputs():
    assert shapes_verified(DYNAMIC) == {"x": (2, 5, 64, 96), "z": (2, 4, 64, 96)}


@pytest.mark.parametrize(
    "options", [{"input_shapes": {"x": (3, 5, 7, 9)}}, {"inputs": {"x": np.ones((3, 5, 7, 9), np.float32)}}]
)
def test_the_sizes_that_the_user_gives_are_used(options):
    assert shapes_verified(DYNAMIC, **options) == {"x": (3, 5, 7, 9), "z": (3, 4, 7, 9)}


def test_usual_sizes_are_tried_until_the_original_runs():
    proto = parse("g (float[n, 1, h, w] x) => (y) { f = Flatten(x) y = MatMul(f, k) }", k=(224 * 224, 1))
    assert shapes_verified(proto) == {"x": (1, 1, 224, 224)}


def test_inputs_are_seeded_and_suit_their_use():
    proto = parse(
        """g (int64[n, t] ids, int64[n] lengths, float[3] scales, uint8[9, 99] image, float[9, 99] x) => (y) {
            y = Gather(table, ids)
        }""",
        table=(7, 2),
    )
    first, again = (next(candidates(to_ir(proto).graph, {})) for _ in range(2))
    np.testing.assert_equal(first, again)
    assert set(first["ids"].flat) == set(range(7))
    assert first["lengths"].tolist() == [96, 96]
    assert first["scales"].min() > 0 > first["x"].min()
    assert first["image"].max() > 128


def test_a_model_that_gives_only_nan_is_not_passed():
    text = "g (float[4, 4] x) => (float y) { %s s = Sqrt(a) y = ReduceSum <keepdims = 0> (s) }"
    assert shapes_verified(parse(text % "a = Identity(x)")) == {"x": (4, 4)}
    with pytest.raises(fusion.ModelError, match=r"only NaN.*--input"):
        shapes_verified(parse(text % "e = Exp(x) a = Neg(e)"))


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"z": X["x"]}, "no input 'z'"),
        ({"x": X["x"].astype(np.float64)}, "must be float32, not float64"),
        ({"x": X["x"][0]}, r"\[8, 6, 6\] does not fit"),
        ({"x": [1.0]}, "must be a NumPy array"),
    ],
)
def test_wrong_inputs_are_refused(inputs, cause):
    with pytest.raises(fusion.UsageError, match=cause):
        shapes_verified(two_layers(), inputs=inputs)


@pytest.mark.parametrize("kind", ["float[]", "string[2]", "seq(float[2])", "float[100000, 100000]"])
def test_an_input_that_cannot_be_made_up_is_asked_for(kind):
    with pytest.raises(fusion.UsageError, match="with --input"):
        shapes_verified(parse(f"g ({kind} x) => (y) {{ y = Identity(x) }}"))
