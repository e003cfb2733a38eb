"""Runs a prepared model partition by partition. Only what the host reads or makes crosses the bus."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.errors import UsageError
from fusion.kernels.tensor import Tensor
from fusion.runtime.devices.protocol import Device
from fusion.runtime.execute.dlpack import Borrowed, DeviceArray
from fusion.runtime.execute.engine import Engine
from fusion.runtime.execute.fallback import CpuProgram
from fusion.runtime.execute.program import Program
from fusion.runtime.execute.sharing import SharedDevice
from fusion.runtime.load.loader import Prepared
from fusion.runtime.load.lowering import Lowering
from fusion.runtime.load.partition import Partition

CLOSED = "the session is closed"


@dataclass(frozen=True)
class _Stage:
    """With what the stages after it read, of its results or of earlier values."""

    part: Partition
    program: Program | CpuProgram
    host_reads: frozenset[ir.Value]
    device_reads: frozenset[ir.Value]


@dataclass
class _Run:
    values: dict[ir.Value, Any]
    wanted: Collection[ir.Value]
    delivers_on_device: bool
    lend: Callable[[int], int]
    kept: dict[ir.Value, Borrowed] = field(default_factory=dict)
    """On the device, for a later partition there."""
    launches: int = 0


class Runner:
    """Made and closed in a turn of the device. `run` takes its own turns, and none for the CPU's work."""

    def __init__(
        self,
        prepared: Prepared,
        shared: SharedDevice,
        engine: Engine,
        program_for: Callable[[Lowering], Program],
    ) -> None:
        self._shared, self._engine, self._is_closed = shared, engine, False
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
        outputs = [self._outputs[name] for name in names]
        with self._engine.lending() as lend:
            run = _Run(self.known_values(feed), set(outputs), on_device, lend)
            for stage in self._schedule(run.wanted):
                if isinstance(stage.program, CpuProgram):
                    given = [self._on_host(run.values[value]) for value in stage.part.inputs]
                    run.values.update(zip(stage.part.outputs, stage.program.run(given), strict=True))
                else:
                    self._run_on_device(stage, stage.program, run)
                needed = stage.host_reads.union(stage.device_reads, run.wanted)
                run.values = {value: each for value, each in run.values.items() if value in needed}
        return [self._deliver(each, run.values[each], on_device=on_device) for each in outputs], run.launches

    def close(self) -> None:
        self._is_closed = True
        for program in self.programs:
            program.close()

    def _schedule(self, outputs: Collection[ir.Value]) -> list[_Stage]:
        """The stages that `outputs` depend on."""
        schedule, host_reads, device_reads = [], frozenset[ir.Value](), frozenset[ir.Value]()
        for part, program in reversed(self.stages):
            if any(each in host_reads or each in device_reads or each in outputs for each in part.outputs):
                schedule.append(_Stage(part, program, host_reads, device_reads))
                on_host = program.lowering.host_inputs if isinstance(program, Program) else set(part.inputs)
                host_reads = host_reads.difference(part.outputs).union(on_host)
                device_reads = device_reads.difference(part.outputs).union(set(part.inputs) - on_host)
        return schedule[::-1]

    def _run_on_device(self, stage: _Stage, program: Program, run: _Run) -> None:
        def keep(value: ir.Value, tensor: Tensor) -> None:
            """The next partition will use the arena."""
            if value in stage.device_reads and value not in run.kept:
                address = run.lend(nbytes := tensor.size * tensor.dtype.itemsize)
                if nbytes:
                    device.copy(address, plan.address_of(tensor), nbytes)
                strides = Tensor.empty(tensor.shape, tensor.dtype).strides
                run.kept[value] = Borrowed(address, tensor.dtype, tensor.shape, strides, capsule=None)

        part, on_host = stage.part, program.lowering.host_inputs
        given = [
            run.kept[value] if value in run.kept and value not in on_host else run.values[value]
            for value in part.inputs
        ]
        with self._turn() as device:
            plan = program.load_inputs(given)
            for value, tensor in itertools.compress(
                zip(part.inputs, plan.trace.inputs, strict=True), plan.uploads
            ):
                if isinstance(run.values.get(value), np.ndarray):
                    keep(value, tensor)
            plan.replay()
            for value, tensor in zip(part.outputs, plan.trace.outputs, strict=True):
                keep(value, tensor)
                if value in stage.host_reads or (value in run.wanted and not run.delivers_on_device):
                    run.values[value] = plan.read(tensor)
                elif value in run.wanted:
                    run.values[value] = DeviceArray.copy_of(self._shared, plan.address_of(tensor), tensor)
            device.synchronize()
            run.launches += plan.launches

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
