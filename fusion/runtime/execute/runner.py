"""Runs a prepared model partition by partition. Values pass between partitions through the host."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.errors import UsageError
from fusion.runtime.devices.protocol import Device
from fusion.runtime.execute.dlpack import Borrowed, DeviceArray
from fusion.runtime.execute.fallback import CpuProgram
from fusion.runtime.execute.program import Program
from fusion.runtime.execute.sharing import SharedDevice
from fusion.runtime.load.loader import Prepared
from fusion.runtime.load.lowering import Lowering
from fusion.runtime.load.partition import Partition

CLOSED = "the session is closed"


class Runner:
    """Made and closed in a turn of the device. `run` takes its own turns, and none for the CPU's work."""

    def __init__(
        self, prepared: Prepared, shared: SharedDevice, program_for: Callable[[Lowering], Program]
    ) -> None:
        self._shared, self._is_closed = shared, False
        graph = prepared.model.graph
        self._inputs = {str(value.name): value for value in graph.inputs}
        self._outputs = {str(value.name): value for value in graph.outputs}
        self._defaults = {
            value: value.const_value.numpy()
            for value in (*graph.inputs, *graph.outputs)
            if value.is_initializer() and value.const_value is not None
        }
        cpu_parts = sum(part.on_cpu for part, _ in prepared.parts)
        self.stages: list[tuple[Partition, Program | CpuProgram]] = [
            (
                part,
                CpuProgram(part, prepared.model, cpu_parts) if lowering is None else program_for(lowering),
            )
            for part, lowering in prepared.parts
        ]

    @property
    def programs(self) -> list[Program]:
        return [program for _, program in self.stages if isinstance(program, Program)]

    def known_values(self, feed: Mapping[str, Any]) -> dict[ir.Value, Any]:
        absent = dict.fromkeys(self._inputs.values())  # only optional inputs stay so
        return absent | self._defaults | {self._inputs[name]: each for name, each in feed.items()}

    def run(self, feed: Mapping[str, Any], names: Sequence[str], *, on_device: bool) -> tuple[list[Any], int]:
        """The outputs, and the launches that it took."""
        values, launches = self.known_values(feed), 0
        outputs = [self._outputs[name] for name in names]
        wanted = set(outputs)
        for part, program, read_later in self._schedule(wanted):
            given, needed = [values[value] for value in part.inputs], read_later | wanted
            if isinstance(program, CpuProgram):
                values.update(zip(part.outputs, program.run([*map(self._on_host, given)]), strict=True))
            else:
                left_on_device = wanted - read_later if on_device else set()
                launches += self._run_on_device(part, program, given, values, needed, left_on_device)
            values = {value: each for value, each in values.items() if value in needed}
        return [self._deliver(value, values[value], on_device=on_device) for value in outputs], launches

    def close(self) -> None:
        self._is_closed = True
        for program in self.programs:
            program.close()

    def _schedule(
        self, outputs: Collection[ir.Value]
    ) -> list[tuple[Partition, Program | CpuProgram, frozenset[ir.Value]]]:
        """The stages that `outputs` depend on, each with what those after it read of it or before it."""
        schedule, read_later = [], frozenset[ir.Value]()
        for part, program in reversed(self.stages):
            if any(value in read_later or value in outputs for value in part.outputs):
                schedule.append((part, program, read_later))
                read_later = read_later.difference(part.outputs).union(part.inputs)
        return schedule[::-1]

    def _run_on_device(
        self,
        part: Partition,
        program: Program,
        given: Sequence[Any],
        values: dict[ir.Value, Any],
        needed: Collection[ir.Value],
        left_on_device: Collection[ir.Value],
    ) -> int:
        """Adds the `needed` results to `values`, and returns the count of launches."""
        with self._turn() as device:
            plan = program.load_inputs(given)
            plan.replay()
            for value, tensor in zip(part.outputs, plan.trace.outputs, strict=True):
                if value in left_on_device:
                    values[value] = DeviceArray.copy_of(self._shared, plan.address_of(tensor), tensor)
                elif value in needed:
                    values[value] = plan.read(tensor)
            device.synchronize()
            return plan.launches

    def _on_host(self, each: Any) -> Any:
        if not isinstance(each, Borrowed):
            return each
        with self._turn() as device:
            return each.download(device)

    def _deliver(self, value: ir.Value, result: Any, *, on_device: bool) -> Any:
        result = self._on_host(result)
        if not isinstance(result, np.ndarray):
            return result
        if on_device and result.dtype.kind in "biuf":
            with self._turn():
                return DeviceArray.holding(self._shared, result)
        # An output may be an input or a weight itself, and the caller may write to it.
        return result.copy() if value.producer() is None else result

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Device]:
        """Another thread may have closed the session since the last one."""
        with self._shared.turn() as device:
            if self._is_closed:
                raise UsageError(CLOSED)
            yield device
