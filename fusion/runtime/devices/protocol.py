"""All that the runtime asks of a device. A caller may pass an object of their own."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy.typing as npt

from fusion.kernels.kernel import Kernel
from fusion.runtime.compilers import Compiler
from fusion.targets import Target


class Memory(enum.IntEnum):
    """DLPack's device types."""

    HOST = 1
    CUDA = 2
    ROCM = 10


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
    after: tuple[int, ...] | None = None
    """In a recording, the places of the earlier calls that it waits for. None is the one before it."""


class Milestone(NamedTuple):
    """Of an upload. They are reached in order."""

    nbytes: int
    enqueue: Callable[[], None]
    """Queues work that needs no more than so many of the array's first bytes."""


class Recording(Protocol):
    def replay(self) -> None: ...

    def close(self) -> None: ...


@dataclass
class Launches:
    """A `Recording` without a graph."""

    launch: Callable[[Call], None]
    calls: Sequence[Call]

    def replay(self) -> None:
        for call in self.calls:
            self.launch(call)

    def close(self) -> None:
        self.calls = ()


class Device(Protocol):
    """One ordered queue of work, used by one thread at a time. Failures raise `DeviceError`.

    These members are optional, and only make it faster:

    - `least_overlap: float`: `record` honours `Call.after`. Calls get branches if that takes this share
      of them off the longest path.
    - `synchronize_all()`: waits for every queue of the GPU, so that a result's memory can serve again.
    - `wait_for_stream(stream: int)`: later work waits for what another library has queued on that stream.
    - `upload_in_slices(address, array, milestones: Sequence[Milestone])`: as `upload`, but beside the work
      that the milestones queue. It must be a member of the device's class.
    """

    @property
    def name(self) -> str:
        """Says what really executes: the GPU's product name, or that it is emulated."""

    @property
    def target(self) -> Target: ...

    @property
    def compiler(self) -> Compiler: ...

    @property
    def location(self) -> tuple[Memory, int]:
        """Whose memory its addresses point into, and the GPU's index."""

    def stream_handle(self) -> int | None:
        """The queue, as DLPack names it to the owner of a tensor that this thread is about to read."""

    def load(self, kernel: Kernel, code: bytes) -> Any: ...

    def allocate(self, nbytes: int) -> int:
        """The address of `nbytes` (at least one), aligned to 256."""

    def free(self, address: int) -> None: ...

    def upload(self, address: int, array: npt.NDArray[Any]) -> None:
        """From a contiguous array, which the caller may change once this returns."""

    def download(self, array: npt.NDArray[Any], address: int) -> None:
        """Into a contiguous array, after the work that is queued."""

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        """Queues a copy within the device."""

    def synchronize(self) -> None:
        """Waits for the work that is queued."""

    def launch(self, call: Call) -> None: ...

    def record(self, calls: Sequence[Call]) -> Recording:
        """The calls as one graph, which is not run yet."""

    def time(self, enqueue: Callable[[], None]) -> float:
        """Milliseconds on the device for the work that `enqueue` queues."""

    def close(self) -> None: ...
