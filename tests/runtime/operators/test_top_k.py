"""TopK, at the lengths where its passes change, and on values that have no natural order."""

import numpy as np
import pytest

from fusion.errors import UsageError
from tests.runtime.operators.support import build, check, noise, open_session


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    ("length", "k"),
    [(1, 1), (8, 8), (9, 1), (9, 9), (64, 7), (65, 8), (513, 65), (700, 700), (8400, 300)],
)
def test_the_first_of_equals_wins(length, k, largest):
    with_ties = np.round(noise(2, length) * 4)
    check(f"y, i = TopK<largest = {largest}>(x, k)", {"x": with_ties}, {"k": [k]}, outputs="y i")


def test_k_is_an_attribute_in_old_opsets():
    check("y, i = TopK<k = 3, axis = 0>(x)", {"x": noise(20, 3)}, outputs="y i", opset=9)


def test_a_nan_is_the_largest():
    x = np.float32([1, np.nan, -np.inf, np.inf, 0, -0.0, 2, 2, -np.nan, 3])
    with open_session(build("y, i = TopK(x, k)", {"x": x}, {"k": [10]}, outputs="y i")) as session:
        values, indices = session.run(None, {"x": x})
    assert indices.tolist() == [1, 8, 3, 9, 6, 7, 0, 4, 5, 2]
    np.testing.assert_array_equal(values, x[indices])


def test_a_k_beyond_the_axis_is_refused():
    model = build("y, i = TopK(x, k)", {"x": ["n"]}, {"k": [4]})
    with open_session(model) as session, pytest.raises(UsageError, match="has no 4 elements"):
        session.run(None, {"x": noise(3)})


@pytest.mark.parametrize(("batch", "k"), [(0, 2), (3, 0)])
def test_nothing_to_choose_gives_empty_results(batch, k):
    feed = {"x": noise(batch, 5), "k": np.array([k])}
    with open_session(build("y, i = TopK(x, k)", feed, outputs="y i")) as session:
        assert [each.shape for each in session.run(None, feed)] == [(batch, k)] * 2
