"""The largest models that we accept. docs/cli.md states the same numbers."""

from fusion.errors import ModelError

MAX_NODES = 1_000_000
"""In all graphs together, with each call of a function counted as its body."""
MAX_NESTING = 30
"""Of subgraphs and function calls. Protobuf's own parser stops a little deeper."""
MAX_MESSAGE_BYTES = 2**31 - 1
"""Protobuf's limit on one file. Weights beyond it go to a data file."""


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise ModelError(f"the model has more than {MAX_NODES:,} nodes, which is the limit")


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(f"subgraphs or functions nest more than {MAX_NESTING} deep, which is the limit")
