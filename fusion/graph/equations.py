"""The equation of an Einsum, with a label for each axis of each tensor."""

import re
import string
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from fusion.errors import ModelError, UnsupportedError
from fusion.graph.reading import known_dims

Labels: TypeAlias = tuple[str, ...]
"""Letters. The axes under an ellipsis are numbered, from the last, as they broadcast."""

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Equation(NamedTuple):
    operands: tuple[Labels, ...]
    result: Labels

    @property
    def labels(self) -> Labels:
        """The result's, and then those that are summed."""
        return tuple(dict.fromkeys(sum(self.operands, self.result)))

    @property
    def is_view(self) -> bool:
        """Whether it only transposes its one operand, or takes diagonals."""
        return len(self.operands) == 1 and self.labels == self.result

    def __str__(self) -> str:
        letters = dict(zip(self.labels, string.ascii_letters, strict=False))
        *operands, result = (
            "".join(map(letters.__getitem__, each)) for each in (*self.operands, self.result)
        )
        return f"{','.join(operands)}->{result}"


def read_equation(node: ir.Node, ranks: Sequence[int] = ()) -> Equation:
    """For operands of these ranks, or of those that were inferred."""
    text = node.attributes.get_string("equation", "")
    ranks = ranks or [len(known_dims(each)) for each in node.inputs]
    left, arrow, right = text.replace(" ", "").partition("->")
    terms = [_split(term, text) for term in left.split(",")]
    spares = [rank - len(before + after) for rank, (before, _, after) in zip(ranks, terms, strict=False)]
    if len(terms) != len(ranks) or any(
        spare < 0 or (spare and not dots) for spare, (_, dots, _) in zip(spares, terms, strict=True)
    ):
        raise ModelError(f"its equation {text!r} does not fit operands of ranks {list(ranks)}")
    if not arrow:
        right = "..." + "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    if max(spares) and "..." not in right:
        raise UnsupportedError("it sums the axes under its ellipsis")
    operands, result = tuple(map(_labels, terms, spares)), _labels(_split(right, text), max(spares))
    if len(set(result)) < len(result) or not set(result) <= set(sum(operands, ())):
        raise ModelError(f"the result of its equation {text!r} has a label twice, or one that no operand has")
    return Equation(operands, result)


def _split(term: str, equation: str) -> Sequence[str]:
    """What stands before its ellipsis, that, and what follows."""
    if (parts := _TERM.fullmatch(term)) is None:
        raise ModelError(f"its equation {equation!r} is malformed")
    return parts.groups("")


def _labels(parts: Sequence[str], spare: int) -> Labels:
    before, _, after = parts
    return (*before, *map(str, reversed(range(spare))), *after)
