"""`InferenceSession`: a model, loaded on a device."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypedDict, Unpack

import onnx_ir as ir

from fusion.errors import ModelError, UsageError
from fusion.files.interop import to_ir
from fusion.graph.editing import label
from fusion.passes.inputs import separate_weights_from_inputs
from fusion.runtime.devices import open_device
from fusion.runtime.devices.protocol import Device
from fusion.runtime.execute import dlpack, fallback
from fusion.runtime.execute.engine import Engine
from fusion.runtime.execute.plan import Plan
from fusion.runtime.execute.program import Program
from fusion.runtime.execute.runner import CLOSED, Runner
from fusion.runtime.execute.self_check import SelfCheck
from fusion.runtime.execute.sharing import SharedDevice
from fusion.runtime.execute.tuning import Tuner
from fusion.runtime.load.loader import Assumptions, Loader, Prepared
from fusion.runtime.load.lowering import Lowering
from fusion.runtime.miopen import open_miopen
from fusion.runtime.options import FORBID_THE_CPU, PROVIDER, Options, options_by_provider
from fusion.runtime.signature import ModelMetadata, NodeArg, Signature
from fusion.support.cpu_sessions import is_set
from fusion.support.progress import Progress, silent

_USUAL = Assumptions()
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


class _OnnxRuntimeKeywords(TypedDict, total=False):
    disabled_optimizers: Iterable[str] | None
    enable_fallback: bool
    read_config_from_model: bool


class InferenceSession:
    """Runs a model on our kernels, with the interface of `onnxruntime.InferenceSession`.

    Any thread may call any method.

    Args:
        model: A path, bytes, ModelProto, ir.Model, graphsurgeon Graph or ONNXProgram, fused or not.
        sess_options: ONNX Runtime's, of which we read only whether it forbids the CPU. Or the device.
        providers, provider_options: ONNX Runtime's. Only our own provider's options count.
        device: `auto`, `hip[:N]`, `cuda[:N]`, `emulator[:CHIP]`, or a device object, which stays open.
        fp16: Convert to float16 as `fuse --fp16` does. Inputs and outputs keep their types.
        cpu_fallback: Whether nodes that have no kernel may run on ONNX Runtime's CPU provider.
        kernels: For the convolutions: `hip` (ours), `miopen`, or `all` for whichever tuning chose.
        tune: Time the candidates for each convolution at each new size, and keep the results on disk.
        skip: Names from `list_passes()`, such as to find whether a fusion is at fault.
        progress: Told of compiling and tuning.
        path_or_bytes: ONNX Runtime's name for `model`. Its other keywords are taken, and ignored.

    Raises:
        ModelError: The model is malformed, or needs the CPU and may not use it.
        DeviceError: The GPU or its compiler is absent or fails, or even our plain kernel is wrong on it.
    """

    def __init__(
        self,
        model: object = None,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, dict[str, Any]]] | None = None,
        provider_options: Sequence[dict[str, Any]] | None = None,
        *,
        device: str | Device | None = None,
        fp16: bool = False,
        cpu_fallback: bool = True,
        kernels: str = "all",
        tune: bool = False,
        skip: Collection[str] = (),
        progress: Progress = silent,
        path_or_bytes: object = None,
        **ignored: Unpack[_OnnxRuntimeKeywords],
    ) -> None:
        if unknown := ignored.keys() - _OnnxRuntimeKeywords.__annotations__.keys():
            raise TypeError(f"InferenceSession() got an unexpected keyword argument {min(unknown)!r}")
        if sess_options is not None and not hasattr(sess_options, "get_session_config_entry"):
            if device is not None:
                raise UsageError("the second argument must be SessionOptions when device= is given too")
            device, sess_options = sess_options, None
        options = Options("auto" if device is None else device, fp16, kernels, tune)
        options = options.updated(options_by_provider(providers, provider_options).get(PROVIDER, {}))
        source = to_ir(path_or_bytes if model is None else model)
        separate_weights_from_inputs(source)
        self._signature, self._metadata = Signature(source.graph), ModelMetadata.of(source)
        self._source: ir.Model | None = source
        """None once the session is closed."""
        self._cpu_fallback = cpu_fallback and not is_set(sess_options, FORBID_THE_CPU)
        self._tune = options.tune
        self._launches = 0
        self._cpu_nodes: dict[str, None] = {}
        self._runners: dict[Assumptions, Runner] = {}
        opened = open_device(options.device) if isinstance(options.device, str) else options.device
        self._shared = SharedDevice.of(opened, owned=isinstance(options.device, str))
        self._engine = Engine(opened, progress)
        skip = [skip] if isinstance(skip, str) else skip
        self._loader = Loader(opened.target, options.kernels, options.fp16, skip, progress)
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._engine.close)
        try:
            with self._shared.turn():
                self._release = self._shared.hold(self, self._cleanup.close)
                self._start(options.kernels)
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
        return [PROVIDER, *(["CPUExecutionProvider"] if self._cpu_nodes else [])]

    @property
    def stats(self) -> Stats:
        engine = self._engine
        return Stats(
            engine.compiles, self._launches, [*self._cpu_nodes], engine.device.name, engine.held_bytes
        )

    def close(self) -> None:
        """Releases the memory, as collecting the session would. Runs that are under way finish or fail."""
        if self._shared.is_lost:
            return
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
        self._runner(_USUAL)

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
        runner = Runner(prepared, self._shared, self._engine, self._program_for)
        self._cleanup.callback(runner.close)
        self._check.load(kernel for program in runner.programs for kernel in program.kernels())
        for program in runner.programs:
            program.plan_ahead()
        if prepared.refusals and not self._cpu_nodes:
            self._announce_fallback(prepared)
        self._cpu_nodes = self._cpu_nodes | dict.fromkeys(map(label, prepared.refusals))
        self._runners[assumptions] = runner
        return runner

    def _announce_fallback(self, prepared: Prepared) -> None:
        _log.warning("the CPU runs %s", fallback.summarize(prepared.refusals))

    def _program_for(self, lowering: Lowering) -> Program:
        return Program(lowering, self._engine, self._tuner, self._check, tune=self._tune, miopen=self._miopen)

    def _run(
        self, names: Iterable[str] | None, input_feed: Mapping[str, Any], *, on_device: bool
    ) -> list[Any]:
        chosen = self._signature.chosen_outputs(names)
        with self._shared.turn():
            runner, feed = self._admit(input_feed)
            if piece := (route := runner.route(chosen)).piece:
                results, self._launches = runner.run_piece(piece, feed, on_device=on_device)
                return results
        results, self._launches = runner.run(route, feed, on_device=on_device)
        return results

    def _admit(self, input_feed: Mapping[str, Any]) -> tuple[Runner, dict[str, Any]]:
        """In a turn: the checked inputs, and the load of the model that holds for them."""
        signature, device, feed = self._signature, self._shared.device, {}
        signature.check_names(input_feed)
        if self._source is None:
            raise UsageError(CLOSED)
        for name, given in input_feed.items():
            try:
                feed[name] = signature.checked(name, dlpack.borrow(given, device) or given)
            except UsageError as error:
                raise UsageError(f"input {name!r}: {error}") from error
        if not signature.allows_exceptions:
            return self._runners[_USUAL], feed
        overrides = any(each.name in feed for each in signature.overridable)
        return self._runner(Assumptions(not overrides, signature.symbols_agree(feed))), feed


def loaded_plan(session: InferenceSession, input_feed: Mapping[str, Any]) -> tuple[Engine, Plan] | None:
    """For benchmarks: the plan, with these inputs uploaded. None unless the model is one device partition."""
    with session._shared.turn():
        runner, feed = session._admit(input_feed)
        if len(runner.stages) != 1 or not runner.programs:
            return None
        [(part, _)], values = runner.stages, runner.known_values(feed)
        arrays = [values[each] for each in part.inputs]
        return session._engine, runner.programs[0].load_inputs(arrays)
