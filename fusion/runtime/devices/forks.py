"""A GPU's driver works only in the process that started it. In a forked child, its calls fail or hang."""

import os

from fusion.errors import DeviceError

ADVICE = (
    "this process was forked after its parent had used the GPU; "
    "load models after the fork, or start workers with spawn"
)
_started_in: set[int] = set()


def note_driver() -> None:
    _started_in.add(os.getpid())


def check_driver() -> None:
    if _started_in - {os.getpid()}:
        raise DeviceError(ADVICE)
