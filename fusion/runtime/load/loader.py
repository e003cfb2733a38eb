"""From a model to the pieces that run it. Nothing here touches a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from fusion import pipeline
from fusion.capability import CapabilityTable
from fusion.graph.editing import opset
from fusion.passes.simplify.inline_functions import inline_functions
from fusion.passes.unfuse.rewrite import unfuse
from fusion.runtime.load.lowering import Lowering
from fusion.runtime.load.partition import Piece, partition
from fusion.runtime.load.placement import Survey
from fusion.support.cycle_collector import collecting_rarely
from fusion.targets import Target

Rewrite: TypeAlias = Callable[[ir.Model, Target], object]
"""Runs the passes."""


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
    pieces: list[tuple[Piece, Lowering | None]]
    """With no lowering if it is for the CPU."""
    refusals: dict[ir.Node, str]
    """Why each node on the CPU has no kernel."""


def fuse_for_our_kernels(model: ir.Model, target: Target) -> None:
    pipeline.run(model, CapabilityTable(target, kernels="hip"))


def take_apart(model: ir.Model, target: Target) -> None:
    unfuse(model)
    pipeline.run(model, CapabilityTable(target, kernels="hip"), pipeline.Options(skip=("fuse-convs",)))


@collecting_rarely()
def prepare(model: ir.Model, target: Target, assumptions: Assumptions, rewrite: Rewrite) -> Prepared:
    """Changes `model` in place."""
    _assume(model, assumptions)
    inline_functions(model, holding=lambda _node: True)
    rewrite(model, target)
    survey = Survey(model.graph, opset(model), merges_convolutions=rewrite is fuse_for_our_kernels)
    chip = target.nominal
    pieces = [
        (piece, None if piece.on_cpu else survey.lower(piece.nodes, piece.inputs, piece.outputs, chip))
        for piece in partition(model.graph, survey)
    ]
    return Prepared(model, pieces, survey.refusals)


def _assume(model: ir.Model, assumptions: Assumptions) -> None:
    inputs = model.graph.inputs
    if assumptions.default_weights:
        supplied = [value for value in inputs if not value.is_initializer()]
        inputs.clear()
        inputs.extend(supplied)
    if not assumptions.symbols_agree:
        for value in inputs:
            if value.shape is not None:
                value.shape = ir.Shape(dim if isinstance(dim, int) else None for dim in value.shape)
