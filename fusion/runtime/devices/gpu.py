"""The host code of a real GPU. HIP mirrors CUDA's driver call for call, so both share it."""

import abc
import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy.typing as npt

from fusion.errors import DeviceError
from fusion.kernels.kernel import Kernel
from fusion.runtime.compilers import compiler_for
from fusion.runtime.devices import forks
from fusion.runtime.devices.protocol import Call, Memory, Milestone, Recording
from fusion.runtime.devices.staging import Staging
from fusion.targets import Target

_NON_BLOCKING_STREAM = 1
_UNTIMED_EVENT = 2
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2


class _Arguments:
    """A launch's `extra`, at `address`: a tagged list that points at the packed arguments and their size."""

    def __init__(self, packed: bytes, end: int) -> None:
        self._parts = ctypes.create_string_buffer(packed, len(packed)), ctypes.c_size_t(len(packed))
        buffer, size = map(ctypes.addressof, self._parts)
        self._list = (ctypes.c_void_p * 5)(_BUFFER_POINTER, buffer, _BUFFER_SIZE, size, end)
        self.address = ctypes.addressof(self._list)


class Gpu(abc.ABC):
    """A `Device`. Calls are named as in HIP, without the prefix."""

    end_of_launch_options: int
    location: tuple[Memory, int]
    count: int
    """Of the GPUs that its driver has."""

    def __init__(self, name: str, target: Target) -> None:
        forks.note_driver()
        self.name, self.target = name, target
        self.compiler = compiler_for(target)
        self._functions: dict[bytes, Any] = {}
        self._bound = functools.cache(self._function)
        self._is_closed = False
        with contextlib.ExitStack() as self._cleanup:
            self.stream = self.new_stream()
            self._events = [self._own("EventCreateWithFlags", "EventDestroy", 0) for _ in range(2)]
            self._handover = self._own("EventCreateWithFlags", "EventDestroy", _UNTIMED_EVENT)
            self._staging = Staging(self)
            self._cleanup = self._cleanup.pop_all()

    @abc.abstractmethod
    def _function(self, name: str) -> Callable[..., tuple[Any, ...]]:
        """The binding's function, which returns its status and then its results."""

    @abc.abstractmethod
    def select(self) -> None:
        """Make this the calling thread's current GPU."""

    @abc.abstractmethod
    def _add_node(self, graph: Any, after: Sequence[Any], call: Call, extra: int) -> Any:
        """Adds a kernel node, which copies its arguments. The vendors' structs for this differ."""

    def call(self, name: str, *arguments: Any) -> Any:
        if self._is_closed:
            raise DeviceError(f"{self.name} is closed")
        self.select()
        return checked(self._bound(name), *arguments)

    def new_stream(self) -> Any:
        return self._own("StreamCreateWithFlags", "StreamDestroy", _NON_BLOCKING_STREAM)

    def follow(self, stream: Any) -> None:
        """Later work waits for what that stream has queued."""
        self.call("EventRecord", self._handover, stream)
        self.call("StreamWaitEvent", self.stream, self._handover, 0)

    def _own(self, create: str, destroy: str, *arguments: Any) -> Any:
        handle = self.call(create, *arguments)
        self._cleanup.callback(self.call, destroy, handle)
        return handle

    def load(self, kernel: Kernel, code: bytes) -> Any:
        # Sessions share what is loaded. The key also keeps the image, which HIP may go on reading.
        if code not in self._functions:
            module = self._own("ModuleLoadData", "ModuleUnload", code)
            self._functions[code] = self.call("ModuleGetFunction", module, kernel.name.encode())
        return self._functions[code]

    def stream_handle(self) -> int:
        self.select()
        return int(self.stream)

    def wait_for_stream(self, stream: int) -> None:
        try:
            self.call("StreamQuery", stream)
        except DeviceError:  # It has work left.
            self.follow(stream)

    def synchronize_all(self) -> None:
        self.call("DeviceSynchronize")

    def allocate(self, nbytes: int) -> int:
        return int(self.call("Malloc", nbytes))

    def free(self, address: int) -> None:
        try:
            self.synchronize()
        finally:
            self.call("Free", address)

    def upload(self, address: int, array: npt.NDArray[Any]) -> None:
        self._staging.upload(address, array)

    def upload_in_slices(
        self, address: int, array: npt.NDArray[Any], milestones: Sequence[Milestone]
    ) -> None:
        self._staging.upload_in_slices(address, array, milestones)

    def download(self, array: npt.NDArray[Any], address: int) -> None:
        self._staging.download(array, address)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        self.call("MemcpyDtoDAsync", destination, source, nbytes, self.stream)

    def synchronize(self) -> None:
        self._staging.wait()

    def dynamic_lds(self, kernel: Kernel) -> int:
        """The LDS that a launch must ask for, beyond what the code object declares."""
        return 0

    def launch(self, call: Call) -> None:
        arguments = _Arguments(call.arguments, self.end_of_launch_options)
        shape = (*call.grid, 1, call.kernel.threads, 1, 1, self.dynamic_lds(call.kernel))
        self.call("ModuleLaunchKernel", call.function, *shape, self.stream, None, arguments.address)

    def record(self, calls: Sequence[Call]) -> Recording:
        """Node by node. Any thread's synchronous call would spoil a capture, and on ROCm its stream too."""
        with contextlib.ExitStack() as cleanup:
            graph = self.call("GraphCreate", 0)
            cleanup.callback(self.call, "GraphDestroy", graph)
            nodes: list[Any] = []
            for call in calls:
                after = nodes[-1:] if call.after is None else [nodes[each] for each in call.after]
                arguments = _Arguments(call.arguments, self.end_of_launch_options)
                nodes.append(self._add_node(graph, after, call, arguments.address))
            executable = self.call("GraphInstantiateWithFlags", graph, 0)
            cleanup.callback(self.call, "GraphExecDestroy", executable)
            return Graph(self, executable, cleanup.pop_all())

    def time(self, enqueue: Callable[[], None]) -> float:
        start, stop = self._events
        self.call("EventRecord", start, self.stream)
        enqueue()
        self.call("EventRecord", stop, self.stream)
        self.call("EventSynchronize", stop)
        return float(self.call("EventElapsedTime", start, stop))

    def close(self) -> None:
        try:
            with self._cleanup:
                self._staging.close()
        finally:
            self._is_closed = True


class Graph:
    def __init__(self, gpu: Gpu, executable: Any, cleanup: contextlib.ExitStack) -> None:
        self._gpu, self._executable, self._cleanup = gpu, executable, cleanup

    def replay(self) -> None:
        self._gpu.call("GraphLaunch", self._executable, self._gpu.stream)

    def close(self) -> None:
        with self._cleanup:
            self._gpu.synchronize()


def checked(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """The first result of a driver call that succeeded."""
    results = function(*arguments)
    if status := results[0]:
        is_full = "OUTOFMEMORY" in status.name.upper().replace("_", "")
        cause = "the GPU is out of memory" if is_full else "it failed"
        raise DeviceError(f"{function.__name__}: {cause} ({status.name})")
    return results[1] if len(results) > 1 else None
