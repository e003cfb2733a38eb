"""How slow work tells its caller where it stands. The library itself prints nothing."""

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with what is being done, the steps finished and the steps in all."""


def silent(_task: str, _done: int, _total: int) -> None:
    """The `Progress` of a caller who does not watch."""
