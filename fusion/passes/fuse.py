"""The one driver of all kinds of fusion: match, ask the table, settle overlaps, rewrite."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from fusion.algebra.problems import Problem
from fusion.capability import CapabilityTable, Verdict
from fusion.errors import ModelError, UnsupportedError
from fusion.fusions.nodes import read_fused, write_fused
from fusion.fusions.protocol import AnyFusion, Match, Operation, Scope
from fusion.fusions.registry import AT_LOAD, SAVED
from fusion.graph.domains import OWN_DOMAIN
from fusion.graph.editing import Names, add_initializer, label, remove, take_over, walk
from fusion.graph.host import host_nodes
from fusion.graph.reading import checking_attributes
from fusion.graph.wiring import redirect
from fusion.runtime_rules import RUNTIMES


@dataclass
class Decision:
    """What became of one anchor."""

    kind: str
    node: str
    """Its name, or that of its output if it has none."""
    nodes: tuple[ir.Node, ...]
    """Those that it stands for. The last gives its result, and becomes the fused node."""
    reason: str
    """Why its fusion goes no further, or why it was left alone."""
    fused: bool
    is_nested: bool = True
    problem: Problem | None = None
    """What it now computes. None if too little is known."""
    operation: Operation[Any] | None = None
    """To be written, if it is newly fused."""
    absorbed: tuple[str, ...] = ()
    verdict: Verdict | None = None
    """The table's answer for a fused node; its refusal for one left unfused; else None."""
    refused: Problem | None = None
    """The longest candidate, if that has no kernel."""


def saved_problems(model: ir.Model) -> list[Problem]:
    """All that `decide_saved` may ask the table about."""
    nodes, scope = list(walk(model.graph)), Scope(model, RUNTIMES["fusion"])
    return [problem for fusion in SAVED for problem in _Round(fusion, nodes, scope).problems()]


def decide_saved(model: ir.Model, table: CapabilityTable) -> list[Decision]:
    """The fusions that a file can hold, in bodies too."""
    nodes, scope = list(walk(model.graph)), Scope(model, table.runtime)
    decisions = [each for fusion in SAVED for each in _Round(fusion, nodes, scope).decide(table)]
    for function in model.functions.values():
        reason = f"it is in the function {function.name!r}, which was not inlined"
        for node, fusion in itertools.product(walk(function), SAVED):
            if function.domain != OWN_DOMAIN and fusion.is_anchor(node):
                decisions.append(Decision(fusion.kind, label(node), (node,), reason, bool(node.domain)))
    return decisions


def decide_at_load(
    model: ir.Model, table: CapabilityTable, kinds: Iterable[AnyFusion] = AT_LOAD
) -> list[Decision]:
    """Those that only a session's copy holds. Bodies run on the CPU, and shape arithmetic on the host."""
    nodes, scope = list(model.graph), Scope(model, table.runtime)
    scope.taken.update(dict.fromkeys(host_nodes(model.graph), "the host"))
    return [each for fusion in kinds for each in _Round(fusion, nodes, scope).decide(table)]


def rewrite(model: ir.Model, decisions: Iterable[Decision]) -> None:
    names, operations = Names(model), [each.operation for each in decisions if each.operation]
    for operation in operations:
        # The last node becomes the fused one: only there is every operand sure to have been computed.
        *inner, last = operation.nodes
        assert last.graph is not None
        constants = {
            role: add_initializer(
                last.graph, names.fresh(f"{last.outputs[0].name}_{role}"), value.const_value
            )
            for role, value in operation.operands.items()
            if value.graph is None and value.const_value is not None
        }
        write_fused(last, replace(operation, operands={**operation.operands, **constants}), model)
        for result, source in operation.passed_over.items():
            redirect(result, source)
        for node in inner:
            remove(node)
    # Afterwards, since these values may be among the operands.
    for operation in (with_more := [each for each in operations if each.other_results]):
        operation.nodes[-1].resize_outputs(1 + len(operation.other_results))
        for new, old in zip(operation.nodes[-1].outputs[1:], operation.other_results, strict=True):
            take_over(new, old)
    if with_more:
        model.graph.sort()


class _Round:
    """One kind's turn at the nodes that are not taken."""

    def __init__(self, fusion: AnyFusion, nodes: Sequence[ir.Node], scope: Scope) -> None:
        self._fusion, self._nodes, self._scope = fusion, nodes, scope
        self._chosen: dict[ir.Node, Operation[Any]] = {}
        matches, inside = {}, set[ir.Node]()
        # Last nodes first, since a match that grows backwards takes in anchors.
        for node in filter(fusion.is_anchor, reversed(nodes)):
            if node not in inside and node not in scope.taken and (match := self._match(node)):
                matches[node] = match
                inside.update(match.candidates[0].nodes if match.candidates else ())
        self._matches = dict(reversed(matches.items()))

    def problems(self) -> list[Problem]:
        came_fused = (match.alone for node, match in self._matches.items() if node.domain and match.alone)
        candidates = (each for match in self._matches.values() for each in match.candidates)
        return list(dict.fromkeys(each.problem for each in (*candidates, *came_fused)))

    def decide(self, table: CapabilityTable) -> list[Decision]:
        """Takes the nodes that it fuses."""
        table.prepare(self.problems())
        for anchor in self._matches:
            self._choose(anchor, table)
        self._settle_overlaps(table)
        for anchor, operation in self._chosen.items():
            self._scope.taken.update(dict.fromkeys(operation.nodes, f"another {anchor.op_type}"))
        return [self._explain(anchor, match, table) for anchor, match in self._matches.items()]

    def _came_fused(self, node: ir.Node) -> bool:
        return bool(node.domain) and not self._fusion.takes_fused_nodes

    def _match(self, node: ir.Node) -> Match[Any] | None:
        try:
            if self._came_fused(node):
                return Match("it was fused already", alone=read_fused(node))
            with checking_attributes():
                return self._fusion.match(node, self._scope)
        except (ModelError, UnsupportedError) as error:
            return Match(str(error))

    def _choose(self, anchor: ir.Node, table: CapabilityTable, without: ir.Node | None = None) -> None:
        """The longest candidate that is free and has a kernel."""
        self._chosen.pop(anchor, None)
        for each in self._matches[anchor].candidates:
            is_free = without not in each.nodes and self._scope.taken.keys().isdisjoint(each.nodes)
            if is_free and table.ask(each.problem).supported:
                self._chosen[anchor] = each
                return

    def _settle_overlaps(self, table: CapabilityTable) -> None:
        """Where two meet in an Add, it goes to the one that absorbs more from there on.

        Between equals it goes to the longer path, so that the short branch can run beside the long one.
        """
        chosen, claims = self._chosen, defaultdict[ir.Node, list[ir.Node]](list)
        for anchor, operation in chosen.items():
            for node in operation.nodes:
                claims[node].append(anchor)
        depths: dict[ir.Node | None, int] = {}
        for node in self._nodes if any(len(each) > 1 for each in claims.values()) else ():
            depths[node] = 1 + max([0, *(depths.get(each.producer(), 0) for each in node.inputs if each)])
            if len(claims.get(node, ())) > 1:
                rivals = [each for each in map(chosen.get, claims[node]) if each and node in each.nodes]
                rivals.sort(key=lambda it: (len(it.nodes) - it.nodes.index(node), depths.get(it.nodes[0], 0)))
                for loser in rivals[:-1]:
                    self._choose(loser.anchor, table, without=node)

    def _explain(self, anchor: ir.Node, match: Match[Any], table: CapabilityTable) -> Decision:
        chosen, is_nested = self._chosen.get(anchor), anchor.graph is not self._scope.model.graph
        nodes, fused = chosen.nodes if chosen else (anchor,), bool(chosen) or self._came_fused(anchor)
        kind = self._fusion.reported_as or self._fusion.kind
        decision = Decision(kind, label(anchor), nodes, match.reason, fused, is_nested)
        if standing := chosen or match.alone:
            decision.problem, decision.operation = standing.problem, chosen
            decision.absorbed = tuple(each.op_type for each in nodes if each is not anchor)
            decision.verdict = table.ask(standing.problem) if fused else None
        longer = match.candidates[: match.candidates.index(chosen) if chosen else None]
        if lost := next((each for each in longer if table.ask(each.problem).supported), None):
            node = next(each for each in lost.nodes if each not in nodes)
            winner = self._scope.taken.get(node, "another fusion")
            decision.reason = f"{winner} absorbs the {node.op_type} after it"
        elif longer:
            decision.refused, refusal = longer[0].problem, table.ask(longer[0].problem)
            decision.reason = f"no kernel for {longer[0].problem.chain}: {refusal.reason}"
            decision.verdict = decision.verdict or refusal
        return decision
