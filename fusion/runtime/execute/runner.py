"""Runs a prepared model partition by partition. Only what the host reads or makes crosses the bus."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fusion.errors import UsageError
from fusion.kernels.tensor import Tensor
from fusion.runtime.execute.device_array import DeviceArray
from fusion.runtime.execute.dlpack import Borrowed
from fusion.runtime.execute.engine import Buffer, Engine
from fusion.runtime.execute.fallback import CpuProgram
from fusion.runtime.execute.plan import Plan
from fusion.runtime.execute.program import Program
from fusion.runtime.execute.sharing import SharedDevice
from fusion.runtime.load.loader import Prepared
from fusion.runtime.load.lowering import Lowering
from fusion.runtime.load.partition import Partition

CLOSED = "the session is closed"
_MAX_ROUTES = 32


@dataclass(frozen=True)
class _Stage:
    """With what the stages after it read, of its results or of earlier values."""

    part: Partition
    program: Program | CpuProgram
    host_reads: frozenset[ir.Value]
    device_reads: frozenset[ir.Value]
    needed: frozenset[ir.Value]
    """Both, and the outputs that were asked for."""


class _OnePiece(NamedTuple):
    program: Program
    inputs: list[str]
    outputs: list[int]
    """Their places among the program's."""


@dataclass(frozen=True)
class Route:
    """How to get some outputs."""

    outputs: list[ir.Value]
    wanted: frozenset[ir.Value]
    stages: list[_Stage]
    piece: _OnePiece | None
    """If one program on the device makes them all from the caller's inputs."""


@dataclass
class _Run:
    values: dict[ir.Value, Any]
    wanted: Collection[ir.Value]
    delivers_on_device: bool
    lent: list[Buffer] = field(default_factory=list)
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
        absent = dict.fromkeys(self._inputs.values())  # only optional inputs stay so
        self._defaults = absent | {
            value: value.const_value.numpy()
            for value in (*graph.inputs, *graph.outputs)
            if value.is_initializer() and value.const_value is not None
        }
        self._routes: dict[tuple[str, ...], Route] = {}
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
        return self._defaults | {self._inputs[name]: each for name, each in feed.items()}

    def route(self, names: tuple[str, ...]) -> Route:
        return self._routes.get(names) or self._new_route(names)

    def run_piece(
        self, piece: _OnePiece, feed: Mapping[str, Any], *, on_device: bool
    ) -> tuple[list[Any], int]:
        """As `run`, in the caller's turn. Each microsecond here shows in the time of a small model."""
        plan = piece.program.start([feed[name] for name in piece.inputs])
        outputs = [plan.trace.outputs[index] for index in piece.outputs]
        results = [self._copy_of(each, plan) if on_device else plan.read(each) for each in outputs]
        self._engine.device.synchronize()
        return results, plan.launches

    def run(self, route: Route, feed: Mapping[str, Any], *, on_device: bool) -> tuple[list[Any], int]:
        """The outputs, and the launches that it took."""
        run = _Run(self.known_values(feed), route.wanted, on_device)
        try:
            for stage in route.stages:
                if isinstance(stage.program, CpuProgram):
                    given = [self._on_host(run.values[value]) for value in stage.part.inputs]
                    run.values.update(zip(stage.part.outputs, stage.program.run(given), strict=True))
                else:
                    self._run_on_device(stage, stage.program, run)
                run.values = {value: each for value, each in run.values.items() if value in stage.needed}
        finally:
            self._engine.take_back(run.lent)
        results = [self._deliver(each, run.values[each], on_device=on_device) for each in route.outputs]
        return results, run.launches

    def close(self) -> None:
        self._is_closed = True
        for program in self.programs:
            program.close()

    def _new_route(self, names: tuple[str, ...]) -> Route:
        """With the stages that these outputs depend on."""
        outputs = [self._outputs[name] for name in names]
        wanted = frozenset(outputs)
        stages, host_reads, device_reads = [], frozenset[ir.Value](), frozenset[ir.Value]()
        for part, program in reversed(self.stages):
            if not (needed := wanted | host_reads | device_reads).isdisjoint(part.outputs):
                stages.append(_Stage(part, program, host_reads, device_reads, needed))
                on_host = program.lowering.host_inputs if isinstance(program, Program) else set(part.inputs)
                host_reads = host_reads.difference(part.outputs).union(on_host)
                device_reads = device_reads.difference(part.outputs).union(set(part.inputs) - on_host)
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        route = self._routes[names] = Route(outputs, wanted, stages[::-1], _as_one_piece(stages, outputs))
        return route

    def _run_on_device(self, stage: _Stage, program: Program, run: _Run) -> None:
        part, on_host = stage.part, program.lowering.host_inputs
        given = [
            run.kept[value] if value in run.kept and value not in on_host else run.values[value]
            for value in part.inputs
        ]
        with self._shared.turn() as device:
            self._check_open()
            plan = program.start(given)
            for value, tensor in itertools.compress(
                zip(part.inputs, plan.trace.inputs, strict=True), plan.uploads
            ):
                if value in stage.device_reads and isinstance(run.values.get(value), np.ndarray):
                    self._keep(value, tensor, plan, run)
            for value, tensor in zip(part.outputs, plan.trace.outputs, strict=True):
                if value in stage.device_reads:
                    self._keep(value, tensor, plan, run)
                if value in stage.host_reads or (value in run.wanted and not run.delivers_on_device):
                    run.values[value] = plan.read(tensor)
                elif value in run.wanted:
                    run.values[value] = self._copy_of(tensor, plan)
            run.launches += plan.launches
            device.synchronize()

    def _copy_of(self, tensor: Tensor, plan: Plan) -> DeviceArray:
        result = DeviceArray(self._shared, self._engine.spares, tensor.shape, tensor.dtype)
        return result.copied_from(plan.address_of(tensor))

    def _keep(self, value: ir.Value, tensor: Tensor, plan: Plan, run: _Run) -> None:
        """The next partition will use the arena."""
        if value not in run.kept:
            address = self._engine.lend(nbytes := tensor.size * tensor.dtype.itemsize, run.lent)
            if nbytes:
                self._engine.device.copy(address, plan.address_of(tensor), nbytes)
            strides = Tensor.empty(tensor.shape, tensor.dtype).strides
            run.kept[value] = Borrowed(address, tensor.dtype, tensor.shape, strides, owner=None)

    def _on_host(self, each: Any) -> Any:
        if not isinstance(each, Borrowed):
            return each
        with self._shared.turn() as device:
            self._check_open()
            return each.download(device)

    def _deliver(self, value: ir.Value, result: Any, *, on_device: bool) -> Any:
        result = self._on_host(result)
        if not isinstance(result, np.ndarray):
            return result
        if on_device and result.dtype.kind in "biuf":
            with self._shared.turn():
                self._check_open()
                return DeviceArray(self._shared, self._engine.spares, result.shape, result.dtype).holding(
                    result
                )
        # An output may be an input or a weight itself, and the caller may write to it.
        return result.copy() if value.producer() is None else result

    def _check_open(self) -> None:
        """Another thread may have closed the session since the last turn."""
        if self._is_closed:
            raise UsageError(CLOSED)


def _as_one_piece(stages: Sequence[_Stage], outputs: Sequence[ir.Value]) -> _OnePiece | None:
    if len(stages) != 1 or not isinstance(program := stages[0].program, Program):
        return None
    part = stages[0].part
    places = {value: index for index, value in enumerate(part.outputs)}
    if any(each.is_initializer() for each in part.inputs) or not places.keys() >= set(outputs):
        return None
    return _OnePiece(program, [str(each.name) for each in part.inputs], [places[each] for each in outputs])
