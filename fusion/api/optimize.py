"""`fusion.optimize`, which is all that `fuse MODEL` does."""

import functools
import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

import onnx_ir as ir

from fusion import pipeline
from fusion.api.default_target import choose_target, target_if_any
from fusion.api.make_report import count_nodes, make_report
from fusion.capability import CapabilityTable
from fusion.errors import UsageError
from fusion.files import interop, save_model
from fusion.files.loading import copy_model
from fusion.graph.editing import Array
from fusion.results.report import Report, candidates
from fusion.runtime_rules import find_runtime
from fusion.support.progress import Progress, silent

_logger = logging.getLogger(__name__)

M = TypeVar("M")


class Result(Generic[M]):
    """An optimized model, and the report on it."""

    def __init__(
        self, optimized: ir.Model, report: Report, convert: Callable[[ir.Model], M], table: Path | None = None
    ) -> None:
        self._optimized = optimized
        self._convert = convert
        self._table = table
        self.report = report

    @functools.cached_property
    def model(self) -> M:
        """Of the kind that `optimize` was given; an `onnx_ir.Model` for a path."""
        return self._convert(self._optimized)

    def save(self, path: str | os.PathLike[str], *, external_data: bool | None = None) -> None:
        """Write `model`, whole or not at all.

        With `external_data`, the weights go to `<path>.data`. The default is to do so if the model came
        with external data or is over 2 GiB.
        """
        # Once the caller has had a model of their own kind, they may have edited it.
        handed_out = vars(self).get("model", self._optimized)
        model = handed_out if handed_out is self._optimized else interop.to_ir(handed_out)
        save_model(model, path, external_data=external_data, also_read=[self._table])
        _logger.info("saved %s", path)


class _Keywords(TypedDict, total=False):
    """The keyword arguments of `optimize`, for its overloads."""

    target: str | None
    runtime: str
    kernels: str
    table: str | os.PathLike[str] | None
    via: str | None
    input_shapes: Mapping[str, Sequence[int]] | None
    fp16: bool
    skip: Collection[str]
    extra_passes: Sequence[Any]
    verify: bool
    inputs: Mapping[str, Array] | None
    progress: Progress


@overload
def optimize(model: str | os.PathLike[str] | ir.Model, **options: Unpack[_Keywords]) -> Result[ir.Model]: ...
@overload
def optimize(model: M, **options: Unpack[_Keywords]) -> Result[M]: ...
def optimize(
    model: Any,
    *,
    target: str | None = None,
    runtime: str = "fusion",
    kernels: str = "all",
    table: str | os.PathLike[str] | None = None,
    via: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    fp16: bool = False,
    skip: Collection[str] = (),
    extra_passes: Sequence[Any] = (),
    verify: bool = False,
    inputs: Mapping[str, Array] | None = None,
    progress: Progress = silent,
) -> Result[Any]:
    """Simplify a model, and fuse each convolution for which one real kernel exists.

    Args:
        model: A path, bytes, `onnx.ModelProto`, `onnx_ir.Model`, graphsurgeon `Graph` or PyTorch's
            `ONNXProgram`. It is left as it was.
        target: The chip, such as `"gfx1102"` or `"RX 7600"`. By default, the GPU present, if any.
        runtime: Who will execute the result: `"fusion"`, `"ort-rocm"` or `"migraphx"`.
        kernels: Whose kernels count: `"all"`, `"miopen"` or `"hip"`.
        table: A file that `fuse probe` wrote, to take MIOpen's answers from.
        via: A command prefix under which to probe MIOpen, such as `"docker run --rm -i IMAGE"`.
        input_shapes: Sizes to fix, by input name.
        fp16: Compute in float16. Inputs and outputs keep their types.
        skip: Names from `list_passes()`.
        extra_passes: onnx-ir passes or onnxscript rules, for the simplified graph before it is fused.
        verify: Compare the result with the original on ONNX Runtime.
        inputs: Arrays by input name, to verify on. With `fp16`, the nodes that overflow on them stay in
            float32. The other inputs are seeded random values.
        progress: Called with a task, the steps done and the steps in all, while MIOpen is probed.

    Raises:
        FusionError: One of its subclasses; `VerificationError` if the two models disagree.
    """
    if inputs and not (verify or fp16):
        raise UsageError("inputs are only used to verify, or to convert to float16; add --verify or --fp16")
    if verify or inputs:
        from fusion.verify import comparison, execution, overflows

        execution.require_onnxruntime("--verify" if verify else "--input")
    capabilities = CapabilityTable(
        choose_target(target) if find_runtime(runtime).providers else target_if_any(target),
        runtime=runtime,
        kernels=kernels,
        table=table,
        via=via,
        progress=progress,
    )
    options = pipeline.Options(
        input_shapes=input_shapes or {},
        fp16=fp16,
        find_overflows=functools.partial(overflows.find_overflows, given=inputs) if inputs else None,
        skip=[skip] if isinstance(skip, str) else skip,
        extra_passes=extra_passes,
    )
    optimized = interop.to_ir(model)
    original = copy_model(optimized) if verify else None
    nodes_before = count_nodes(optimized)
    report = make_report(pipeline.run(optimized, capabilities, options), nodes_before, kernels)
    _log(report)
    if original is not None:
        report = replace(report, verification=comparison.verify(original, optimized, inputs or {}))
    table_path = None if table is None else Path(table).absolute()
    return Result(optimized, report, interop.converter_to_kind_of(model), table_path)


def list_passes() -> dict[str, str]:
    """What each pass does, by its name, in the order in which they run."""
    return pipeline.summaries()


def _log(report: Report) -> None:
    for each in candidates(report):
        _logger.debug(
            "%r is %s on %s: %s", each.node, each.chain, each.kernel or "no fused kernel", each.reason
        )
    for kept in report.kept_in_float32:
        level = logging.INFO if kept.overflows else logging.DEBUG
        _logger.log(level, "%s %r stays in float32: %s", kept.op_type, kept.node, kept.reason)
    _logger.info(
        "fused %d of %d convolutions for %s; %d nodes became %d",
        len(report.fused),
        len(report.convolutions),
        report.target or "any target",
        report.nodes_before,
        report.nodes_after,
    )
