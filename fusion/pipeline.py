"""The passes, in order, and the functions that run them on a model in place."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.capability import CapabilityTable
from fusion.errors import FusionError, ModelError, UsageError
from fusion.passes import fuse_convs, shapes
from fusion.passes.dead_code import remove_dead_code
from fusion.passes.fold_affine import fold_affine
from fusion.passes.fuse_convs import Decision as Decision
from fusion.passes.inputs import fix_input_shapes, separate_weights_from_inputs
from fusion.problem import ConvProblem


@dataclass(frozen=True, kw_only=True)
class Options:
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    fp16: bool = False
    skip: Collection[str] = ()
    """Names from `PASSES`."""
    extra_passes: Sequence[Any] = ()
    """onnx-ir passes, or onnxscript rewrite rules or rule sets. They see the simplified, unfused graph."""


@dataclass
class Job:
    """What a pass is given."""

    model: ir.Model
    options: Options
    table: CapabilityTable | None
    """None when the candidates are only listed."""
    decisions: list[Decision] = field(default_factory=list)

    @property
    def runtime(self) -> str:
        return "fusion" if self.table is None else self.table.runtime.name


@dataclass(frozen=True)
class Pass:
    name: str
    summary: str
    run: Callable[[Job], object]
    """Returns something true if it changed the model."""


def _fuse(job: Job) -> None:
    if job.table is not None:
        job.decisions = fuse_convs.fuse_convs(job.model, job.table, z_needs_bias=job.runtime == "ort-rocm")
        remove_dead_code(job.model)


PASSES = (
    Pass(
        "fold-affine", "Fold BatchNormalization into the layer before it.", lambda job: fold_affine(job.model)
    ),
    Pass("remove-dead-code", "Remove what no output depends on.", lambda job: remove_dead_code(job.model)),
    Pass("fuse-convs", "Fuse each Conv with its epilogue, where a kernel exists.", _fuse),
)


def run(model: ir.Model, table: CapabilityTable, options: Options | None = None) -> list[Decision]:
    """Simplify and fuse `model` in place. Returns a decision per convolution, in the graph's order."""
    job = Job(model, options or Options(), table)
    _run(job)
    return job.decisions


def candidate_problems(model: ir.Model, options: Options | None = None) -> list[ConvProblem]:
    """The distinct problems that `run` would ask the table about. Simplifies `model` in place."""
    _run(Job(model, options or Options(), None))
    return fuse_convs.candidates(model)


def infer_shapes(model: ir.Model, input_shapes: Mapping[str, Sequence[int]] | None = None) -> None:
    """Put types and shapes on the values of `model`, changing no node and reading no large weights."""
    fix_input_shapes(model, input_shapes or {})
    shapes.infer_shapes(model)


def _run(job: Job) -> None:
    names = [each.name for each in PASSES]
    for name in job.options.skip:
        if name not in names:
            raise UsageError(f"there is no pass {name!r}; the passes are {', '.join(names)}")
    separate_weights_from_inputs(job.model)
    infer_shapes(job.model, job.options.input_shapes)
    for each in PASSES:
        if each.name not in job.options.skip:
            with _blaming(each.name), np.errstate(all="ignore"):
                each.run(job)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except FusionError:
        raise
    except Exception as error:
        raise ModelError(f"the pass {name!r} failed: {type(error).__name__}: {error}") from error
