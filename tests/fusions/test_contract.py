"""One contract, over the examples of every kind."""

import pytest

import fusion
from fusion.fusions.registry import FUSIONS
from tests.devices import Dry
from tests.fusions.contract import assert_contract, parse, with_batch

EXAMPLES = [(kind, index) for kind, each in FUSIONS.items() for index in range(len(each.examples))]


def test_every_kind_has_an_example():
    assert {kind for kind, _ in EXAMPLES} == set(FUSIONS)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("kind", "index"), EXAMPLES)
def test_the_contract(kind, index, dtype):
    assert_contract(kind, FUSIONS[kind].examples[index], dtype)


def with_open_batches():
    for kind, index in EXAMPLES:
        if "[n," in (example := FUSIONS[kind].examples[index]):
            yield pytest.param(example, id=f"{kind}-{index}")
        elif "Conv" in example:
            yield pytest.param(with_batch(example, "n"), id=f"{kind}-{index}")


@pytest.mark.parametrize("chip", ["gfx1102", "gfx942", "sm_90"])
@pytest.mark.parametrize("example", [*with_open_batches()])
def test_an_empty_batch_is_planned_on_any_chip(example, chip):
    model, feed = parse(example)
    with fusion.InferenceSession(model, Dry(chip), kernels="hip", fp16=True) as session:
        batches = {each.name for each in session.get_inputs() if each.shape[:1] == ["n"]}
        results = session.run(None, {name: it[:0] if name in batches else it for name, it in feed.items()})
    assert results[0].size == 0
