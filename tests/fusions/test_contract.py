"""One contract, over the examples of every kind."""

import pytest

from fusion.fusions.registry import FUSIONS
from tests.fusions.contract import assert_contract

EXAMPLES = [(kind, index) for kind, each in FUSIONS.items() for index in range(len(each.examples))]


def test_every_kind_has_an_example():
    assert {kind for kind, _ in EXAMPLES} == set(FUSIONS)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("kind", "index"), EXAMPLES)
def test_the_contract(kind, index, dtype):
    assert_contract(kind, FUSIONS[kind].examples[index], dtype)
