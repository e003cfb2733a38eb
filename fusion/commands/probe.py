"""`fuse probe`: ask the installed MIOpen what it fuses, and write that down."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fusion.commands import options
from fusion.commands.defaults import settings_file, with_project_defaults
from fusion.commands.terminal import progress_bars
from fusion.errors import UsageError
from fusion.support.text import printable

if TYPE_CHECKING:
    import onnx_ir as ir

    from fusion.algebra.problems import ConvProblem
    from fusion.capability import CapabilityTable
    from fusion.miopen.verdicts import MiopenVerdict

_logger = logging.getLogger(__name__)


@click.command("probe")
@click.argument("models", nargs=-1, type=click.Path(path_type=Path), metavar="[MODEL]...")
@options.target
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), metavar="TABLE.json", help="Write a table for --table."
)
@options.via
@options.input_shapes
@click.option("--fp16", is_flag=True, help="Also ask about the models as `fuse --fp16` converts them.")
@click.option("--refresh", is_flag=True, help="Ask again, even what is cached.")
@click.option(
    "--time-limit",
    type=click.IntRange(1, 86400),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="For each question.",
)
@with_project_defaults
def command(
    models: tuple[Path, ...],
    target: str | None,
    output: Path | None,
    via: str | None,
    input_shapes: dict[str, tuple[int, ...]],
    fp16: bool,
    refresh: bool,
    time_limit: int,
) -> None:
    """Ask MIOpen which of the models' convolutions it fuses. Needs no GPU.

    Without a model, print a grid of common layers: MIOpen beside our kernels.
    """
    from fusion.api.default_target import choose_target
    from fusion.capability import CapabilityTable
    from fusion.files import load_model
    from fusion.files.guard import Guard
    from fusion.miopen.grid import grid
    from fusion.miopen.portable.finder import find_rocm
    from fusion.miopen.probe import Probe
    from fusion.miopen.verdicts import MiopenVerdicts
    from fusion.runtime_rules import RUNTIMES

    chip = choose_target(target)
    loaded = {path: load_model(path) for path in dict.fromkeys(models)}
    if output is not None:
        Guard(*loaded.values(), also_read=[settings_file()]).claim(output)
    problems = _problems_of(loaded, input_shapes, fp16)
    ours = CapabilityTable(chip, kernels="hip")
    if not models:
        problems = grid()
        if output is None and via is None and not (chip.is_amd and find_rocm().miopen):
            why = "none was found; --via probes the one in an image" if chip.is_amd else "it needs an AMD GPU"
            click.echo(f"{chip.name}, without MIOpen: {why}")
            _print_grid(ours, {})
            return
    with progress_bars() as progress:
        probe = Probe(chip, via=via, progress=progress, time_limit=time_limit, refresh=refresh)
        miopen = MiopenVerdicts(probe, RUNTIMES["fusion"])
        miopen.prepare(problems)
    verdicts = {problem: miopen.ask(problem) for problem in problems}
    click.echo(printable(f"{chip.name}: {probe.describe()} ({probe.library})"))
    if models:
        _print_problems(verdicts)
    else:
        _print_grid(ours, verdicts)
    table = probe.answers()
    click.echo(f"\n{len(table.rows)} rows: {probe.probed} probed, {len(table.rows) - probe.probed} cached")
    if output is not None:
        try:
            table.save(output)
        except OSError as error:
            raise UsageError(f"cannot write {output}: {error.strerror}") from error
        click.echo(printable(f"Wrote {output}"))


def _problems_of(
    models: Mapping[Path, ir.Model], input_shapes: Mapping[str, tuple[int, ...]], fp16: bool
) -> list[ConvProblem]:
    """Each model takes those of `input_shapes` that name its inputs."""
    from fusion import pipeline
    from fusion.algebra.problems import ConvProblem
    from fusion.files.loading import copy_model

    problems: dict[ConvProblem, None] = {}
    unused = set(input_shapes)
    for path, model in models.items():
        names = {value.name for value in model.graph.inputs}
        shapes = {name: sizes for name, sizes in input_shapes.items() if name in names}
        unused -= names
        found = []
        for convert in {False, fp16}:
            job = pipeline.run(copy_model(model), None, pipeline.Options(input_shapes=shapes, fp16=convert))
            found += [each for each in job.candidates if isinstance(each, ConvProblem)]
        if not all(problem.is_static for problem in found):
            _logger.warning(
                "%s has convolutions of symbolic size, which stay unknown: give --input-shape", path
            )
        problems.update(dict.fromkeys(found))
    if unused:
        raise UsageError(f"no model has an input {min(unused)!r}")
    return list(problems)


def _print_problems(verdicts: Mapping[ConvProblem, MiopenVerdict]) -> None:
    for problem, verdict in verdicts.items():
        word = "yes" if verdict.supported else "no" if verdict.certain else "?"
        detail = f"{verdict.solver}, {verdict.layout}" if verdict.supported else verdict.reason
        click.echo(printable(f"  {word:3}  {problem}: {detail}"))
    fused = sum(verdict.supported for verdict in verdicts.values())
    click.echo(f"MIOpen fuses {fused} of {len(verdicts)} distinct problems, parts of chains included.")


def _print_grid(ours: CapabilityTable, verdicts: Mapping[ConvProblem, MiopenVerdict]) -> None:
    from fusion.miopen.grid import DTYPES, EPILOGUES, LAYERS, grid_row

    def cell(problem: ConvProblem) -> str:
        verdict = verdicts.get(problem)
        theirs = "?" if verdict is None or not verdict.certain else "yes" if verdict.supported else "-"
        return f"{theirs:>3}/{'yes' if ours.ask(problem).supported else '-':3}"

    for dtype in DTYPES:
        click.echo(f"\n{dtype:15}" + "  ".join(f"{name:^7}" for name in EPILOGUES).rstrip())
        for layer in LAYERS:
            click.echo(f"{layer:15}" + "  ".join(map(cell, grid_row(dtype, layer))).rstrip())
    click.echo("\nEach cell is MIOpen/ours: is Conv + bias + that activation one kernel?")
    causes = Counter(
        f"fused by {verdict.solver} in {verdict.layout}" if verdict.supported else str(verdict.reason)
        for verdict in verdicts.values()
    )
    for cause, count in causes.most_common():
        click.echo(printable(f"{count:4}  {cause}"))
