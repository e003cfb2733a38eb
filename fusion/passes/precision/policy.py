"""Why a node that half precision has reached must stay in float32."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir

from fusion.errors import ModelError, UnsupportedError
from fusion.fusions.protocol import Scope
from fusion.fusions.registry import FUSIONS
from fusion.graph import eligibility
from fusion.graph.affine import SWAMPING
from fusion.graph.domains import is_fused_conv
from fusion.graph.editing import Array, is_op, label, walk
from fusion.graph.reading import checking_attributes
from fusion.passes.precision import operators
from fusion.passes.precision.constants import has_tiny, loses_variance, peaks_of_filters, stored
from fusion.passes.precision.extent import LARGEST, SMALLEST
from fusion.passes.precision.needs import Needs
from fusion.passes.precision.operators import is_layer
from fusion.passes.precision.ranges import Ranges
from fusion.runtime_rules import RUNTIMES

OVERFLOWS = "it overflows float16 on the given input"


class Policy:
    """It judges the model as it is when this is made, so ask about every node before changing any."""

    def __init__(self, model: ir.Model, overflowing: Collection[str | None]) -> None:
        self._overflowing = overflowing
        self._ranges = Ranges(model)
        self._needs = Needs(model, self._ranges)
        self._protected = set(self._find_protected(model))

    def why_full(self, node: ir.Node, inputs: Mapping[int, ir.Value], outputs: list[ir.Value]) -> str | None:
        """`inputs`, by position, and `outputs` are those that would become float16."""
        if any(value.name in self._overflowing for value in (*inputs.values(), *outputs)):
            return OVERFLOWS
        if is_layer(node) and eligibility.is_quantized(node):
            return "it is quantized"
        for index, value in inputs.items():
            if reason := self._why_not_held(node, index, value):
                return reason
        if node in self._protected:
            return None
        return self._why_wide(node, inputs.values(), outputs) or self._why_needed(node, inputs, outputs)

    def _why_not_held(self, node: ir.Node, index: int, value: ir.Value) -> str | None:
        if (numbers := stored(value)) is None:
            return None
        largest = self._ranges[value].gain
        if largest > LARGEST or (largest >= SWAMPING and _may_be_mask(node, index)):
            return f"its constant {value.name!r} is too large for float16"
        if self._loses_small_numbers(node, index, value, numbers):
            return f"its constant {value.name!r} has numbers too small for float16"
        return None

    def _loses_small_numbers(self, node: ir.Node, index: int, value: ir.Value, numbers: Array) -> bool:
        if is_op(node, "BatchNormalization") and index == 4:
            return loses_variance(node, numbers)
        extent, ends = self._ranges[value], (value, node.outputs[0])
        is_bias = index >= 2 and (is_layer(node) or is_op(node, "BatchNormalization", *operators.NORMS))
        if 0 < extent.gain < SMALLEST and not is_bias:
            return True
        is_magnified = not self._needs.magnified.isdisjoint(ends)
        if is_layer(node) and not is_bias:
            return is_magnified and has_tiny(peaks_of_filters(node, index, numbers))
        is_offset = (is_bias or is_op(node, *operators.ADDITIONS)) and not extent.is_faint
        is_seen = not self._needs.visible.isdisjoint(ends) and not is_offset
        return (is_magnified or is_seen) and has_tiny(numbers)

    def _why_wide(self, node: ir.Node, inputs: Collection[ir.Value], outputs: list[ir.Value]) -> str | None:
        if not is_fused_conv(node) and node.op_type not in operators.CONVERTIBLE:
            return "its result easily leaves float16's range"
        for value in (*inputs, *outputs):
            if not self._ranges[value].fits and stored(value) is None:
                origin = self._ranges.origins.get(value, node)
                if origin is node:
                    return "its result may leave float16's range"
                kind = "positions" if self._ranges[value].is_position else "a value that may not fit float16"
                return f"it reads {kind}, from {origin.op_type} {label(origin)!r}"
        return None

    def _why_needed(
        self, node: ir.Node, inputs: Mapping[int, ir.Value], outputs: list[ir.Value]
    ) -> str | None:
        needs, learned = self._needs, self._ranges.learned
        if node.op_type in operators.LOSSLESS:
            return None
        # Features are rounded already, and a net with periodic activations takes the sine of them all.
        convolves_features = (
            is_layer(node) and not is_op(node, "Gemm", "MatMul") and node.inputs[0] in learned
        )
        if not needs.exact.isdisjoint(outputs) and not convolves_features:
            return "its result becomes an angle, a coordinate or an index"
        # A layer's smallest results are noise, unless it is given small numbers that are not.
        reads_small = not is_layer(node) or any(self._ranges[each].is_faint for each in inputs.values())
        if reads_small and not needs.magnified.isdisjoint(outputs):
            return "the smallest numbers in its result are magnified later"
        addend = inputs.get(2) if is_op(node, "Gemm") and not needs.scores.isdisjoint(outputs) else None
        if addend is not None and addend not in learned and not addend.is_initializer():
            return f"it adds {addend.name!r}, which may be a mask"
        return None

    def _find_protected(self, model: ir.Model) -> Iterator[ir.Node]:
        needed, scope = self._needs.magnified | self._needs.exact, Scope(model, RUNTIMES["fusion"])
        for node, fusion in itertools.product(walk(model.graph), FUSIONS.values()):
            if node.domain == "" and fusion.is_anchor(node):
                with contextlib.suppress(ModelError, UnsupportedError), checking_attributes():
                    if (nodes := fusion.protected(node, scope)) and nodes[-1].outputs[0] not in needed:
                        yield from nodes


def _may_be_mask(node: ir.Node, index: int) -> bool:
    """Whether the input is an addend, which if large would round away what it is added to."""
    return is_op(node, *operators.ADDITIONS) or (is_op(node, "Attention", "Gemm") and index >= 2)
