"""Convolutions as steps that call MIOpen on the device's stream."""

import functools
from collections.abc import Callable

import numpy as np

from fusion.algebra.problems import ConvProblem
from fusion.errors import DeviceError
from fusion.kernels.builder import Builder
from fusion.kernels.steps import AddressOf, LibraryCall, Step
from fusion.kernels.tensor import Tensor, Tensors, channels_last
from fusion.miopen.portable.binding import CallError, Library
from fusion.miopen.portable.executor import Handle
from fusion.miopen.portable.finder import Rocm
from fusion.miopen.portable.plans import Buffers
from fusion.miopen.portable.question import Question
from fusion.runtime.devices.hip import HipDevice
from fusion.runtime.miopen import HasStream


class MiopenCalls:
    """Loads the MIOpen of `rocm` into this process. Raises `DeviceError` if it cannot serve `device`."""

    def __init__(self, rocm: Rocm, device: HasStream) -> None:
        self._device = device
        try:
            library = Library.of(rocm)
            # Another copy would know neither our stream nor our memory.
            if isinstance(device, HipDevice) and not library.hip.is_from(device.library):
                raise DeviceError(
                    f"MIOpen at {rocm.miopen} uses another libamdhip64 than {device.library}; "
                    "set ROCM_PATH to an installation that has both"
                )
            device.select()
            self._handle = Handle(library, int(device.stream))
        except (OSError, CallError) as error:
            raise DeviceError(f"MIOpen at {rocm.miopen} does not start: {error}") from error

    def build(self, question: Question) -> int:
        """Returns the bytes of workspace that it needs. Raises `CallError` if its plan fails."""
        self._device.select()
        return self._handle.prepare(question).workspace_bytes

    def emit(self, builder: Builder, problem: ConvProblem, question: Question, given: Tensors) -> Tensor:
        """The output stays in MIOpen's layout until a reader minds."""
        order = channels_last(given["x"].rank) if question.layout == "NHWC" else None
        reads = {name: builder.dense(each, None if name == "bias" else order) for name, each in given.items()}
        reads["w"] = reads.pop("weights")
        if question.bias and "bias" not in reads:
            reads["bias"] = Tensor.constant(np.zeros(problem.filters, problem.dtype))
        writes = {"y": Tensor.empty(problem.output_shape, problem.dtype, order)}
        if workspace_bytes := self.build(question):
            writes["workspace"] = Tensor.empty((workspace_bytes,), np.uint8)
        bind = functools.partial(self._bind, question, reads | writes)
        call = LibraryCall(f"MIOpen {question.key}", bind)
        builder.steps.append(Step(call, [*reads.values()], [*writes.values()], builder.node))
        return writes["y"]

    def _bind(self, question: Question, tensors: Tensors, address_of: AddressOf) -> Callable[[], None]:
        buffers = Buffers(**{name: address_of(tensor) for name, tensor in tensors.items()})
        launch = self._handle.bind(question, buffers)

        def enqueue() -> None:
            self._device.select()
            try:
                launch()
            except CallError as error:
                raise DeviceError(f"MIOpen failed on {question.key}: {error}") from error

        return enqueue
