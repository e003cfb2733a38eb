"""Products that share an input, as one: queries, keys and values; or a gate and its partner."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.algebra.epilogue import CHANNEL_OPERANDS, Epilogue
from fusion.errors import FusionError
from fusion.fusions.activations import match_activation
from fusion.fusions.matmul_nodes import Product, match_product, through_reshape
from fusion.fusions.protocol import Operation, Scope
from fusion.graph.affine import Channels
from fusion.graph.contents import numbers_of
from fusion.graph.editing import Array, constant_tensor, is_op, loose_constant, sole_reader
from fusion.graph.evaluation import read_slices
from fusion.graph.reading import known_dims
from fusion.graph.sizes import dims_of, identical_shape
from fusion.graph.wiring import readings

MAX_PARTS = 4
"""All their results are alive together."""
_MAX_READERS = 64
"""Of an input whose products are joined. Each looks at all the others."""
_ALIGNMENT = 8
"""Of a part's columns, so that those who read it can do so in vectors."""


def joined(node: ir.Node, scope: Scope) -> Product | None:
    """The launch that `node` shares with other products, or in which it is both a gate and its partner."""
    if (own := _longest(node, scope)) is None:
        return None
    family = [each for reader in _family(own.operands["x"], scope) if (each := _longest(reader, scope))]
    if gate := _gated(own, family, scope):
        return gate
    alike = [each for each in family if _kinship(each) == _kinship(own) and _may_join(each, family, scope)]
    for start in range(0, len(alike), MAX_PARTS):
        parts = alike[start : start + MAX_PARTS]
        if any(each.anchor is node for each in parts):
            if not _may_differ_in_input(parts, scope):
                parts = [each for each in parts if each.operands["x"] is own.operands["x"]]
            return _side_by_side(parts, node, scope) if len(parts) > 1 else None
    return None


def _longest(node: ir.Node, scope: Scope) -> Product | None:
    """What it would be by itself, if that is of one input and constants."""
    with contextlib.suppress(FusionError, TypeError):
        match = match_product(node)
        free = (
            each
            for each in (*match.candidates, match.alone)
            if each and scope.taken.keys().isdisjoint(each.nodes)
        )
        own = next(free, None)
        if (
            own is None
            or own.problem.is_batched
            or own.problem.transposes[0]
            or own.problem.epilogue.is_weighted
        ):
            return None
        others = [value for role, value in own.operands.items() if role != "x"]
        is_plain = {*own.operands} <= {"x", "weights", "shape0", *CHANNEL_OPERANDS}
        is_of_matrices = min(len(known_dims(each)) for each in node.inputs[:2]) > 1
        if (
            is_plain
            and is_of_matrices
            and all(each.graph is None or constant_tensor(each) for each in others)
        ):
            return own
    return None


def _family(x: ir.Value, scope: Scope) -> tuple[ir.Node, ...]:
    """The products that read x. DETR adds positions for its queries and keys, so a sum is family too."""
    inputs = [x, *(each for each in _relatives(x) if _products_of(each))][:2]
    return scope.in_order(node for each in inputs for node in _products_of(each))


def _products_of(x: ir.Value) -> list[ir.Node]:
    uses = readings(x) if len(readings(x)) <= _MAX_READERS else ()
    return [
        node for node, index in uses if index == 0 and is_op(node, "MatMul", "Gemm") and node.graph is x.graph
    ]


def _relatives(x: ir.Value) -> Iterator[ir.Value]:
    """Its terms if it is a sum, and the sums that it is a term of; whatever Casts lie between."""

    def source(value: ir.Value) -> ir.Value:
        cast = value.producer()
        return cast.inputs[0] or value if cast and is_op(cast, "Cast") else value

    def copies(value: ir.Value) -> list[ir.Value]:
        return [value, *(each.outputs[0] for each in value.consumers()[:_MAX_READERS] if is_op(each, "Cast"))]

    if (add := source(x).producer()) and is_op(add, "Add"):
        yield from (each for term in filter(None, add.inputs) for each in copies(source(term)))
    for term in copies(source(x)):
        sums = (each.outputs[0] for each in term.consumers()[:_MAX_READERS] if is_op(each, "Add"))
        yield from (each for total in sums for each in copies(total))


def _kinship(product: Product) -> tuple[Any, ...]:
    problem = product.problem
    return problem.dtype, problem.right[0], problem.epilogue.activation, problem.epilogue.parameters


def _may_join(product: Product, family: Sequence[Product], scope: Scope) -> bool:
    is_aligned = _columns(product) % _ALIGNMENT == 0
    return is_aligned and not product.problem.reshape and not _gated(product, family, scope)


def _may_differ_in_input(parts: Sequence[Product], scope: Scope) -> bool:
    """Both inputs must be there before any part, and the parts are then a convolution's groups."""
    lefts = [each.problem.left for each in parts]
    # Lengths that are unknown in either are presumed to broadcast, as they do in the sum.
    is_alike = (
        len({(len(left), left[-1], _columns(each)) for left, each in zip(lefts, parts, strict=True)}) == 1
    )
    return is_alike and all(scope.precedes(each.operands["x"], parts[0].anchor) for each in parts)


def _columns(product: Product) -> int:
    return product.problem.right[-1] or 0


def _result(product: Product) -> ir.Value:
    return product.nodes[-1].outputs[0]


def _side_by_side(parts: Sequence[Product], anchor: ir.Node, scope: Scope) -> Product:
    x = parts[0].operands["x"]
    others = [each for each in parts if each.operands["x"] is not x]
    parts = [*(each for each in parts if each not in others), *others]
    roles = [role for role in CHANNEL_OPERANDS if any(role in each.operands for each in parts)]
    steps: dict[str, Any] = {role: True for role in roles if role != "slope"}
    one = _stacked(parts, replace(parts[0].problem.epilogue, **steps), np.concatenate)
    lefts = zip(*(each.problem.left for each in parts), strict=True)
    left = tuple(None if None in column else max(column) for column in lefts)
    problem = replace(one.problem, left=left, parts=tuple(map(_columns, parts)), other_parts=len(others))
    operands = {**one.operands, "other_x": others[0].operands["x"]} if others else one.operands
    nodes = tuple(node for each in (*parts[1:], parts[0]) for node in each.nodes)
    return Operation(problem, operands, anchor, nodes, tuple(map(_result, parts[1:])))


def _stacked(
    parts: Sequence[Product], epilogue: Epilogue, arrange: Callable[[list[Array]], Array]
) -> Product:
    """`arrange` makes each operand of the parts' own, which have the columns as their first axis."""
    first, columns = parts[0], sum(map(_columns, parts))
    dtype, depth = np.dtype(first.problem.dtype), first.problem.right[0] or 0

    def weights_of(part: Product) -> Array:
        tensor = part.operands["weights"].const_value
        assert tensor is not None
        return tensor.numpy() if part.problem.transposes[1] else tensor.numpy().T

    def operand_of(part: Product, role: str) -> Array:
        tensor = part.operands[role].const_value if role in part.operands else None
        return np.full(
            _columns(part), role == "scale" if tensor is None else tensor.numpy().reshape(-1), dtype
        )

    def weights() -> ir.TensorProtocol:
        arrays = [*map(weights_of, unread)]
        unread.clear()
        return ir.Tensor(np.ascontiguousarray(arrange(arrays)))

    # Only a session reads them. It does so once, and then holds the parts' own no longer.
    unread = list(parts)
    lazy = ir.LazyTensor(weights, ir.DataType.from_numpy(dtype), ir.Shape((columns, depth)), cache=True)
    operands = {"x": first.operands["x"], "weights": loose_constant(lazy)}
    operands |= {
        role: loose_constant(arrange([operand_of(it, role) for it in parts])) for role in epilogue.operands
    }
    operands |= {role: value for role, value in first.operands.items() if role == "shape0"}
    problem = replace(first.problem, right=(depth, columns), transposes=(False, True), epilogue=epilogue)
    return replace(first, problem=problem, operands=operands)


def _gated(own: Product, family: Sequence[Product], scope: Scope) -> Product | None:
    """activation(x a) * (x b)"""
    own = own if is_op(sole_reader(_result(own)), "Mul") else through_reshape(own) or own
    if not scope.is_free(product := sole_reader(_result(own)), "Mul"):
        return _gated_by_halves(own, scope)
    for other in family:
        other = other if sole_reader(_result(other)) is product else through_reshape(other) or other
        is_partner = other.anchor is not own.anchor and sole_reader(_result(other)) is product
        if is_partner and other.operands["x"] is own.operands["x"]:
            gate, partner = sorted((own, other), key=lambda it: it.problem.epilogue.activation is None)
            epilogue = replace(gate.problem.epilogue, bias=any("bias" in it.operands for it in (own, other)))
            is_plain = set(epilogue.operands) <= {"bias"} and set(partner.problem.epilogue.steps) <= {"bias"}
            if is_plain and identical_shape(_result(own), _result(other)):
                one = _stacked([gate, partner], replace(epilogue, is_gated=True), _interleaved)
                return replace(one, anchor=own.anchor, nodes=(*gate.nodes, *partner.nodes, product))
    return None


def _gated_by_halves(own: Product, scope: Scope) -> Product | None:
    """One product gives both."""
    if set(own.problem.epilogue.steps) - {"bias"} or (halves := _halves(_result(own), _columns(own))) is None:
        return None
    channels = Channels(_columns(own) // 2, len(known_dims(halves[0])), axis=-1)
    for index, half in enumerate(halves):
        found = match_activation(half, channels, half.dtype or ir.DataType.FLOAT)
        if found is None or found.slope is not None:
            continue
        product = sole_reader(found.nodes[-1].outputs[0])
        cuts = dict.fromkeys(filter(None, (each.producer() for each in halves)))
        if product and is_op(product, "Mul") and sole_reader(halves[1 - index]) is product:
            nodes = (*own.nodes, *cuts, *found.nodes, product)
            activation: dict[str, Any] = {"activation": found.name, "parameters": found.parameters}
            epilogue = replace(own.problem.epilogue, **activation, is_gated=True)
            one = _stacked([own], epilogue, functools.partial(_halves_interleaved, index))
            return replace(one, nodes=nodes) if scope.taken.keys().isdisjoint(nodes) else None
    return None


def _halves(whole: ir.Value, columns: int) -> list[ir.Value] | None:
    """Along the last axis, if they are all that is read of it."""
    readers, dims = whole.consumers(), dims_of(whole) or ()
    if whole.is_graph_output() or columns % 2 or any(each.graph is not whole.graph for each in readers):
        return None
    halves = [value for each in readers[:3] for value in each.outputs]
    if len(halves) != 2 or any(dims_of(each) != (*dims[:-1], columns // 2) for each in halves):
        return None
    if is_op(readers[0], "Split"):
        return halves
    starts = {
        _taken_by(each, len(dims), columns): each.outputs[0] for each in readers if is_op(each, "Slice")
    }
    spans = range(columns // 2), range(columns // 2, columns)
    return [starts[each] for each in spans] if starts.keys() == set(spans) else None


def _taken_by(node: ir.Node, rank: int, columns: int) -> range | None:
    """The columns of a Slice whose result has a known shape, if it cuts no other axis."""
    spans = {axis % rank: span for axis, span in read_slices(node, *map(numbers_of, node.inputs[1:])).items()}
    return range(columns)[spans[rank - 1]] if spans.keys() == {rank - 1} else None


def _interleaved(pair: Sequence[Array]) -> Array:
    return np.stack(pair, axis=1).reshape(-1, *pair[0].shape[1:])


def _halves_interleaved(gate: int, whole: Sequence[Array]) -> Array:
    halves = np.split(whole[0], 2)
    return _interleaved([halves[gate], halves[1 - gate]])
