"""Cuts a graph into as few partitions as can be, each for the device alone or the CPU alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from fusion.graph.editing import walk
from fusion.runtime.load.placement import Placement


@dataclass(frozen=True)
class Partition:
    on_cpu: bool
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    """What it reads of the model's inputs and of earlier partitions."""
    outputs: list[ir.Value]
    """What the model or a later partition wants of it."""
    weights: list[ir.Value]


def partition(graph: ir.Graph, placement: Placement) -> list[Partition]:
    """The partitions, in an order in which they can run.

    The sides take turns, and each node joins the first turn of its side that follows all it reads. No
    order has fewer turns, once the side that starts is chosen; both are tried.
    """
    reads = {node: list(dict.fromkeys(_reads(node))) for node in graph}
    turns = min((_turns(reads, placement, cpu_starts) for cpu_starts in (False, True)), key=len)
    wanted, parts = set(graph.outputs), []
    for on_cpu, nodes in reversed(turns):
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        needed = dict.fromkeys(value for node in nodes for value in reads[node] if value not in made)
        inputs = [value for value in needed if value.is_graph_input() or not value.is_initializer()]
        weights = [value for value in needed if value.is_initializer() and not value.is_graph_input()]
        outputs = [value for value in made if value in wanted]
        parts.append(Partition(on_cpu, nodes, inputs, outputs, weights))
        wanted.update(inputs)
    return parts[::-1]


def _turns(
    reads: Mapping[ir.Node, Sequence[ir.Value]], placement: Placement, cpu_starts: bool
) -> list[tuple[bool, list[ir.Node]]]:
    def is_cpu(turn: int) -> bool:
        return (turn % 2 == 0) == cpu_starts

    made_in: dict[ir.Value, int] = {}
    turns: dict[int, list[ir.Node]] = defaultdict(list)
    for node, values in reads.items():
        late = placement.cuts.get(node, ())
        earliest = [made_in[value] + (value in late) for value in values if value in made_in]
        turn = max(earliest, default=0)
        if not (earliest and node in placement.on_host):
            turn += is_cpu(turn) != (node in placement.refusals)
        turns[turn].append(node)
        made_in.update(dict.fromkeys(node.outputs, turn))
    return [(is_cpu(turn), turns[turn]) for turn in sorted(turns)]


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """With what its bodies read of the graph around them."""
    for each in walk([node]):
        yield from (value for value in each.inputs if value is not None and value.graph is node.graph)
