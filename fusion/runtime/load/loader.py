"""From a model to the partitions that run it."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from fusion import pipeline
from fusion.capability import CapabilityTable
from fusion.fusions.registry import AT_LOAD
from fusion.passes import fuse
from fusion.passes.fold_at_load import constant_nodes, fold
from fusion.passes.inputs import take_defaults_as_constants
from fusion.runtime.load.lowering import Lowering
from fusion.runtime.load.partition import Partition, partition
from fusion.runtime.load.placement import Placement
from fusion.support.progress import Progress
from fusion.targets import Target


@dataclass(frozen=True)
class Assumptions:
    """True of nearly every run, and of use to the passes. A run that breaks one gets its own load."""

    default_weights: bool = True
    """No initializer is overridden."""
    symbols_agree: bool = True
    """The inputs' dimensions that share a name have one length."""


@dataclass(frozen=True)
class Prepared:
    model: ir.Model
    parts: list[tuple[Partition, Lowering | None]]
    """With no lowering if it is for the CPU."""
    refusals: dict[ir.Node, str]
    """Why each node on the CPU has no kernel."""


@dataclass(frozen=True)
class Loader:
    target: Target
    kernels: str
    fp16: bool
    skip: Collection[str]
    progress: Progress

    def prepare(self, model: ir.Model, assumptions: Assumptions) -> Prepared:
        """Changes `model` in place."""
        placement, parts = self.place(model, assumptions)
        lowered = [
            (part, None if part.on_cpu else placement.lower(part.nodes, part.inputs, part.outputs))
            for part in parts
        ]
        return Prepared(model, lowered, placement.refusals)

    def place(self, model: ir.Model, assumptions: Assumptions) -> tuple[Placement, list[Partition]]:
        """All that decides where a node runs. Changes `model` in place."""
        _assume(model, assumptions)
        self._fuse(model)
        placement, parts = self._cut(model)
        if len(parts) > 1 and "fold-at-load" not in self.skip:
            # What the host makes of constants is free within a partition, but not on its way to another.
            passing = {value.producer() for part in parts for value in part.outputs}
            if fold(model, [node for node in constant_nodes(model) if node in passing]):
                return self._cut(model)
        return placement, parts

    def _cut(self, model: ir.Model) -> tuple[Placement, list[Partition]]:
        placement = Placement(model, self.target.nominal)
        return placement, partition(model.graph, placement)

    def _fuse(self, model: ir.Model) -> None:
        def run(table: CapabilityTable, *skip: str) -> None:
            options = pipeline.Options(fp16=self.fp16, skip=[*self.skip, *skip], for_session=True)
            pipeline.run(model, table, options)

        ours = CapabilityTable(self.target, kernels="hip")
        if self.kernels != "miopen":
            run(ours)
            return
        # What came fused stays so, since our kernel can stand in for MIOpen's. The convolutions stay apart.
        run(ours, "fuse-convs", "fuse-at-load")
        theirs = CapabilityTable(self.target, kernels="miopen", progress=self.progress, on_demand=True)
        run(theirs, "unfuse", "convert-to-fp16", "fuse-at-load")
        if "fuse-at-load" not in self.skip:
            kinds = [each for each in AT_LOAD if not each.takes_fused_nodes]
            fuse.rewrite(model, fuse.decide_at_load(model, ours, kinds))


def _assume(model: ir.Model, assumptions: Assumptions) -> None:
    if assumptions.default_weights:
        take_defaults_as_constants(model.graph)
    if not assumptions.symbols_agree:
        for value in model.graph.inputs:
            if value.shape is not None:
                value.shape = ir.Shape(dim if isinstance(dim, int) else None for dim in value.shape)
