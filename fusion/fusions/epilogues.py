"""Follow a Conv's output for as long as an `Epilogue` can say what happens to it."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from fusion.algebra.problems import ConvProblem
from fusion.fusions.activations import match_activation
from fusion.graph.affine import Channels, affine_run, may_start_run, narrowed, vanishes
from fusion.graph.editing import Array, constant_tensor, is_op, sole_reader
from fusion.graph.ops import Convolution
from fusion.graph.sizes import same_shape


@dataclass(frozen=True)
class Link:
    """One step of an epilogue. A chain may be cut after any of its links."""

    nodes: tuple[ir.Node, ...]
    problem: ConvProblem
    """The convolution with every step up to this one."""
    operands: Mapping[str, ir.Value | Array]
    """Those that this step adds. An array is a constant that the graph does not hold yet."""


@dataclass(eq=False)
class Chain:
    node: ir.Node
    conv: Convolution
    links: list[Link] = field(default_factory=list)

    @property
    def problem(self) -> ConvProblem:
        return self.links[-1].problem if self.links else self.conv.problem

    @property
    def result(self) -> ir.Value:
        return (self.links[-1].nodes[-1] if self.links else self.node).outputs[0]

    @property
    def absorbed(self) -> list[ir.Node]:
        return [node for link in self.links for node in link.nodes]

    @property
    def channels(self) -> Channels:
        return Channels(self.problem.filters, self.problem.window.rank + 2)

    @property
    def dtype(self) -> ir.DataType:
        dtype = self.conv.weights.dtype or self.conv.x.dtype
        assert dtype is not None
        return dtype

    def extend(
        self, nodes: Iterable[ir.Node], operands: Mapping[str, ir.Value | Array], **steps: Any
    ) -> None:
        self.links.append(Link(tuple(nodes), _extended(self.problem, **steps), operands))


@functools.lru_cache(maxsize=1024)
def _extended(problem: ConvProblem, **steps: Any) -> ConvProblem:
    return replace(problem, epilogue=replace(problem.epilogue, **steps))


def follow(node: ir.Node, conv: Convolution) -> Chain:
    """The longest chain after a plain Conv, whether or not a kernel executes it."""
    chain = Chain(node, conv)
    _take_addend(chain, "z")
    _take_activation(chain)
    _take_scale_and_shift(chain)
    _take_addend(chain, "residual")
    return chain


def why_it_ends(chain: Chain) -> str:
    """Why the graph lets the chain go no further."""
    value = chain.result
    readers = value.consumers()
    if value.is_graph_output():
        return "its result is an output of the graph"
    if any(reader.graph is not value.graph for reader in readers):
        return "its result is read inside an If, Loop or Scan body"
    if len(readers) != 1:
        return f"its result has {len(readers)} readers"
    [reader] = readers
    if len(value.uses()) > 1:
        return f"the {reader.op_type} after it reads its result twice"
    addend = _addend(reader, value)
    if addend is not None and not same_shape(addend, value):
        return f"the addend of the {reader.op_type} after it is not known to have the output's shape"
    if is_op(reader, "Clip", "PRelu") and any(
        each and not constant_tensor(each) for each in reader.inputs[1:]
    ):
        return f"the {reader.op_type} after it has an operand that is not constant"
    return f"the {reader.op_type} after it does not fit the epilogue"


def _addend(node: ir.Node | None, value: ir.Value) -> ir.Value | None:
    if node is None or not is_op(node, "Add", "Sum") or len(node.inputs) != 2:
        return None
    return node.inputs[1] if node.inputs[0] is value else node.inputs[0]


def _take_addend(chain: Chain, role: str) -> None:
    # With one reader, the addend is neither this value nor computed from it.
    node = sole_reader(chain.result)
    addend = _addend(node, chain.result)
    if node is not None and addend is not None and same_shape(addend, chain.result):
        chain.extend([node], {role: addend}, **{role: True})


def _take_activation(chain: Chain) -> None:
    if match := match_activation(chain.result, chain.channels, chain.dtype):
        operands = {} if match.slope is None else {"slope": match.slope.astype(chain.problem.dtype)}
        chain.extend(match.nodes, operands, activation=match.name, parameters=match.parameters)


def _take_scale_and_shift(chain: Chain) -> None:
    run = affine_run(chain.result, chain.channels) if may_start_run(chain.result) else []
    if not run:
        return
    _, affine = run[-1]
    scale, shift = narrowed(affine.scale, chain.dtype), narrowed(affine.shift, chain.dtype)
    if scale is None or shift is None or vanishes(affine.scale, chain.dtype):
        return
    operands = {"scale": scale} if affine.scales else {}
    if affine.shifts or not operands:
        operands["shift"] = shift
    chain.extend((node for node, _ in run), operands, **dict.fromkeys(operands, True))
