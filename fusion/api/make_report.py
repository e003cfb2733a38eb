"""From the pipeline's decisions to a `Report`."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import onnx_ir as ir

from fusion.algebra.problems import Problem
from fusion.api.other_runtimes import obstacles
from fusion.capability import Verdict
from fusion.graph.domains import fused_kind
from fusion.graph.editing import is_op, walk
from fusion.passes.fuse import Decision
from fusion.passes.unfuse.acceptance import Status, judge_without_table
from fusion.passes.unfuse.nonstandard import is_call, is_standard, nonstandard_nodes
from fusion.pipeline import Job
from fusion.results.report import ConvReport, FusionReport, MiopenAnswer, Report, RuntimeReport
from fusion.runtime.load.cpu_refusals import NOT_INSTALLED, cpu_refusals
from fusion.runtime.load.forecast import Forecast, forecast
from fusion.runtime_rules import RUNTIMES, Runtime
from fusion.support import cpu_sessions
from fusion.support.text import counted

_Within: TypeAlias = Mapping[str | None, Decision]
"""The fusions that a session makes, by the names of the results of the nodes that they stand for."""


def count_nodes(model: ir.Model) -> int:
    return sum(not is_op(node, "Constant") for node in walk(model.graph))


def make_report(job: Job, nodes_before: int, kernels: str) -> Report:
    model, table = job.model, job.table
    assert table is not None
    within = {_result(node): each for each in job.at_load if each.fused for node in each.nodes}
    foreseen = forecast(model, table.known_target, kernels, job.options.skip)
    return Report(
        target=table.target.name if table.known_target else None,
        runtime=table.runtime.name,
        providers=table.providers,
        miopen_source=table.miopen_source,
        nodes_before=nodes_before,
        nodes_after=count_nodes(model),
        convolutions=tuple(_convolution(each, within) for each in job.saved if each.kind == "conv"),
        fusions=tuple(_fusions(job, within)),
        runtimes=_runtimes(model, table.runtime, foreseen),
        fallback=foreseen.fallback,
        kept_in_float32=tuple(job.kept_in_float32),
    )


def _convolution(decision: Decision, within: _Within) -> ConvReport:
    fields = _fields(decision)
    if decision.fused and (outer := within.get(_result(decision.nodes[-1]))) and outer.verdict:
        fields |= {"provider": outer.verdict.provider, "kernel": outer.verdict.kernel}
    return ConvReport(node=decision.node, **fields)


def _fusions(job: Job, within: _Within) -> Iterator[FusionReport]:
    """As a session decides. Where it finds a fused node, `fuse` knows what that absorbed."""
    saved = {_result(each.nodes[-1]): each for each in job.saved}
    for found in (*(job.saved if job.loaded is None else job.loaded), *job.at_load):
        last = found.nodes[-1]
        decision = saved.get(_result(last), found) if found.fused and not found.absorbed else found
        fields, cause = _fields(decision), None
        if (outer := within.get(_result(last))) and outer is not found:
            cause = f"it is a part of the {outer.kind} {outer.node!r}"
        elif found.is_nested and job.table and job.table.runtime.runs_own_nodes:
            cause = "it is inside a body or a function, which runs on the CPU"
        if decision.fused and (cause or not fields["provider"]):
            fields |= {"fused": False, "provider": None, "kernel": None, "reason": cause or fields["reason"]}
        # An anchor with no name goes by its output, which is now the last node's.
        name = found.operation.anchor.name or str(_result(last)) if found.operation else found.node
        yield FusionReport(kind=found.kind, node=name, **fields)


def _result(node: ir.Node) -> str | None:
    return node.outputs[0].name if node.outputs else None


def _fields(decision: Decision) -> dict[str, Any]:
    verdict, problem = decision.verdict or Verdict(), decision.problem
    chain, description = _describe(problem) if problem else (None, None)
    lack = f", and has no kernel: {verdict.reason}" if decision.fused and verdict.reason else ""
    return {
        "fused": decision.fused,
        "chain": chain,
        "problem": description,
        "absorbed": decision.absorbed,
        "provider": verdict.provider,
        "kernel": verdict.kernel,
        "refused": decision.refused.chain if decision.refused else None,
        "reason": decision.reason + lack,
        "miopen": _miopen_answer(verdict),
    }


@functools.lru_cache(maxsize=1024)  # A large model repeats a few layers.
def _describe(problem: Problem) -> tuple[str, str]:
    return problem.chain, str(problem)


def _miopen_answer(verdict: Verdict) -> MiopenAnswer | None:
    if (miopen := verdict.miopen) is None:
        return None
    details = {name: getattr(miopen, name) for name in ("solver", "layout", "evidence", "reason")}
    return MiopenAnswer(fuses=miopen.supported if miopen.certain else None, **details)


def _runtimes(model: ir.Model, chosen: Runtime, foreseen: Forecast) -> tuple[RuntimeReport, ...]:
    """As `fuse check` would judge, but no kernels are looked up for a runtime that was not chosen."""
    lacking = frozenset[str]().union(*(each.lacks_standard for each in RUNTIMES.values()))
    kinds = {_kind(node): node for node in nonstandard_nodes(model.graph, model, lacking)}
    nodes = list(kinds.values())
    refused = cpu_refusals(model.graph, model) if cpu_sessions.is_installed() else None
    reports = []
    for runtime in RUNTIMES.values():
        notes = _notes(runtime, model, nodes)
        if runtime.runs_own_nodes:
            reports.append(_ours(runtime, foreseen, notes))
            continue
        for node, judgement in obstacles(model, runtime, refused or {}):
            notes.setdefault(judgement.status, _about(node, judgement.cause))
        reports.append(_another(runtime, chosen, nodes, notes))
    if refused is None:
        return (*reports, RuntimeReport(name="ort-cpu", loads=None, note=NOT_INSTALLED))
    return (*reports, RuntimeReport(name="ort-cpu", loads=not refused, note=_first(refused.items())))


def _kind(node: ir.Node) -> Hashable:
    """What decides whether a well-formed node loads."""
    types = tuple(None if value is None else value.dtype for value in node.inputs)
    activation = node.attributes.data.get("activation")
    return node.op_identifier(), activation and repr(activation.value), types


def _notes(runtime: Runtime, model: ir.Model, nodes: list[ir.Node]) -> dict[Status, str]:
    """The first cause of each verdict on the non-standard nodes."""
    notes: dict[Status, str] = {}
    for node in nodes:
        is_known = is_standard(node, model, runtime.lacks_standard)
        if not is_known and (judgement := judge_without_table(node, model, runtime)):
            notes.setdefault(judgement.status, _about(node, judgement.cause))
    if not runtime.providers and model.functions and any(is_call(node, model) for node in walk(model.graph)):
        notes.setdefault(Status.WILL_NOT_LOAD, f"{runtime.title} loads no function")
    return notes


def _about(node: ir.Node | None, cause: str) -> str:
    return cause if node is None or fused_kind(node) else f"{node.op_type}: {cause}"


def _first(causes: Iterable[tuple[ir.Node | None, str]]) -> str | None:
    return next((_about(*each) for each in causes), None)


def _ours(runtime: Runtime, foreseen: Forecast, notes: Mapping[Status, str]) -> RuntimeReport:
    if foreseen.fallback is None:
        return RuntimeReport(name=runtime.name, loads=False, note=_first(foreseen.failures.items()))
    count = len(foreseen.fallback.cpu_nodes)
    share = f"with {counted(count, 'node')} on the CPU" if count else notes.get(Status.NOT_ONE_KERNEL)
    if not foreseen.fallback.confirmed:
        return RuntimeReport(name=runtime.name, loads=None, note=f"{share}; {NOT_INSTALLED}")
    return RuntimeReport(name=runtime.name, loads=True, note=share)


def _another(
    runtime: Runtime, chosen: Runtime, nodes: list[ir.Node], notes: Mapping[Status, str]
) -> RuntimeReport:
    for status, loads in ((Status.WILL_NOT_LOAD, False), (Status.CANNOT_TELL, None)):
        if status in notes:
            return RuntimeReport(name=runtime.name, loads=loads, note=notes[status])
    note = notes.get(Status.NOT_ONE_KERNEL)
    if runtime is chosen:
        note = "; ".join(filter(None, (note, runtime.advice))) or None
    elif any(map(fused_kind, nodes)):
        note = f"but fused nodes may run as separate kernels; see --runtime {runtime.name}"
    return RuntimeReport(name=runtime.name, loads=True, note=note)
