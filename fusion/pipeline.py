"""The passes, in order, and the functions that run them on a model in place."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.algebra.problems import ConvProblem
from fusion.capability import CapabilityTable
from fusion.errors import FusionError, ModelError, UsageError
from fusion.graph.editing import NodeRewrite, graphs, opset
from fusion.passes import fuse as fuse_convs
from fusion.passes.extra import as_ir_pass, run_in_place
from fusion.passes.fuse import Decision as Decision
from fusion.passes.inference import shapes
from fusion.passes.inputs import fix_input_shapes, fix_output_shapes, separate_weights_from_inputs
from fusion.passes.precision.convert import convert_to_half
from fusion.passes.simplify.dead_code import remove_dead_code
from fusion.passes.simplify.duplicates import duplicate_merger
from fusion.passes.simplify.fold_affine import fold_affine
from fusion.passes.simplify.fold_branches import branch_folder
from fusion.passes.simplify.fold_constants import constant_folder
from fusion.passes.simplify.fold_pads import fold_pads
from fusion.passes.simplify.inline_functions import inline_layers
from fusion.passes.simplify.lift_constants import lift_constants
from fusion.passes.simplify.no_ops import remove_no_op
from fusion.passes.simplify.shadowing import rename_shadowing_values
from fusion.passes.unfuse.acceptance import fused_problems
from fusion.passes.unfuse.rewrite import unfuse_for
from fusion.results.report import Float32Node


@dataclass(frozen=True, kw_only=True)
class Options:
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    fp16: bool = False
    find_overflows: Callable[[ir.Model], Collection[str]] | None = None
    """Names the values of the simplified model that `fp16` must leave in float32."""
    skip: Collection[str] = ()
    """Names from `PASSES`."""
    extra_passes: Sequence[Any] = ()
    """onnx-ir passes, or onnxscript rewrite rules or rule sets. They see the simplified, unfused graph."""


@dataclass
class Job:
    """What a pass is given."""

    model: ir.Model
    options: Options
    table: CapabilityTable | None
    """None when the candidates are only listed."""
    decisions: list[Decision] = field(default_factory=list)
    kept_in_float32: list[Float32Node] = field(default_factory=list)
    inherited: list[ConvProblem] = field(default_factory=list)
    """When the candidates are listed: those that came fused, which `check` asks about as they are."""

    @property
    def runtime(self) -> str:
        return "fusion" if self.table is None else self.table.runtime.name


@dataclass(frozen=True)
class Pass:
    name: str
    summary: str
    run: Callable[[Job], object]
    """Returns something true if it changed the model."""


@dataclass(frozen=True)
class NodePass:
    """Looks at one node at a time, so several share a walk with shape inference."""

    name: str
    summary: str
    start: Callable[[ir.Model], NodeRewrite]
    """Called for each walk."""


def _on_model(rewrite: Callable[[ir.Model], bool]) -> Callable[[Job], bool]:
    return lambda job: rewrite(job.model)


def _unfuse(job: Job) -> bool:
    if job.table is None:
        job.inherited = fused_problems(job.model)
    return unfuse_for(job.model, job.table, to_fp16=job.options.fp16)


def _halve(job: Job) -> bool:
    if not job.options.fp16:
        return False
    find = job.options.find_overflows
    changed, job.kept_in_float32 = convert_to_half(job.model, find(job.model) if find else ())
    return changed


def _fuse(job: Job) -> None:
    if job.table is not None:
        job.decisions = fuse_convs.fuse_convs(job.model, job.table, z_needs_bias=job.runtime == "ort-rocm")


_PREPARATION = (
    Pass("inline-functions", "Inline convolutions and their activations.", _on_model(inline_layers)),
    Pass("lift-constants", "Turn Constant nodes into initializers.", _on_model(lift_constants)),
)
# Each of the next seven makes work for the others, so they repeat until the model stays as it is.
_FOLDS = (
    NodePass("fold-constants", "Compute what depends only on constants and sizes.", constant_folder),
    NodePass("fold-branches", "Replace an If by the branch that it always takes.", branch_folder),
    NodePass("remove-no-ops", "Remove Identity, Dropout and their like.", lambda _: remove_no_op),
)
# Dead readers go before the two folds that want a sole reader. Merging adds readers, and comes after them.
_DEAD_CODE = Pass("remove-dead-code", "Remove what no output depends on.", _on_model(remove_dead_code))
_PADS = Pass("fold-pads", "Fold a Pad into the Conv after it.", _on_model(fold_pads))
_AFFINE = Pass("fold-affine", "Fold BatchNormalization and per-channel arithmetic.", _on_model(fold_affine))
_MERGING = NodePass(
    "merge-duplicates", "Merge nodes that compute the same thing.", lambda _: duplicate_merger()
)
# After simplifying, since it judges nodes by their shapes.
_UNFUSION = Pass("unfuse", "Undo the fused nodes that the runtime would not run as one kernel.", _unfuse)
# After the folds, which are more exact in float32, and before the table is asked, whose rows have a type.
_HALF_PRECISION = Pass("convert-to-fp16", "Convert to float16, if that is asked for.", _halve)
_FUSION = Pass("fuse-convs", "Fuse each Conv with its epilogue, where a kernel exists.", _fuse)

PASSES = (*_PREPARATION, *_FOLDS, _DEAD_CODE, _PADS, _AFFINE, _MERGING, _UNFUSION, _HALF_PRECISION, _FUSION)

_OLDEST_OPSET = 7
"""Before it, operators broadcast by other rules."""


def run(model: ir.Model, table: CapabilityTable, options: Options | None = None) -> list[Decision]:
    """Simplify and fuse `model` in place. Returns a decision per convolution, in the graph's order."""
    job = Job(model, options or Options(), table)
    run_job(job)
    return job.decisions


def candidate_problems(model: ir.Model, options: Options | None = None) -> list[ConvProblem]:
    """The distinct problems that `run` would ask the table about. Simplifies `model` in place."""
    job = Job(model, options or Options(), None)
    run_job(job)
    with _blaming(f"the pass {_FUSION.name!r}"):
        return list(dict.fromkeys([*fuse_convs.candidates(model), *job.inherited]))


def run_job(job: Job) -> None:
    """Leaves in `job` what the passes decided."""
    _check(job)
    extras = [as_ir_pass(each) for each in job.options.extra_passes]
    separate_weights_from_inputs(job.model)
    rename_shadowing_values(job.model)
    fix_input_shapes(job.model, job.options.input_shapes)
    _apply(job, *_PREPARATION)
    _simplify(job)
    if _apply(job, _UNFUSION):
        _apply(job, *_PREPARATION)
        _simplify(job)
    for name, extra in extras:
        with _blaming(f"the extra pass {name!r}", UsageError):
            run_in_place(extra, job.model)
    if extras:
        _apply(job, *_PREPARATION)
        _simplify(job)
    if _apply(job, _HALF_PRECISION):
        _simplify(job)
    _apply(job, _FUSION, _DEAD_CODE)
    if job.options.input_shapes:
        fix_output_shapes(job.model)


def _check(job: Job) -> None:
    names = [each.name for each in PASSES]
    for name in job.options.skip:
        if name not in names:
            raise UsageError(f"there is no pass {name!r}; the passes are {', '.join(names)}")
    if 0 < opset(job.model) < _OLDEST_OPSET:
        raise ModelError(
            f"the model has opset {opset(job.model)}, and the oldest supported is {_OLDEST_OPSET}; "
            "convert it with onnx.version_converter"
        )


def _simplify(job: Job) -> None:
    """Leaves the shapes up to date. One walk takes a chain of folds to its end, so the rounds are few."""
    is_stale, changed = _walk(job, *_FOLDS, infer=True), True
    while changed:
        is_stale |= _apply(job, _DEAD_CODE, _PADS)
        changed = _apply(job, _AFFINE) or is_stale  # Alone, it gives inference nothing to learn.
        is_stale = _walk(job, *_FOLDS, _MERGING, infer=is_stale)
        changed |= is_stale


def _walk(job: Job, *passes: NodePass, infer: bool) -> bool:
    """Offer each node to the passes, with shape inference or on the shapes as they are."""
    rewrites = [(each.name, each.start(job.model)) for each in passes if each.name not in job.options.skip]
    changed = False

    def offer(node: ir.Node) -> bool:
        nonlocal changed
        for name, rewrite in rewrites:
            try:
                if rewrite(node):
                    changed = True
                    return True
            except Exception:
                with _blaming(f"the pass {name!r}"):
                    raise
        return False

    with _blaming("shape inference"):
        if infer:
            shapes.infer_shapes(job.model, offer)
        else:
            for graph in graphs(job.model.graph):
                for node in graph:
                    offer(node)
    return changed


def _apply(job: Job, *passes: Pass) -> bool:
    changed = False
    for each in passes:
        if each.name not in job.options.skip:
            with _blaming(f"the pass {each.name!r}"):
                changed |= bool(each.run(job))
    return changed


@contextlib.contextmanager
def _blaming(step: str, kind: type[FusionError] = ModelError) -> Iterator[None]:
    try:
        # Folds look at their results for overflow; NumPy need not warn of it.
        with np.errstate(all="ignore"):
            yield
    except FusionError:
        raise
    except Exception as error:
        summary = str(error).partition("\n")[0]
        raise kind(f"{step} failed: {type(error).__name__}: {summary}") from error
