"""What a kind of fusion is. docs/architecture.md shows how to add one."""

import abc
import functools
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeGuard, TypeVar

import onnx_ir as ir

from fusion.algebra.problems import Problem
from fusion.graph.domains import OWN_DOMAIN, fused_kind
from fusion.graph.editing import is_op, walk
from fusion.graph.emitter import Emitter
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Kernel
from fusion.kernels.tensor import Tensor, Tensors
from fusion.runtime_rules import Runtime
from fusion.targets import Target


class Schedule(Protocol):
    """One way to run a problem. Tuning stores the winner by its text."""

    @property
    def kernel(self) -> Kernel: ...

    @property
    def cost(self) -> float:
        """An estimate, which ranks those of one problem."""


P = TypeVar("P", bound=Problem)
S = TypeVar("S", bound=Schedule)


@dataclass(frozen=True, eq=False)
class Operation(Generic[P]):
    """Nodes that one launch may compute."""

    problem: P
    operands: Mapping[str, ir.Value]
    """By their roles. One that is in no graph is a new constant. The host reads `shape0`, `shape1`..."""
    anchor: ir.Node
    """The node that was matched. The fused node takes its name."""
    nodes: tuple[ir.Node, ...]
    """In order, with the anchor. The last gives the result."""
    other_results: tuple[ir.Value, ...] = ()
    """Values of the earlier nodes that it gives too. No operand may depend on them."""
    passed_over: Mapping[ir.Value, ir.Value] = field(default_factory=dict)
    """Results of its nodes that reach it only through views, each with what those are to read instead."""


class Match(NamedTuple, Generic[P]):
    reason: str
    """Why the longest candidate goes no further, or why there is none."""
    candidates: Sequence[Operation[P]] = ()
    """Longest first."""
    alone: Operation[P] | None = None
    """The anchor as it stands."""
    protected: Sequence[ir.Node] = ()
    """Nodes that the kernel computes in float32 from one value, and whose result is no wider than that."""


@dataclass(frozen=True)
class Scope:
    """Where a match is sought."""

    model: ir.Model
    runtime: Runtime
    taken: dict[ir.Node, str] = field(default_factory=dict)
    """The nodes that no candidate gets, each with what has it."""
    layers: dict[ir.Node, Operation[Any] | None] = field(default_factory=dict)
    """The convolutions that have been read, since each kind of block looks at them all."""

    @functools.cached_property
    def _positions(self) -> dict[ir.Node | None, int]:
        return {node: index for index, node in enumerate(walk(self.model.graph))}

    def in_order(self, nodes: Iterable[ir.Node]) -> tuple[ir.Node, ...]:
        return tuple(sorted(set(nodes), key=self._positions.__getitem__))

    def precedes(self, value: ir.Value, node: ir.Node) -> bool:
        """Whether the value is there before the node runs, and so cannot depend on it."""
        source = value.producer()
        if source is not None and is_op(source, "Cast") and source.inputs[0] is not None:
            source = source.inputs[0].producer()  # Conversion puts a Cast just before its first reader.
        return self._positions.get(source, -1) < self._positions[node]

    def is_free(self, node: ir.Node | None, *op_types: str) -> TypeGuard[ir.Node]:
        """Whether it is one of these operators, and a candidate may have it."""
        return is_op(node, *op_types) and node not in self.taken


class Fusion(abc.ABC, Generic[P, S]):
    kind: ClassVar[str]
    reported_as: ClassVar[str | None] = None
    """The kind that the report gives, if another."""
    anchors: ClassVar[Collection[str]]
    """The standard operators that `match` is offered."""
    examples: ClassVar[Sequence[str]]
    """Graphs in ONNX's text, for the contract test. It makes constants of the inputs that are in capitals."""
    version: ClassVar[int | None] = None
    """Of the domain `fusion`, from which files hold this kind. None if only a session's copy does."""
    takes_fused_nodes: ClassVar[bool] = False
    """Whether its candidates hold nodes of a saved kind."""
    attribute_types: ClassVar[Mapping[str, ir.AttributeType]] = {}
    """Of a saved node's attributes, if some nodes of one function lack them."""

    def is_anchor(self, node: ir.Node) -> bool:
        """A saved node of this kind counts too."""
        if node.domain == "":
            return node.op_type in self.anchors
        return self.version is not None and fused_kind(node) == self.kind

    @abc.abstractmethod
    def match(self, node: ir.Node, scope: Scope) -> Match[P] | None:
        """None if there is nothing to report. It never edits, and may raise as `read` does."""

    def read(self, node: ir.Node) -> Operation[P]:
        """A saved node of this kind, or a standard one that the catalog of operators gives to it.

        A kind that has neither, as excite, is never asked.
        Raises `ModelError` if it is malformed, and `UnsupportedError` if too little is known of it.
        """
        raise TypeError(f"the kind {self.kind!r} is saved or in the catalog, so it must define `read`")

    def attributes(self, operation: Operation[P]) -> list[ir.Attr]:
        """Of the fused node: all that `read` and `reference` need besides its inputs."""
        return [each for name, each in operation.anchor.attributes.items() if name != "kind"]

    def inputs(self, operation: Operation[P]) -> Mapping[str, ir.Value | None]:
        """Of the fused node."""
        return operation.operands

    def operator(self, operation: Operation[P]) -> tuple[str, str]:
        """The saved node's domain and operator. In ours it names a function, so it must tell bodies apart."""
        attributes = map(ir.serde.serialize_attribute, self.attributes(operation))
        body = [*operation.operands, *(each.SerializeToString() for each in attributes)]
        return OWN_DOMAIN, f"{self.kind}_{operation.problem.dtype}_{zlib.crc32(repr(body).encode()):08x}"

    def version_for(self, operation: Operation[P]) -> int:
        """Of the domain, that a file with this node needs."""
        return self.version or 0

    def check(self, operation: Operation[P]) -> None:
        """Raises as `read` does, for a saved node that has a standard form and yet may not fit the kernel."""
        return

    def protected(self, node: ir.Node, scope: Scope) -> Sequence[ir.Node]:
        """Those among which conversion to float16 must put no Cast, whatever a Pow or an Exp may give."""
        return match.protected if (match := self.match(node, scope)) else ()

    @abc.abstractmethod
    def reference(self, emitter: Emitter, operation: Operation[P]) -> Sequence[ir.Value]:
        """Its results, from standard operators."""

    @abc.abstractmethod
    def schedules(self, problem: P, target: Target, among: Iterable[S] = ()) -> Iterable[S]:
        """The ways to run it; with `among`, only those that need no other kernel than these do.

        While sizes are open, one for each kernel to build. Raises `UnsupportedError` if there is none.
        """

    def samples(self, problem: P) -> Iterable[Problem]:
        """The static problems for which an open one's kernels are picked. With these, layers share some."""
        return ()

    def why_apart(self, problem: P, target: Target) -> str | None:
        """Why its kernel is not worth having on this chip, if it is not. Not asked again for each size."""
        return None

    def helpers(self, operation: Operation[P]) -> Iterable[Kernel]:
        """What `emit` may launch to lay out the operands, other than copies."""
        return ()

    @abc.abstractmethod
    def emit(self, builder: Builder, problem: P, schedule: S, tensors: Tensors) -> Sequence[Tensor]:
        """One launch for a sized problem, after any changes of layout. Returns its results."""


AnyFusion = Fusion[Any, Any]
