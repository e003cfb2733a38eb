"""A trace with its memory planned and its launches recorded, ready to replay."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import numpy.typing as npt

from fusion.kernels.arguments import pack
from fusion.kernels.kernel import Launch
from fusion.kernels.steps import LibraryCall, Step, Trace
from fusion.kernels.tensor import Storage, Tensor
from fusion.runtime.devices.protocol import Call, Milestone, Recording
from fusion.runtime.execute.dlpack import Borrowed
from fusion.runtime.execute.engine import Engine
from fusion.runtime.execute.memory_plan import plan_memory
from fusion.runtime.execute.ordering import order_steps
from fusion.runtime.execute.slicing import sliced
from fusion.runtime.load.misfits import check_sizes


class Plan:
    """Plans share their engine's arena: one's tensors last until another is used."""

    def __init__(self, trace: Trace, engine: Engine, sliced_input: int | None = None) -> None:
        """`sliced_input` is the place of one that the device is to upload in slices."""
        check_sizes(trace)
        self.launches = len(trace.steps)
        """One that is cut into slices counts once."""
        self._head = None
        if sliced_input is not None:
            trace, self._head = sliced(trace, sliced_input, engine.device.target)
        self.trace, self._engine = trace, engine
        self._after, finished = order_steps(trace.steps, engine.device)
        self._memory = plan_memory(trace, finished)
        read = {tensor.storage for step in trace.steps for tensor in step.reads}
        read.update(tensor.storage for tensor in trace.outputs)
        self.uploads = [
            bool(each.size) and not each.is_constant and each.storage in read for each in trace.inputs
        ]
        """For each input, whether its elements go to the device. One that is only measured stays."""
        self._constants: set[Storage] = set()
        """Their memory on the device lasts as long as they do."""
        engine.load(step.work.kernel for step in trace.steps if isinstance(step.work, Launch))
        self._recorded_at: tuple[int, int] | None = None
        self._recordings: list[Recording] = []
        self._queue: list[Callable[[], None]] = []
        self._destinations: list[tuple[int, Tensor, int]] = []
        """Of each upload: the input's place, its tensor, and its address as recorded."""

    def address_of(self, tensor: Tensor) -> int:
        storage, engine = tensor.storage, self._engine
        if storage.contents is not None:
            self._constants.add(storage)
            start = engine.constant_address(storage)
        else:
            buffer = engine.counters if storage.is_counters else engine.arena
            start = buffer.address + self._memory.offsets[storage]
        return start + tensor.offset * tensor.dtype.itemsize

    def prepare(self) -> None:
        """Makes room in the arena, and records the steps unless they are recorded for its address."""
        engine = self._engine
        if self.is_recorded:
            return
        engine.reserve_arena(self._memory.arena_bytes)
        engine.demands[self] = self._memory.arena_bytes
        engine.counters.reserve(self._memory.counter_bytes)
        if self.is_recorded:  # The arena has come back to the same address.
            return
        assert self.has_steps
        self._forget_recordings()
        first = 0
        for steps in self._stretches():
            if isinstance(steps[0].work, Launch):
                calls = [self._call(index, first) for index in range(first, first + len(steps))]
                self._recordings.append(engine.device.record(calls))
                self._queue.append(self._recordings[-1].replay)
            else:
                self._queue += [
                    step.work.bind(self.address_of) for step in steps if isinstance(step.work, LibraryCall)
                ]
            first += len(steps)
        inputs = itertools.compress(enumerate(self.trace.inputs), self.uploads)
        self._destinations = [(index, tensor, self.address_of(tensor)) for index, tensor in inputs]
        self._recorded_at = (engine.arena.address, engine.counters.address)

    @property
    def has_steps(self) -> bool:
        return len(self.trace.steps) >= self.launches

    def shed_steps(self) -> None:
        """Keeps only what replaying needs. The plan then lasts until the arena moves."""
        self.trace, self._after = replace(self.trace, steps=[]), ()
        ends = {tensor.storage for tensor in self.trace.inputs + self.trace.outputs if not tensor.is_constant}
        self._memory = replace(
            self._memory, offsets={storage: self._memory.offsets[storage] for storage in ends}
        )

    @property
    def is_recorded(self) -> bool:
        arena, counters = self._engine.arena, self._engine.counters
        has_room = arena.nbytes >= self._memory.arena_bytes and counters.nbytes >= self._memory.counter_bytes
        return has_room and self._recorded_at == (arena.address, counters.address)

    def upload(self, arrays: Sequence[npt.NDArray[Any] | Borrowed], but: int | None = None) -> None:
        self.prepare()
        for index, tensor, address in self._destinations:
            if isinstance(array := arrays[index], Borrowed):
                array.copy_to(self._engine, tensor, address)
            elif index != but:
                self._engine.device.upload(address, np.ascontiguousarray(array))

    def start(self, arrays: Sequence[npt.NDArray[Any] | Borrowed]) -> None:
        """Uploads the inputs, and queues the steps."""
        if (head := self._head) is None:
            self.upload(arrays)
            self.replay()
            return
        self.upload(arrays, but=head.input)
        address, array = self.address_of(self.trace.inputs[head.input]), arrays[head.input]
        milestones = [*map(Milestone, head.ends, self._queue)]
        cast(Any, self._engine.device).upload_in_slices(address, np.ascontiguousarray(array), milestones)
        for enqueue in self._queue[len(milestones) :]:
            enqueue()

    def replay(self) -> None:
        for enqueue in self._queue:
            enqueue()

    def download(self) -> list[npt.NDArray[Any]]:
        return [self.read(tensor) for tensor in self.trace.outputs]

    def read(self, output: Tensor) -> npt.NDArray[Any]:
        if output.is_constant:
            return output.numpy().copy()
        array = np.empty(output.shape, output.dtype)
        if output.size:
            self._engine.device.download(array, self.address_of(output))
        return array

    def run(self, arrays: Sequence[npt.NDArray[Any]]) -> list[npt.NDArray[Any]]:
        self.start(arrays)
        return self.download()

    def close(self) -> None:
        self._engine.demands.pop(self, None)
        self._forget_recordings()

    def _stretches(self) -> Iterator[list[Step]]:
        """Each slice of the head; and of the rest, our launches apart from a library's calls."""
        steps, done = self.trace.steps, 0
        if head := self._head:
            done = head.steps * (len(head.ends) - 1)
            yield from (steps[at : at + head.steps] for at in range(0, done, head.steps))
        for _, group in itertools.groupby(steps[done:], lambda step: isinstance(step.work, Launch)):
            yield list(group)

    def _forget_recordings(self) -> None:
        self._recorded_at, self._queue = None, []
        while self._recordings:
            self._recordings.pop().close()

    def _call(self, index: int, first: int) -> Call:
        """For a recording that starts at the step `first`. The stream orders it after the earlier ones."""
        step = self.trace.steps[index]
        launch = step.work
        assert isinstance(launch, Launch)
        starts = [(self.address_of(tensor), tensor) for tensor in step.reads + step.writes]
        regions = tuple((start, start + tensor.span * tensor.dtype.itemsize) for start, tensor in starts)
        function = self._engine.functions[launch.kernel]
        after = tuple(each - first for each in self._after[index] if each >= first)
        return Call(launch.kernel, function, launch.grid, pack(launch, self.address_of), regions, after)
