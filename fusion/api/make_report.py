"""From the pipeline's decisions to a `Report`."""

import functools
from collections.abc import Hashable

import onnx_ir as ir

from fusion.capability import Verdict
from fusion.graph.editing import is_op, walk
from fusion.graph.ops import is_fused_conv
from fusion.passes.unfuse.acceptance import Status, judge_without_table
from fusion.passes.unfuse.nonstandard import is_call, nonstandard_nodes
from fusion.pipeline import Decision, Job
from fusion.results.report import ConvReport, MiopenAnswer, Report, RuntimeReport
from fusion.runtime_rules import RUNTIMES, Runtime


def count_nodes(model: ir.Model) -> int:
    return sum(not is_op(node, "Constant") for node in walk(model.graph))


def make_report(job: Job, nodes_before: int) -> Report:
    model, table = job.model, job.table
    assert table is not None
    return Report(
        target=table.target.name if table.known_target else None,
        runtime=table.runtime.name,
        providers=table.providers,
        miopen_source=table.miopen_source,
        nodes_before=nodes_before,
        nodes_after=count_nodes(model),
        convolutions=tuple(map(_convolution, job.decisions)),
        runtimes=_runtimes(model, table.runtime),
        kept_in_float32=tuple(job.kept_in_float32),
    )


@functools.lru_cache(maxsize=1024)
def _text(description: Hashable) -> str:
    """A large model repeats a few layers."""
    return str(description)


def _convolution(decision: Decision) -> ConvReport:
    verdict, problem = decision.verdict or Verdict(), decision.problem
    lacks_kernel = decision.fused and verdict.reason is not None
    return ConvReport(
        node=decision.node,
        fused=decision.fused,
        chain=_text(problem.epilogue) if problem else None,
        problem=_text(problem) if problem else None,
        absorbed=decision.absorbed,
        provider=verdict.provider,
        kernel=verdict.kernel,
        refused=str(decision.refused.epilogue) if decision.refused else None,
        reason=f"{decision.reason}, and has no kernel: {verdict.reason}" if lacks_kernel else decision.reason,
        miopen=_miopen_answer(verdict),
    )


def _miopen_answer(verdict: Verdict) -> MiopenAnswer | None:
    if (miopen := verdict.miopen) is None:
        return None
    return MiopenAnswer(
        fuses=miopen.supported if miopen.certain else None,
        solver=miopen.solver,
        layout=miopen.layout,
        evidence=miopen.evidence,
        reason=miopen.reason,
    )


def _runtimes(model: ir.Model, chosen: Runtime) -> tuple[RuntimeReport, ...]:
    """As `fuse check` would judge, but no kernels are looked up for a runtime that was not chosen."""
    kinds = {_kind(node): node for node in nonstandard_nodes(model.graph, model)}
    reports = {name: _runtime(each, chosen, model, list(kinds.values())) for name, each in RUNTIMES.items()}
    # Ours leaves to ONNX Runtime's CPU whatever it has no kernel for, so the two load the same files.
    return (*reports.values(), RuntimeReport(name="ort-cpu", loads=reports["fusion"].loads, note=None))


def _kind(node: ir.Node) -> Hashable:
    """What decides whether a well-formed node loads."""
    types = tuple(None if value is None else value.dtype for value in node.inputs)
    activation = node.attributes.data.get("activation")
    return node.op_identifier(), activation and repr(activation.value), types


def _runtime(runtime: Runtime, chosen: Runtime, model: ir.Model, nodes: list[ir.Node]) -> RuntimeReport:
    notes: dict[Status, str] = {}
    for node in nodes:
        if judgement := judge_without_table(node, model, runtime):
            subject = "" if is_fused_conv(node) else f"{node.op_type}: "
            notes.setdefault(judgement.status, subject + judgement.cause)
    if not runtime.providers and model.functions and any(is_call(node, model) for node in walk(model.graph)):
        notes.setdefault(Status.WILL_NOT_LOAD, f"{runtime.title} loads no function")
    for status, loads in ((Status.WILL_NOT_LOAD, False), (Status.CANNOT_TELL, None)):
        if status in notes:
            return RuntimeReport(name=runtime.name, loads=loads, note=notes[status])
    note = notes.get(Status.NOT_ONE_KERNEL)
    if runtime is chosen:
        note = "; ".join(filter(None, (note, runtime.advice))) or None
    elif not runtime.runs_own_nodes and any(map(is_fused_conv, nodes)):
        note = f"but fused nodes may run as separate kernels; see --runtime {runtime.name}"
    return RuntimeReport(name=runtime.name, loads=True, note=note)
