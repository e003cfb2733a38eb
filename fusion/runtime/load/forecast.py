"""What a session will make of a model, learnt from its loader with no device."""

import contextlib
import logging
import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from fusion.errors import ModelError
from fusion.files.loading import copy_model
from fusion.files.tensors import is_large
from fusion.graph.contents import is_computable
from fusion.graph.domains import fused_kind
from fusion.graph.editing import constant_tensor, is_op, label
from fusion.graph.parts import reads
from fusion.passes.fold_at_load import constant_nodes, fold
from fusion.passes.inference.shapes import infer_shapes
from fusion.passes.quantized.lower import is_quantized
from fusion.passes.unfuse import rewrite
from fusion.results.fallback import CpuCause, Fallback
from fusion.runtime.load.cpu_refusals import cpu_refusals, cutout_for_cpu, doubts
from fusion.runtime.load.loader import Assumptions, Loader
from fusion.runtime.load.misfits import misfits
from fusion.runtime.load.partition import Partition
from fusion.runtime.load.placement import Placement
from fusion.runtime.operators import CATALOG
from fusion.support import cpu_sessions
from fusion.support.progress import silent
from fusion.targets import TARGETS, Target, target_id

_ANY_CHIP = TARGETS["gfx1102"]


@dataclass(frozen=True)
class Forecast:
    fallback: Fallback | None = None
    """None if it will not load."""
    failures: Mapping[ir.Node | None, str] = field(default_factory=dict)
    """Why it will not, by the node at fault if there is one."""
    doubts: Mapping[ir.Node, str] = field(default_factory=dict)
    """If the fallback is not confirmed: the nodes that are likeliest not to load, and why."""


def forecast(model: ir.Model, target: Target | None, kernels: str, skip: Collection[str] = ()) -> Forecast:
    """Of a model whose shapes have been inferred. It is left as it is."""
    chip, name = target or _ANY_CHIP, target_id(target) if target else None
    if _runs_as_it_is(model, chip):
        return Forecast(Fallback(name, pieces=1, cpu_nodes=(), causes=()))
    try:
        with _without_warnings():
            model, placement, parts = _load(model, chip, kernels, skip)
    except ModelError as error:
        return Forecast(failures={None: str(error)})
    can_ask = not placement.refusals or cpu_sessions.is_installed()
    on_device = (node for part in parts if not part.on_cpu for node in part.nodes)
    on_cpu = _failures_on_cpu([part for part in parts if part.on_cpu], placement, model, can_ask)
    if failures := dict([*misfits(on_device, placement).items(), *on_cpu]):
        return Forecast(failures=failures)
    fallback = _fallback(name, len(parts), placement.refusals)
    if can_ask:
        return Forecast(fallback)
    return Forecast(replace(fallback, confirmed=False), doubts=doubts(placement.refusals, model))


def _failures_on_cpu(
    parts: list[Partition], placement: Placement, model: ir.Model, can_ask: bool
) -> Iterator[tuple[ir.Node | None, str]]:
    refused = cpu_refusals((node for part in parts for node in part.nodes), model) if can_ask else {}
    for node, reason in refused.items():
        ours = placement.refusals.get(node, "it lies among nodes on the CPU")
        yield node, f"{ours}, and ONNX Runtime refuses it too: {reason}"
    try:
        for part in () if refused else parts:
            cutout_for_cpu(part, model)
    except ModelError as error:
        yield None, str(error)


def _runs_as_it_is(model: ir.Model, target: Target) -> bool:
    """Then the passes need not run: they make no node without a kernel out of nodes that have one."""
    if not all(node.op_type in CATALOG or fused_kind(node) for node in model.graph):
        return False  # The same answer, sooner.
    if is_quantized(model):
        return False  # Its layers become other operators.
    try:
        placement = Placement(model, target.nominal)
    except ModelError:  # The passes may mend or remove that node.
        return False
    return not (placement.refusals or placement.cuts or misfits(model.graph, placement))


def _load(
    source: ir.Model, target: Target, kernels: str, skip: Collection[str]
) -> tuple[ir.Model, Placement, list[Partition]]:
    def attempt(*left_out: str) -> tuple[ir.Model, Placement, list[Partition]]:
        model = copy_model(source)
        if "fold-constants" not in skip:
            _defer_folds_of_weights(model)
        loader = Loader(target, kernels, False, [*skip, *left_out], silent)
        return model, *loader.place(model, Assumptions())

    # MIOpen need not be here: it fuses only nodes that our kernels run.
    probing = ["fuse-convs"] if kernels == "miopen" else []
    # To fold into a layer reads its weights, and matters only if the layer is on the CPU.
    model, placement, parts = attempt(*probing, "fold-affine")
    if any(is_op(node, "Conv", "ConvTranspose", "Gemm", "BatchNormalization") for node in placement.refusals):
        return attempt(*probing)
    return model, placement, parts


def _defer_folds_of_weights(model: ir.Model) -> None:
    """`fold-constants` would read each weight that is transposed or cast, and hold the result."""

    def reads_weights(node: ir.Node) -> bool:
        return any(tensor and is_large(tensor) for tensor in map(constant_tensor, reads(node)))

    if nodes := [node for node in constant_nodes(model) if is_computable(node) and reads_weights(node)]:
        infer_shapes(model)
        fold(model, nodes)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Of nodes that cannot be unfused. The caller names those itself."""
    logger, thread = logging.getLogger(rewrite.__name__), threading.get_ident()

    def is_of_another_thread(_record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    logger.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_of_another_thread)


def _fallback(target: str | None, pieces: int, refusals: Mapping[ir.Node, str]) -> Fallback:
    groups: dict[tuple[str, str, str], list[str]] = {}
    for node, reason in refusals.items():
        groups.setdefault((node.domain, node.op_type, reason), []).append(label(node))
    causes = [CpuCause(*key, nodes=tuple(names)) for key, names in groups.items()]
    causes.sort(key=lambda each: -len(each.nodes))
    return Fallback(target, max(pieces, 1), tuple(dict.fromkeys(map(label, refusals))), tuple(causes))
