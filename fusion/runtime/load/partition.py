"""Cuts a graph into as few pieces as can be, each for the device alone or the CPU alone."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from fusion.graph.editing import walk


@dataclass(frozen=True)
class Partition:
    on_cpu: bool
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    """What it reads of the model's inputs and of earlier pieces."""
    outputs: list[ir.Value]
    """What the model or a later piece wants of it."""
    weights: list[ir.Value]


class Needs(Protocol):
    """Where nodes must run, as `Placement` tells."""

    @property
    def refusals(self) -> Collection[ir.Node]:
        """On the CPU."""

    @property
    def on_host(self) -> Collection[ir.Node]:
        """Shape arithmetic, which either side can do."""

    @property
    def cuts(self) -> Mapping[ir.Node, Collection[ir.Value]]:
        """In a later piece than these values."""


def partition(graph: ir.Graph, needs: Needs) -> list[Partition]:
    """The pieces, in an order in which they can run.

    The sides take turns, and each node joins the first turn of its side that follows all it reads. No
    order has fewer turns, once the side that starts is chosen; both are tried.
    """
    reads = {node: list(dict.fromkeys(_reads(node))) for node in graph}
    turns = min((_turns(reads, needs, cpu_starts) for cpu_starts in (False, True)), key=len)
    wanted, pieces = set(graph.outputs), []
    for on_cpu, nodes in reversed(turns):
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        needed = dict.fromkeys(value for node in nodes for value in reads[node] if value not in made)
        inputs = [value for value in needed if value.is_graph_input() or not value.is_initializer()]
        weights = [value for value in needed if value.is_initializer() and not value.is_graph_input()]
        outputs = [value for value in made if value in wanted]
        pieces.append(Partition(on_cpu, nodes, inputs, outputs, weights))
        wanted.update(inputs)
    return pieces[::-1]


def _turns(
    reads: Mapping[ir.Node, Sequence[ir.Value]], needs: Needs, cpu_starts: bool
) -> list[tuple[bool, list[ir.Node]]]:
    def is_cpu(turn: int) -> bool:
        return (turn % 2 == 0) == cpu_starts

    made_in: dict[ir.Value, int] = {}
    turns: dict[int, list[ir.Node]] = defaultdict(list)
    for node, values in reads.items():
        late = needs.cuts.get(node, ())
        earliest = [made_in[value] + (value in late) for value in values if value in made_in]
        turn = max(earliest, default=0)
        if not (earliest and node in needs.on_host):
            turn += is_cpu(turn) != (node in needs.refusals)
        turns[turn].append(node)
        made_in.update(dict.fromkeys(node.outputs, turn))
    return [(is_cpu(turn), turns[turn]) for turn in sorted(turns)]


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """With what its bodies read of the graph around them."""
    for each in walk([node]):
        yield from (value for value in each.inputs if value is not None and value.graph is node.graph)
