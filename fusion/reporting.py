"""From the pipeline's decisions to a `Report`."""

from collections import Counter

import onnx_ir as ir

from fusion.capability import CapabilityTable, Verdict
from fusion.fused_nodes import fits_fused_conv
from fusion.passes.editing import is_op, walk
from fusion.pipeline import Decision
from fusion.report import ConvReport, MiopenAnswer, Report, RuntimeReport
from fusion.runtimes import RUNTIMES, Runtime


def count_nodes(model: ir.Model) -> int:
    return sum(not is_op(node, "Constant") for node in walk(model.graph))


def make_report(
    model: ir.Model, table: CapabilityTable, decisions: list[Decision], nodes_before: int
) -> Report:
    fused = [decision for decision in decisions if decision.fused]
    return Report(
        target=table.target.name,
        runtime=table.runtime.name,
        providers=table.providers,
        miopen_source=table.miopen_source,
        nodes_before=nodes_before,
        nodes_after=count_nodes(model),
        convolutions=tuple(map(_convolution, decisions)),
        runtimes=(
            *(_runtime(runtime, fused, table) for runtime in RUNTIMES.values()),
            RuntimeReport(name="ort-cpu", loads=True, note=None),
        ),
    )


def _convolution(decision: Decision) -> ConvReport:
    verdict, problem = decision.verdict or Verdict(), decision.problem
    lacks_kernel = decision.fused and verdict.reason is not None
    return ConvReport(
        node=decision.node,
        fused=decision.fused,
        chain=str(problem.epilogue) if problem else None,
        problem=str(problem) if problem else None,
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


def _runtime(runtime: Runtime, fused: list[Decision], table: CapabilityTable) -> RuntimeReport:
    problems = [decision.problem for decision in fused if decision.problem is not None]
    # A runtime that loads any fused node inlines the functions of ours.
    native = [each for each in problems if fits_fused_conv(each.epilogue) or not runtime.providers]
    if failures := Counter(filter(None, map(runtime.load_failure, native))):
        return RuntimeReport(name=runtime.name, loads=False, note=failures.most_common(1)[0][0])
    if fused and runtime is not table.runtime and not runtime.runs_own_nodes:
        return RuntimeReport(name=runtime.name, loads=True, note="fused nodes may run as separate kernels")
    return RuntimeReport(
        name=runtime.name, loads=True, note=runtime.advice if runtime is table.runtime else None
    )
