"""The passes, in order, and the functions that run them on a model in place."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.algebra.problems import Problem
from fusion.capability import CapabilityTable
from fusion.errors import FusionError, ModelError, UsageError
from fusion.files.loading import copy_model
from fusion.graph.domains import OWN_DOMAIN
from fusion.graph.editing import NodeRewrite, graphs, input_at, is_op, opset
from fusion.passes import fuse, inputs
from fusion.passes.extra import as_ir_pass, run_in_place
from fusion.passes.fold_at_load import constant_work, fold_at_load
from fusion.passes.fuse import Decision
from fusion.passes.inference import shapes
from fusion.passes.measure_early import measure_early, measured_scores
from fusion.passes.quantized.lower import is_quantized, lower_quantized
from fusion.passes.simplify.dead_code import remove_dead_code
from fusion.passes.simplify.duplicates import duplicate_merger
from fusion.passes.simplify.fold_affine import fold_affine
from fusion.passes.simplify.fold_branches import branch_folder
from fusion.passes.simplify.fold_constants import constant_folder
from fusion.passes.simplify.fold_pads import fold_pads
from fusion.passes.simplify.fold_softmax import softmax_folder
from fusion.passes.simplify.inline_functions import inline_functions, inline_layers
from fusion.passes.simplify.lift_constants import lift_constants
from fusion.passes.simplify.no_ops import remove_no_op
from fusion.passes.simplify.shadowing import rename_shadowing_values
from fusion.passes.transpose_early import split_chains, transpose_early
from fusion.passes.unfuse.acceptance import fused_problems
from fusion.passes.unfuse.einsum import is_linear_layer
from fusion.passes.unfuse.rewrite import composites, expand_composites, unfuse_for
from fusion.results.report import Float32Node


@dataclass(frozen=True, kw_only=True)
class Options:
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    fp16: bool = False
    find_overflows: Callable[[ir.Model], Collection[str]] | None = None
    """Names the values of the simplified model that `fp16` must leave in float32."""
    skip: Collection[str] = ()
    """Names from `summaries()`."""
    extra_passes: Sequence[Any] = ()
    """onnx-ir passes, or onnxscript rewrite rules or rule sets. They see the simplified, unfused graph."""
    for_session: bool = False
    """Whether the model is a session's own copy, which also gets the fusions that no file holds."""


@dataclass
class Job:
    """What a pass is given."""

    model: ir.Model
    options: Options
    table: CapabilityTable | None
    saved: list[Decision] = field(default_factory=list)
    loaded: list[Decision] | None = None
    """If a session finds more in the model than `saved` did: its decisions on those kinds."""
    at_load: list[Decision] = field(default_factory=list)
    kept_in_float32: list[Float32Node] = field(default_factory=list)
    candidates: list[Problem] = field(default_factory=list)
    """With no table, the problems that it would be asked."""


@dataclass(frozen=True)
class Pass:
    name: str
    summary: str | None
    """None for one that is not listed, and cannot be skipped."""
    run: Callable[[Job], object]
    """Returns something true if it changed the model."""
    makes_work: bool = False
    """Whether, if it did, the passes up to those that repeat have to simplify again."""
    keeps_shapes: bool = False
    """Whether it gives shape inference nothing to learn."""


@dataclass(frozen=True)
class NodePass:
    """Looks at one node at a time, so several share a walk with shape inference."""

    name: str
    summary: str
    start: Callable[[ir.Model], NodeRewrite]
    """Called for each walk."""


def _on_model(rewrite: Callable[[ir.Model], bool]) -> Callable[[Job], bool]:
    return lambda job: rewrite(job.model)


def _lower_quantized(job: Job) -> bool:
    return job.options.for_session and lower_quantized(job.model)


def _unfuse(job: Job) -> bool:
    if job.table is None:
        job.candidates += fused_problems(job.model)  # `check` asks about them as they are.
    return unfuse_for(job.model, job.table, to_fp16=job.options.fp16)


def _expand(job: Job) -> bool:
    """A file keeps these nodes, but for those that would then stay in float32 for no reason."""

    def is_wanted(node: ir.Node) -> bool:
        if is_op(node, "Einsum") and job.options.fp16:
            return is_linear_layer(node)
        mask = input_at(node, 3) if is_op(node, "Attention") and job.options.fp16 else None
        return job.options.for_session or (mask is not None and mask.dtype == ir.DataType.FLOAT)

    return expand_composites(job.model, filter(is_wanted, composites(job.model)))


def _expand_einsums(job: Job) -> bool:
    """Those that waited for the conversion, which would have presumed that their MatMuls fit float16."""
    einsums = (node for node in composites(job.model) if is_op(node, "Einsum"))
    return job.options.for_session and job.options.fp16 and expand_composites(job.model, einsums)


def _measure_early(job: Job) -> bool:
    return job.options.for_session and measure_early(job.model)


def _transpose_early(job: Job) -> bool:
    return job.options.for_session and transpose_early(job.model)


def _fold_at_load(job: Job) -> bool:
    return job.options.for_session and fold_at_load(job.model)


def _run_extras(job: Job) -> bool:
    for name, extra in map(as_ir_pass, job.options.extra_passes):
        with _blaming(f"the extra pass {name!r}", UsageError):
            run_in_place(extra, job.model)
    return bool(job.options.extra_passes)


def _halve(job: Job) -> bool:
    if not job.options.fp16:
        return False
    from fusion.passes.precision.convert import convert_to_half

    find = job.options.find_overflows
    changed, job.kept_in_float32 = convert_to_half(job.model, find(job.model) if find else ())
    return changed


def _fuse(job: Job) -> None:
    if job.table is None:
        job.candidates += fuse.saved_problems(job.model)
    else:
        job.saved = fuse.decide_saved(job.model, job.table)
        fuse.rewrite(job.model, job.saved)


def _fuse_at_load(job: Job) -> None:
    if job.table is None or (not job.options.for_session and _rehearse(job, job.table)):
        return
    job.at_load = fuse.decide_at_load(job.model, job.table)
    if job.options.for_session:
        fuse.rewrite(job.model, job.at_load)
        remove_dead_code(job.model)  # such as weights that were joined


def _rehearse(job: Job, table: CapabilityTable) -> bool:
    """A session inlines functions, expands nodes and fixes defaults. If that matters, load a copy."""
    model = job.model
    has_calls = any(domain != OWN_DOMAIN for domain, _, _ in model.functions)
    has_defaults = any(each.is_initializer() for each in model.graph.inputs)
    has_work = (
        find(model) for find in (composites, measured_scores, split_chains, constant_work, is_quantized)
    )
    if "hip" not in table.providers or not (has_calls or has_defaults or any(has_work)):
        return False
    options = Options(skip=["unfuse", *job.options.skip], for_session=True)
    inputs.take_defaults_as_constants((copy := copy_model(model)).graph)
    try:
        session = run(copy, CapabilityTable(table.known_target, kernels="hip"), options)
    except ModelError:  # The session will say so.
        return False
    job.loaded = [each for each in session.saved if not is_op(each.nodes[0], "ConvInteger")]
    job.at_load = session.at_load
    return True


def _inline(job: Job) -> bool:
    if job.options.for_session:
        return inline_functions(job.model, holding=lambda _node: True)
    return inline_layers(job.model)


_DEAD_CODE = Pass("remove-dead-code", "Remove what no output depends on.", _on_model(remove_dead_code))

PIPELINE: tuple[Pass | tuple[Pass | NodePass, ...], ...] = (
    Pass("inline-functions", "Inline convolutions and their activations.", _inline),
    Pass("lift-constants", "Turn Constant nodes into initializers.", _on_model(lift_constants)),
    # Each of these makes work for the others, so they repeat until the model stays as it is.
    (
        NodePass("fold-constants", "Compute what depends only on constants and sizes.", constant_folder),
        NodePass("fold-branches", "Replace an If by the branch that it always takes.", branch_folder),
        NodePass("remove-no-ops", "Remove Identity, Dropout and their like.", lambda _: remove_no_op),
        NodePass("fold-softmax", "Make one node of a Softmax that is spelled out.", softmax_folder),
        # Dead readers go before the two folds that want a sole reader. Merging adds readers, so it is last.
        _DEAD_CODE,
        Pass("fold-pads", "Fold a Pad into the Conv after it.", _on_model(fold_pads)),
        Pass("fold-affine", "Fold BatchNorm and its like.", _on_model(fold_affine), keeps_shapes=True),
        NodePass("merge-duplicates", "Merge nodes that compute the same.", lambda _: duplicate_merger()),
    ),
    # Before `unfuse`, which would take ONNX Runtime's quantized operators for ones that it cannot undo.
    Pass("lower-quantized", None, _lower_quantized, makes_work=True),
    # After simplifying, since it judges nodes by their shapes.
    Pass("unfuse", "Undo the fused nodes that would not run as one kernel.", _unfuse, makes_work=True),
    Pass("expand", None, _expand, makes_work=True),
    Pass("measure-early", None, _measure_early, makes_work=True),
    Pass("extra", None, _run_extras, makes_work=True),
    Pass("fold-at-load", "In a session, do once what is left on constants.", _fold_at_load, makes_work=True),
    # After the folds, which are more exact in float32, and before the table is asked, whose rows have a type.
    Pass("convert-to-fp16", "Convert to float16, if that is asked for.", _halve, makes_work=True),
    Pass("expand-einsums", None, _expand_einsums, makes_work=True),
    Pass("transpose-early", None, _transpose_early, makes_work=True),
    Pass("fuse-convs", "Fuse each Conv with its epilogue, where a kernel exists.", _fuse),
    _DEAD_CODE,
    # Last, since it must find the same in a saved file.
    Pass("fuse-at-load", "Report the fusions that no file holds, and make them in a session.", _fuse_at_load),
)

_OLDEST_OPSET = 7
"""Before it, operators broadcast by other rules."""


def summaries() -> dict[str, str]:
    """What each pass does, by its name, in order."""
    passes = (each for stage in PIPELINE for each in (stage if isinstance(stage, tuple) else [stage]))
    return {each.name: each.summary for each in passes if each.summary}


def run(model: ir.Model, table: CapabilityTable | None, options: Options | None = None) -> Job:
    """Simplify and fuse `model` in place. With no table, only list the problems that it would be asked."""
    job = Job(model, options or Options(), table)
    _check(job)
    inputs.separate_weights_from_inputs(model)
    rename_shadowing_values(model)
    inputs.fix_input_shapes(model, job.options.input_shapes)
    simplified = next(index for index, stage in enumerate(PIPELINE, 1) if isinstance(stage, tuple))
    for stage in PIPELINE:
        if _run_stage(job, stage) and isinstance(stage, Pass) and stage.makes_work:
            for again in PIPELINE[:simplified]:
                _run_stage(job, again)
    if job.options.input_shapes:
        inputs.fix_output_shapes(model)
    return job


def _check(job: Job) -> None:
    for extra in job.options.extra_passes:
        as_ir_pass(extra)
    for name in job.options.skip:
        if name not in summaries():
            raise UsageError(f"there is no pass {name!r}; the passes are {', '.join(summaries())}")
    if 0 < opset(job.model) < _OLDEST_OPSET:
        raise ModelError(
            f"the model has opset {opset(job.model)}, and the oldest supported is {_OLDEST_OPSET}; "
            "convert it with onnx.version_converter"
        )


def _run_stage(job: Job, stage: Pass | tuple[Pass | NodePass, ...]) -> bool:
    """A repeating one leaves shapes up to date. A walk takes a chain of folds to its end: rounds are few."""
    if isinstance(stage, Pass):
        if stage.name in job.options.skip:
            return False
        with _blaming(f"the pass {stage.name!r}"):
            return bool(stage.run(job))
    by_node = [each for each in stage if isinstance(each, NodePass)]
    leading = [each for each, other in zip(by_node, stage, strict=False) if each is other]
    is_stale, changed = _walk(job, *leading, infer=True), True
    while changed:
        done = [each for each in stage if isinstance(each, Pass) and _run_stage(job, each)]
        changed = is_stale or bool(done)
        is_stale = _walk(job, *by_node, infer=is_stale or not all(each.keeps_shapes for each in done))
        changed |= is_stale
    return False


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
