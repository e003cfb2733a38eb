"""`InferenceSession`: a model, loaded on a device."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from fusion import pipeline
from fusion.capability import CapabilityTable
from fusion.errors import ModelError
from fusion.interop import to_ir
from fusion.progress import Progress, silent
from fusion.runtime.devices import open_device
from fusion.runtime.devices.protocol import Device
from fusion.runtime.engine import Engine
from fusion.runtime.miopen import fuse_for_miopen, open_miopen
from fusion.runtime.plan import Plan
from fusion.runtime.program import Program
from fusion.runtime.survey import Survey
from fusion.runtime.tuning import Tuner


@dataclass(frozen=True)
class Stats:
    compiles: int
    """Kernels compiled so far; those found in the cache do not count."""
    launches: int
    """In the last run."""
    cpu_nodes: list[str]
    """The names of the nodes that run on the CPU."""
    device: str
    """What executes the rest: a GPU's product name, or the emulator."""


class InferenceSession:
    def __init__(
        self,
        model: object,
        device: str | Device = "auto",
        *,
        kernels: str = "all",
        tune: bool = False,
        progress: Progress = silent,
    ) -> None:
        self._owns_device = isinstance(device, str)
        self._engine = Engine(open_device(device) if isinstance(device, str) else device, progress)
        self._lock = threading.Lock()
        self._launches = 0
        target = self._engine.device.target
        tuner = Tuner(self._engine)
        self._miopen = open_miopen(self._engine, tuner, kernels, tune=tune)
        loaded = to_ir(model)
        if kernels == "miopen":
            fuse_for_miopen(loaded, target, progress)
        else:
            pipeline.run(loaded, CapabilityTable(target, kernels="hip"))
        self._graph = graph = loaded.graph
        survey = Survey(graph, graph.opset_imports[""])
        for node, reason in survey.refusals.items():
            raise ModelError(f"cannot run {node.op_type} node {node.name!r}: {reason}")
        lowering = survey.lower(list(graph), list(graph.inputs), list(graph.outputs), target)
        self._program = Program(lowering, self._engine, tuner, tune=tune, miopen=self._miopen)
        self._program.build()

    @property
    def stats(self) -> Stats:
        return Stats(self._engine.compiles, self._launches, [], self._engine.device.name)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, npt.ArrayLike]
    ) -> list[npt.NDArray[Any]]:
        arrays = [np.asarray(input_feed[value.name or ""]) for value in self._graph.inputs]
        with self._lock:
            plan = self._program.plan_for(arrays)
            results = plan.run(arrays)
            self._launches = len(plan.trace.steps)
        by_name = {value.name: result for value, result in zip(self._graph.outputs, results, strict=True)}
        return [by_name[name] for name in output_names] if output_names else results

    def _loaded_plan(self, input_feed: Mapping[str, npt.ArrayLike]) -> tuple[Engine, Plan]:
        """For benchmarks: the plan of a model that runs on the device alone, with these inputs uploaded."""
        arrays = [np.asarray(input_feed[value.name or ""]) for value in self._graph.inputs]
        plan = self._program.plan_for(arrays)
        plan.upload(arrays)
        return self._engine, plan

    def close(self) -> None:
        with self._lock:
            self._program.close()
            if self._miopen:
                self._miopen.close()
            self._engine.close()
            if self._owns_device:
                self._engine.device.close()
