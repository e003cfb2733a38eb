"""How much folding may enlarge a model."""

from collections.abc import Iterable
from functools import cached_property

import onnx_ir as ir

from fusion.graph.editing import constant_tensor, graphs
from fusion.graph.wiring import readings

FREE_GROWTH = 1 << 10
"""Bytes that any fold may add."""
MAX_GROWTH = 1 << 20
"""Bytes that one fold may add."""
MAX_WEIGHT_GROWTH = 64 << 20
"""Bytes that one fold may add, if it makes a layer's weights."""
MAX_TOTAL = 1 << 30
"""No fold adds more than `FREE_GROWTH` once a model's constants would pass this."""


class Budget:
    def __init__(self, model: ir.Model) -> None:
        self._model = model

    @cached_property
    def _total(self) -> int:
        values = (value for graph in graphs(self._model.graph) for value in graph.initializers.values())
        return sum(value.const_value.nbytes for value in values if value.const_value is not None)

    def allows(self, size: int, sources: Iterable[ir.Value | None], limit: int) -> bool:
        """Whether a constant of `size` bytes may stand in for one reading of `sources`. If so, book it."""
        if size <= FREE_GROWTH:
            return True
        growth = size - sum(self._freed(value) for value in sources if value is not None)
        if growth <= FREE_GROWTH:
            return True
        if growth > limit or self._total + growth > MAX_TOTAL:
            return False
        self._total += growth
        return True

    def is_private(self, value: ir.Value) -> bool:
        """Whether it has just one reader."""
        return len(readings(value)) <= 1 and not value.is_graph_output()

    def _freed(self, value: ir.Value) -> int:
        tensor = constant_tensor(value)
        return tensor.nbytes if tensor is not None and self.is_private(value) else 0
