"""Cuts a graph into as few partitions as can be, each for the device alone or the CPU alone."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from fusion.graph.parts import Part, part_of, reads
from fusion.runtime.load.placement import Placement


@dataclass(frozen=True)
class Partition(Part):
    """Its outputs are what the model or a later partition wants of it."""

    on_cpu: bool


def partition(graph: ir.Graph, placement: Placement) -> list[Partition]:
    """The partitions, in an order in which they can run.

    The sides take turns, and each node joins the first turn of its side that follows all it reads. No
    order has fewer turns, once the side that starts is chosen; both are tried.
    """
    read = {node: list(reads(node)) for node in graph}
    turns = min((_turns(read, placement, cpu_starts) for cpu_starts in (False, True)), key=len)
    wanted, parts = set(graph.outputs), []
    for on_cpu, nodes in reversed(turns):
        parts.append(Partition(**vars(part_of(nodes, wanted)), on_cpu=on_cpu))
        wanted.update(parts[-1].inputs)
    return parts[::-1]


def _turns(
    read: Mapping[ir.Node, Sequence[ir.Value]], placement: Placement, cpu_starts: bool
) -> list[tuple[bool, list[ir.Node]]]:
    def is_cpu(turn: int) -> bool:
        return (turn % 2 == 0) == cpu_starts

    made_in: dict[ir.Value, int] = {}
    turns: dict[int, list[ir.Node]] = defaultdict(list)
    for node, values in read.items():
        late = placement.cuts.get(node, ())
        earliest = [made_in[value] + (value in late) for value in values if value in made_in]
        turn = max(earliest, default=0)
        if not (earliest and node in placement.on_host):
            turn += is_cpu(turn) != (node in placement.refusals)
        turns[turn].append(node)
        made_in.update(dict.fromkeys(node.outputs, turn))
    return [(is_cpu(turn), turns[turn]) for turn in sorted(turns)]
