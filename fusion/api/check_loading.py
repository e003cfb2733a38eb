"""The part of `fusion.check` that looks at the whole model: whether it loads, and what the CPU runs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from fusion import pipeline
from fusion.api.other_runtimes import obstacles
from fusion.errors import ModelError
from fusion.graph.domains import OWN_DOMAIN
from fusion.graph.editing import label
from fusion.passes.inference.shapes import infer_shapes
from fusion.passes.unfuse.acceptance import Judgement, Status
from fusion.results.fallback import Fallback
from fusion.results.findings import ON_CPU, Finding, NodeName
from fusion.runtime.load.cpu_refusals import NOT_INSTALLED, cpu_refusals
from fusion.runtime.load.forecast import Forecast, forecast
from fusion.runtime_rules import RUNTIMES, Runtime
from fusion.support import cpu_sessions
from fusion.targets import Target

_ADVICE = {
    Status.WILL_NOT_LOAD: "export the model again without this",
    Status.CANNOT_TELL: "try the model on that runtime",
}
_INSTALL = "pip install onnxruntime, or add it to the hook's additional_dependencies"
_LEAVE_OUT = "export the model again without it, or allow the CPU"


def on_our_runtime(model: ir.Model, targets: Sequence[Target | None], kernels: str) -> list[Forecast]:
    """For each target. `model` is used up."""
    try:
        _infer(model)
    except ModelError as error:
        return [Forecast(failures={None: str(error)})] * len(targets)
    return [forecast(model, target, kernels) for target in targets]


def settled(judged: Sequence[Finding], foreseen: Forecast, *, cpu_fallback: bool) -> list[Finding]:
    """The findings on the non-standard nodes, with what the loader knows better, and what it adds."""
    hopeless = [each for each in judged if each.verdict == Status.WILL_NOT_LOAD]
    named = {node.name for each in hopeless for node in each.nodes}
    added = list(
        _grouped(
            (node, Judgement(Status.WILL_NOT_LOAD, cause))
            for node, cause in foreseen.failures.items()
            if (not hopeless if node is None else label(node) not in named)
        )
    )
    unasked = (
        (node, Judgement(Status.CANNOT_TELL, f"{why}, and {NOT_INSTALLED}"))
        for node, why in foreseen.doubts.items()
        if label(node) not in named
    )
    added += [replace(each, advice=_INSTALL) for each in _grouped(unasked)]
    if foreseen.fallback and not cpu_fallback:
        added += _forbidden(foreseen.fallback)
    superseded = {(each.domain, each.operator, node.name) for each in added for node in each.nodes}
    kept = []
    for each in judged:
        nodes = tuple(it for it in each.nodes if (each.domain, each.operator, it.name) not in superseded)
        if nodes:
            kept.append(replace(_tried(each, foreseen), nodes=nodes))
    return [*kept, *added]


def _tried(finding: Finding, foreseen: Forecast) -> Finding:
    """With what came of loading its nodes."""
    failed = {label(node) for node in foreseen.failures if node}
    if finding.command and not failed.isdisjoint(node.name for node in finding.nodes):
        # The session unfused it, as the command would, and that did not help.
        return replace(finding, command=None, advice=_ADVICE[Status.WILL_NOT_LOAD])
    causes = foreseen.fallback.causes if foreseen.fallback and foreseen.fallback.confirmed else ()
    is_on_cpu = any((each.domain, each.operator) == (finding.domain, finding.operator) for each in causes)
    if finding.verdict == Status.CANNOT_TELL and is_on_cpu and finding.domain != OWN_DOMAIN:
        cause = f"{RUNTIMES['fusion'].title} leaves it to the CPU"
        return replace(finding, verdict=Status.NOT_ONE_KERNEL.value, cause=cause)
    return finding


def on_another_runtime(model: ir.Model, runtime: Runtime) -> Iterator[Finding]:
    """With no targets yet. `model` is used up."""
    infer_shapes(model)
    refused = cpu_refusals(model.graph, model) if cpu_sessions.is_installed() else {}
    return _grouped(obstacles(model, runtime, refused))


def _infer(model: ir.Model) -> None:
    """The pipeline's own checks and its shape inference, with no pass that reads weights."""
    pipeline.run(model, None, pipeline.Options(skip=pipeline.summaries().keys() - {"lift-constants"}))


def _forbidden(fallback: Fallback) -> Iterator[Finding]:
    for each in fallback.causes:
        nodes = tuple(map(NodeName, each.nodes))
        yield Finding(ON_CPU, (), each.domain, each.operator, each.cause, nodes, advice=_LEAVE_OUT)


def _grouped(judged: Iterable[tuple[ir.Node | None, Judgement]]) -> Iterator[Finding]:
    groups: dict[Finding, list[NodeName]] = {}
    for node, judgement in judged:
        operator = ("", "") if node is None else (node.domain, node.op_type)
        status = judgement.status
        kind = Finding(status.value, (), *operator, judgement.cause, (), advice=_ADVICE[status])
        groups.setdefault(kind, []).extend([] if node is None else [NodeName(label(node))])
    return (replace(kind, nodes=tuple(nodes)) for kind, nodes in groups.items())
