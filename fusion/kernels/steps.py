"""A run at one input shape, as a list of steps over tensors that have no addresses yet."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fusion.kernels.arguments import tensors_of
from fusion.kernels.kernel import Launch
from fusion.kernels.tensor import Tensor

AddressOf: TypeAlias = Callable[[Tensor], int]


class LibraryCall(NamedTuple):
    """Work that another library queues on the device's stream. It stays out of recorded graphs."""

    label: str
    bind: Callable[[AddressOf], Callable[[], None]]
    """Given the tensors' addresses, returns the function that queues the work."""


class Step(NamedTuple):
    work: Launch | LibraryCall
    reads: list[Tensor]
    writes: list[Tensor]
    node: str = ""
    """The name of the node that it computes."""

    @staticmethod
    def of(launch: Launch, node: str = "") -> "Step":
        return Step(launch, *tensors_of(launch), node)


@dataclass(frozen=True)
class Trace:
    steps: list[Step]
    inputs: list[Tensor]
    """Contiguous, as the outputs are. Both stay intact for the whole run, so that it can be repeated."""
    outputs: list[Tensor]
