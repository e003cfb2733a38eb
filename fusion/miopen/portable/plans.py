"""The three ways to have MIOpen compute a convolution. `executor.Handle` chooses and guards them."""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from dataclasses import dataclass

from fusion.miopen.portable import binding
from fusion.miopen.portable.binding import CallError, Library
from fusion.miopen.portable.question import Question

_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))
_VERTICAL_FUSION = _CROSS_CORRELATION = _ADD = 0
_IMPLICIT_GEMM = 5
_MOST_SOLUTIONS = 32


@dataclass(frozen=True)
class Buffers:
    """Device addresses. x, w, y and z are packed in the question's layout."""

    x: int
    w: int
    y: int
    bias: int = 0
    z: int = 0
    workspace: int = 0


def byte_sizes(question: Question) -> dict[str, int]:
    """Of the tensors that a question reads and writes, by their names in `Buffers`."""
    shapes = {"x": question.x_shape, "w": question.w_shape, "y": question.y_shape}
    if question.bias:
        shapes["bias"] = question.w_shape[:1]
    if question.z:
        shapes["z"] = question.y_shape
    return {name: math.prod(shape) * binding.ITEM_SIZES[question.dtype] for name, shape in shapes.items()}


def add_two_numbers(library: Library, handle: c_void_p) -> None:
    """Every build has a kernel for this, so it raises `CallError` only if the compiler is broken."""
    with contextlib.ExitStack() as owner:
        number = _describe(library, owner, "float32", "NCHW", (1, 1, 1, 1))
        operand = (_ONE, number, owner.enter_context(library.hip.scratch(4)))
        library.call("OpTensor", handle, _ADD, *operand * 3)
        library.hip.call("hipDeviceSynchronize")


def _describe(
    library: Library, owner: contextlib.ExitStack, dtype: str, layout: str, shape: tuple[int, ...]
) -> c_void_p:
    # The layout goes by name, since strides do not tell the two apart when C = 1 or H = W = 1.
    codes = binding.DATA_TYPES[dtype], binding.TENSOR_LAYOUTS[layout]
    tensor = library.create("TensorDescriptor", owner)
    library.call("SetNdTensorDescriptorWithLayout", tensor, *codes, (c_int * 4)(*shape), 4)
    return tensor


class Plan(abc.ABC):
    """A question whose kernel is built, on one handle. What it creates lives until `owner` closes."""

    workspace_bytes = 0

    def __init__(
        self, library: Library, handle: c_void_p, question: Question, owner: contextlib.ExitStack
    ) -> None:
        self.question = question
        self._library, self._handle, self._owner = library, handle, owner
        self._x = self._tensor(question.x_shape)
        self._w = self._tensor(question.w_shape)
        self._y = self._tensor(question.y_shape)
        self._bias = self._tensor((1, question.w_shape[0], 1, 1))
        self._conv = library.create("ConvolutionDescriptor", owner)
        geometry = (*question.pads, *question.strides, *question.dilations)
        library.call("InitConvolutionDescriptor", self._conv, _CROSS_CORRELATION, *geometry)
        library.call("SetConvolutionGroupCount", self._conv, question.groups)
        self._build()

    @abc.abstractmethod
    def _build(self) -> None:
        """Raises `CallError` if MIOpen has no solver, or its kernel does not build."""

    @abc.abstractmethod
    def bind(self, buffers: Buffers, node: contextlib.ExitStack) -> Callable[[], None]:
        """A function that enqueues the work on these buffers. It is valid until `node` closes."""

    def _tensor(self, shape: tuple[int, ...], layout: str | None = None) -> c_void_p:
        question = self.question
        return _describe(self._library, self._owner, question.dtype, layout or question.layout, shape)


class FusionPlan(Plan):
    """Through the fusion API. It gets no workspace: one kernel needs none."""

    def _build(self) -> None:
        library, question = self._library, self.question
        self._plan = plan = library.create("FusionPlan", self._owner, _VERTICAL_FUSION, self._x)
        self._conv_op, self._bias_op, self._activation_op = c_void_p(), c_void_p(), c_void_p()
        library.call("CreateOpConvForward", plan, byref(self._conv_op), self._conv, self._w)
        if question.bias:
            library.call("CreateOpBiasForward", plan, byref(self._bias_op), self._bias)
        if question.activation:
            mode = binding.ACTIVATION_MODES[question.activation]
            library.call("CreateOpActivationForward", plan, byref(self._activation_op), mode)
        library.call("CompileFusionPlan", self._handle, plan)

    def claims_workspace(self) -> bool:
        """No proof that it needs one: ROCm 7.2 answers for the convolution without its fusion."""
        if not self._library.has("ExecuteFusionPlan_v2"):
            return False
        size = c_size_t()
        self._library.call(
            "FusionPlanGetWorkSpaceSize", self._handle, self._plan, byref(size), _IMPLICIT_GEMM
        )
        return size.value > 0

    def bind(self, buffers: Buffers, node: contextlib.ExitStack) -> Callable[[], None]:
        library, question = self._library, self.question
        # The plan is shared by all nodes of one shape; the weights that these arguments hold are not.
        arguments = library.create("OperatorArgs", node)
        library.call("SetOpArgsConvForward", arguments, self._conv_op, _ONE, _ZERO, buffers.w)
        if question.bias:
            library.call("SetOpArgsBiasForward", arguments, self._bias_op, _ONE, _ZERO, buffers.bias)
        if question.activation:
            parameters = (question.alpha, question.beta, 0.0)
            library.call("SetOpArgsActivForward", arguments, self._activation_op, _ONE, _ZERO, *parameters)
        common = (self._handle, self._plan, self._x, buffers.x, self._y, buffers.y, arguments)
        if library.has("ExecuteFusionPlan_v2"):
            return lambda: library.call("ExecuteFusionPlan_v2", *common, None, 0)
        return lambda: library.call("ExecuteFusionPlan", *common)


class ResidualPlan(Plan):
    """With Z, which only miopenConvolutionBiasActivationForward takes."""

    def _build(self) -> None:
        library, question = self._library, self.question
        self._activation = library.create("ActivationDescriptor", self._owner)
        mode = binding.ACTIVATION_MODES[question.activation or "PASTHRU"]
        library.call("SetActivationDescriptor", self._activation, mode, question.alpha, question.beta, 0.0)
        # That call cannot compile without executing.
        with contextlib.ExitStack() as trial:
            sizes = byte_sizes(question)
            addresses = {name: trial.enter_context(library.hip.scratch(sizes[name])) for name in sizes}
            self.bind(Buffers(**addresses), trial)()
            library.hip.call("hipDeviceSynchronize")

    def bind(self, buffers: Buffers, node: contextlib.ExitStack) -> Callable[[], None]:
        convolution = (_ONE, self._x, buffers.x, self._w, buffers.w, self._conv, _IMPLICIT_GEMM, None, 0)
        epilogue = (_ONE, self._y, buffers.z, self._bias, buffers.bias, self._activation)
        arguments = (self._handle, *convolution, *epilogue, self._y, buffers.y)
        return lambda: self._library.call("ConvolutionBiasActivationForward", *arguments)


class ImmediatePlan(Plan):
    """A plain convolution, and then its bias apart. Unlike Find, immediate mode times no kernels."""

    def _build(self) -> None:
        problem = (self._handle, self._w, self._x, self._conv, self._y)
        count, solutions = c_size_t(), (binding.Solution * _MOST_SOLUTIONS)()
        self._library.call("ConvolutionForwardGetSolution", *problem, len(solutions), byref(count), solutions)
        failure = CallError("miopenConvolutionForwardGetSolution", binding.UNSUPPORTED_OP)
        for solution in solutions[: count.value]:  # Best first; but a build may lack the best one's source.
            try:
                self._library.call("ConvolutionForwardCompileSolution", *problem, solution.id)
            except CallError as error:
                failure = error
                continue
            self._solution, self.workspace_bytes = solution.id, solution.workspace
            self._describe_bias()
            return
        raise failure

    def _describe_bias(self) -> None:
        """miopenOpTensor broadcasts wrongly in NHWC. As a batch of pixels, the same memory is NCHW."""
        batch, filters, height, width = shape = self.question.y_shape
        if self.question.layout == "NHWC":
            shape = (batch * height * width, filters, 1, 1)
        self._sum, self._addend = self._tensor(shape, "NCHW"), self._tensor((1, filters, 1, 1), "NCHW")

    def bind(self, buffers: Buffers, node: contextlib.ExitStack) -> Callable[[], None]:
        tensors = (self._w, buffers.w, self._x, buffers.x, self._conv, self._y, buffers.y)
        convolution = (*tensors, buffers.workspace, self.workspace_bytes, self._solution)
        y, bias = (self._sum, buffers.y), (self._addend, buffers.bias)

        def enqueue() -> None:
            self._library.call("ConvolutionForwardImmediate", self._handle, *convolution)
            if self.question.bias:
                self._library.call("OpTensor", self._handle, _ADD, _ONE, *y, _ONE, *bias, _ZERO, *y)

        return enqueue
