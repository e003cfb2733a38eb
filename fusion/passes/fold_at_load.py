"""Do once, as a session loads, the work on constants that files keep. ONNX Runtime's CPU does it.

A result of known shape is computed only when it is read. So to learn where nodes run costs no weights.
"""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir

from fusion.errors import ModelError
from fusion.files import limits
from fusion.files.cutout import Cutout
from fusion.graph import wiring
from fusion.graph.domains import MICROSOFT_DOMAIN, OWN_DOMAIN
from fusion.graph.editing import Array, add_initializer, label, remove, walk
from fusion.graph.evaluation import NUMPY_TYPES
from fusion.graph.host import host_nodes
from fusion.graph.parts import Part, is_weight, part_of, reads, with_sources
from fusion.graph.quantizers import keeps_levels
from fusion.graph.sizes import dims_of, static
from fusion.passes.inference.onnx_inference import ML_DOMAIN
from fusion.passes.simplify.dead_code import remove_dead_code
from fusion.passes.simplify.duplicates import RANDOM_OPERATORS
from fusion.passes.unfuse.nonstandard import is_call
from fusion.support import cpu_sessions

_KNOWN_DOMAINS = ("", ML_DOMAIN, MICROSOFT_DOMAIN, OWN_DOMAIN)
_RANDOM = frozenset(
    {*RANDOM_OPERATORS, "Dropout", "BiasDropout", "BitmaskBiasDropout", "BitmaskDropout", "Sampling"}
)
_SMALL_BYTES = 1 << 16
"""Work on no more is done at once. If it fails, its nodes can then stay as they are."""
_PATIENCE_SECONDS = 10
"""For what is done at once, since a Loop may never end."""


def fold_at_load(model: ir.Model) -> bool:
    """Needs inferred shapes."""
    return fold(model, constant_work(model))


def constant_work(model: ir.Model) -> list[ir.Node]:
    """What each run would do again. The host's arithmetic is done once as it is, and its views are free."""
    nodes = constant_nodes(model)
    on_host = host_nodes(model.graph) if nodes else ()
    return [node for node in nodes if node not in on_host and not keeps_levels(node)]


def constant_nodes(model: ir.Model) -> list[ir.Node]:
    """Those of the main graph that give the same in every run."""
    found: dict[ir.Node | None, ir.Node] = {}
    for node in model.graph:
        if all(is_weight(value) or value.producer() in found for value in reads(node)) and all(
            each.domain in _KNOWN_DOMAINS and each.op_type not in _RANDOM and not is_call(each, model)
            for each in walk([node])
        ):
            found[node] = node
    return list(found.values())


def fold(model: ir.Model, nodes: Sequence[ir.Node]) -> bool:
    """Make weights of the results of these `constant_nodes`, as far as ONNX Runtime can compute them."""
    if not nodes or not cpu_sessions.is_installed():
        return False
    chosen, wanted = _foldable(with_sources(nodes, lambda _: True))
    folded = [_replace(part_of(group, wanted), model) for group in _connected(chosen)]
    if any(folded):
        remove_dead_code(model)
    return any(folded)


def _foldable(nodes: Sequence[ir.Node]) -> tuple[list[ir.Node], set[ir.Value]]:
    """Without those that would leave what no weight can be, such as a sequence; and what the rest leave."""
    chosen, inside, wanted = [], set[ir.Node](), set[ir.Value]()
    for node in reversed(nodes):
        leaving = [
            value
            for value in node.outputs
            if value.is_graph_output() or not inside.issuperset(value.consumers())
        ]
        if all(isinstance(value.type, ir.TensorType) and value.dtype in NUMPY_TYPES for value in leaving):
            chosen.append(node)
            inside.update(walk([node]))
            wanted.update(leaving)
    return chosen[::-1], wanted


def _connected(nodes: Sequence[ir.Node]) -> Iterator[list[ir.Node]]:
    """Each group is computed apart, so that one result costs only its own weights."""
    places = {node: index for index, node in enumerate(nodes)}
    neighbours = defaultdict[ir.Node, list[ir.Node]](list)
    for node in nodes:
        for value in reads(node):
            if (source := value.producer()) is not None and source in places:
                neighbours[node].append(source)
                neighbours[source].append(node)
    seen = set[ir.Node]()
    for first in nodes:
        group, pending = [], [first]
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                group.append(node)
                pending += neighbours[node]
        if group:
            yield sorted(group, key=places.__getitem__)


def _replace(part: Part, model: ir.Model) -> bool:
    if part.inputs or not part.outputs:  # It follows a node that stays, or is dead.
        return False
    try:
        results = _results(part, Cutout(part, model))
    except ModelError:  # The session says so, if these nodes can run nowhere.
        return False
    for value, tensor in zip(part.outputs, results, strict=True):
        weight = add_initializer(model.graph, value.name, tensor)
        wiring.redirect(value, weight)
        wiring.replace_output(value, weight)
    for node in part.nodes:
        remove(node)
    return True


def _results(part: Part, cutout: Cutout) -> list[ir.TensorProtocol]:
    subject = f"{part.nodes[-1].op_type} {label(part.nodes[-1])!r}"
    largest = max(_known_bytes(value for node in part.nodes for value in node.outputs), default=0)
    if largest > limits.MAX_MESSAGE_BYTES:
        raise ModelError(f"{subject} takes over 2 GiB")
    known = [
        (value.dtype, shape)
        for value in part.outputs
        if value.dtype is not None and (shape := static(dims_of(value))) is not None
    ]
    if len(known) < len(part.outputs) or largest + cutout.weight_bytes <= _SMALL_BYTES:
        return [ir.Tensor(each) for each in _compute(cutout, subject, _PATIENCE_SECONDS)]
    cutout.check_size()
    if refusal := cpu_sessions.refusal(cutout.without_weights()):
        raise ModelError(refusal)
    compute = functools.cache(lambda: _compute(cutout, subject, threading.TIMEOUT_MAX))
    return [_deferred(compute, index, subject, *each) for index, each in enumerate(known)]


def _known_bytes(values: Iterable[ir.Value]) -> Iterator[int]:
    for value in values:
        if value.dtype in NUMPY_TYPES and (shape := static(dims_of(value))) is not None:
            yield math.prod(shape) * value.dtype.numpy().itemsize


def _deferred(
    compute: Callable[[], list[Array]], index: int, subject: str, dtype: ir.DataType, shape: tuple[int, ...]
) -> ir.TensorProtocol:
    def result() -> ir.TensorProtocol:
        if (array := compute()[index]).shape != shape:
            raise ModelError(f"{subject} gives the shape {list(array.shape)}, and should give {list(shape)}")
        return ir.Tensor(array)

    return ir.LazyTensor(result, dtype, ir.Shape(shape))


def _compute(cutout: Cutout, subject: str, seconds: float) -> list[Array]:
    content = cutout.with_weights()
    try:
        return cpu_sessions.run_once(content, seconds)
    except Exception as error:
        raise ModelError(f"{subject} fails on its constants: {cpu_sessions.gist(error)}") from error
