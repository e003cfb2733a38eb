"""`fusion.check`: will a model load, each fused node run as one kernel, and any node leave the GPU?"""

import functools
import os
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import onnx_ir as ir

from fusion.api import check_loading
from fusion.api.default_target import target_if_any
from fusion.capability import CapabilityTable
from fusion.errors import ModelError, UnsupportedError, UsageError
from fusion.files import interop
from fusion.files.loading import copy_model
from fusion.fusions.registry import AT_LOAD
from fusion.graph.domains import OWN_DOMAIN, fused_kind
from fusion.graph.editing import label, subgraphs
from fusion.passes.fuse import decide_at_load
from fusion.passes.inference.shapes import infer_shapes
from fusion.passes.inputs import fix_input_shapes
from fusion.passes.unfuse import nonstandard
from fusion.passes.unfuse.acceptance import Judgement, Status, by_verdict, judge
from fusion.passes.unfuse.expansions import discard, expand
from fusion.passes.unfuse.migraphx_provider import MigraphxProvider
from fusion.passes.unfuse.nonstandard import OTHER_OPSET, is_call, is_standard, nonstandard_nodes
from fusion.passes.unfuse.rewrite import NCHWC_REMEDY
from fusion.results.findings import ON_CPU, CheckResult, Finding, NodeName
from fusion.runtime_rules import NCHWC_DOMAIN
from fusion.support.progress import Progress, silent
from fusion.targets import target_id

PathLike: TypeAlias = str | os.PathLike[str]
Shapes: TypeAlias = Mapping[str, Sequence[int]]

_NO_PATH = "MODEL"
_SITE = "fusion.site"
"""A key of `metadata_props`, which a node keeps when its function is inlined."""
_MALFORMED_REMEDY = "what was meant cannot be known; export the model again"
_GRAVEST_FIRST = (Status.WILL_NOT_LOAD, ON_CPU, Status.NOT_ONE_KERNEL, Status.CANNOT_TELL, Status.FINE)


def check(
    model: object,
    *,
    target: str | Sequence[str] | None = None,
    runtime: str = "fusion",
    kernels: str = "all",
    table: PathLike | Sequence[PathLike] | None = None,
    via: str | None = None,
    input_shapes: Shapes | None = None,
    cpu_fallback: bool = True,
    progress: Progress = silent,
) -> CheckResult:
    """Say whether a model loads and what stays on the CPU, and judge each fused or non-standard node.

    The arguments are those of `optimize`, but `target` may be a list. `table` is then one too, in the
    same order. A target and MIOpen are needed only if a verdict depends on them. Without `cpu_fallback`,
    each node that our runtime leaves to the CPU is a finding.
    """
    checker = Checker(
        [target] if isinstance(target, str) else target or [],
        [table] if isinstance(table, str | os.PathLike) else table or [],
        runtime=runtime,
        kernels=kernels,
        via=via,
        cpu_fallback=cpu_fallback,
        progress=progress,
    )
    path = os.fspath(model) if isinstance(model, str | os.PathLike) else _NO_PATH
    return checker.check(interop.to_ir(model), path, input_shapes or {})


@dataclass(frozen=True)
class _Site:
    """A non-standard node as the file has it."""

    node: ir.Node
    name: NodeName
    is_call: bool


@dataclass(frozen=True)
class _Outcome:
    site: int
    judgement: Judgement
    obstacle: str | None = None
    """What the user must do, if no command of ours mends the node."""


class Checker:
    """Checks any number of models against one set of capability tables."""

    def __init__(
        self,
        targets: Sequence[str],
        tables: Sequence[PathLike],
        *,
        runtime: str,
        kernels: str,
        via: str | None,
        cpu_fallback: bool,
        progress: Progress,
    ) -> None:
        names: Sequence[str | None] = targets or [None]
        if tables and len(tables) != len(names):
            raise UsageError("a table is for one target: give one for each target, in the same order")
        files: Sequence[PathLike | None] = tables or [None] * len(names)
        opened = [
            CapabilityTable(
                target_if_any(name),
                runtime=runtime,
                kernels=kernels,
                table=file,
                via=via,
                progress=progress,
                on_demand=True,
            )
            for name, file in zip(names, files, strict=True)
        ]
        self._tables = {target_id(each.target) if each.known_target else None: each for each in opened}
        self.targets = tuple(filter(None, self._tables))
        self.runtime = opened[0].runtime
        if not (cpu_fallback or self.runtime.runs_own_nodes):
            raise UsageError(
                f"what {self.runtime.title} leaves to the CPU is not known; "
                "the CPU can be forbidden only for the runtime `fusion`"
            )
        self._kernels, self._cpu_fallback = kernels, cpu_fallback
        # What is fused anew for one target may have no kernel on the next.
        self._can_fuse = not self.runtime.providers or (len(self.targets) == 1 and opened[0].is_complete)
        self._flags = ["--target", self.targets[0]] if self.targets else []
        self._flags += ["--runtime", runtime]
        if self.runtime.providers:
            # Even a default is spelled out, since [tool.fuse] may say otherwise.
            self._flags += ["--kernels", kernels]
            self._flags += ["--table", os.fspath(tables[0])] if tables else []
            self._flags += ["--via", via] if via else []

    def check(self, model: ir.Model, path: str, input_shapes: Shapes) -> CheckResult:
        """`model` is used up. `path` is its file, for the commands that mend it."""
        fix_input_shapes(model, input_shapes)
        # To judge the nodes inlines some functions. A session would name their nodes otherwise.
        has_calls = any(domain != OWN_DOMAIN for domain, _, _ in model.functions)
        whole = copy_model(model) if has_calls and self.runtime.runs_own_nodes else model
        judged = self._judge_sites(model, self._mending_command(path, input_shapes))
        if not self.runtime.runs_own_nodes:
            found = list(check_loading.on_another_runtime(whole, self.runtime))
            return _gather({target: [*each, *found] for target, each in judged.items()})
        targets = [table.known_target for table in self._tables.values()]
        forecasts = check_loading.on_our_runtime(whole, targets, self._kernels)
        merged = {
            target: check_loading.settled(findings, foreseen, cpu_fallback=self._cpu_fallback)
            for (target, findings), foreseen in zip(judged.items(), forecasts, strict=True)
        }
        return replace(_gather(merged), fallbacks=tuple(each.fallback for each in forecasts if each.fallback))

    def _judge_sites(self, model: ir.Model, command: str) -> dict[str | None, list[Finding]]:
        """For each target. The findings do not name it yet."""
        lacking = self.runtime.lacks_standard
        sites = _mark_sites(model, lacking)
        nonstandard.expose(model, lacking, inline_all=not self.runtime.providers)
        nodes = nonstandard_nodes(model.graph, model, lacking)
        if nodes:
            infer_shapes(model)
        obstacle_of = functools.cache(lambda node: _obstacle(node, model))
        judged = {}
        for target, table in self._tables.items():
            outcomes = list(self._judge(nodes, sites, model, table, obstacle_of))
            veto = _veto(outcomes, sites)
            groups: dict[Finding, set[int]] = {}
            for each in outcomes:
                kind = _kind_of_finding(sites[each.site].node, each.judgement, command, each.obstacle or veto)
                groups.setdefault(kind, set()).add(each.site)
            judged[target] = [
                replace(kind, nodes=tuple(sites[index].name for index in sorted(indices)))
                for kind, indices in groups.items()
            ]
        return judged

    def _judge(
        self,
        nodes: list[ir.Node],
        sites: list[_Site],
        model: ir.Model,
        table: CapabilityTable,
        obstacle_of: Callable[[ir.Node], str | None],
    ) -> Iterator[_Outcome]:
        """`nodes`, then the calls, and the nodes that inlining did not bring out of their functions."""
        judgements = dict(zip(nodes, judge(nodes, model, table), strict=True))
        if any(map(fused_kind, nodes)) and "hip" in table.providers:
            # A session runs these as parts of one launch.
            for each in decide_at_load(model, table, [kind for kind in AT_LOAD if kind.takes_fused_nodes]):
                for node in filter(judgements.__contains__, each.nodes):
                    if each.fused and each.verdict and judgements[node].status is Status.FINE:
                        judgements[node] = by_verdict(each.verdict)
        provider = MigraphxProvider(judgements, model) if self.runtime.name == "migraphx" else None
        for node, judgement in judgements.items():
            obstacle = None if judgement.status is Status.FINE else obstacle_of(node)
            explained = provider.explain(node, judgement) if provider else judgement
            yield _Outcome(_site_of(node), explained, obstacle)
        seen = set(map(_site_of, nodes))
        hidden = set(map(_site_of, nonstandard.still_hidden(model, self.runtime.lacks_standard)))
        advice = f"{OTHER_OPSET}; export the model again at one opset"
        for index, site in enumerate(sites):
            if site.is_call:
                if provider:
                    refusal = Judgement(Status.WILL_NOT_LOAD, f"{self.runtime.title} loads no function")
                    stays = site.node.op_identifier() in model.functions
                    yield _Outcome(index, provider.explain_call(refusal), advice if stays else None)
            elif index in hidden:
                yield _Outcome(index, Judgement(Status.CANNOT_TELL, OTHER_OPSET), advice)
            elif index not in seen:
                yield _Outcome(index, Judgement(Status.FINE, "nothing calls the function that holds it"))

    def _mending_command(self, path: str, input_shapes: Shapes) -> str:
        # Neither an option nor the name of a command.
        is_plain = path == _NO_PATH or (not path.startswith("-") and "." in path)
        file = path if is_plain or path.startswith("/") else f"./{path}"
        if not self._can_fuse:
            return shlex.join(["fuse", "unfuse", file, "-o", file])
        words = ["fuse", file, "-o", file, *self._flags]
        for name, sizes in input_shapes.items():
            words += ["--input-shape", f"{name}={','.join(map(str, sizes))}"]
        return shlex.join(words)


def _site_of(node: ir.Node) -> int:
    return int(node.metadata_props[_SITE])


def _mark_sites(model: ir.Model, lacking: Collection[str]) -> list[_Site]:
    """List the non-standard nodes, and write on each its place in the list."""
    sites: list[_Site] = []

    def visit(graph: Iterable[ir.Node], within: str | None, *, in_function: bool) -> None:
        for node in graph:
            calls = is_call(node, model)
            if not is_standard(node, model, lacking) and not (calls and in_function):
                node.metadata_props[_SITE] = str(len(sites))
                sites.append(_Site(node, NodeName(label(node), within), calls))
            for body in subgraphs(node):
                place = f"a subgraph of {node.op_type} {label(node)!r}" + (f" in {within}" if within else "")
                visit(body, place, in_function=in_function)

    visit(model.graph, None, in_function=False)
    for function in model.functions.values():
        if function.domain != OWN_DOMAIN:
            visit(function, f"function {function.name!r}", in_function=True)
    return sites


def _obstacle(node: ir.Node, model: ir.Model) -> str | None:
    """What the user must do about a node that we cannot unfuse; None if we can."""
    if node.domain == NCHWC_DOMAIN:
        return NCHWC_REMEDY
    try:
        discard(expand(node, model).nodes)
    except ModelError:
        return _MALFORMED_REMEDY
    except UnsupportedError as reason:
        return f"{reason}; export the model again without it"
    return None


def _veto(outcomes: list[_Outcome], sites: list[_Site]) -> str | None:
    """The advice for all other nodes, if one makes our commands refuse the whole file."""
    for each in outcomes:
        if each.obstacle in (NCHWC_REMEDY, _MALFORMED_REMEDY):
            site = sites[each.site]
            return f"see to {site.node.op_type} {site.name.name!r} first; no command takes a file that has it"
    return None


def _kind_of_finding(node: ir.Node, judgement: Judgement, command: str, obstacle: str | None) -> Finding:
    """A finding with no targets or nodes yet."""
    kind = functools.partial(
        Finding, judgement.status.value, (), node.domain, node.op_type, judgement.cause, ()
    )
    if judgement.status is Status.FINE:
        return kind()
    return kind(advice=obstacle) if obstacle else kind(command=command)


def _gather(by_target: Mapping[str | None, Iterable[Finding]]) -> CheckResult:
    """One finding for the targets on which the same nodes fare alike."""
    groups: dict[Finding, list[str]] = {}
    for target, found in by_target.items():
        for each in found:
            groups.setdefault(each, []).extend([target] if target else [])
    findings = [replace(each, targets=tuple(targets)) for each, targets in groups.items()]
    findings.sort(key=lambda each: _GRAVEST_FIRST.index(each.verdict))
    return CheckResult(
        findings=tuple(each for each in findings if each.verdict != Status.FINE),
        fine=tuple(each for each in findings if each.verdict == Status.FINE),
    )
