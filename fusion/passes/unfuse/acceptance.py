"""What a runtime does with a fused or non-standard node.

`fuse check` reports these judgements, and `fuse` undoes each node that is not fine. So the one mends
what the other finds.
"""

import enum
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from fusion.algebra.epilogue import TENSOR_OPERANDS
from fusion.algebra.problems import ConvProblem
from fusion.capability import CapabilityTable
from fusion.errors import ModelError, UnsupportedError
from fusion.graph.editing import walk
from fusion.graph.ops import MICROSOFT_DOMAIN, OWN_DOMAIN, Convolution, is_fused_conv
from fusion.graph.sizes import same_shape
from fusion.passes.unfuse import operators
from fusion.passes.unfuse.expansions import discard, expand, has_rule
from fusion.passes.unfuse.reading import (
    check_own_version,
    describe_misfit,
    known_sizes,
    output_sizes,
    read_fused_conv,
)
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
    first_looks = [_first_look(node, model, table.runtime) for node in nodes]
    table.prepare(each.problem for each in first_looks if isinstance(each, Convolution))
    return [_ask(each, table) if isinstance(each, Convolution) else each for each in first_looks]


def judge_without_table(node: ir.Node, model: ir.Model, runtime: Runtime) -> Judgement | None:
    """None for a convolution that loads, and whose kernel only a table can name."""
    look = _first_look(node, model, runtime)
    return look if isinstance(look, Judgement) else None


def fused_problems(model: ir.Model) -> list[ConvProblem]:
    """What `judge` may ask a table about."""
    looks = (
        _first_look(node, model, RUNTIMES["fusion"]) for node in walk(model.graph) if is_fused_conv(node)
    )
    return [each.problem for each in looks if isinstance(each, Convolution)]


def _first_look(node: ir.Node, model: ir.Model, runtime: Runtime) -> Judgement | Convolution:
    """A judgement, or the convolution about which the table decides."""
    try:
        if is_fused_conv(node):
            return _look_at_conv(node, model, runtime)
        if has_rule(node):
            discard(expand(node, model).nodes)
            return _look_up(node, runtime, has_standard_form=True)
    except ModelError as error:
        return Judgement(Status.WILL_NOT_LOAD, str(error))
    except UnsupportedError:
        pass
    return _look_up(node, runtime, has_standard_form=False)


def _look_at_conv(node: ir.Node, model: ir.Model, runtime: Runtime) -> Judgement | Convolution:
    refusal = f"{runtime.title} loads no fused convolution"
    try:
        check_own_version(node, model)
        conv = read_fused_conv(node)
    except UnsupportedError as error:
        if not runtime.providers:
            return Judgement(Status.WILL_NOT_LOAD, refusal, Status.CANNOT_TELL)
        return Judgement(Status.CANNOT_TELL, str(error))
    if not runtime.providers:
        on_cpu = _flaw(node, conv, model, _AS_THE_CPU)
        return Judgement(Status.WILL_NOT_LOAD, refusal, on_cpu.status if on_cpu else Status.FINE)
    return _flaw(node, conv, model, runtime) or conv


def _flaw(node: ir.Node, conv: Convolution, model: ir.Model, runtime: Runtime) -> Judgement | None:
    if node.domain == OWN_DOMAIN:
        if node.op_identifier() not in model.functions:
            return Judgement(Status.WILL_NOT_LOAD, "the function that defines it is missing")
        if not runtime.runs_own_nodes:
            return Judgement(Status.NOT_ONE_KERNEL, f"{runtime.title} inlines it and runs separate kernels")
    elif failure := runtime.load_failure(conv.problem) or _fused_conv_failure(conv, runtime):
        return Judgement(Status.WILL_NOT_LOAD, failure)
    return _look_at_addends(node, conv)


def _fused_conv_failure(conv: Convolution, runtime: Runtime) -> str | None:
    problem = conv.problem
    if problem.dtype not in ("float32", "float16"):
        return f"FusedConv has no kernel for {problem.dtype}"
    if problem.epilogue.z and not problem.epilogue.bias and not runtime.fuses_z:
        return f"{runtime.title} crashes on a FusedConv that has Z and no bias"
    return None


def _look_at_addends(node: ir.Node, conv: Convolution) -> Judgement | None:
    """No fused kernel broadcasts Z or the residual."""
    output = output_sizes(conv)
    for name in TENSOR_OPERANDS:
        if name not in conv.operands:
            continue
        sizes = known_sizes(conv.operands[name])
        if sizes is not None and _differ(sizes, output):
            return Judgement(Status.WILL_NOT_LOAD, f"{describe_misfit(conv, name)}; the first run fails")
        if not same_shape(conv.operands[name], node.outputs[0]):
            cause = "nothing proves that what it adds has the output's shape; --input-shape may settle it"
            return Judgement(Status.CANNOT_TELL, cause)
    return None


def _differ(these: list[int | None], those: list[int | None]) -> bool:
    pairs = zip(these, those, strict=False)
    return len(these) != len(those) or any(None not in (this, that) and this != that for this, that in pairs)


def _ask(conv: Convolution, table: CapabilityTable) -> Judgement:
    verdict = table.ask(conv.problem)
    if verdict.supported:
        whose = "MIOpen's" if verdict.provider == "miopen" else "our"
        return Judgement(Status.FINE, f"it runs on {whose} {verdict.kernel or 'kernel'}")
    assert verdict.reason is not None
    status = Status.NOT_ONE_KERNEL if verdict.certain else Status.CANNOT_TELL
    return Judgement(status, verdict.reason.removeprefix("unknown: "))


def _look_up(node: ir.Node, runtime: Runtime, *, has_standard_form: bool) -> Judgement:
    """Of any operator but a fused convolution."""
    title, support = runtime.title, operators.SUPPORT[runtime.name]
    name = node.op_type if node.domain in ("", MICROSOFT_DOMAIN) else node.domain
    if name in support.runs:
        return Judgement(Status.FINE, f"{title} has this operator")
    if support.expands and has_standard_form:
        return Judgement(Status.NOT_ONE_KERNEL, f"{title} has no kernel for it, and unfuses it at each load")
    if name in support.runs_on_cpu:
        return Judgement(Status.NOT_ONE_KERNEL, f"{title} leaves it to the CPU")
    if name in support.lacks or (support.is_complete and not onnx.defs.has(node.op_type)):
        on_cpu = (
            None
            if runtime.providers
            else _look_up(node, _AS_THE_CPU, has_standard_form=has_standard_form).status
        )
        return Judgement(Status.WILL_NOT_LOAD, f"{title} does not have this operator", on_cpu)
    return Judgement(Status.CANNOT_TELL, f"it is not standard at this opset, and {title} may not have it")
