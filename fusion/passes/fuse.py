"""The one driver of all kinds of fusion: match, ask the table, settle overlaps, rewrite."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import onnx_ir as ir

from fusion.algebra.problems import Problem
from fusion.capability import CapabilityTable, Verdict
from fusion.errors import ModelError, UnsupportedError
from fusion.fusions.nodes import read_fused, write_fused
from fusion.fusions.protocol import AnyFusion, Match, Operation, Scope
from fusion.fusions.registry import AT_LOAD, SAVED
from fusion.graph.domains import OWN_DOMAIN, fused_kind
from fusion.graph.editing import Names, label, remove, take_over, walk
from fusion.graph.host import host_nodes
from fusion.graph.reading import checking_attributes
from fusion.runtime_rules import RUNTIMES

_Matches: TypeAlias = dict[ir.Node, Match[Any]]
"""By their anchors, in the order of the graph."""


@dataclass(frozen=True)
class Decision:
    """What became of one anchor."""

    kind: str
    node: str
    """Its name, or that of its output if it has none."""
    problem: Problem | None
    """What it now computes. None if too little is known."""
    reason: str
    """Why its fusion goes no further, or why it was left alone."""
    nodes: tuple[ir.Node, ...]
    """Those that it stands for. The last gives its result, and becomes the fused node."""
    fused: bool = False
    """One that already was has absorbed nothing."""
    absorbed: tuple[str, ...] = ()
    """The operators of the nodes that it took in."""
    verdict: Verdict | None = None
    """The table's answer for a fused node; its refusal for one left unfused; else None."""
    refused: Problem | None = None
    """The longest candidate, if that has no kernel."""
    operation: Operation[Any] | None = None
    """To be written, if it is newly fused."""
    is_nested: bool = True
    """Unless it is in the main graph."""

    @property
    def name(self) -> str:
        """As `node`, once it is fused: an anchor with no name then goes by the last node's output."""
        return (
            self.operation.anchor.name or str(self.nodes[-1].outputs[0].name) if self.operation else self.node
        )


def saved_problems(model: ir.Model) -> list[Problem]:
    """All that `decide_saved` may ask the table about."""
    nodes, scope = list(walk(model.graph)), Scope(model, RUNTIMES["fusion"])
    return [problem for fusion in SAVED for problem in _problems(_find(fusion, nodes, scope))]


def decide_saved(model: ir.Model, table: CapabilityTable) -> list[Decision]:
    """The fusions that a file can hold, in bodies too."""
    decisions = _decide(SAVED, list(walk(model.graph)), Scope(model, table.runtime), table)
    for function in model.functions.values():
        reason = f"it is in the function {function.name!r}, which was not inlined"
        decisions += [
            Decision(fusion.kind, label(node), None, reason, (node,), bool(fused_kind(node)))
            for fusion in SAVED
            for node in (walk(function) if function.domain != OWN_DOMAIN else ())
            if _is_anchor(fusion, node)
        ]
    return decisions


def decide_at_load(
    model: ir.Model, table: CapabilityTable, kinds: Iterable[AnyFusion] = AT_LOAD
) -> list[Decision]:
    """Those that only a session's copy holds. Bodies run on the CPU, and shape arithmetic on the host."""
    scope = Scope(model, table.runtime, dict.fromkeys(host_nodes(model.graph), "the host"))
    return _decide(kinds, list(model.graph), scope, table)


def rewrite(model: ir.Model, decisions: Iterable[Decision]) -> None:
    names, operations = Names(model), [each.operation for each in decisions if each.operation]
    for operation in operations:
        # The last node becomes the fused one: only there is every operand sure to have been computed.
        *inner, last = operation.nodes
        operands = dict(operation.operands)
        for role, value in operands.items():
            if value.graph is None and value.const_value is not None:
                operands[role] = names.add_constant(
                    last, f"{last.outputs[0].name}_{role}", value.const_value.numpy()
                )
        write_fused(last, replace(operation, operands=operands), model)
        for node in inner:
            remove(node)
    # Afterwards, since these values may be among the operands.
    for operation in (with_more := [each for each in operations if each.other_results]):
        operation.nodes[-1].resize_outputs(1 + len(operation.other_results))
        for new, old in zip(operation.nodes[-1].outputs[1:], operation.other_results, strict=True):
            take_over(new, old)
    if with_more:
        model.graph.sort()


def _decide(
    kinds: Iterable[AnyFusion], nodes: Sequence[ir.Node], scope: Scope, table: CapabilityTable
) -> list[Decision]:
    decisions = []
    for fusion in kinds:
        if matches := _find(fusion, nodes, scope):
            table.prepare(_problems(matches))
            chosen = _settle(matches, nodes, scope, table)
            decisions += [
                _explain(fusion, *each, chosen.get(each[0]), scope, table) for each in matches.items()
            ]
    return decisions


def _is_anchor(fusion: AnyFusion, node: ir.Node) -> bool:
    if node.domain == "":
        return node.op_type in fusion.anchors
    return fusion.version is not None and fused_kind(node) == fusion.kind


def _find(fusion: AnyFusion, nodes: Sequence[ir.Node], scope: Scope) -> _Matches:
    """Last nodes first, since a match that grows backwards takes in anchors."""
    matches: _Matches = {}
    inside: set[ir.Node] = set()
    for node in reversed(nodes):
        if _is_anchor(fusion, node) and node not in inside and node not in scope.taken:
            try:
                with checking_attributes():
                    match = (
                        Match("it was fused already", alone=read_fused(node))
                        if node.domain
                        else fusion.match(node, scope)
                    )
            except (ModelError, UnsupportedError) as error:
                match = Match(str(error))
            if match is not None:
                matches[node] = match
                inside.update(*(each.nodes for each in match.candidates[:1]))
    return dict(reversed(matches.items()))


def _problems(matches: _Matches) -> list[Problem]:
    came_fused = (match.alone for node, match in matches.items() if node.domain and match.alone)
    candidates = (each for match in matches.values() for each in match.candidates)
    return list(dict.fromkeys(each.problem for each in (*candidates, *came_fused)))


def _settle(
    matches: _Matches, nodes: Sequence[ir.Node], scope: Scope, table: CapabilityTable
) -> dict[ir.Node, Operation[Any]]:
    """For each anchor, the longest candidate that has a kernel and shares no node. It takes its nodes.

    Where two meet in an Add, it goes to the one that absorbs more from there on. Between equals it goes
    to the anchor on the longer path, so that the short branch can run beside the long one.
    """
    chosen: dict[ir.Node, Operation[Any]] = {}

    def choose(anchor: ir.Node, without: ir.Node | None = None) -> None:
        chosen.pop(anchor, None)
        for each in matches[anchor].candidates:
            is_free = without not in each.nodes and scope.taken.keys().isdisjoint(each.nodes)
            if is_free and table.ask(each.problem).supported:
                chosen[anchor] = each
                return

    claims: defaultdict[ir.Node, list[ir.Node]] = defaultdict(list)
    for anchor in matches:
        choose(anchor)
        for node in chosen[anchor].nodes if anchor in chosen else ():
            claims[node].append(anchor)
    depths: dict[ir.Node | None, int] = {}
    for node in nodes if any(len(each) > 1 for each in claims.values()) else ():
        depths[node] = 1 + max((depths.get(value.producer(), 0) for value in node.inputs if value), default=0)
        rivals = [
            chosen[each] for each in claims.get(node, ()) if each in chosen and node in chosen[each].nodes
        ]
        rivals.sort(key=lambda each: (len(each.nodes) - each.nodes.index(node), depths.get(each.anchor, 0)))
        for loser in rivals[:-1]:
            choose(loser.anchor, without=node)
    for anchor, operation in chosen.items():
        scope.taken.update(dict.fromkeys(operation.nodes, f"another {anchor.op_type}"))
    return chosen


def _explain(
    fusion: AnyFusion,
    anchor: ir.Node,
    match: Match[Any],
    chosen: Operation[Any] | None,
    scope: Scope,
    table: CapabilityTable,
) -> Decision:
    standing, reason, refused = chosen or match.alone, match.reason, None
    nodes, fused = standing.nodes if standing else (anchor,), chosen is not None or bool(anchor.domain)
    verdict = table.ask(standing.problem) if standing and fused else None
    longer = match.candidates[: match.candidates.index(chosen) if chosen else None]
    if lost := next((each for each in longer if table.ask(each.problem).supported), None):
        node = next(each for each in lost.nodes if each not in nodes)
        reason = f"{scope.taken.get(node, 'another fusion')} absorbs the {node.op_type} after it"
    elif longer:
        refused = longer[0].problem
        reason, verdict = (
            f"no kernel for {refused.chain}: {table.ask(refused).reason}",
            verdict or table.ask(refused),
        )
    absorbed = tuple(each.op_type for each in nodes if each is not anchor)
    problem = standing.problem if standing else None
    return Decision(
        fusion.kind,
        label(anchor),
        problem,
        reason,
        nodes,
        fused,
        absorbed,
        verdict,
        refused,
        chosen,
        anchor.graph is not scope.model.graph,
    )
