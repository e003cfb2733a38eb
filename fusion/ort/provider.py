"""The provider of one session of ONNX Runtime's: it claims nodes, loads them, and says how that went."""

import contextlib
import ctypes
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import onnx
import onnx_ir as ir

from fusion.ort import log
from fusion.ort.c_api import Struct, api, word
from fusion.ort.callbacks import DO_NOTHING, callback, is_interrupted
from fusion.ort.claims import FOREIGN, claim
from fusion.ort.excerpt import Excerpt
from fusion.ort.piece import Piece
from fusion.runtime.execute.fallback import examples_of
from fusion.runtime.options import Options
from fusion.support.text import counted

_watched: ContextVar[list["Provider"]] = ContextVar("watched")
_providers: dict[int, "Provider"] = {}
_pieces: dict[int, tuple["Provider", Piece, Struct]] = {}
"""Each by the address of its struct, until ONNX Runtime releases the provider."""


class Provider:
    def __init__(self, name: str, get_name: int, options: Options, *, may_use_cpu: bool) -> None:
        self._name, self._options, self._may_use_cpu = name, options, may_use_cpu
        self.struct = Struct("OrtEp", GetName=get_name, **_PROVIDER_CALLS)
        self.pieces: dict[int, Piece] = {}
        self.title = log.UNNAMED
        self._left: list[tuple[onnx.NodeProto, str]] = []
        self._has_reported = False
        _providers[self.struct.address] = self
        _watched.get([]).append(self)

    @property
    def is_of_use(self) -> bool:
        return any(each.session for each in self.pieces.values())

    def claim(self, graph: int, support: int) -> None:
        """It is asked about each body first, and more than once if the model has functions."""
        if is_interrupted():
            return
        claims = claim(graph)
        if path := api.text("Graph_GetModelPath", graph):
            self.title = Path(path).name
        for group in claims.groups:
            nodes = (ctypes.c_size_t * len(group))(*group)
            api.call("EpGraphSupportInfo_AddNodesToFuse", support, nodes, len(nodes), None)
        if not api.get("Graph_GetParentNode", graph):
            self._left = [(node, reason) for node, reason in claims.left if node.domain != self._name]
            if not (claims.groups or self.pieces or any(reason == FOREIGN for _, reason in self._left)):
                self.report()

    def compile(self, graph: int, fused_node: int) -> int:
        excerpt = Excerpt.read(graph, fused_node)
        piece = Piece(excerpt, self._options, self._warn_of_run, may_use_cpu=self._may_use_cpu)
        if not is_interrupted():
            piece.load()
        struct = Struct("OrtNodeComputeInfo", **_PIECE_CALLS)
        self.pieces[struct.address], _pieces[struct.address] = piece, (self, piece, struct)
        return struct.address

    def report(self) -> None:
        """The session's one line."""
        if self._has_reported or is_interrupted():
            return
        self._has_reported = True
        pieces = self.pieces.values()
        sessions = [each.session for each in pieces if each.session]
        failed = [(node, it.failure) for it in pieces if it.failure for node in it.excerpt.proto.graph.node]
        on_cpu = {_stand_in(node): reason for node, reason in failed + self._left}
        on_cpu |= {node: reason for each in sessions for node, reason in each.refusals.items()}
        if sessions:
            line = f"runs on {sessions[0].stats.device}, with {counted(len(on_cpu), 'node')} on the CPU"
            log.tell(
                self.title, f"{line}: {examples_of(on_cpu)}" if on_cpu else line, is_warning=bool(on_cpu)
            )
        elif failed:
            log.passed_over(self.title, failed[0][1])
        else:
            log.passed_over(self.title, f"we leave {examples_of(on_cpu)}" if on_cpu else "it has no nodes")

    def _warn_of_run(self, cause: str) -> None:
        log.tell(self.title, f"had to run on the CPU: {cause}", is_warning=True)


@contextlib.contextmanager
def watching() -> Iterator[list[Provider]]:
    """The providers of the sessions that this thread opens meanwhile."""
    providers: list[Provider] = []
    token = _watched.set(providers)
    try:
        yield providers
    finally:
        _watched.reset(token)


def release(address: int) -> None:
    if provider := _providers.get(address):
        for each, piece in provider.pieces.items():
            piece.close()
            _pieces.pop(each, None)
        del _providers[address]


def _stand_in(node: onnx.NodeProto) -> ir.Node:
    return ir.Node(node.domain, node.op_type, [], name=node.name or next(iter(node.output), None))


def _get_capability(address: int, graph: int, support: int) -> None:
    _providers[address].claim(graph, support)


def _compile(address: int, graphs: int, fused_nodes: int, count: int, infos: int, _contexts: int) -> None:
    for index in range(count):
        graph, fused_node = word(graphs, index).value, word(fused_nodes, index).value
        word(infos, index).value = _providers[address].compile(graph, fused_node)


def _create_state(address: int, _context: int, state: int) -> None:
    """The first call after all is compiled."""
    word(state).value = 0
    _pieces[address][0].report()


def _compute(address: int, _state: int, context: int) -> None:
    _pieces[address][1].compute(context)


_PROVIDER_CALLS = {
    "GetCapability": callback(_get_capability),
    "Compile": callback(_compile),
    "ReleaseNodeComputeInfos": DO_NOTHING,
}
_PIECE_CALLS = {
    "CreateState": callback(_create_state),
    "Compute": callback(_compute),
    "ReleaseState": DO_NOTHING,
}
