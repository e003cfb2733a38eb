"""A report as text."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import click

from fusion.results.fallback import Fallback
from fusion.results.report import (
    ConvReport,
    Float32Node,
    MiopenAnswer,
    Report,
    Verification,
    candidates,
    made_at_load,
    saved_as_floats,
)
from fusion.support.text import counted, printable

_PROVIDERS = {"hip": "ours:", "miopen": "MIOpen:", None: "no kernel"}
_ANSWERS = {True: "yes", False: "no", None: "unknown"}
_MOST_REASONS = 8
_MOST_NODES = 16
_LONGEST_CHAIN = 48


def summarize(report: Report) -> list[str]:
    left = [each for each in saved_as_floats(report) if not each.fused]
    cut_short = [each for each in report.fused if each.refused or not each.provider]
    target = report.target or "any target"
    sections = [
        [_heading(f"{report.nodes_before:,} nodes -> {report.nodes_after:,}, for {target}")],
        _fused(report),
        _other_kinds(report),
        _reasons("Fused, but not wholly on one kernel", cut_short),
        _reasons("Not fused", left),
        _kept_in_float32(report.kept_in_float32),
        _fallback(report),
        _runtimes(report),
        _verification(report.verification),
    ]
    return [line for lines in map(list, sections) if lines for line in ("", *lines)][1:]


def explain(report: Report) -> Iterator[str]:
    """A paragraph per candidate, and per node that was kept in float32."""
    for each in candidates(report):
        yield _heading(each.node) + (f"  {each.problem}" if each.problem else "")
        rows = [("not fused", each.reason)]
        if each.fused:
            rows = [("kernel", f"{_PROVIDERS[each.provider]} {each.kernel or ''}"), ("ends", each.reason)]
        if each.absorbed:
            rows.insert(0, ("absorbed", ", ".join(each.absorbed)))
        if each.miopen is not None:
            rows.append(("MIOpen", _miopen_answer(each.miopen)))
        yield from _table((label.ljust(len("not fused")), text) for label, text in rows)
        yield ""
    for kept in report.kept_in_float32:
        yield from (
            f"{_heading(kept.node)}  {printable(kept.op_type)}",
            *_table([("float32", kept.reason)]),
            "",
        )


def on_the_cpu(fallback: Fallback) -> Iterator[str]:
    """A title, then a row for each operator and cause."""
    count = len(fallback.cpu_nodes)
    cuts = f"; the graph runs in {fallback.pieces:,} pieces" if fallback.pieces > 1 else ""
    yield f"{counted(count, 'node')} on the CPU{cuts}" if count else f"No node on the CPU{cuts}"
    rows = [(f"{len(each.nodes):4,}", each.operator, each.cause) for each in fallback.causes[:_MOST_NODES]]
    if others := sum(len(each.nodes) for each in fallback.causes[_MOST_NODES:]):
        rows.append((f"{others:4,}", "others", "the JSON has them all"))
    yield from _table(rows)
    if not fallback.confirmed:
        yield "  They need ONNX Runtime, which is not installed: whether they load is unknown."


def _fallback(report: Report) -> Iterator[str]:
    """Another runtime divides the graph in its own way."""
    if report.fallback and report.runtime == "fusion":
        title, *rows = on_the_cpu(report.fallback)
        yield from (_heading(title), *rows)


def _fused(report: Report) -> Iterator[str]:
    floats = saved_as_floats(report)
    if quantized := len(report.convolutions) - len(floats):
        yield f"{counted(quantized, 'quantized convolution')}: kept as they are, and fused at load."
    elif not floats:
        yield "The model has no convolution to fuse."
    if not floats:
        return
    yield _heading(f"Fused {len(report.fused):,} of {counted(len(floats), 'convolution')}")
    kernels: defaultdict[tuple[str, str | None], list[str]] = defaultdict(list)
    for each in report.fused:
        kernels[each.chain or "unreadable", each.provider].append(each.kernel or "")
    yield from _table(
        (f"{len(names):4,}", chain, f"{_PROVIDERS[provider]} {', '.join(sorted(set(names)))}")
        for (chain, provider), names in sorted(kernels.items(), key=lambda item: -len(item[1]))
    )
    if report.fused and "miopen" in report.providers:
        yield f"  {printable(_miopen_share(report))}"


def _other_kinds(report: Report) -> Iterator[str]:
    """A line for each: its commonest chain and its kernels, or else why most are not fused."""
    rows, entries = [], made_at_load(report)
    for kind in dict.fromkeys(each.kind for each in entries):
        found = [each for each in entries if each.kind == kind]
        fused = [each for each in found if each.fused]
        texts = Counter([str(each.chain) for each in fused] or [each.reason for each in found])
        [(text, _)] = texts.most_common(1)
        text = f"{text[:_LONGEST_CHAIN]}..." if fused and len(text) > _LONGEST_CHAIN else text
        kernels = ", ".join(sorted({f"{_PROVIDERS[each.provider]} {each.kernel}" for each in fused}))
        more = ", and others" if len(texts) > 1 else ""
        rows.append((f"{len(fused):4,} of {len(found):,}", kind, text + more, kernels))
    if rows:
        yield _heading("Other fusions, one launch each")
        yield from _table(rows)


def _miopen_share(report: Report) -> str:
    if report.miopen_source is None:
        return "MIOpen was not asked; to ask it, install it or give --table or --via."
    answers = Counter(each.miopen.fuses for each in report.fused if each.miopen is not None)
    unknown = f", and {answers[None]:,} are unknown" if answers[None] else ""
    return f"MIOpen fuses {answers[True]:,} of these{unknown} ({report.miopen_source})."


def _reasons(title: str, convolutions: Sequence[ConvReport]) -> Iterator[str]:
    if not convolutions:
        return
    counts = Counter(each.reason for each in convolutions).most_common()
    rows = [(f"{count:4,}", reason) for reason, count in counts[:_MOST_REASONS]]
    if others := sum(count for _, count in counts[_MOST_REASONS:]):
        rows.append((f"{others:4,}", "other reasons, which --explain gives"))
    yield _heading(f"{title}: {len(convolutions):,}")
    yield from _table(rows)


def _kept_in_float32(nodes: Sequence[Float32Node]) -> Iterator[str]:
    if not nodes:
        return
    shown = sorted(nodes, key=lambda each: not each.overflows)[:_MOST_NODES]
    yield _heading(f"Kept in float32: {len(nodes):,}")
    yield from _table((each.op_type, each.node, each.reason) for each in shown)
    if others := len(nodes) - len(shown):
        yield f"  and {others:,} more, which --explain gives"


def _runtimes(report: Report) -> Iterator[str]:
    yield _heading("Runtimes that can execute it")
    yield from _table((each.name, _ANSWERS[each.loads], each.note or "") for each in report.runtimes)


def _verification(verification: Verification | None) -> Iterator[str]:
    if verification is None:
        return
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in verification.input_shapes.items())
    yield _heading("Verified against the original on ONNX Runtime's CPU")
    yield (
        f"  error {verification.error:.1e}, tolerance {verification.tolerance:.0e}, "
        f"{counted(verification.values_compared, 'value')} compared"
    )
    if shapes:
        yield f"  on {printable(shapes)}"
    if verification.judged_before:
        operators = " and ".join(verification.judged_before)
        amount = f" by {verification.output_error:.1e}" if verification.output_error < 1 else ""
        yield f"  judged before {operators}, which magnifies rounding; after it the outputs differ{amount}"


def _miopen_answer(answer: MiopenAnswer) -> str:
    if answer.fuses:
        return f"fuses it with {answer.solver} in {answer.layout} ({answer.evidence})"
    return answer.reason or "does not fuse it"


def _table(rows: Iterable[tuple[str, ...]]) -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _heading(text: str) -> str:
    return click.style(printable(text), bold=True)
