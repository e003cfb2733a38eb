"""`fuse check MODEL...`"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fusion.commands import options
from fusion.commands.defaults import with_project_defaults
from fusion.commands.summary import on_the_cpu
from fusion.commands.terminal import print_error, progress_bars
from fusion.errors import ModelError, UsageError
from fusion.results.fallback import Fallback
from fusion.results.findings import JSON_VERSION, ON_CPU, CheckResult, Finding
from fusion.support.text import counted, printable

if TYPE_CHECKING:
    from fusion.api.check import Checker

_VERDICTS = {
    "will-not-load": ("will not load", "red"),
    ON_CPU: ("leaves the GPU", "yellow"),
    "not-one-kernel": ("loads but does not run as one kernel", "yellow"),
    "cannot-tell": ("cannot tell", "cyan"),
}
_MOST_NAMES = 3


@click.command("check")
@click.argument("models", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="MODEL...")
@options.targets
@options.runtime
@options.kernels
@options.tables
@options.via
@options.input_shapes
@click.option(
    "--cpu-fallback/--no-cpu-fallback",
    default=True,
    show_default=True,
    help="Whether a model may pass with nodes that our runtime leaves to the CPU.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@with_project_defaults
def command(
    models: tuple[Path, ...],
    targets: tuple[str, ...],
    tables: tuple[Path, ...],
    input_shapes: dict[str, tuple[int, ...]],
    as_json: bool,
    **settings: Any,
) -> None:
    """Say whether a model will load, each fused node run as one kernel, and any node stay on the CPU.

    Exits with 1 if it or they will not, or if that cannot be told. Needs no GPU, and needs
    a target or MIOpen only if a verdict depends on it.
    """
    from fusion.api.check import Checker

    with progress_bars() as progress:
        checker = Checker(targets, tables, progress=progress, **settings)
        results = _check_files(checker, models, input_shapes)
    for result in results.values():
        if isinstance(result, ModelError):
            print_error(str(result))
    checked = {path: result for path, result in results.items() if isinstance(result, CheckResult)}
    status = 2 if len(checked) < len(results) else int(not all(each.ok for each in checked.values()))
    if as_json:
        click.echo(json.dumps(_document(checker, results, ok=status == 0), indent=2))
    else:
        for path, result in checked.items():
            click.echo("\n".join(_describe(checker, path, result)))
    raise click.exceptions.Exit(status)


def _check_files(
    checker: Checker, paths: tuple[Path, ...], input_shapes: Mapping[str, tuple[int, ...]]
) -> dict[Path, CheckResult | ModelError]:
    """Each model takes those of `input_shapes` that name its inputs. A bad file stops no other."""
    from fusion.files import load_model

    results: dict[Path, CheckResult | ModelError] = {}
    unused = set(input_shapes)
    for path in dict.fromkeys(paths):
        try:
            model = load_model(path)
        except ModelError as error:
            results[path] = error
            unused.clear()
            continue
        names = {value.name for value in model.graph.inputs}
        shapes = {name: sizes for name, sizes in input_shapes.items() if name in names}
        unused -= names
        try:
            results[path] = checker.check(model, str(path), shapes)
        except ModelError as error:
            results[path] = ModelError(f"{path}: {error}")
    if unused:
        raise UsageError(f"no model has an input {min(unused)!r}")
    return results


def _document(
    checker: Checker, results: Mapping[Path, CheckResult | ModelError], *, ok: bool
) -> dict[str, Any]:
    def entry(result: CheckResult | ModelError) -> dict[str, Any]:
        if isinstance(result, ModelError):
            return {"error": str(result), "ok": False, "findings": [], "fine": [], "fallbacks": []}
        return {"error": None, **result.to_dict()}

    return {
        "version": JSON_VERSION,
        "ok": ok,
        "runtime": checker.runtime.name,
        "targets": checker.targets,
        "files": [{"path": str(path), **entry(result)} for path, result in results.items()],
    }


def _describe(checker: Checker, path: Path, result: CheckResult) -> Iterator[str]:
    file = click.style(printable(str(path)), bold=True)
    if result.ok:
        count = sum(len(each.nodes) for each in result.fine if each.targets[:1] == checker.targets[:1])
        nodes = counted(count, "fused or non-standard node")
        where = f"{checker.runtime.title} on {', '.join(checker.targets) or 'any target'}"
        yield f"{file}: {click.style('fine', fg='green')} for {where} ({nodes})"
        if checker.runtime.advice:
            yield f"  note:   {checker.runtime.advice}"
    for finding in result.findings:
        verdict, colour = _VERDICTS[finding.verdict]
        yield f"{file}: {click.style(verdict, fg=colour)} ({', '.join(finding.targets) or 'any target'})"
        if finding.nodes:
            yield f"  nodes:  {printable(_name_nodes(finding))}"
        yield f"  cause:  {printable(finding.cause)}"
        yield f"  remedy: {printable(finding.command or finding.advice or '')}"
    if all(each.verdict != ON_CPU for each in result.findings):
        yield from _describe_fallbacks(file, result)


def _describe_fallbacks(file: str, result: CheckResult) -> Iterator[str]:
    """Once for the targets that fare alike."""
    targets: dict[Fallback, list[str]] = {}
    for each in result.fallbacks:
        targets.setdefault(replace(each, target=None), []).append(each.target or "any target")
    for fallback, names in targets.items():
        if fallback.cpu_nodes:
            title, *rows = on_the_cpu(fallback)
            yield from (f"{file}: {title} ({', '.join(names)})", *rows)


def _name_nodes(finding: Finding) -> str:
    """Such as `5 x com.microsoft::FusedConv: 'a', 'b', 'c' and 2 more`."""
    operator = f"{finding.domain}::{finding.operator}".removeprefix("::")
    names = [repr(each.name) + (f" in {each.within}" if each.within else "") for each in finding.nodes]
    if len(names) == 1:
        return f"{operator} {names[0]}"
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return f"{len(names):,} x {operator}: {', '.join(names[:_MOST_NAMES])}{more}"
