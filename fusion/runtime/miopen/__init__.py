"""MIOpen in a session. A session that has no use for it imports no more than this."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, SupportsInt, runtime_checkable

from fusion.errors import UsageError
from fusion.miopen.portable.finder import find_rocm
from fusion.runtime.execute.engine import Engine
from fusion.runtime.execute.tuning import Tuner

if TYPE_CHECKING:
    from fusion.runtime.miopen.choice import MiopenConvolutions


@runtime_checkable
class HasStream(Protocol):
    """A device on whose queue another library can put work."""

    stream: SupportsInt

    def select(self) -> None: ...


def open_miopen(engine: Engine, tuner: Tuner, kernels: str, *, tune: bool) -> MiopenConvolutions | None:
    """None if a session with these `kernels` has no use for MIOpen, or cannot have it and need not."""
    device = engine.device
    if not (isinstance(device, HasStream) and device.target.is_amd):
        if kernels == "miopen":
            raise UsageError(f"MIOpen's kernels need an AMD GPU, and the device is {device.name}")
        return None
    if kernels == "hip" or (kernels == "all" and not find_rocm().miopen):
        return None
    from fusion.runtime.miopen.choice import MiopenConvolutions

    return MiopenConvolutions(engine, device, tuner, only_if_faster=kernels == "all", tune=tune)
