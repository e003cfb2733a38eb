"""A group of nodes that is ours: loaded on the GPU, and run on the CPU whenever that fails."""

import ctypes
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir

from fusion.files.interop import HandedOver
from fusion.files.saving import to_bytes
from fusion.ort.c_api import FAIL, OrtError, api
from fusion.ort.callbacks import describe, raise_if_from_signal
from fusion.ort.excerpt import Excerpt
from fusion.ort.products import restore_products
from fusion.runtime.load.loader import Prepared
from fusion.runtime.options import Options
from fusion.runtime.session import InferenceSession
from fusion.support.cpu_sessions import gist, open_on_cpu
from fusion.support.extras import require

Feed = Mapping[str, npt.NDArray[Any]]


class QuietSession(InferenceSession):
    """Leaves it to the provider's one line to say what the CPU runs."""

    refusals: Mapping[ir.Node, str] = {}

    def abandon(self) -> None:
        """Unlike `close` it never waits, since a collection may bring it about in this thread's turn."""
        self._release()

    def _announce_fallback(self, prepared: Prepared) -> None:
        self.refusals = prepared.refusals


class Piece:
    """Any thread may run it."""

    def __init__(
        self, excerpt: Excerpt, options: Options, warn: Callable[[str], None], *, may_use_cpu: bool
    ) -> None:
        self.excerpt, self._options, self._warn, self._may_use_cpu = excerpt, options, warn, may_use_cpu
        self.session: QuietSession | None = None
        self.failure: str | None = None
        """Why it has no session."""
        graph = excerpt.proto.graph
        self._types = {each.name: _dtype(each) for each in graph.input}
        self._result_types = [_dtype(each) for each in graph.output]
        self._defaults = [each for each in excerpt.weights if not each.is_constant and each.place is not None]
        self._all_inputs = {**excerpt.inputs, **{each.heading.name: each.place for each in self._defaults}}
        self._runner: Piece | None = None
        """This piece, or another if the first run was handed other constants."""
        self._on_cpu: Any = None
        self._warned_of: set[type] = set()

    def load(self) -> None:
        model = self.excerpt.model()  # If even this fails, so would the CPU.
        try:
            restore_products(model)
            self.session = QuietSession(
                HandedOver(model), cpu_fallback=self._may_use_cpu, **vars(self._options)
            )
        except Exception as error:
            raise_if_from_signal(error)
            if not self._may_use_cpu:
                raise
            self.failure = describe(error)

    def compute(self, context: int) -> None:
        runner = self._runner or self._settle_constants(context)
        results = runner._run(self._read_feed(context))
        for index, (result, dtype) in enumerate(zip(results, self._result_types, strict=True)):
            shape = (ctypes.c_int64 * result.ndim)(*result.shape)
            value = api.get("KernelContext_GetOutput", context, index, shape, result.ndim)
            np.copyto(np.ndarray(result.shape, dtype, api.memory(value)), result, casting="no")

    def close(self) -> None:
        runner, self._runner = self._runner, None
        for piece in (self, runner):
            if piece and piece.session:
                piece.session.abandon()

    def _settle_constants(self, context: int) -> "Piece":
        runner = self
        if (excerpt := self.excerpt.with_constants_of(context)) is not self.excerpt:
            runner = Piece(excerpt, self._options, self._warn, may_use_cpu=self._may_use_cpu)
            if self.session:
                self.session.close()
                runner.load()
            if runner.failure:
                self._warn(runner.failure)
        self._runner = runner
        return runner

    def _read_feed(self, context: int) -> Feed:
        """The inputs are not copied."""
        is_overridden = any(each.is_overridden(context) for each in self._defaults)
        feed = {}
        for name, place in (self._all_inputs if is_overridden else self.excerpt.inputs).items():
            value = api.get("KernelContext_GetInput", context, place)
            feed[name] = np.ndarray(api.layout(value)[1], self._types[name], api.memory(value))
        return feed

    def _run(self, feed: Feed) -> list[Any]:
        if self.session is None:
            return self._run_on_cpu(feed)
        try:
            return self.session.run(None, feed)
        except Exception as error:
            raise_if_from_signal(error)
            if not self._may_use_cpu:
                raise
            kind, cause = type(error), describe(error)
        results = self._run_on_cpu(feed)  # If the inputs are at fault, this says so as the caller expects.
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            self._warn(cause)
        return results

    def _run_on_cpu(self, feed: Feed) -> list[Any]:
        try:
            if self._on_cpu is None:
                options = require("onnxruntime", "the provider").SessionOptions()
                self._on_cpu = open_on_cpu(to_bytes(self.excerpt.model()), options)
            return list(self._on_cpu.run(None, feed))
        except Exception as error:
            code = re.match(r"\[ONNXRuntimeError\] : (\d+)", str(error))
            raise OrtError(gist(error), int(code[1]) if code else FAIL) from error


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
