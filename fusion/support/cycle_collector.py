"""Keeping Python's cycle collector from scanning what it cannot free."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_PER_COLLECTION = 200_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """For work that makes many objects that stay alive throughout: a large graph, or the steps of a run."""
    thresholds = gc.get_threshold()
    if not 0 < thresholds[0] < _OBJECTS_PER_COLLECTION:
        yield
        return
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
