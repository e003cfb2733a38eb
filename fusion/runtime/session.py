"""`InferenceSession`: a model, loaded on a device."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import onnx_ir as ir

from fusion.errors import ModelError, UsageError
from fusion.files.interop import to_ir
from fusion.graph.editing import label
from fusion.passes.inputs import separate_weights_from_inputs
from fusion.runtime.devices import CHOICES, open_device
from fusion.runtime.devices.protocol import Device
from fusion.runtime.execute import dlpack, fallback
from fusion.runtime.execute.engine import Engine
from fusion.runtime.execute.plan import Plan
from fusion.runtime.execute.program import Program
from fusion.runtime.execute.runner import CLOSED, Runner
from fusion.runtime.execute.self_check import SelfCheck
from fusion.runtime.execute.sharing import SharedDevice
from fusion.runtime.execute.tuning import Tuner
from fusion.runtime.load.loader import Assumptions, Loader
from fusion.runtime.load.lowering import Lowering
from fusion.runtime.miopen import open_miopen
from fusion.runtime.signature import ModelMetadata, NodeArg, Signature
from fusion.support.progress import Progress, silent

_log = logging.getLogger(__name__)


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
    device_bytes: int
    """Of weights and working memory that the session holds now."""


class InferenceSession:
    """Runs a model on our kernels, with the interface of `onnxruntime.InferenceSession`.

    Any thread may call any method.

    Args:
        model: A path, bytes, ModelProto, ir.Model, graphsurgeon Graph or ONNXProgram, fused or not.
        device: `auto`, `hip[:N]`, `cuda[:N]`, `emulator[:CHIP]`, or a device object, which stays open.
        cpu_fallback: Whether nodes that have no kernel may run on ONNX Runtime's CPU provider.
        kernels: For the convolutions: `hip` (ours), `miopen`, or `all` for whichever tuning chose.
        tune: Time the candidates for each convolution at each new size, and keep the results on disk.
        skip: Names from `list_passes()`, such as to find whether a fusion is at fault.
        progress: Told of compiling and tuning.

    Raises:
        ModelError: The model is malformed, or needs the CPU and may not use it.
        DeviceError: The GPU or its compiler is absent or fails, or even our plain kernel is wrong on it.
    """

    def __init__(
        self,
        model: object,
        device: str | Device = "auto",
        *,
        cpu_fallback: bool = True,
        kernels: str = "all",
        tune: bool = False,
        skip: Collection[str] = (),
        progress: Progress = silent,
    ) -> None:
        if not isinstance(device, str) and not hasattr(device, "compiler"):
            raise UsageError(f"the device must be {CHOICES}, not {type(device).__name__}")
        source = to_ir(model)
        separate_weights_from_inputs(source)
        self._signature, self._metadata = Signature(source.graph), ModelMetadata.of(source)
        self._source: ir.Model | None = source
        """None once the session is closed."""
        self._cpu_fallback, self._tune = cpu_fallback, tune
        self._launches = 0
        self._cpu_nodes: dict[str, None] = {}
        self._runners: dict[Assumptions, Runner] = {}
        opened = open_device(device) if isinstance(device, str) else device
        self._shared = SharedDevice.of(opened, owned=isinstance(device, str))
        self._engine = Engine(opened, progress)
        self._loader = Loader(opened.target, kernels, [skip] if isinstance(skip, str) else skip, progress)
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._engine.close)
        try:
            with self._shared.turn():
                self._release = self._shared.hold(self, self._cleanup.close)
                self._start(kernels)
        except BaseException:
            self.close()
            raise

    def run(
        self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """The named outputs, or all for None, as NumPy arrays. An input may be a DLPack tensor on the GPU.

        `run_options` is accepted for ONNX Runtime's callers, and ignored.

        Raises:
            UsageError: An input is wrong. The session stays usable, as it does when memory runs out.
            DeviceError: The GPU is out of memory, or failed.
        """
        return self._run(output_names, input_feed, on_device=False)

    def run_on_device(self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """As `run`, but tensors of numbers stay on the GPU, as objects that `torch.from_dlpack` takes."""
        return self._run(output_names, input_feed, on_device=True)

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._signature.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._signature.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return copy.deepcopy(self._signature.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._metadata)

    def get_providers(self) -> list[str]:
        return ["FusionExecutionProvider", *(["CPUExecutionProvider"] if self._cpu_nodes else [])]

    @property
    def stats(self) -> Stats:
        engine = self._engine
        return Stats(
            engine.compiles, self._launches, [*self._cpu_nodes], engine.device.name, engine.held_bytes
        )

    def close(self) -> None:
        """Releases the memory, as collecting the session would. Runs that are under way finish or fail."""
        with self._shared.turn():
            self._source = None
            self._runners.clear()
            self._release()
        with self._shared.turn():  # in case another thread took the release upon itself
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, kernels: str) -> None:
        self._tuner, self._check = Tuner(self._engine), SelfCheck(self._engine)
        self._miopen = open_miopen(self._engine, self._tuner, kernels, tune=self._tune)
        if self._miopen:
            self._cleanup.callback(self._miopen.close)
        self._runner(Assumptions())

    def _runner(self, assumptions: Assumptions) -> Runner:
        if assumptions in self._runners:
            return self._runners[assumptions]
        assert self._source is not None
        # The passes work in place, so they get a copy if a later run may need the original.
        model = to_ir(self._source) if self._signature.allows_exceptions else self._source
        prepared = self._loader.prepare(model, assumptions)
        if prepared.refusals and not self._cpu_fallback:
            raise ModelError(
                f"the CPU is forbidden, and no kernel runs {fallback.summarize(prepared.refusals)}"
            )
        runner = Runner(prepared, self._shared, self._program_for)
        self._cleanup.callback(runner.close)
        self._check.load(kernel for program in runner.programs for kernel in program.kernels())
        for program in runner.programs:
            program.plan_ahead()
        if prepared.refusals and not self._cpu_nodes:
            _log.warning("the CPU runs %s", fallback.summarize(prepared.refusals))
        self._cpu_nodes = self._cpu_nodes | dict.fromkeys(map(label, prepared.refusals))
        self._runners[assumptions] = runner
        return runner

    def _program_for(self, lowering: Lowering) -> Program:
        return Program(lowering, self._engine, self._tuner, self._check, tune=self._tune, miopen=self._miopen)

    def _run(
        self, names: Iterable[str] | None, input_feed: Mapping[str, Any], *, on_device: bool
    ) -> list[Any]:
        chosen = self._signature.chosen_outputs(names)
        runner, feed = self._admit(input_feed)
        results, self._launches = runner.run(feed, chosen, on_device=on_device)
        return results

    def _admit(self, input_feed: Mapping[str, Any]) -> tuple[Runner, dict[str, Any]]:
        """The checked inputs, and the load of the model that holds for them."""
        signature, feed = self._signature, {}
        signature.check_names(input_feed)
        with self._shared.turn() as device:
            if self._source is None:
                raise UsageError(CLOSED)
            for name, given in input_feed.items():
                try:
                    tensor = dlpack.borrow(given, device) if dlpack.is_on_a_gpu(given) else given
                    feed[name] = signature.checked(name, tensor)
                except UsageError as error:
                    raise UsageError(f"input {name!r}: {error}") from error
            overrides = any(each.name in feed for each in signature.overridable)
            return self._runner(Assumptions(not overrides, signature.symbols_agree(feed))), feed


def loaded_plan(session: InferenceSession, input_feed: Mapping[str, Any]) -> tuple[Engine, Plan] | None:
    """For benchmarks: the plan, with these inputs uploaded. None unless the model is one device partition."""
    runner, feed = session._admit(input_feed)
    if len(runner.stages) != 1 or not runner.programs:
        return None
    [(part, _)], values = runner.stages, runner.known_values(feed)
    with session._shared.turn():
        arrays = [values[each] for each in part.inputs]
        return session._engine, runner.programs[0].load_inputs(arrays, with_steps=True)
