"""Products that share an input."""

import numpy as np
import pytest

from tests.fusions.support import run
from tests.runtime.operators.support import noise

X = {"x": noise(2, 5, 24)}
WEIGHTS = {name: noise(24, 16, seed=seed) / 4 for seed, name in enumerate("ABCDE")}
CONSTANTS = WEIGHTS | {"F": noise(8, 24) / 4, "odd": noise(24, 5), "b": noise(16), "half": np.float32(0.5)}
CONSTANTS |= {"rows": np.array([10, 24]), "back": np.array([2, 5, 16]), "last": np.array([-1])}
CONSTANTS |= {name: np.array([place]) for name, place in {"zero": 0, "eight": 8, "end": 99, "one": 1}.items()}


def products(outcome):
    return [each.chain for each in outcome.fusions if each.kind == "matmul"]


@pytest.mark.parametrize("fp16", [False, True], ids=["float32", "float16"])
@pytest.mark.parametrize(
    ("body", "outputs", "chains"),
    [
        (
            "p = MatMul(x, A) s = Add(p, b) q = Mul(s, half) k = MatMul(x, B)",
            "q k",
            ["2 x MatMul+bias+scale"],
        ),
        (
            "r = Reshape(x, rows) q = Gemm(r, A, b) k = Gemm<transB = 1>(r, F, half)",
            "q k",
            ["2 x MatMul+bias"],
        ),
        ("p = MatMul(x, A) q = Relu(p) k = MatMul(x, B)", "q k", ["MatMul+Relu", "MatMul"]),
        ("q = MatMul(x, A) k = MatMul(x, odd)", "q k", ["MatMul", "MatMul"]),
        (" ".join(f"y{w} = MatMul(x, {w})" for w in "ABCDE"), "yA yB yC yD yE", ["4 x MatMul", "MatMul"]),
        (
            "q = MatMul(x, A) t = Transpose<perm = [0, 2, 1]>(q) k = MatMul(x, B) y = MatMul(k, t)",
            "y",
            ["2 x MatMul", "MatMul"],
        ),
        ("g = MatMul(x, A) a = Gelu(g) u = MatMul(x, B) y = Mul(u, a)", "y", ["MatMul+Gelu+gate"]),
        ("g = MatMul(x, A) u = MatMul(x, B) y = Mul(u, g)", "y", ["MatMul+gate"]),
        ("g = MatMul(x, A) a = Tanh(g) u = MatMul(x, B) y = Mul(u, a)", "y u", ["MatMul+Tanh", "MatMul"]),
        (
            """r = Reshape(x, rows) g = Gemm(r, A, b) h = Reshape(g, back) a = Tanh(h) u = Gemm(r, B)
            w = Reshape(u, back) y = Mul(a, w)""",
            "y",
            ["MatMul+bias+Tanh+gate"],
        ),
        (
            """p = MatMul(x, A) u = Slice(p, eight, end, last) g = Slice(p, zero, eight, last) a = Sigmoid(g)
            y = Mul(a, u)""",
            "y",
            ["MatMul+Sigmoid+gate"],
        ),
        ("p = MatMul(x, A) g = Slice(p, zero, eight, last) a = Sigmoid(g) y = Mul(a, g)", "y", ["MatMul"]),
        (
            "r = Reshape(x, rows) g = Gemm(r, A, b) h = Reshape(g, back) y = Gelu(h)",
            "y",
            ["MatMul+bias+Gelu"],
        ),
    ],
)
def test_what_becomes_one_product(body, outputs, chains, fp16):
    outcome = run(body, X, CONSTANTS, outputs=outputs, fp16=fp16)
    assert products(outcome) == chains
    assert outcome.launches.count("gemm") == len(chains)


def test_a_sum_that_follows_from_one_product_is_no_input_of_the_same_launch():
    square = {"S": noise(24, 24) / 4, "T": noise(24, 24, seed=1) / 4}
    outcome = run("p = MatMul(x, S) s = Add(x, p) y = MatMul(s, T)", X, square, outputs="y p")
    assert outcome.launches.count("gemm") == 2


def test_rows_in_another_order_are_not_copied():
    body = "t = Transpose<perm = [1, 0, 2]>(x) p = MatMul(t, A) y = Transpose<perm = [1, 0, 2]>(p)"
    assert run(body, X, CONSTANTS).launches == ["gemm"]


@pytest.mark.parametrize("attribute", ["", '<approximate = "tanh">'])
def test_gelu_in_float16_is_right_to_the_last_digit_or_two(attribute):
    """Over every float16 that is neither tiny nor beyond where it is x or 0."""
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = np.resize(x[(np.abs(x) > 1e-3) & (np.abs(x) < 6e4)], (6600, 8))
    body, identity = f"p = MatMul(x, I) y = Gelu{attribute}(p)", {"I": np.eye(8, dtype=np.float32)}
    [exact], [half] = (run(body, {"x": x}, identity, fp16=each).results for each in (False, True))
    np.testing.assert_allclose(half, exact, rtol=1e-3, atol=1e-6)
