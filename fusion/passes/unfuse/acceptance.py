"""What a runtime does with a fused or non-standard node.

`fuse check` reports these judgements, and `fuse` undoes each node that is not fine. So the one mends
what the other finds.
"""

import enum
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from fusion.algebra.problems import Problem
from fusion.capability import CapabilityTable, Verdict
from fusion.errors import ModelError, UnsupportedError
from fusion.fusions.nodes import read_fused
from fusion.fusions.protocol import Operation
from fusion.fusions.registry import FUSIONS
from fusion.graph.domains import MICROSOFT_DOMAIN, OWN_DOMAIN, fused_kind, is_fused_conv
from fusion.graph.editing import walk
from fusion.passes.unfuse.expansions import discard, expand, has_rule
from fusion.runtime_rules import RUNTIMES, Runtime


class Status(enum.StrEnum):
    """The values are those of `fuse check --json`."""

    FINE = "fine"
    WILL_NOT_LOAD = "will-not-load"
    NOT_ONE_KERNEL = "not-one-kernel"
    CANNOT_TELL = "cannot-tell"


@dataclass(frozen=True)
class Judgement:
    status: Status
    cause: str
    on_cpu: Status | None = None
    """If MIGraphX lacks the operator: how it fares on ONNX Runtime's CPU."""


_AS_THE_CPU = RUNTIMES["fusion"]
"""It leaves to ONNX Runtime's CPU whatever it has no kernel for, so the two load the same nodes."""


def judge(nodes: list[ir.Node], model: ir.Model, table: CapabilityTable) -> list[Judgement]:
    """A judgement for each of `nodes`, whose shapes have been inferred."""
    looks = [_first_look(node, model, table.runtime) for node in nodes]
    table.prepare(each for each in looks if isinstance(each, Problem))
    return [by_verdict(table.ask(each)) if isinstance(each, Problem) else each for each in looks]


def judge_without_table(node: ir.Node, model: ir.Model, runtime: Runtime) -> Judgement | None:
    """None for a fused node that loads, and whose kernel only a table can name."""
    look = _first_look(node, model, runtime)
    return look if isinstance(look, Judgement) else None


def fused_problems(model: ir.Model) -> list[Problem]:
    """What `judge` may ask a table about."""
    looks = (_first_look(node, model, RUNTIMES["fusion"]) for node in filter(fused_kind, walk(model.graph)))
    return [each for each in looks if isinstance(each, Problem)]


def by_verdict(verdict: Verdict) -> Judgement:
    if verdict.supported:
        whose = "MIOpen's" if verdict.provider == "miopen" else "our"
        return Judgement(Status.FINE, f"it runs on {whose} {verdict.kernel or 'kernel'}")
    assert verdict.reason is not None
    status = Status.NOT_ONE_KERNEL if verdict.certain else Status.CANNOT_TELL
    return Judgement(status, verdict.reason.removeprefix("unknown: "))


def _first_look(node: ir.Node, model: ir.Model, runtime: Runtime) -> Judgement | Problem:
    """A judgement, or the problem about which the table decides."""
    try:
        if fused_kind(node):
            return _look_at_fused(node, model, runtime)
        if has_rule(node):
            discard(expand(node, model).nodes)
            return _look_up(node, runtime, has_standard_form=True)
    except ModelError as error:
        return Judgement(Status.WILL_NOT_LOAD, str(error))
    except UnsupportedError:
        pass
    return _look_up(node, runtime, has_standard_form=False)


def _look_at_fused(node: ir.Node, model: ir.Model, runtime: Runtime) -> Judgement | Problem:
    try:
        operation = read_fused(node, model)
        look = _flaw(operation, model, runtime if runtime.providers else _AS_THE_CPU) or operation.problem
    except UnsupportedError as error:
        look = Judgement(Status.CANNOT_TELL, str(error))
    if runtime.providers:
        return look
    refusal = f"{runtime.title} loads no fused {'convolution' if is_fused_conv(node) else 'node'}"
    on_cpu = look.status if isinstance(look, Judgement) else Status.FINE
    return Judgement(Status.WILL_NOT_LOAD, refusal, on_cpu)


def _flaw(operation: Operation[Any], model: ir.Model, runtime: Runtime) -> Judgement | None:
    if operation.anchor.domain == OWN_DOMAIN:
        if operation.anchor.op_identifier() not in model.functions:
            return Judgement(Status.WILL_NOT_LOAD, "the function that defines it is missing")
        if not runtime.runs_own_nodes:
            return Judgement(Status.NOT_ONE_KERNEL, f"{runtime.title} inlines it and runs separate kernels")
    elif failure := runtime.load_failure(operation.problem):
        return Judgement(Status.WILL_NOT_LOAD, failure)
    try:
        FUSIONS[operation.problem.kind].check(operation)
    except ModelError as error:
        return Judgement(Status.WILL_NOT_LOAD, str(error))
    return None


def _look_up(node: ir.Node, runtime: Runtime, *, has_standard_form: bool) -> Judgement:
    """Of any operator but a fused node."""
    title = runtime.title
    name = node.op_type if node.domain in ("", MICROSOFT_DOMAIN) else node.domain
    if node.domain == "" and name in runtime.lacks_standard:
        return Judgement(Status.WILL_NOT_LOAD, f"{title} cannot parse this standard operator", Status.FINE)
    if name in runtime.runs:
        return Judgement(Status.FINE, f"{title} has this operator")
    if runtime.expands and has_standard_form:
        return Judgement(Status.NOT_ONE_KERNEL, f"{title} has no kernel for it, and unfuses it at each load")
    if name in runtime.runs_on_cpu:
        return Judgement(Status.NOT_ONE_KERNEL, f"{title} leaves it to the CPU")
    if name in runtime.lacks or (runtime.is_complete and not onnx.defs.has(node.op_type)):
        on_cpu = (
            None
            if runtime.providers
            else _look_up(node, _AS_THE_CPU, has_standard_form=has_standard_form).status
        )
        return Judgement(Status.WILL_NOT_LOAD, f"{title} does not have this operator", on_cpu)
    return Judgement(Status.CANNOT_TELL, f"it is not standard at this opset, and {title} may not have it")
