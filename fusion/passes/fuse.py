"""Replace each Conv and its chain by one node, as far as the capability table names a kernel."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from fusion.algebra.problems import ConvProblem
from fusion.capability import CapabilityTable, Verdict
from fusion.errors import ModelError, UnsupportedError
from fusion.fusions.epilogues import Chain, follow, why_it_ends
from fusion.fusions.saved import turn_into_fused
from fusion.graph.editing import Names, is_op, label, remove, walk
from fusion.graph.eligibility import QUANTIZED_CONVS, why_left_alone
from fusion.graph.ops import OWN_DOMAIN, is_fused_conv, read_conv


@dataclass(frozen=True)
class Decision:
    """What became of one convolution."""

    node: str
    """Its name, or that of its output if it has none."""
    problem: ConvProblem | None
    """The node as it now stands, with its epilogue. None if it is quantized or too little is known."""
    reason: str
    """Why the chain goes no further, or why the node was left alone."""
    fused: bool = False
    """Whether it is now a fused node. One that already was has absorbed nothing."""
    absorbed: tuple[str, ...] = ()
    """The operators of the nodes that it took in."""
    verdict: Verdict | None = None
    """The table's answer for a fused node; its refusal for a chain left unfused; else None."""
    refused: ConvProblem | None = None
    """The whole chain, if that has no kernel."""


def candidates(model: ir.Model) -> list[ConvProblem]:
    """Every problem that `fuse_convs` may ask the table about."""
    return _problems(_survey(model))


def fuse_convs(model: ir.Model, table: CapabilityTable, *, z_needs_bias: bool = False) -> list[Decision]:
    """Returns a decision per convolution, in the order of the graph."""
    found = _survey(model)
    chains = [each for each in found if isinstance(each, Chain)]
    if z_needs_bias:
        for chain in chains:
            _give_z_a_bias(chain)
    table.prepare(_problems(found))
    wanted = {chain: chain.problem for chain in chains}
    for chain in chains:
        _cut(chain, len(chain.links), table)
    supported = {chain: chain.problem for chain in chains}
    _settle_claims(model, chains, table)

    decisions = [
        _decide(each, wanted[each], supported[each], table)
        if isinstance(each, Chain)
        else _judged(each, table)
        for each in found
    ]
    names = Names(model)
    for chain in chains:
        if chain.links:
            _rewrite(model, chain, names)
    return decisions


def _survey(model: ir.Model) -> list[Chain | Decision]:
    """The chain of each convolution that may be fused, and the decision on each other one."""
    found = [_examine(node) for node in _convolutions(model.graph)]
    for function in model.functions.values():
        if function.domain != OWN_DOMAIN:
            reason = f"it is in the function {function.name!r}, which was not inlined"
            found += [
                Decision(label(node), None, reason, is_fused_conv(node))
                for node in _convolutions(function.graph)
            ]
    return found


def _convolutions(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in walk(graph) if is_op(node, "Conv", *QUANTIZED_CONVS) or is_fused_conv(node)]


def _examine(node: ir.Node) -> Chain | Decision:
    fused = is_fused_conv(node)
    if node.op_type in QUANTIZED_CONVS:
        return Decision(label(node), None, "it is quantized")
    try:
        conv = read_conv(node)
    except (ModelError, UnsupportedError) as error:
        return Decision(label(node), None, str(error), fused)
    reason = "it was fused already" if fused else why_left_alone(node)
    return Decision(label(node), conv.problem, reason, fused) if reason else follow(node, conv)


def _problems(found: list[Chain | Decision]) -> list[ConvProblem]:
    problems = []
    for each in found:
        if isinstance(each, Chain):
            problems += [link.problem for link in each.links]
        elif each.fused and each.problem is not None:
            problems.append(each.problem)
    return list(dict.fromkeys(problems))


def _give_z_a_bias(chain: Chain) -> None:
    if not chain.problem.epilogue.z or chain.problem.epilogue.bias:
        return
    zeros = np.zeros(chain.problem.filters, chain.problem.dtype)
    for index, link in enumerate(chain.links):
        problem = replace(link.problem, epilogue=replace(link.problem.epilogue, bias=True))
        chain.links[index] = replace(link, problem=problem, operands={**link.operands, "bias": zeros})


def _cut(chain: Chain, length: int, table: CapabilityTable) -> None:
    """Keep the longest prefix of at most `length` links that has a kernel."""
    del chain.links[length:]
    while chain.links and not table.ask(chain.problem).supported:
        chain.links.pop()


def _settle_claims(model: ir.Model, chains: list[Chain], table: CapabilityTable) -> None:
    """Where two chains meet in an Add, cut one of them before it.

    The Add goes to the chain that absorbs more from there on. Between equals it goes to the Conv on
    the longer path, so that the short branch can run beside the long one.
    """
    claims: defaultdict[ir.Node, list[tuple[Chain, int]]] = defaultdict(list)
    for chain in chains:
        for index, link in enumerate(chain.links):
            claims[link.nodes[0]].append((chain, index))
    if all(len(each) == 1 for each in claims.values()):
        return
    depths: dict[ir.Node | None, int] = {}

    def merit(claim: tuple[Chain, int]) -> tuple[int, int]:
        chain, index = claim
        return sum(len(link.nodes) for link in chain.links[index:]), depths[chain.node]

    for node in walk(model.graph):
        before = (depths.get(value.producer(), 0) for value in node.inputs if value is not None)
        depths[node] = 1 + max(before, default=0)
        rivals = [(chain, index) for chain, index in claims.get(node, ()) if index < len(chain.links)]
        if len(rivals) > 1:
            _cut(*min(rivals, key=merit), table)


def _decide(chain: Chain, wanted: ConvProblem, supported: ConvProblem, table: CapabilityTable) -> Decision:
    refusal = None
    if chain.problem != supported:
        reason = "another Conv absorbs the Add after it"
    elif supported != wanted:
        refusal = table.ask(wanted)
        reason = f"no kernel for {wanted.epilogue}: {refusal.reason}"
    else:
        reason = why_it_ends(chain)
    return Decision(
        label(chain.node),
        chain.problem,
        reason,
        fused=bool(chain.links),
        absorbed=tuple(node.op_type for node in chain.absorbed),
        verdict=table.ask(chain.problem) if chain.links else refusal,
        refused=wanted if refusal else None,
    )


def _judged(decision: Decision, table: CapabilityTable) -> Decision:
    """A node that came fused gets the table's verdict too."""
    if not decision.fused or decision.problem is None:
        return decision
    return replace(decision, verdict=table.ask(decision.problem))


def _rewrite(model: ir.Model, chain: Chain, names: Names) -> None:
    inputs = {"x": chain.conv.x, "weights": chain.conv.weights, **chain.conv.operands}
    for link in chain.links:
        for role, operand in link.operands.items():
            if isinstance(operand, ir.Value):
                inputs[role] = operand
            elif role not in inputs:
                inputs[role] = names.add_constant(chain.node, f"{chain.result.name}_{role}", operand)
    # The last node becomes the fused one: only there is every addend sure to have been computed.
    *inner, last = chain.absorbed
    turn_into_fused(last, model, chain.node, chain.problem, inputs)
    for node in (chain.node, *inner):
        remove(node)
