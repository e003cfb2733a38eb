"""All that the runtime asks of a device. A caller may pass an object of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy.typing as npt

from fusion.kernels.kernel import Kernel
from fusion.runtime.compilers import Compiler
from fusion.targets import Target


@dataclass(frozen=True)
class Call:
    """A launch with its addresses filled in."""

    kernel: Kernel
    function: Any
    """What `Device.load` returned."""
    grid: tuple[int, int]
    arguments: bytes
    regions: tuple[tuple[int, int], ...]
    """The start and end of each buffer among the arguments."""


class Recording(Protocol):
    def replay(self) -> None: ...

    def close(self) -> None: ...


class Device(Protocol):
    """One ordered queue of work, used by one thread at a time. Failures raise `DeviceError`."""

    @property
    def name(self) -> str:
        """Says what really executes: the GPU's product name, or that it is emulated."""

    @property
    def target(self) -> Target: ...

    @property
    def compiler(self) -> Compiler: ...

    def load(self, kernel: Kernel, code: bytes) -> Any: ...

    def allocate(self, nbytes: int) -> int:
        """The address of `nbytes` (at least one), aligned to 256."""

    def free(self, address: int) -> None: ...

    def upload(self, address: int, array: npt.NDArray[Any]) -> None:
        """From a contiguous array, which the caller may change once this returns."""

    def download(self, array: npt.NDArray[Any], address: int) -> None:
        """Into a contiguous array, after the work that is queued."""

    def launch(self, call: Call) -> None: ...

    def record(self, calls: Sequence[Call]) -> Recording:
        """The calls as one graph, which is not run yet."""

    def time(self, enqueue: Callable[[], None]) -> float:
        """Milliseconds on the device for the work that `enqueue` queues."""

    def close(self) -> None: ...
