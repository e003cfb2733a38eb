"""Finding inputs on which a model gives numbers."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from fusion.errors import ModelError
from fusion.graph.editing import Array
from fusion.verify import inputs
from fusion.verify.differences import is_informative
from fusion.verify.execution import Evaluator, ExecutionError


def first_good_run(
    model: ir.Model, interface: ir.Graph, given: Mapping[str, Array], purpose: str
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Its inputs and its results. Those that are not `given` are made up to fit `interface`."""
    candidates = inputs.candidates(interface, given)
    try:
        runner = Evaluator(model, [])
    except ExecutionError as error:
        raise ModelError(
            f"cannot {purpose}: ONNX Runtime does not load the original model: {error}"
        ) from error
    failures = []
    for candidate in candidates:
        try:
            results = runner.run(candidate)
        except ExecutionError as error:
            failures.append(f"fails ({error})")
            continue
        if all(is_informative(value) or value.size == 0 for value in results.values()):
            return candidate, results
        failures.append("gives only NaN or infinity")
    tried = "these inputs" if candidate.keys() == given.keys() else "random inputs; give some with --input"
    raise ModelError(f"cannot {purpose}: the original model {failures[0]} on {tried}")
