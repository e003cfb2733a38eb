"""The verdict: do the two models agree, and if not, where do they part?"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.errors import ModelError, VerificationError
from fusion.files.loading import copy_model
from fusion.graph.editing import Array
from fusion.results.report import Verification
from fusion.verify.differences import Difference, difference
from fusion.verify.execution import Evaluator, ExecutionError, values_by_name
from fusion.verify.landmarks import Cliff, Landmark, find_cliffs, shared_values, spread
from fusion.verify.rounding import has_half_precision
from fusion.verify.trial import first_good_run

TOLERANCES = {"float32": 1e-4, "float16": 2e-2}
"""Of a whole model, by the narrowest type that it computes in."""
_INNER_SLACK = 10
"""Layers are watched for faults that never reach an output. Their rounding, which pooling later averages
out, is several times the output's: 7 times in a float16 ResNet-50."""


def verify(original: ir.Model, optimized: ir.Model, given: Mapping[str, Array]) -> Verification:
    """Raises `VerificationError` if they disagree, and `ModelError` if the original cannot be run."""
    _check_interface(original.graph, optimized.graph)
    return _Comparison(original, copy_model(optimized), given).judge()


class _Comparison:
    def __init__(self, original: ir.Model, optimized: ir.Model, given: Mapping[str, Array]) -> None:
        self._original, self._optimized = original, optimized
        self._is_half = has_half_precision(optimized)
        self._tolerance = TOLERANCES["float16" if self._is_half else "float32"]
        self._outputs = [Landmark(str(value.name), str(value.name)) for value in original.graph.outputs]
        self._layers = spread(shared_values(original.graph, optimized.graph, layers_only=True))
        self._cliffs = find_cliffs(original.graph, optimized.graph)
        # The optimized model's inputs have the sizes of --input-shape.
        self._inputs, _ = first_good_run(original, optimized.graph, given, "verify")

    def judge(self) -> Verification:
        logits = [each for cliff in self._cliffs if cliff.saturates for each in cliff.inputs]
        found = self._measure([*self._outputs, *logits, *self._layers])
        # Small logits saturate nothing, so there the outputs speak for them.
        decisive = [*self._outputs, *(each for each in logits if found[each].magnitude >= 1)]
        output_error = max((found[each].error for each in self._outputs), default=0.0)
        cliffs: list[Cliff] = []
        if not self._agree(found, decisive) and not any(each.is_nan for each in found.values()):
            # Past each cliff, go on from the original's result, and hold the cliff's inputs to account.
            cliffs = [cliff for cliff in self._cliffs if cliff.outputs]
            if cliffs:
                decisive += [each for cliff in cliffs for each in cliff.inputs]
                found = self._measure([*decisive, *found], cliffs)
        if not self._agree(found, decisive):
            raise VerificationError(self._describe_first_fault(found, cliffs))
        return Verification(
            error=max((found[each].error for each in decisive), default=0.0),
            tolerance=self._tolerance,
            values_compared=len(found),
            input_shapes={name: np.shape(array) for name, array in self._inputs.items()},
            judged_before=tuple(sorted({cliff.op_type for cliff in cliffs})),
            output_error=output_error,
        )

    def _agree(self, found: Mapping[Landmark, Difference], decisive: Sequence[Landmark]) -> bool:
        roughly = all(each.error <= _INNER_SLACK * self._tolerance for each in found.values())
        return roughly and not self._faults({each: found[each] for each in decisive})

    def _measure(
        self, landmarks: Sequence[Landmark], cliffs: Sequence[Cliff] = ()
    ) -> dict[Landmark, Difference]:
        forced = [each for cliff in cliffs for each in cliff.outputs]
        try:
            watched = [each.original for each in (*landmarks, *forced)]
            expected = Evaluator(self._original, watched).run(self._inputs)
        except ExecutionError as error:
            raise ModelError(
                f"cannot verify: ONNX Runtime does not run the original model: {error}"
            ) from error
        try:
            watched = [each.optimized for each in landmarks]
            imposed = {each.optimized: expected[each.original] for each in forced}
            actual = Evaluator(self._optimized, watched, imposed).run(self._inputs)
        except ExecutionError as error:
            raise VerificationError(
                f"ONNX Runtime runs the original model, but not the result: {error}"
            ) from error
        # A saturated result may be too small for float16, which then rounds it to a fixed step.
        saturated = self._reached_from(cliff for cliff in cliffs if cliff.saturates and self._is_half)
        floors = dict.fromkeys(saturated, float(np.finfo(np.float16).smallest_normal))
        return {
            each: difference(actual[each.optimized], expected[each.original], floors.get(each.optimized, 0.0))
            for each in landmarks
        }

    def _reached_from(self, cliffs: Iterable[Cliff]) -> set[str | None]:
        reached: set[str | None] = {each.optimized for cliff in cliffs for each in cliff.outputs}
        for node in self._optimized.graph:
            if any(value is not None and value.name in reached for value in node.inputs):
                reached.update(value.name for value in node.outputs)
        return reached

    def _faults(self, found: Mapping[Landmark, Difference]) -> list[Landmark]:
        return [landmark for landmark, each in found.items() if not each.error <= self._tolerance]

    def _describe_first_fault(self, found: dict[Landmark, Difference], cliffs: Sequence[Cliff]) -> str:
        """Narrow the stretch between the last value that agrees and the first that does not."""
        values = values_by_name(self._optimized.graph)
        position = {name: index for index, name in enumerate(values)}
        shared = shared_values(self._original.graph, self._optimized.graph)
        start = -1
        while True:
            first = min(self._faults(found), key=lambda each: position[each.optimized])
            stretch = [
                each for each in shared if start < position[each.optimized] < position[first.optimized]
            ]
            if not (unseen := spread([each for each in stretch if each not in found])):
                break
            found |= self._measure(unseen, cliffs)
            limit = min(position[each.optimized] for each in self._faults(found))
            start = max((at for each in unseen if (at := position[each.optimized]) < limit), default=start)
        node = values[first.optimized].producer()
        origin = f" (from {node.op_type} node {node.name!r})" if node is not None and node.name else ""
        bound = f", over {self._tolerance:.0e}" if np.isfinite(found[first].error) else ""
        fault = found[first].description + bound
        return f"the first value that differs is {first.original!r}{origin}: it {fault}"


def _check_interface(original: ir.Graph, optimized: ir.Graph) -> None:
    def interface(graph: ir.Graph) -> dict[str, list[Any]]:
        supplied = [value for value in graph.inputs if not value.is_initializer()]
        return {"inputs": [each.name for each in supplied], "outputs": [each.name for each in graph.outputs]}

    for (kind, before), after in zip(interface(original).items(), interface(optimized).values(), strict=True):
        if before != after:
            raise VerificationError(f"the {kind} were {before} and are now {after}")
    for old, new in zip(original.outputs, optimized.outputs, strict=True):
        if old.dtype not in (None, new.dtype):
            raise VerificationError(f"output {old.name!r} was {old.dtype} and is now {new.dtype}")
